"""What each elementwise and analytic op must give, worked out by NumPy in higher precision."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensact.tensors.dtypes import DType
from tensact.testing.conformance.expected import Expected
from tensact.testing.conformance.samples import BFLOAT16, BOOL, COMPLEXES, FLOATS, epsilon, tiny

ARITHMETIC_OPS = ["add", "subtract", "multiply", "divide"]
COMPARISONS = ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]
LOGICAL = ["logical_and", "logical_or", "logical_xor", "logical_not"]
ANALYTIC = ["exp", "log", "sin", "cos", "tanh", "sqrt", "rsqrt", "expm1", "log1p", "erf"]
# These may give either zero where both are on offer.
PICKING = ["maximum", "minimum", "clip"]
UNARY = ["negative", "conj", "real", "imag", "abs", "sign", "logical_not", *ANALYTIC]
BINARY = [*ARITHMETIC_OPS, "floor_divide", "remainder", "pow", "atan2", *PICKING[:2]]
BINARY += COMPARISONS + LOGICAL[:3]
ARITY = {**dict.fromkeys(UNARY, 1), **dict.fromkeys(BINARY, 2), "where": 3, "clip": 3}

_REAL_ONLY = {"floor_divide", "remainder", "erf", "atan2", *PICKING, *COMPARISONS[2:], *LOGICAL}
_NOT_FOR_BOOL = {"subtract", "negative", "sign"}
_ROUNDED = {*ANALYTIC, "pow", "atan2"} - {"sqrt"}
_EXACT_FOR_COMPLEX = {"negative", "conj", "real", "imag", "where", "equal", "not_equal"}


def is_defined(name: str, dtype: DType) -> bool:
    return name not in (
        _REAL_ONLY if dtype in COMPLEXES else _NOT_FOR_BOOL if dtype == BOOL else ()
    )


def erf(x: Any) -> Any:
    """A series of positive terms, which shares nothing with any back end."""
    x = np.clip(x, -7, 7)
    term = total = x
    for n in range(1, 200):
        term = term * 2 * x * x / (2 * n + 1)
        total = total + term
    return total * np.exp(-x * x) / np.sqrt(np.arctan(np.longdouble(1)))


def _log1p(x: Any) -> Any:
    if x.dtype.kind != "c":
        return np.log1p(x)
    series = -sum((-x) ** k / k for k in range(12, 0, -1))
    return np.where(np.abs(x) < 0.01, series, np.log1p(x))


def _pow(x: Any, y: Any) -> Any:
    if x.dtype.kind in "fc":
        return np.power(x, y)
    low, modulus = np.iinfo(x.dtype).min, 256**x.itemsize

    def whole(base: int, exponent: int) -> int:
        if exponent < 0:
            return {1: 1, -1: -1 if exponent % 2 else 1}.get(base, 0)
        return int((pow(base, exponent, modulus) - low) % modulus + low)

    return np.array(np.frompyfunc(whole, 2, 1)(x.astype(object), y.astype(object)), x.dtype)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": erf,
    "log1p": _log1p,
    "pow": _pow,
    "clip": lambda x, low, high: np.minimum(np.maximum(x, low), high),
}


def operand_dtype(name: str, operands: Sequence[Any]) -> DType:
    """What NumPy converts the operands to. bfloat16 stands where float16 does."""
    values = operands[1:] if name == "where" else operands
    is_brain = [getattr(x, "dtype", None) == BFLOAT16 for x in values]
    kinds = [np.float16 if brain else x for x, brain in zip(values, is_brain, strict=True)]
    dtype = np.result_type(*kinds)
    if dtype.kind in "biu" and name in (*_ROUNDED, "sqrt", "divide", "floor_divide", "remainder"):
        numpys = getattr(np, "sqrt" if name in ANALYTIC else name)
        dtype = numpys(*[np.ones(1, dtype)] * ARITY[name]).dtype
    return BFLOAT16 if dtype == np.float16 and any(is_brain) else dtype


def expected(name: str, *operands: Any) -> Expected:
    """What the op gives for these arrays and numbers."""
    dtype = operand_dtype(name, operands)
    arrays = [np.asarray(x).astype(dtype) for x in operands]
    is_complex = dtype in COMPLEXES
    is_loose = name not in _EXACT_FOR_COMPLEX if is_complex else name in _ROUNDED
    is_loose = is_loose and (is_complex or dtype in FLOATS)
    if is_loose:
        arrays = [x.astype(dtype if is_complex else np.float64) for x in arrays]
        arrays = [x.astype(np.clongdouble if is_complex else np.longdouble) for x in arrays]
    elif dtype in FLOATS[:2]:
        arrays = [x.astype(np.float32) for x in arrays]
    exact = np.asarray((_FUNCTIONS.get(name) or getattr(np, name))(*arrays))
    if is_complex and name in ("real", "imag", "abs"):
        dtype = np.finfo(dtype).dtype
    if name in COMPARISONS + LOGICAL:
        dtype = BOOL
    rounded = exact.astype(np.float32) if dtype in FLOATS[:2] else exact
    if not is_loose:
        return Expected(rounded.astype(dtype), signed_zeros=name not in PICKING)
    # Two back ends that are each within 4 epsilons are within 8 of one another.
    epsilons = 8 if dtype in COMPLEXES else 1 if dtype.itemsize == 2 else 4
    bound = epsilons * epsilon(dtype) * np.abs(exact) + tiny(dtype)
    return Expected(rounded.astype(dtype), exact, bound)
