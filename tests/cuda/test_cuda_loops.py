"""Generated loops on a GPU and on the double: against NumPy, and against the unfused ops."""

import contextlib

import loop_cases as cases
import numpy as np
import pytest
from loop_cases import Case, randoms

import tensact as ta
from tensact.backends.cuda import generated, launch
from tensact.backends.cuda.backend import CudaBackend
from tensact.backends.kernels.interpreter import interpret
from tensact.backends.loops.expression import Index, Lookup
from tensact.tensors import dtypes, ops
from tensact.tensors.dtypes import BOOL, COMPLEX64, FLOAT32, FLOAT64, INT64

# Enough for several blocks to share one output.
LARGE = (3, 17_003)


@pytest.fixture
def session(cuda):
    with CudaBackend().scope() as session:
        yield session


@pytest.fixture
def on_double(double):
    with CudaBackend().scope() as session:
        yield session


@pytest.fixture
def compiled(monkeypatch):
    """The generated programs, starting from none."""
    monkeypatch.setattr(generated, "_compiled", set())
    return generated._compiled


def scaled(x, factor, op=ops.MULTIPLY):
    case = Case(x.shape)
    return case, case.store(case.apply(op, case.load(x), case.scalar(factor, x.dtype)))


def uploaded(session, case):
    return case.call([session.upload(x) for x in case.arrays])


def loops_launched(double):
    return {name: count for name, count in double.launches.items() if name.startswith("loop_")}


def test_ops_and_casts(session):
    for name in ("bool", "int8", "uint64", "bfloat16", "float32", "float64", "complex64"):
        cases.check_ops(session, dtypes.by_name(name))
    for name in ("int64", "float8_e4m3fn", "float32"):
        cases.check_casts(session, dtypes.by_name(name))
    cases.check_scalars(session)


@pytest.mark.parametrize("name", ["float16", "complex64"])
def test_each_step_has_the_bits_of_its_op(session, name):
    x, y = cases.pairs(dtypes.by_name(name))
    case = Case(x.shape)
    left, right = case.load(x), case.load(y)
    for op in (ops.MULTIPLY, ops.ADD, ops.DIVIDE, ops.SUBTRACT, ops.POW):
        case.store(left := case.apply(op, left, right))
    first = ops.EXP if name == "complex64" else ops.TANH  # No loop has a complex tanh.
    for op in (first, ops.EXPM1, ops.SQRT, ops.LOG1P, ops.CONJ):
        case.store(right := case.apply(op, right))
    fused, unfused = uploaded(session, case), uploaded(session, case)
    session.run_loop(fused)
    interpret(session, unfused)
    for pair in zip(fused.arrays, unfused.arrays, strict=True):
        cases.assert_same(*map(session.download, pair), name)


def test_layouts(session):
    for shape in [(3, 5, 41), (1, 1, 1), (2, 0, 4), (1, 1, 700)]:
        cases.check_layouts(session, FLOAT32, shape)


def test_shared_memory_lookups_and_checks(session):
    cases.check_stencil_and_swap(session)
    cases.check_lookups_and_checks(session)


def test_threads_go_round_where_the_grid_is_too_small(session, monkeypatch):
    monkeypatch.setattr(launch, "MAX_BLOCKS", 2)
    for x in (randoms(FLOAT32, (5001,)), randoms(FLOAT32, (5002,))[::-1]):
        case, got = scaled(x, 3.0)
        case.run(session)
        np.testing.assert_array_equal(got, x * 3)


def test_reductions(session):
    chosen = {"sum": "bool", "prod": "complex128", "mean": "float16", "max": "int8"}
    chosen |= {"min": "bfloat16", "sum_squares": "complex64", "norm_squared": "float32"}
    for op, name in chosen.items():
        cases.check_reduction(session, ops.OPS[op], dtypes.by_name(name), (3, 4, 37), (0, 1, 2))
    for axes in [(0, 1), (0,), (1,)]:
        cases.check_reduction(session, ops.MEAN, FLOAT64, LARGE, axes)


def test_a_reduction_beside_a_store_over_crossing_and_broadcast_arrays(session):
    for shape, axes in [((5, 70, 40), (0, 1, 2)), ((5, 70, 40), (0, 2)), ((2, 3, 0), (0, 2))]:
        a, b, c = shape
        x, y = randoms(INT64, shape), randoms(INT64, (a, c, b), 1).swapaxes(1, 2)
        column, case = randoms(INT64, (b, 1), 2), Case(shape)
        value = case.apply(ops.ADD, case.load(x), case.load(y))
        stored = case.store(value)
        got = case.reduce(ops.SUM, case.apply(ops.ADD, value, case.load(column)), axes, INT64)
        got[...] = 7
        case.run(session)
        np.testing.assert_array_equal(stored, x + y)
        np.testing.assert_array_equal(got, (x + y + column).sum(axes))


def test_argmax_gives_the_first_in_row_major_order(session):
    values = randoms(INT64, LARGE) % 5000
    for x in (values, values.T.copy().T):
        case = Case(x.shape)
        got = case.reduce(ops.ARGMAX, case.load(x), (0, 1), INT64)
        case.run(session)
        assert got == values.argmax()


def test_compact_aligned_arrays_are_read_in_packs(double, on_double):
    whole, one = randoms(FLOAT32, (1003,)), np.array(2, FLOAT32)
    for x, name in [(whole[4:], "loop_packed"), (whole[1:], "loop_strided")]:
        double.launches.clear()
        case = Case(x.shape)
        index = case.apply(ops.ASTYPE, case.step(Index(0, INT64)), dtype=FLOAT32)
        product = case.apply(ops.MULTIPLY, case.load(x), case.load(one))
        got = case.store(case.apply(ops.ADD, product, index))
        case.run(on_double)
        np.testing.assert_array_equal(got, x * one + np.arange(x.size, dtype=FLOAT32))
        assert loops_launched(double) == {name: 1}


def test_only_checks_wait_and_a_reduction_keeps_no_terms(double, on_double):
    case = Case(LARGE)
    case.reduce(ops.MEAN, case.load(x := np.ones(LARGE)), (0, 1), FLOAT64)
    call = uploaded(on_double, case)
    double.host_syncs.clear()
    double.capacity = double.used_bytes() + x.nbytes // 16
    on_double.run_loop(call)
    assert not double.host_syncs
    case = Case((3,))
    case.checks = [case.scalar(False, BOOL), case.scalar(True, BOOL)]
    assert on_double.run_loop(case.call()) == 1
    assert double.host_syncs.total() == 1


def test_new_sizes_and_scalars_compile_nothing(session, compiled):
    assert not session.has_compiled(uploaded(session, scaled(np.ones(5, FLOAT32), 2.0)[0]))
    assert not compiled
    for shape, factor in [((5,), 2.0), ((1,), 3.0), ((40, 50), 0.25), ((), -1.0)]:
        case, got = scaled(np.full(shape, 16, FLOAT32), factor)
        case.run(session)
        assert session.has_compiled(uploaded(session, case))
        assert (got == 16 * factor).all()
    assert len(compiled) == 1


def test_loops_past_the_bound_are_declined(session, compiled, monkeypatch):
    monkeypatch.setattr(generated, "MAX_COMPILED_LOOPS", 1)
    x = np.ones(3, FLOAT32)
    scaled(x, 2.0)[0].run(session)
    with pytest.raises(ta.Unsupported, match="1 loops are compiled already"):
        scaled(x, 2.0, ops.ADD)[0].run(session)
    case, got = scaled(x, 5.0)
    case.run(session)
    assert (got == 5).all()
    assert (session.download(session.subtract(session.upload(x), 3)) == -2).all()  # No op is.
    assert len(compiled) == 1


def test_every_loop_that_is_accepted_fits_the_limit_on_parameters(session):
    def total_of(count):
        case = Case((2, 2))
        total = case.scalar(0, INT64)
        for number in range(count):
            total = case.apply(ops.ADD, total, case.load(np.full((2, 1), number)))
        return case, case.reduce(ops.SUM, total, (0,), INT64)

    for count in range(60, 0, -1):
        case, got = total_of(count)
        with contextlib.suppress(ta.Unsupported):
            case.run(session)
            break
    assert 50 < count < 60
    assert (got == count * (count - 1)).all()


def test_what_is_declined_launches_nothing(double, on_double):
    def long_chain(case, x):
        for _ in range(generated.MAX_STEPS):
            x = case.apply(ops.NEGATIVE, x)

    def permute_in_place(case, x):
        case.store(case.step(Lookup(0, case.step(Index(0, INT64)), FLOAT32)), case.arrays[0])

    declined = {
        "steps": long_chain,
        "gelu": lambda case, x: case.apply(ops.GELU, x),
        "sin of complex64": lambda case, x: case.apply(ops.SIN, case.scalar(1j, COMPLEX64)),
        "vdot": lambda case, x: case.reduce(ops.VDOT, x, (0,), FLOAT32),
        "parameters": lambda case, x: [case.scalar(1j, COMPLEX64) for _ in range(512)],
        "another reads": permute_in_place,
    }
    for reason, extend in declined.items():
        case = Case((4,))
        case.store(x := case.load(np.ones(4, FLOAT32)))
        extend(case, x)
        call = uploaded(on_double, case)
        assert not on_double.has_compiled(call)
        with pytest.raises(ta.Unsupported, match=reason):
            on_double.run_loop(call)
    assert not double.launches


def test_arrays_that_do_not_fit_are_refused(session):
    case, _ = scaled(np.ones(8), 2.0)
    x, out = uploaded(session, case).arrays
    lent = session.upload(np.ones(8))
    lent.writable = False
    misfits = {
        "that broadcasts to": [session.upload(np.ones(4)), out],
        "is float32 .* not float64": [session.astype(x, FLOAT32), out],
        r"\(4,\), not float64 of shape \(8,\)": [x, session.upload(np.ones(4))],
        "no broadcast axis": [x, session.broadcast_to(session.upload(np.ones(1)), (8,))],
        "read-only": [x, lent],
    }
    for reason, arrays in misfits.items():
        with pytest.raises(ta.InvalidArgument, match=reason):
            session.run_loop(case.call(arrays))
    with pytest.raises(ta.RuntimeStateError):
        session.run_loop(case.call([np.ones(8), out]))
    case.store(case.step(Lookup(case.slot(np.ones(8)[::-1]), case.step(Index(0, INT64)), FLOAT64)))
    with pytest.raises(ta.InvalidArgument, match="compact table"):
        case.run(session)
    case = Case((8,))
    case.reduce(ops.SUM, case.load(np.ones(8)), (0,), FLOAT64)
    with pytest.raises(ta.InvalidArgument, match=r"compact array of shape \(\)"):
        session.run_loop(case.call([x, out]))
