"""The CPU's generated loops against NumPy, and the cache that holds them."""

import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import loop_cases as cases
import numpy as np
import pytest
from loop_samples import Case, randoms

from tensact.backends.cpu import slabs
from tensact.backends.cpu.backend import CpuBackend
from tensact.backends.cpu.generator import code_cache, generated, loop_code, loop_rules, loop_walk
from tensact.backends.loops.expression import Index, Lookup
from tensact.backends.system import threads
from tensact.tensors import dtypes, ops
from tensact.tensors.dtypes import BOOL, COMPLEX64, FLOAT32, FLOAT64, INT64
from tensact.tensors.errors import InvalidArgument, Unsupported

# Enough for three threads, and cut unevenly.
LARGE = (1013, 1709)


@pytest.fixture
def session():
    with CpuBackend(threads=3).scope() as session:
        yield session


@pytest.fixture
def compiled(monkeypatch):
    """The forms that are compiled, starting from an empty cache."""
    forms, write = [], loop_code.write_loop
    monkeypatch.setattr(code_cache, "compiled", {})
    monkeypatch.setattr(loop_code, "write_loop", lambda form: forms.append(form) or write(form))
    return forms


def scaled(x, factor, op=ops.MULTIPLY):
    case = Case(x.shape)
    return case, case.store(case.apply(op, case.load(x), case.scalar(factor, x.dtype)))


@pytest.mark.parametrize("dtype", cases.ARITHMETIC, ids=str)
def test_ops(session, dtype):
    cases.check_ops(session, dtype)


@pytest.mark.parametrize("dtype", cases.ALL, ids=str)
def test_casts(session, dtype):
    cases.check_casts(session, dtype)


def test_scalars(session):
    cases.check_scalars(session)
    for dtype in cases.FLOATS:
        cases.check_scalar_powers(session, dtype)


def test_layouts(session):
    for shape in [(3, 5, 41), (37, 2, 3), (3, 2, 601), (1, 1, 1), (2, 0, 4), (11, 301, 163)]:
        cases.check_layouts(session, FLOAT32, shape)
    for dtype in (BOOL, COMPLEX64):
        cases.check_layouts(session, dtype, (3, 5, 41))


def test_a_rank_0_loop(session):
    case, got = scaled(np.array(3.0), 2.5)
    case.run(session)
    assert got == 7.5


@pytest.mark.parametrize("shape", [(9, 45), LARGE])
def test_shared_memory_lookups_and_checks(session, shape):
    cases.check_stencil_and_swap(session, shape)
    cases.check_lookups_and_checks(session, shape)


def test_reductions(session):
    for op, dtype in cases.REDUCTIONS:
        cases.check_reduction(session, op, dtype, (3, 4, 37), (0, 1, 2))
        if op is not ops.NORM_SQUARED:
            cases.check_reduction(session, op, dtype, (3, 4, 37), (2,))
    for shape in [(3, 4, 37), (1, 4, 37), (3, 1, 1)]:
        cases.check_reduction(session, ops.MEAN, FLOAT32, shape, (1, 2))


def test_reductions_over_threads(session):
    for op, dtype in cases.REDUCTIONS:
        if dtype.itemsize >= 4:
            cases.check_reduction(session, op, dtype, LARGE, (0, 1))
    cases.check_reduction(session, ops.MEAN, FLOAT32, LARGE, (1,))


def test_reductions_of_crossing_and_broadcast_arrays(session):
    x, y = randoms(INT64, (3, 270, 300)), randoms(INT64, (3, 300, 270), 1).swapaxes(1, 2)
    column = randoms(INT64, (270, 1), 2)
    for axes in [(0, 1, 2), (1, 2), (2,)]:
        case = Case(x.shape)
        value = case.apply(ops.ADD, case.load(x), case.load(y))
        stored = case.store(value)
        got = case.reduce(ops.SUM, case.apply(ops.ADD, value, case.load(column)), axes, INT64)
        case.run(session)
        np.testing.assert_array_equal(stored, x + y)
        np.testing.assert_array_equal(got, (x + y + column).sum(axes))


def test_random_walks(session, monkeypatch):
    monkeypatch.setattr(threads, "_MIN_ELEMENTS_A_THREAD", 2)
    monkeypatch.setattr(slabs, "_SPLIT_FROM_BYTES", 0)
    monkeypatch.setattr(loop_walk, "_TILE", 8)
    monkeypatch.setattr(generated, "launch_of", generated.Launch)
    rng = np.random.default_rng(0)

    def view(shape):
        order, steps = rng.permutation(len(shape)), rng.choice([1, 1, 1, -1, 2], len(shape))
        whole = rng.integers(-99, 99, (shape * abs(steps))[order]).transpose(np.argsort(order))
        return whole[tuple(slice(None, None, step) for step in steps)]

    for _ in range(80):
        shape = tuple(rng.choice([1, 2, 3, 9, 20], rng.integers(1, 5)).tolist())
        x, y = view(shape), view([n if rng.random() < 0.6 else 1 for n in shape])
        axis, kept = (int(n) for n in rng.integers(len(shape), size=2))
        expected, axes = x * y + np.indices(shape)[axis], tuple(range(kept, len(shape)))
        case = Case(shape)
        product = case.apply(ops.MULTIPLY, case.load(x), case.load(y))
        value = case.apply(ops.ADD, product, case.step(Index(axis, INT64)))
        case.store(value, x)
        total = case.reduce(ops.SUM, value, axes, INT64) if rng.random() < 0.6 else None
        case.run(session)
        np.testing.assert_array_equal(x, expected)
        if total is not None:
            np.testing.assert_array_equal(total, expected.sum(axes))


def test_a_product_keeps_its_terms_in_order(session):
    x = np.tile([2.0**600, 2.0**-600], 1000)
    case = Case(x.shape)
    got = case.reduce(ops.PROD, case.load(x), (0,), FLOAT64)
    case.run(session)
    assert got == 1


def test_a_large_loop_has_one_call_a_thread_and_no_temporary(session, monkeypatch):
    case, got = scaled(x := randoms(FLOAT32, LARGE), 3.0)
    session.run_loop(case.call())
    code, callers = next(reversed(code_cache.compiled.values())), set()
    function, meeting = code.function, threading.Barrier(3, timeout=30)

    def watched(words):
        callers.add(threading.get_ident())
        meeting.wait()
        return function(words)

    monkeypatch.setattr(code, "function", watched)
    got[...] = 0
    tracemalloc.start()
    try:
        session.run_loop(case.call())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(callers) == 3
    assert peak < x.nbytes // 16
    np.testing.assert_array_equal(got, x * 3)


def test_new_sizes_and_scalars_compile_nothing(session, compiled):
    assert not session.has_compiled(scaled(np.ones(5), 2.0, ops.POW)[0].call())
    assert not compiled
    for shape, exponent in [((5,), 2.0), ((1,), 3.0), ((40, 50), 0.25), ((), -1.0)]:
        case, got = scaled(np.full(shape, 16.0), exponent, ops.POW)
        session.run_loop(case.call())
        assert session.has_compiled(case.call())
        assert (got == 16**exponent).all()
    assert len(compiled) == 1


def test_the_least_recently_used_loop_is_freed(session, compiled, monkeypatch):
    monkeypatch.setattr(code_cache, "MAX_COMPILED_LOOPS", 2)
    a, b, c = (scaled(np.ones(3), 2.0, op)[0].call() for op in (ops.ADD, ops.DIVIDE, ops.MAXIMUM))
    for call in (a, b, a):
        session.run_loop(call)
    engine = weakref.ref(code_cache.compiled[compiled[1]]._engine)
    session.run_loop(c)
    assert [session.has_compiled(call) for call in (a, b, c)] == [True, False, True]
    assert engine() is None


def test_sessions_compile_a_loop_once(compiled):
    meeting = threading.Barrier(4, timeout=30)

    def run(factor):
        case, got = scaled(np.ones(100), factor)
        with CpuBackend(threads=1).scope() as session:
            meeting.wait()
            case.run(session)
        return got.sum()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, [1.0, 2.0, 3.0, 4.0], timeout=60)) == [100, 200, 300, 400]
    assert len(compiled) == 1


def test_what_is_declined_writes_nothing(session):
    def case_with(shape, dtype, extend):
        case = Case(shape)
        load = case.load(np.ones(shape, dtype))
        extend(case, load)
        return case, case.store(load)

    def long_chain(case, x):
        for _ in range(loop_rules.MAX_STEPS):
            x = case.apply(ops.NEGATIVE, x)

    declined = {
        "complex tanh": case_with((4,), COMPLEX64, lambda case, x: case.apply(ops.TANH, x)),
        "last": case_with((4, 3), FLOAT32, lambda case, x: case.reduce(ops.SUM, x, (0,), FLOAT32)),
        "argmax": case_with((4,), INT64, lambda case, x: case.reduce(ops.ARGMAX, x, (0,), INT64)),
        "no terms": case_with((4, 0), INT64, lambda case, x: case.reduce(ops.SUM, x, (1,), INT64)),
        "steps": case_with((4,), FLOAT32, long_chain),
    }
    for reason, (case, out) in declined.items():
        assert not session.has_compiled(case.call())
        with pytest.raises(Unsupported, match=reason):
            session.run_loop(case.call())
        assert not out.any()


def test_arrays_that_do_not_fit_are_refused(session):
    case, out = scaled(x := np.ones(8), 2.0)
    frozen = np.broadcast_to(np.zeros(8), (8,))
    misfits = {
        "that broadcasts to": [x[:4], out],
        "is float32 .* not float64": [x.astype(dtypes.FLOAT32), out],
        r"\(4,\), not float64 of shape \(8,\)": [x, out[:4]],
        "no broadcast axis": [x, np.lib.stride_tricks.as_strided(out, (8,), (0,))],
        "read-only": [x, frozen],
    }
    for reason, arrays in misfits.items():
        with pytest.raises(InvalidArgument, match=reason):
            session.run_loop(case.call(arrays))
    case.store(case.step(Lookup(case.slot(np.ones(8)[::-1]), case.step(Index(0, INT64)), FLOAT64)))
    with pytest.raises(InvalidArgument, match="compact table"):
        session.run_loop(case.call())
    assert not out.any()
