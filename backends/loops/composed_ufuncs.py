"""For traced values: the NumPy ufuncs that have no fusible op, written with those that do."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensact.tensors import dtypes
from tensact.tensors.dtypes import KINDS


def rounded_once(formula: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The formula in the dtype that `exp` gives, computed in float32 if that is a 16-bit float."""

    def function(x: Any) -> Any:
        dtype = np.exp(x).dtype
        return _as(formula(_as(x, dtypes.working_dtype(dtype))), dtype)

    return function


def _as(x: Any, dtype: dtypes.DType) -> Any:
    return x if x.dtype == dtype else x.astype(dtype)


def _with_sign_of(x: Any, magnitude: Any) -> Any:
    """`magnitude` with the sign of `x`. It must be zero where `x` is."""
    return np.where(x > 0, magnitude, np.where(x < 0, -magnitude, x))


def _cosh(x: Any) -> Any:
    """Computed from half the argument, because `exp` overflows before the result does."""
    if KINDS[x.dtype] == "c":
        return np.cos(x * 1j)
    root = np.exp(abs(x) * 0.5)
    return root * 0.5 * root + 0.5 / (root * root)


def _sinh(x: Any) -> Any:
    if KINDS[x.dtype] == "c":
        return np.sin(x * 1j) * -1j
    growth = np.expm1(abs(x) * 0.5)
    root = growth + 1
    doubled = growth * (1 + 1 / root) * ((root + 1 / root) * 0.5)  # 2 sinh(x/2) cosh(x/2)
    return np.where(abs(x) < 2.0**-30, x, _with_sign_of(x, doubled))


def _tan(x: Any) -> Any:
    if KINDS[x.dtype] == "c":  # Its sine and cosine overflow.
        return np.tanh(x * 1j) * -1j
    return np.sin(x) / np.cos(x)


COMPOSED: dict[str, Callable[..., Any]] = {
    "positive": lambda x: x,
    "square": lambda x: x**2,
    "reciprocal": lambda x: (1 / x).astype(x.dtype),
    "divmod": lambda x, y: (np.floor_divide(x, y), np.remainder(x, y)),
    "fmax": lambda x, y: np.where(np.greater_equal(x, y) | (y != y), x, y),
    "fmin": lambda x, y: np.where(np.less_equal(x, y) | (y != y), x, y),
    "fabs": rounded_once(abs),
    "exp2": rounded_once(lambda x: 2.0**x),
    "tan": rounded_once(_tan),
    "sinh": rounded_once(_sinh),
    "cosh": rounded_once(_cosh),
}
