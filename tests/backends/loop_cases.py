"""Loops with their NumPy results, for any back end's `run_loop`.

Each `check_*` takes a BackendSession, and packs many ops into a loop, since each loop is compiled.
"""

import math

import numpy as np
from loop_samples import Case, assert_same, edges, pairs, randoms

from tensact.backends.loops.expression import Index, Lookup
from tensact.tensors import dtypes, ops
from tensact.tensors.conversion import convert
from tensact.tensors.dtypes import BOOL, FLOAT32, FLOAT64, INT64, KINDS, NAMES

ALL = [dtypes.by_name(name) for name in dtypes.ALL_NAMES]
ARITHMETIC = [dtype for dtype in ALL if NAMES[dtype] not in dtypes.FLOAT8S]
FLOATS = [dtype for dtype in ARITHMETIC if KINDS[dtype] == "f"]


def _integer_pow(x, y):
    def power(base, exponent):
        if exponent < 0 and abs(base) != 1:
            return 0
        return pow(base, abs(exponent), 2**64)

    return np.array(list(map(power, x.tolist(), y.tolist())), np.uint64).astype(x.dtype)


def _in_double(function):
    return lambda *arrays: function(*(x.astype(float) for x in arrays)).astype(arrays[0].dtype)


# op: (the kinds that it takes, its operands, NumPy's function, the epsilons allowed to a real)
ORACLES = {
    **{op: ("biufc", 2, getattr(np, op.name), 0) for op in (ops.ADD, ops.MULTIPLY)},
    **{op: ("biufc", 2, getattr(np, op.name), 0) for op in (ops.EQUAL, ops.NOT_EQUAL)},
    **{op: ("biufc", 1, getattr(np, op.name), 0) for op in (ops.REAL, ops.IMAG, ops.ABS)},
    **{op: ("iuf", 2, getattr(np, op.name), 0) for op in (ops.FLOOR_DIVIDE, ops.REMAINDER)},
    **{
        ops.OPS[name]: ("biuf", 2, getattr(np, name), 0)
        for name in ("maximum", "minimum", "less", "less_equal", "greater", "greater_equal")
    },
    **{
        ops.OPS[name]: ("b", 2, getattr(np, name), 0)
        for name in ("logical_and", "logical_or", "logical_xor")
    },
    **{
        ops.OPS[name]: ("f", 1, _in_double(getattr(np, name)), 8)
        for name in ("exp", "expm1", "log", "log1p", "sin", "cos", "tanh")
    },
    **{
        ops.OPS[name]: (kinds, ops.OPS[name].arity, getattr(np, name), 0)
        for kinds, names in {
            "biu": "bitwise_and bitwise_or bitwise_xor bitwise_invert",
            "iu": "bitwise_left_shift bitwise_right_shift",
            "biuf": "floor ceil trunc",
            "biufc": "isnan isinf isfinite",
            "fc": "rint",
            "f": "signbit copysign",
        }.items()
        for name in names.split()
    },
    ops.LOGICAL_NOT: ("b", 1, np.logical_not, 0),
    ops.SUBTRACT: ("iufc", 2, np.subtract, 0),
    ops.NEGATIVE: ("iufc", 1, np.negative, 0),
    ops.DIVIDE: ("fc", 2, np.divide, 0),
    ops.CONJ: ("biufc", 1, lambda x: np.conj(x).astype(x.dtype), 0),
    ops.SIGN: ("iuf", 1, np.sign, 0),
    ops.CLIP: ("biuf", 3, lambda x, low, high: np.minimum(np.maximum(x, low), high), 0),
    ops.SQRT: ("f", 1, np.sqrt, 0),
    ops.RSQRT: ("f", 1, lambda x: 1 / np.sqrt(x), 8),
    ops.ERF: ("f", 1, _in_double(np.vectorize(math.erf)), 8),
    ops.POW: (
        "iuf",
        2,
        lambda x, y: np.power(x, y) if x.dtype.kind == "f" else _integer_pow(x, y),
        8,
    ),
}


def _rounded(result, dtype):
    """A result that NumPy computed in the working dtype."""
    return result.astype(dtype) if result.dtype == dtypes.working_dtype(dtype) else result


@np.errstate(all="ignore")
def check_ops(session, dtype):
    x, y = pairs(dtype)
    inputs, case, results = (x, y, np.roll(x, 5).copy()), Case(x.shape), []
    loads = [case.load(array) for array in inputs]
    working = [array.astype(dtypes.working_dtype(dtype)) for array in inputs]
    for op, (kinds, arity, oracle, epsilons) in ORACLES.items():
        if KINDS[dtype] in kinds:
            expected = _rounded(oracle(*working[:arity]), dtype)
            got = case.store(case.apply(op, *loads[:arity], dtype=expected.dtype))
            exact_zeros = op not in (ops.MAXIMUM, ops.MINIMUM, ops.CLIP)
            results.append(
                (got, expected, op.name, 8 if x.dtype.kind == "c" else epsilons, exact_zeros)
            )
    mask = randoms(BOOL, x.shape)
    picked = case.store(case.apply(ops.WHERE, case.load(mask), *loads[:2]))
    results.append((picked, np.where(mask, x, y), "where"))
    if KINDS[dtype] != "c":  # Neither contracted nor kept wide between its steps.
        chain = case.apply(ops.ADD, case.apply(ops.MULTIPLY, *loads[:2]), loads[2])
        product = _rounded(working[0] * working[1], dtype).astype(working[0].dtype)
        results.append((case.store(chain), _rounded(product + working[2], dtype), "x * y + z"))
    assert case.run(session) is None
    for result in results:
        assert_same(*result)


def _cast_inputs(dtype):
    if dtype.itemsize <= 2 and dtype != BOOL:
        patterns = np.arange(256**dtype.itemsize + 3).astype(f"u{dtype.itemsize}")
        return patterns.view(dtype).copy()
    parts = [edges(dtype), randoms(dtype, (200,))]
    if (
        KINDS[dtype] == "f"
    ):  # Ties and near ties of every narrower float, and each integer's bounds.
        grid = np.arange(0, 2**32, 2**12 * 129, dtype=np.int64)
        bits = (grid[:, None] + [-1, 0, 1]).astype(np.uint32).ravel()
        bounds = np.outer(2.0 ** np.arange(65), [1, -1]).astype(dtype).ravel()
        parts += [bits.view(FLOAT32).astype(dtype), bounds, np.nextafter(bounds, 0), bounds - 1]
    return np.concatenate(parts)


@np.errstate(all="ignore")
def check_casts(session, dtype):
    x = _cast_inputs(dtype)
    case = Case(x.shape)
    load, targets = case.load(x), [to for to in ALL if KINDS[dtype] != "c" or KINDS[to] == "c"]
    results = [case.store(case.apply(ops.ASTYPE, load, dtype=to)) for to in targets]
    case.run(session)
    for got in results:
        assert_same(got, convert(x, got.dtype), f"{dtype} to {got.dtype}")


def check_scalars(session):
    case = Case((3,))
    stored = [(case.store(case.scalar(0, dtype)), edges(dtype)) for dtype in ALL]
    for turn in range(max(len(values) for _, values in stored)):
        case.scalars[:] = [values[turn % len(values)].item() for _, values in stored]
        case.run(session)
        for got, values in stored:
            assert_same(got, np.full(3, values[turn % len(values)]), f"a scalar {got.dtype}")


@np.errstate(all="ignore")
def check_scalar_powers(session, dtype):
    x = np.concatenate([randoms(dtype, (99,)), edges(dtype)])
    case = Case(x.shape)
    got = case.store(case.apply(ops.POW, case.load(x), case.scalar(0, dtype)))
    for exponent in [*range(-6, 11), 0.5, -0.5, 2.5, 100, np.inf, -np.inf, np.nan]:
        case.scalars[0] = exponent
        case.run(session)
        # With an array of exponents, NumPy takes no short cut that differs from C's pow.
        expected = np.power(x.astype(float), np.full(x.shape, float(exponent)))
        assert_same(got, convert(expected, dtype), f"x ** {exponent}", 8)


def _views(dtype, shape):
    """Arrays that broadcast to a shape of rank 3."""
    a, b, c = shape
    return {
        "compact": randoms(dtype, shape, 1),
        "transposed": randoms(dtype, (c, b, a), 2).T,
        "flipped": randoms(dtype, shape, 3)[::-1, :, ::-1],
        "stepped": randoms(dtype, (a, b + 1, 2 * c), 4)[:, 1:, ::2],
        "row": randoms(dtype, (c,), 5),
        "column": randoms(dtype, (b, 1), 6),
        "rank 0": randoms(dtype, (1,), 7).reshape(()),
    }


def check_layouts(session, dtype, shape):
    case, views = Case(shape), _views(dtype, shape)
    copies = {name: case.store(case.load(x)) for name, x in views.items()}
    targets = [_views(dtype, shape)[name] for name in ("transposed", "flipped", "stepped")]
    for target in targets:
        case.store(case.load(views["compact"]), target)
    indices = [case.store(case.step(Index(axis, INT64))) for axis in range(3)]
    case.run(session)
    for name, x in views.items():
        assert_same(copies[name], np.broadcast_to(x, shape), name)
    for target in targets:
        assert_same(target, views["compact"], "a strided store")
    np.testing.assert_array_equal(indices, np.indices(shape))


def check_stencil_and_swap(session, shape=(9, 45)):
    grid = randoms(FLOAT32, tuple(n + 2 for n in shape))
    a, b = randoms(FLOAT32, shape, 1), randoms(FLOAT32, shape, 2)
    expected = b + (grid[:-2, 1:-1] - grid[1:-1, 2:]), a.copy()
    case = Case(shape)
    old_a, old_b = case.load(a), case.load(b)
    slope = case.apply(ops.SUBTRACT, case.load(grid[:-2, 1:-1]), case.load(grid[1:-1, 2:]))
    case.store(case.apply(ops.ADD, old_b, slope), a)
    case.store(old_a, b)
    case.run(session)
    np.testing.assert_array_equal((a, b), expected)


def check_lookups_and_checks(session, shape=(5, 37)):
    table, positions = randoms(FLOAT64, (11,)), randoms(INT64, shape) % 11
    faults = [np.zeros(shape, bool), np.zeros(shape, bool), np.zeros((shape[0], 1), bool)]
    case = Case(shape)
    got = case.store(case.step(Lookup(case.slot(table), case.load(positions), FLOAT64)))
    case.checks = [case.load(fault) for fault in faults]
    assert case.run(session) is None
    np.testing.assert_array_equal(got, table[positions])
    for number, place in ((2, (0, 0)), (1, (-1, -1)), (0, (2, 3))):
        faults[number][place] = True
        assert case.run(session) == number


_REDUCTIONS = {
    ops.SUM: np.sum,
    ops.PROD: np.prod,
    ops.MEAN: np.mean,
    ops.MAX: np.max,
    ops.MIN: np.min,
    ops.SUM_SQUARES: lambda x, axes: np.sum((x * np.conj(x)).real, axes),
}
_REDUCTIONS[ops.NORM_SQUARED] = _REDUCTIONS[ops.SUM_SQUARES]
REDUCTIONS = [
    (ops.OPS[op], dtypes.by_name(name))
    for op, names in {
        "sum": "bool int8 uint64 float16 bfloat16 float32 float64 complex64",
        "prod": "bool int64 float32 complex128",
        "mean": "float16 float32 complex128",
        "sum_squares": "int64 bfloat16 complex64",
        "norm_squared": "float32 complex128",
        "max": "bool int8 uint64 float16 float32",
        "min": "bool int32 uint8 bfloat16 float64",
    }.items()
    for name in names.split()
]


@np.errstate(all="ignore")
def check_reduction(session, op, dtype, shape, axes):
    x, kind = randoms(dtype, shape), KINDS[dtype]
    if op is ops.PROD and kind != "b":
        x = x | 1 if kind in "iu" else (1 + x / (100 * math.isqrt(x.size))).astype(dtype)
    elif kind == "f":  # The true extreme is then on the far side of zero.
        x = -abs(x) if op is ops.MAX else abs(x)
    result = dtypes.real_dtype(dtype) if op in (ops.SUM_SQUARES, ops.NORM_SQUARED) else dtype
    case = Case(shape)
    got = case.reduce(op, case.load(x), axes, result, keepdims=len(axes) == 1)
    for spoiled in [None, 1, -1] if kind == "f" else [None]:
        terms = x.copy()
        if spoiled:
            x.flat[spoiled] = np.nan
        case.run(session)
        wide = x.astype({"f": float, "c": complex}.get(kind, dtype))
        expected = np.asarray(_REDUCTIONS[op](wide, axes)).astype(result).reshape(got.shape)
        epsilons = 0 if op in (ops.MAX, ops.MIN) else x.size // got.size
        if op is not ops.PROD and dtypes.real_dtype(dtype) != FLOAT64:  # Its total is wider.
            epsilons = min(epsilons, 4)
        assert_same(got, expected, f"{op.name} of {dtype} over {axes}", epsilons)
        x[...] = terms
