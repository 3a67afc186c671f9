"""The elementwise ops on the parts of a float: its whole number, its sign and its class.

Each is exact. Only users' own back ends run the composites.
"""

import math
from functools import partial
from typing import Any

import numpy as np

from tensact.tensors import dtypes
from tensact.tensors.dtypes import BOOL, KINDS, DType
from tensact.tensors.ops import elementwise_rules as rules
from tensact.tensors.ops.checks import Outcome, Specs, inexact
from tensact.tensors.ops.definition import OPS, Dispatch, Kind, Op, T, Value


def _class_test(op: str, specs: Specs) -> Outcome:
    shape, dtype, *_ = rules.arithmetic(op, specs)
    return Outcome(shape, BOOL, dtype)


def _sign_test(op: str, specs: Specs) -> Outcome:
    shape, dtype, *_ = rules.real_analytic(op, specs)
    return Outcome(shape, BOOL, dtype)


def _dtype_of(s: Any, x: Any) -> DType:
    """A back end's values need not have a NumPy dtype, but their downloads do."""
    dtype = getattr(x, "dtype", None)
    return dtypes.resolve_dtype(
        "dtype", dtype if isinstance(dtype, np.dtype) else s.download(x).dtype
    )


def _floor_of_float(s: Any, x: Any) -> Any:
    # Floor division makes NaN of an infinity.
    return s.where(s.less(s.abs(x), math.inf), s.floor_divide(x, 1), x)


def _ceil_of_float(s: Any, x: Any) -> Any:
    return s.negative(_floor_of_float(s, s.negative(x)))


def _trunc_of_float(s: Any, x: Any) -> Any:
    return s.where(s.less(x, 0), _ceil_of_float(s, x), _floor_of_float(s, x))


def _unless_whole(of_float: Any, s: Any, x: Any) -> Any:
    dtype = _dtype_of(s, x)
    return of_float(s, x) if KINDS[dtype] == "f" else s.astype(x, dtype=dtype)


def _rint(s: Any, x: Any) -> Any:
    dtype = _dtype_of(s, x)
    if KINDS[dtype] == "c":
        return s.add(_rint(s, s.real(x)), s.multiply(_rint(s, s.imag(x)), 1j))
    if KINDS[dtype] != "f":
        return s.astype(x, dtype=inexact(dtype))
    if dtype.itemsize == 2:
        return s.astype(_rint(s, s.astype(x, dtype=dtypes.FLOAT32)), dtype=dtype)
    # From here up a float has no fraction, so adding this rounds.
    whole, size = 1 / float(np.finfo(dtype).eps), s.abs(x)
    nearest = s.subtract(s.add(size, whole), whole)
    signed = s.where(s.greater(x, 0), nearest, s.where(s.less(x, 0), s.negative(nearest), x))
    return s.where(s.less(size, whole), signed, x)


def _isnan(s: Any, x: Any) -> Any:
    return s.not_equal(x, x)


def _isinf(s: Any, x: Any) -> Any:
    return s.logical_or(*[s.equal(s.abs(part), math.inf) for part in (s.real(x), s.imag(x))])


def _isfinite(s: Any, x: Any) -> Any:
    return s.equal(s.multiply(x, 0), 0)  # Zero times an infinity is NaN.


_fusible = partial(Op, kind=Kind.ELEMENTWISE, fusible=True, is_exact=True)


class FloatParts(Dispatch[T]):
    @_fusible(rules.ordering, ufunc="floor", composite=partial(_unless_whole, _floor_of_float))
    def floor(self, x: T | Value, /, *, out: T | None = None) -> T:
        """x rounded down. Bool and integers keep their dtype."""
        return self._apply(OPS["floor"], (x,), (), out)

    @_fusible(rules.ordering, ufunc="ceil", composite=partial(_unless_whole, _ceil_of_float))
    def ceil(self, x: T | Value, /, *, out: T | None = None) -> T:
        """x rounded up. Bool and integers keep their dtype."""
        return self._apply(OPS["ceil"], (x,), (), out)

    @_fusible(rules.ordering, ufunc="trunc", composite=partial(_unless_whole, _trunc_of_float))
    def trunc(self, x: T | Value, /, *, out: T | None = None) -> T:
        """x rounded towards zero. Bool and integers keep their dtype."""
        return self._apply(OPS["trunc"], (x,), (), out)

    @_fusible(rules.analytic, ufunc="rint", composite=_rint)
    def rint(self, x: T | Value, /, *, out: T | None = None) -> T:
        """The nearest whole number, or the even one of two. Bool and integers give a float."""
        return self._apply(OPS["rint"], (x,), (), out)

    @_fusible(_class_test, ufunc="isnan", composite=_isnan)
    def isnan(self, x: T | Value, /, *, out: T | None = None) -> T:
        """Whether x is NaN; for a complex x, whether either part is."""
        return self._apply(OPS["isnan"], (x,), (), out)

    @_fusible(_class_test, ufunc="isinf", composite=_isinf)
    def isinf(self, x: T | Value, /, *, out: T | None = None) -> T:
        """Whether x is infinite; for a complex x, whether either part is."""
        return self._apply(OPS["isinf"], (x,), (), out)

    @_fusible(_class_test, ufunc="isfinite", composite=_isfinite)
    def isfinite(self, x: T | Value, /, *, out: T | None = None) -> T:
        """Whether x is neither infinite nor NaN."""
        return self._apply(OPS["isfinite"], (x,), (), out)

    @_fusible(_sign_test, ufunc="signbit")
    def signbit(self, x: T | Value, /, *, out: T | None = None) -> T:
        """Whether the sign bit is set, as it is in -0.0 and may be in NaN."""
        return self._apply(OPS["signbit"], (x,), (), out)

    @_fusible(rules.real_analytic, ufunc="copysign")
    def copysign(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """The magnitude of x1 with the sign bit of x2. Bool and integers give a float."""
        return self._binary(OPS["copysign"], x1, x2, out)
