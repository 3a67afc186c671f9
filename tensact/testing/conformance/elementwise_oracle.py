"""What each elementwise and analytic op must give, worked out by NumPy in higher precision.

Which ops exist, and how many operands each takes, comes from their definitions. All else comes from
the NumPy function that has the op's name, so a wrong rule or ufunc in a definition is caught. An op
needs an entry here only where NumPy has no such function, or where the op departs from it. The
ops in exact_oracle.py take only their dtypes from NumPy.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensact.tensors import ops
from tensact.tensors.dtypes import DType
from tensact.testing.conformance.exact_oracle import EXACT
from tensact.testing.conformance.expected import Expected
from tensact.testing.conformance.samples import BFLOAT16, BOOL, COMPLEXES, FLOATS, epsilon, tiny

ARITY = {
    name: op.arity
    for name, op in ops.OPS.items()
    if op.kind is ops.Kind.ELEMENTWISE and not op.attributes
} | {"clip": 3}  # Its bounds are operands too, though they may come by keyword.

# These may give either zero where both are on offer.
_PICKING = {"maximum", "minimum", "clip"}
# NumPy takes complex operands for these, but the ops refuse them.
_REAL_ONLY = {"erf", *_PICKING, "less", "less_equal", "greater", "greater_equal"}
_REAL_ONLY |= {"logical_and", "logical_or", "logical_xor", "logical_not"}
_EXACT_FOR_COMPLEX = {"negative", "conj", "real", "imag", "where", "equal", "not_equal"}
# NumPy lacks these two, whose dtypes are those of `sqrt`, and gives int8 for a bool's conjugate.
_TYPED_LIKE = {"rsqrt": "sqrt", "erf": "sqrt", "conj": "copy"}


def _numpy_dtype(name: str, dtype: DType) -> DType:
    """The dtype of NumPy's result for operands of `dtype`. A TypeError if it refuses them."""
    function = getattr(np, _TYPED_LIKE.get(name, name))
    one = np.ones(1, np.float16 if dtype == BFLOAT16 else dtype)
    result: DType = function(*[one] * ARITY[name]).dtype
    return result


def is_defined(name: str, dtype: DType) -> bool:
    try:
        _numpy_dtype(name, dtype)
    except TypeError:
        return False
    return not (dtype in COMPLEXES and name in _REAL_ONLY)


def is_analytic(name: str) -> bool:
    """Whether integers give the smallest float that holds them, as they do for `exp`."""
    return bool(_numpy_dtype(name, np.dtype(np.int8)) == np.float16)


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
    **EXACT,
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
    if dtype.kind in "biu" and is_defined(name, dtype) and _numpy_dtype(name, dtype) != BOOL:
        dtype = _numpy_dtype(name, dtype)
        if is_analytic(name) and len(kinds) > 1:  # Integers then do not promote each other first.
            dtype = getattr(np, name)(*kinds).dtype
    return BFLOAT16 if dtype == np.float16 and any(is_brain) else dtype


def expected(name: str, *operands: Any) -> Expected:
    """What the op gives for these arrays and numbers."""
    dtype = operand_dtype(name, operands)
    arrays = [np.asarray(x).astype(dtype) for x in operands]
    is_complex = dtype in COMPLEXES
    is_rounded = name == "pow" or (is_analytic(name) and name != "sqrt")
    is_loose = name not in _EXACT_FOR_COMPLEX if is_complex else is_rounded and dtype in FLOATS
    is_loose = is_loose and name not in EXACT
    if is_loose:
        arrays = [x.astype(dtype if is_complex else np.float64) for x in arrays]
        arrays = [x.astype(np.clongdouble if is_complex else np.longdouble) for x in arrays]
    elif dtype in FLOATS[:2]:
        arrays = [x.astype(np.float32) for x in arrays]
    exact = np.asarray((_FUNCTIONS.get(name) or getattr(np, name))(*arrays))
    if exact.dtype == BOOL:
        dtype = BOOL
    elif is_complex and exact.dtype.kind == "f":
        dtype = np.finfo(dtype).dtype
    rounded = exact.astype(np.float32) if dtype in FLOATS[:2] else exact
    if not is_loose:
        return Expected(rounded.astype(dtype), signed_zeros=name not in _PICKING)
    # Two back ends that are each within 4 epsilons are within 8 of one another.
    epsilons = 8 if dtype in COMPLEXES else 1 if dtype.itemsize == 2 else 4
    bound = epsilons * epsilon(dtype) * np.abs(exact) + tiny(dtype)
    return Expected(rounded.astype(dtype), exact, bound)
