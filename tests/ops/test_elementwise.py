"""Every elementwise and analytic op, by dtype and layout, on every back end."""

import itertools

import numpy as np
import pytest
from op_samples import assert_result, assert_same, is_double, refused

import tensact as ta
from tensact.tensors import ops
from tensact.testing.conformance.elementwise_oracle import (
    ARITY,
    expected,
    is_analytic,
    is_defined,
    operand_dtype,
)
from tensact.testing.conformance.elementwise_trials import edge_operands, every_combination, samples
from tensact.testing.conformance.samples import (
    ARITHMETIC,
    BFLOAT16,
    BOOL,
    COMPLEXES,
    E4M3,
    E5M2,
    FLOATS,
    INTEGERS,
    sample,
)

ANALYTIC = list(filter(is_analytic, ARITY))
BINARY = [name for name, arity in ARITY.items() if arity == 2]
COMPARISONS = ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]
LOGICAL = ["logical_and", "logical_or", "logical_xor", "logical_not"]
TESTS = ["isnan", "isinf", "isfinite", "signbit"]
BITWISE = [name for name in ARITY if name.startswith("bitwise")]
FLOAT32 = np.dtype("float32")
# Each gives a view of shape (3, 4), of an array or a tensor of shape (6, 8).
LAYOUTS = [
    lambda m: m.reshape((12, 4))[2:5],
    lambda m: m[::2, 1::2],
    lambda m: m[4:1:-1, 7:3:-1],
    lambda m: m[:4, :3].T,
]
# On the double, every op runs in float32, and here where its code differs by dtype.
MORE_ON_THE_DOUBLE = {
    "int8": ["floor_divide", "remainder", "pow", "abs", "multiply", *BITWISE, "floor", "isinf"],
    "uint64": ["less", "remainder", *BITWISE[-2:]],
    "int64": ["floor_divide", "sign", *BITWISE[-2:]],
    "bool": ["add", "logical_xor", "bitwise_invert"],
    "float16": ["add", "maximum", "signbit", "copysign"],
    "bfloat16": ["divide", "exp"],
    "float64": ["floor_divide", "pow", "erf", "rint", "isinf", "signbit", "copysign"],
    "complex64": ["multiply", "divide", "abs", "sign", "sqrt", "exp", "log", "tanh", "pow"],
    "complex128": ["conj", "imag", "sin", "cos", "expm1", "log1p", "equal", "rint", "isfinite"],
}


@pytest.fixture
def placement():
    """Placement does not choose kernels: test_ops_in_workers.py covers the others."""
    return "thread"


@pytest.fixture
def cases(request):
    """Pairs of an op and a dtype that it takes."""
    if is_double(request):
        more = [(name, np.dtype(d)) for d, names in MORE_ON_THE_DOUBLE.items() for name in names]
        return [(name, FLOAT32) for name in ARITY if name not in BITWISE] + more
    return [(name, dtype) for name in ARITY for dtype in ARITHMETIC if is_defined(name, dtype)]


def check(s, name, *operands):
    """Runs the op with each array as a tensor."""
    given = [s.tensor(x) if isinstance(x, np.ndarray) else x for x in operands]
    assert_result(getattr(s, name)(*given), name, *operands)


def test_the_suite_knows_every_op_of_these_families():
    table = {name for name, op in ops.OPS.items() if op.kind is ops.Kind.ELEMENTWISE}
    assert table - {"astype"} == set(ARITY)


def test_ordinary_values(s, cases):
    for name, dtype in cases:
        check(s, name, *samples(name, dtype, (5, 7)))


def test_every_combination_of_edge_values(s, cases):
    for name, dtype in cases:
        if dtype not in COMPLEXES:
            check(s, name, *edge_operands(name, dtype))


def test_views_as_operands_and_as_out(s, cases):
    for turn, (name, dtype) in enumerate(cases):
        views = [LAYOUTS[(turn + at) % len(LAYOUTS)] for at in range(4)]
        arrays = samples(name, dtype, (6, 8))
        given = [view(s.tensor(a)) for view, a in zip(views, arrays, strict=False)]
        arrays = [view(a) for view, a in zip(views, arrays, strict=False)]
        result = getattr(s, name)(*given)
        assert_result(result, name, *arrays)
        whole, untouched = s.tensor(np.ones((6, 8), result.dtype)), np.ones((6, 8), bool)
        out = views[3](whole)
        assert getattr(s, name)(*given, out=out) is out
        assert_result(out, name, *arrays)
        views[3](untouched)[...] = False
        assert (whole.get()[untouched] == 1).all(), (name, dtype)


def test_broadcasting_rank_zero_and_empty(s, cases):
    shapes = [[()], [(0, 3), (1,)], [(2, 1), (3,), ()], [(), (2, 0)], [(1,), (2, 2), (2,)]]
    for name, dtype in cases:
        if dtype in (FLOAT32, BFLOAT16, "int8", "complex64"):
            for some in shapes:
                arrays = samples(name, dtype, *some)
                check(s, name, *arrays)
                out = s.tensor(np.zeros_like(expected(name, *arrays).values))
                assert_result(getattr(s, name)(*map(s.tensor, arrays), out=out), name, *arrays)


def test_out_may_be_any_operand(s, cases):
    for name, dtype in cases:
        arrays = samples(name, dtype, (9,))
        result = expected(name, *arrays).values.dtype
        for at in [at for at, a in enumerate(arrays) if a.dtype == result]:
            given = [s.tensor(a) for a in arrays]
            assert_result(getattr(s, name)(*given, out=given[at]), name, *arrays)


def test_out_may_overlap_an_operand_in_any_way(s, request):
    keys = [np.s_[:40], np.s_[1:41], np.s_[:80:2], np.s_[3:83:2], np.s_[45:5:-1], np.s_[79::-2]]
    names = ["negative", "add", "abs", "exp", "rsqrt", "conj", "maximum", "pow", "clip"]
    for name, dtype in itertools.product(names, [FLOAT32] if is_double(request) else FLOATS[1:]):
        a = np.abs(sample(100, dtype))
        for written, read in itertools.product(keys, repeat=2):
            x, used = s.tensor(a), [read, written, read][: ARITY[name]]
            out = getattr(s, name)(*[x[key] for key in used], out=x[written])
            assert_result(out, name, *[a[key] for key in used])


def test_scalars_in_any_place(s, request):
    scalars = [True, 3, 0.1, 2 - 1j, np.int16(-3), np.float32(0.1), np.float64(0.1)]
    names, dtypes = [*BINARY, "clip", "where"], [BOOL, INTEGERS[0], INTEGERS[6], *FLOATS[1:3]]
    if is_double(request):
        scalars, names, dtypes = [3, np.float32(0.1)], ["subtract", "less", "where"], [FLOAT32]
    for name, dtype, scalar in itertools.product(names, dtypes, scalars):
        for at in range(name == "where", ARITY[name]):
            operands = samples(name, dtype, (4,))
            if dtype in INTEGERS:  # A large complex exponent magnifies every rounding.
                operands = [x if x.dtype == BOOL else x % 3 for x in operands]
            operands[at] = scalar
            if is_defined(name, operand_dtype(name, operands)):
                check(s, name, *operands)


def test_scalars_alone(s, request):
    for name in ["add", "exp"] if is_double(request) else set(ARITY) - {"where"}:
        check(s, name, *[5 if name in BITWISE else 2.5, 2, 3][: ARITY[name]])


def test_mixed_dtypes_promote_as_in_numpy(s, request):
    pairs = list(itertools.permutations(ARITHMETIC, 2))
    names = ["add", "divide", "remainder", "maximum", "less", "equal", "logical_and", "where"]
    if is_double(request):
        pairs, names = [(INTEGERS[0], FLOAT32)], ["less", "where", "add"]
    for (left, right), name in itertools.product(pairs, names):
        operands = [sample(4, BOOL), sample(4, left), sample(4, right, 1)][-ARITY[name] :]
        dtype = operand_dtype(name, operands)
        if {left, right} == {BFLOAT16, FLOATS[0]} or not is_defined(name, dtype):
            continue
        if name in COMPARISONS and left in INTEGERS and right in INTEGERS and dtype in FLOATS:
            with refused(ta.DTypeMismatch, name, left, right):
                check(s, name, *operands)
        else:
            check(s, name, *operands)


def test_a_half_as_the_exponent_is_no_square_root(s):
    base = np.array([-np.inf, -0.0, 4, -4], FLOAT32)
    roots = np.array([np.inf, 0, 2, np.nan], FLOAT32)
    assert_same(s.pow(s.tensor(base), 0.5), roots)
    assert_same(s.pow(s.tensor(base), s.tensor(FLOAT32.type([[0.5]] * 2))), np.stack([roots] * 2))


def test_integer_edges_by_hand(s):
    x = s.tensor([-128, -7, -1, 0, 1, 7], "int8")
    for name, other, values in [
        ("floor_divide", 0, [0, 0, 0, 0, 0, 0]),
        ("floor_divide", -1, [-128, 7, 1, 0, -1, -7]),
        ("remainder", 0, [0, 0, 0, 0, 0, 0]),
        ("remainder", -3, [-2, -1, -1, 0, -2, -2]),
        ("pow", -3, [0, 0, -1, 0, 1, 0]),
        ("pow", -128, [0, 0, 1, 0, 1, 0]),
        ("pow", 3, [0, -87, -1, 0, 1, 87]),
    ]:
        result = getattr(s, name)(x, s.tensor([other] * 6, "int8"))
        assert_same(result, np.array(values, np.int8), (name, other))


def test_comparing_with_an_integer_that_the_dtype_cannot_hold(s, request):
    a = np.array([0, 1, 2**64 - 1], np.uint64)
    for name in COMPARISONS[2:3] if is_double(request) else COMPARISONS:
        for number in (-1, 2**64, 2**64 - 2, 10**400):
            compare = getattr(np, name)
            assert_same(getattr(s, name)(s.tensor(a), number), compare(a, number), (name, number))


def test_clip_with_missing_or_crossed_bounds(s):
    a = np.array([-2, 0.5, 2, np.nan], FLOAT32)
    for low, high in [(None, None), (0, None), (None, 1), (1, 0)]:
        assert_same(s.clip(s.tensor(a), low, high), np.clip(a, low, high), (low, high))


def test_complex_functions_keep_to_their_side_of_a_branch_cut(s, cases):
    values = np.array([complex(x, y) for x in (-4, -1.5, -0.25) for y in (0.0, -0.0)])
    for name, dtype in cases:
        if dtype in COMPLEXES and name in ("sqrt", "rsqrt", "log", "log1p", "pow"):
            operands = [values.astype(dtype), np.full(6, 0.25, dtype)]
            check(s, name, *operands[: ARITY[name]])


def test_complex_functions_near_zero_and_at_extremes(s, cases):
    tiny = [0, 1e-30, 1e-9 + 1e-9j, -1e-5 + 3e-7j, 1e-12j]
    huge = [1000, -1000 + 1j, 1000 + 2j, 1000j, 2 - 1000j, 1e30 - 1e30j]
    for name, dtype in cases:
        if dtype in COMPLEXES and name in {*ANALYTIC, "abs", "sign"}:
            check(s, name, np.array(tiny + huge * (name != "expm1"), dtype))


def test_complex_infinities_and_nan_follow_c99(s, cases):
    parts = [0.0, 2.0, -1.0, np.inf, -np.inf, np.nan]
    values = np.array([complex(x, y) for x in parts for y in parts])
    for name, dtype in cases:
        if dtype in COMPLEXES and name in (
            "abs",
            "sqrt",
            "log",
            "conj",
            "negative",
            "rint",
            *TESTS,
        ):
            check(s, name, values.astype(dtype))
        elif dtype in COMPLEXES and ARITY[name] < 3:
            # C99 leaves signs open here, and libraries differ between infinity and NaN.
            operands = every_combination(name, values.astype(dtype))
            result = getattr(s, name)(*map(s.tensor, operands)).get()
            wanted = expected(name, *operands).values
            settled = np.logical_and.reduce([np.isfinite(x) for x in operands])
            settled |= name in ("exp", "sin", "cos", "tanh", "sign", "add", "equal")
            assert np.array_equal(np.isfinite(result)[settled], np.isfinite(wanted)[settled]), name


def test_dtypes_without_the_op_are_refused(s):
    for name, dtype in itertools.product(ARITY, [BOOL, FLOAT32, *COMPLEXES, E4M3, E5M2]):
        if dtype in (E4M3, E5M2) or not is_defined(name, dtype):
            with refused(ta.Unsupported, name, dtype):
                getattr(s, name)(*map(s.tensor, samples(name, dtype, (2,))))


def test_wrong_shapes_and_outs_are_refused_and_change_nothing(s):
    for name in ARITY:
        dtype = np.dtype(np.int32) if name in BITWISE else FLOAT32
        given = [s.tensor(a) for a in samples(name, dtype, (2,))]
        dtype = BOOL if name in COMPARISONS + LOGICAL + TESTS else dtype
        for error, out in [
            (ta.ShapeMismatch, np.ones(3, dtype)),
            (ta.DTypeMismatch, np.ones(2, np.int8)),
        ]:
            with refused(error, name, "out"):
                getattr(s, name)(*given, out=(tensor := s.tensor(out)))
            assert_same(tensor, out)
        if len(given) > 1:
            with refused(ta.ShapeMismatch, name, (2,), (3,)):
                getattr(s, name)(*given[:-1], np.ones(3))
        with refused(ta.ValidationError, name):
            getattr(s, name)(*given[:-1], "one")
    with refused(ta.DTypeMismatch, "where", "bool", "float64"):
        s.where(s.tensor([1.0]), 1, 2)


def test_a_python_bool_promotes_as_a_bool(s):
    flags = np.array([True, False])
    np.testing.assert_array_equal((s.tensor(flags) // True).get(), flags // True, strict=True)
    np.testing.assert_array_equal(s.sqrt(True).get(), np.sqrt(True), strict=True)
