"""The ops that work on each element alone."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tensact.tensors import dtypes, ops
from tensact.tensors.dtypes import HostArray
from tensact.tensors.operations.base import Dispatch, T, Value


class Elementwise(Dispatch[T]):
    def add(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """x1 + x2."""
        return self._binary(ops.ADD, x1, x2, out)

    def subtract(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """x1 - x2."""
        return self._binary(ops.SUBTRACT, x1, x2, out)

    def multiply(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """x1 * x2."""
        return self._binary(ops.MULTIPLY, x1, x2, out)

    def divide(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """x1 / x2. Integers give float64, and dividing by zero gives infinity or NaN."""
        return self._binary(ops.DIVIDE, x1, x2, out)

    def floor_divide(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """x1 // x2. An integer divided by zero gives 0."""
        return self._binary(ops.FLOOR_DIVIDE, x1, x2, out)

    def remainder(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """x1 % x2, with the sign of x2. An integer's remainder by zero is 0."""
        return self._binary(ops.REMAINDER, x1, x2, out)

    def negative(self, x: T | Value, /, *, out: T | None = None) -> T:
        """-x."""
        return self._apply(ops.NEGATIVE, (x,), (), out)

    def conj(self, x: T | Value, /, *, out: T | None = None) -> T:
        """The complex conjugate."""
        return self._apply(ops.CONJ, (x,), (), out)

    def real(self, x: T | Value, /, *, out: T | None = None) -> T:
        """A copy of the real part."""
        return self._apply(ops.REAL, (x,), (), out)

    def imag(self, x: T | Value, /, *, out: T | None = None) -> T:
        """A copy of the imaginary part, which is zero for a real x."""
        return self._apply(ops.IMAG, (x,), (), out)

    def abs(self, x: T | Value, /, *, out: T | None = None) -> T:
        """The magnitude."""
        return self._apply(ops.ABS, (x,), (), out)

    def sign(self, x: T | Value, /, *, out: T | None = None) -> T:
        """-1, 0, 1 or NaN; for a complex x, x / abs(x)."""
        return self._apply(ops.SIGN, (x,), (), out)

    def maximum(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """The greater of each pair, or NaN if either is."""
        return self._binary(ops.MAXIMUM, x1, x2, out)

    def minimum(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """The lesser of each pair, or NaN if either is."""
        return self._binary(ops.MINIMUM, x1, x2, out)

    def equal(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """x1 == x2."""
        return self._compare(ops.EQUAL, x1, x2, out)

    def not_equal(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """x1 != x2."""
        return self._compare(ops.NOT_EQUAL, x1, x2, out)

    def less(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """x1 < x2."""
        return self._compare(ops.LESS, x1, x2, out)

    def less_equal(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """x1 <= x2."""
        return self._compare(ops.LESS_EQUAL, x1, x2, out)

    def greater(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """x1 > x2."""
        return self._compare(ops.GREATER, x1, x2, out)

    def greater_equal(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """x1 >= x2."""
        return self._compare(ops.GREATER_EQUAL, x1, x2, out)

    def _compare(self, op: ops.Op, x1: Any, x2: Any, out: T | None = None) -> T:
        return self._binary(op, _comparable(x1, x2), _comparable(x2, x1), out)

    def logical_and(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """Whether both are non-zero."""
        return self._binary(ops.LOGICAL_AND, x1, x2, out)

    def logical_or(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """Whether either is non-zero."""
        return self._binary(ops.LOGICAL_OR, x1, x2, out)

    def logical_xor(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """Whether exactly one is non-zero."""
        return self._binary(ops.LOGICAL_XOR, x1, x2, out)

    def logical_not(self, x: T | Value, /, *, out: T | None = None) -> T:
        """Whether x is zero."""
        return self._apply(ops.LOGICAL_NOT, (x,), (), out)

    def where(
        self, condition: T | HostArray, x1: T | Value, x2: T | Value, /, *, out: T | None = None
    ) -> T:
        """x1 where the bool `condition` holds, and x2 elsewhere."""
        return self._apply(ops.WHERE, (condition, x1, x2), (), out)

    def clip(
        self,
        x: T | Value,
        /,
        min: T | Value | None = None,
        max: T | Value | None = None,
        *,
        out: T | None = None,
    ) -> T:
        """minimum(maximum(x, min), max). A bound of None is left out."""
        # As in NumPy, a Python integer beyond the dtype's range on its own side limits nothing.
        min = None if _is_beyond(min, x, -np.inf) else min
        max = None if _is_beyond(max, x, np.inf) else max
        if max is None:
            return self.maximum(x, x if min is None else min, out=out)
        if min is None:
            return self.minimum(x, max, out=out)
        return self._apply(ops.CLIP, (x, min, max), (), out)

    def exp(self, x: T | Value, /, *, out: T | None = None) -> T:
        """e ** x."""
        return self._apply(ops.EXP, (x,), (), out)

    def log(self, x: T | Value, /, *, out: T | None = None) -> T:
        """The natural logarithm. A negative real gives NaN."""
        return self._apply(ops.LOG, (x,), (), out)

    def sin(self, x: T | Value, /, *, out: T | None = None) -> T:
        """The sine, of radians."""
        return self._apply(ops.SIN, (x,), (), out)

    def cos(self, x: T | Value, /, *, out: T | None = None) -> T:
        """The cosine, of radians."""
        return self._apply(ops.COS, (x,), (), out)

    def tanh(self, x: T | Value, /, *, out: T | None = None) -> T:
        """The hyperbolic tangent."""
        return self._apply(ops.TANH, (x,), (), out)

    def sqrt(self, x: T | Value, /, *, out: T | None = None) -> T:
        """The square root. A negative real gives NaN."""
        return self._apply(ops.SQRT, (x,), (), out)

    def rsqrt(self, x: T | Value, /, *, out: T | None = None) -> T:
        """1 / sqrt(x)."""
        return self._apply(ops.RSQRT, (x,), (), out)

    def pow(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """x1 ** x2. An integer to a negative power is 0, unless it is 1 or -1."""
        return self._binary(ops.POW, x1, x2, out)

    def expm1(self, x: T | Value, /, *, out: T | None = None) -> T:
        """exp(x) - 1, accurate near zero."""
        return self._apply(ops.EXPM1, (x,), (), out)

    def log1p(self, x: T | Value, /, *, out: T | None = None) -> T:
        """log(1 + x), accurate near zero."""
        return self._apply(ops.LOG1P, (x,), (), out)

    def erf(self, x: T | Value, /, *, out: T | None = None) -> T:
        """The error function, of real values."""
        return self._apply(ops.ERF, (x,), (), out)

    def astype(self, x: T, /, dtype: DTypeLike) -> T:
        """A compact copy in `dtype`. Floats saturate into integers, and integers wrap."""
        return self._apply(ops.ASTYPE, (x,), (dtypes.resolve_dtype("astype", dtype),))


def _comparable(value: Any, other: Any) -> Any:
    """A Python integer that the other side's dtype cannot hold compares as an infinity does."""
    dtype = getattr(other, "dtype", None) if type(value) is int else None
    if not isinstance(dtype, np.dtype) or dtype.kind not in "iu":
        return value
    low, high = dtypes.integer_range(dtype)
    return value if low <= value <= high else np.inf if value > high else -np.inf


def _is_beyond(bound: Any, x: Any, infinity: float) -> bool:
    return type(bound) is int and _comparable(bound, x) == infinity
