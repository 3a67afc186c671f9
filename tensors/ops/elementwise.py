"""Arithmetic, comparisons, selection and the analytic functions, on each element alone."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tensact.tensors import dtypes
from tensact.tensors.dtypes import HostArray
from tensact.tensors.errors import InvalidArgument
from tensact.tensors.host import Handle, shaped
from tensact.tensors.ops import elementwise_rules as rules
from tensact.tensors.ops.definition import OPS, Dispatch, Kind, Op, T, Value
from tensact.tensors.rank_zero import RankZero
from tensact.tensors.spec import WEAK_SPECS, spec_of

_NUMBER = WEAK_SPECS[int]
_LIKE_OPERAND = RankZero.LIKE_OPERAND
_fusible = partial(Op, kind=Kind.ELEMENTWISE, fusible=True)
# These cost what `add` does, so the selector prices them as that.
_cheap = partial(_fusible, priced_as="add")
_costly = partial(_fusible, is_costly=True)


def _numpy_clip(
    s: Any, a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Any:
    if (min is not None and a_min is not None) or (max is not None and a_max is not None):
        raise InvalidArgument("clip: a bound is given twice, as a_min and min, or a_max and max")
    a = shaped("clip", a)  # To NumPy, a Python number is weak only as a bound.
    return s.clip(a, a_min if min is None else min, a_max if max is None else max)


def as_bool(s: Any, a: Any) -> Any:
    a = shaped("where", a)
    return a if a.dtype == dtypes.BOOL else s.not_equal(a, 0)


def _numpy_where(s: Any, condition: Any, x: Any, y: Any) -> Any:
    is_mask = isinstance(condition, Handle) and condition.dtype is dtypes.BOOL  # type: ignore[attr-defined]
    return s.where(condition if is_mask else as_bool(s, condition), x, y)


class Elementwise(Dispatch[T]):
    @_cheap(rules.arithmetic, ufunc="add", is_exact=True)
    def add(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """x1 + x2."""
        return self._binary(OPS["add"], x1, x2, out)

    @_cheap(rules.signed_arithmetic, ufunc="subtract", is_exact=True)
    def subtract(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """x1 - x2."""
        return self._binary(OPS["subtract"], x1, x2, out)

    @_cheap(rules.arithmetic, ufunc="multiply", is_exact=True)
    def multiply(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """x1 * x2."""
        return self._binary(OPS["multiply"], x1, x2, out)

    @_cheap(rules.division, ufunc="divide", is_exact=True)
    def divide(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """x1 / x2. Integers give float64, and dividing by zero gives infinity or NaN."""
        return self._binary(OPS["divide"], x1, x2, out)

    @_costly(rules.floored, ufunc="floor_divide")
    def floor_divide(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """x1 // x2. An integer divided by zero gives 0."""
        return self._binary(OPS["floor_divide"], x1, x2, out)

    @_costly(rules.floored, ufunc="remainder")
    def remainder(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """x1 % x2, with the sign of x2. An integer's remainder by zero is 0."""
        return self._binary(OPS["remainder"], x1, x2, out)

    @_cheap(rules.signed_arithmetic, ufunc="negative", is_exact=True)
    def negative(self, x: T | Value, /, *, out: T | None = None) -> T:
        """-x."""
        return self._apply(OPS["negative"], (x,), (), out)

    @_fusible(rules.arithmetic, ufunc="conjugate")
    def conj(self, x: T | Value, /, *, out: T | None = None) -> T:
        """The complex conjugate."""
        return self._apply(OPS["conj"], (x,), (), out)

    @_cheap(rules.real_valued, rank_zero=_LIKE_OPERAND, numpy={"real": lambda s, val: s.real(val)})
    def real(self, x: T | Value, /, *, out: T | None = None) -> T:
        """A copy of the real part."""
        return self._apply(OPS["real"], (x,), (), out)

    @_cheap(rules.real_valued, rank_zero=_LIKE_OPERAND, numpy={"imag": lambda s, val: s.imag(val)})
    def imag(self, x: T | Value, /, *, out: T | None = None) -> T:
        """A copy of the imaginary part, which is zero for a real x."""
        return self._apply(OPS["imag"], (x,), (), out)

    @_fusible(rules.real_valued, ufunc="absolute")
    def abs(self, x: T | Value, /, *, out: T | None = None) -> T:
        """The magnitude."""
        return self._apply(OPS["abs"], (x,), (), out)

    @_fusible(rules.signed_arithmetic, ufunc="sign")
    def sign(self, x: T | Value, /, *, out: T | None = None) -> T:
        """-1, 0, 1 or NaN; for a complex x, x / abs(x)."""
        return self._apply(OPS["sign"], (x,), (), out)

    @_cheap(rules.ordering, ufunc="maximum")
    def maximum(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """The greater of each pair, or NaN if either is."""
        return self._binary(OPS["maximum"], x1, x2, out)

    @_cheap(rules.ordering, ufunc="minimum")
    def minimum(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """The lesser of each pair, or NaN if either is."""
        return self._binary(OPS["minimum"], x1, x2, out)

    @_cheap(rules.equality, ufunc="equal")
    def equal(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """x1 == x2."""
        return self._compare(OPS["equal"], x1, x2, out)

    @_cheap(rules.equality, ufunc="not_equal")
    def not_equal(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """x1 != x2."""
        return self._compare(OPS["not_equal"], x1, x2, out)

    @_cheap(rules.comparison, ufunc="less")
    def less(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """x1 < x2."""
        return self._compare(OPS["less"], x1, x2, out)

    @_cheap(rules.comparison, ufunc="less_equal")
    def less_equal(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """x1 <= x2."""
        return self._compare(OPS["less_equal"], x1, x2, out)

    @_cheap(rules.comparison, ufunc="greater")
    def greater(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """x1 > x2."""
        return self._compare(OPS["greater"], x1, x2, out)

    @_cheap(rules.comparison, ufunc="greater_equal")
    def greater_equal(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """x1 >= x2."""
        return self._compare(OPS["greater_equal"], x1, x2, out)

    def _compare(self, op: Op, x1: Any, x2: Any, out: T | None = None) -> T:
        return self._binary(op, _comparable(x1, x2), _comparable(x2, x1), out)

    @_fusible(rules.logical, ufunc="logical_and")
    def logical_and(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """Whether both are non-zero."""
        return self._binary(OPS["logical_and"], x1, x2, out)

    @_fusible(rules.logical, ufunc="logical_or")
    def logical_or(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """Whether either is non-zero."""
        return self._binary(OPS["logical_or"], x1, x2, out)

    @_fusible(rules.logical, ufunc="logical_xor")
    def logical_xor(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """Whether exactly one is non-zero."""
        return self._binary(OPS["logical_xor"], x1, x2, out)

    @_fusible(rules.logical, ufunc="logical_not")
    def logical_not(self, x: T | Value, /, *, out: T | None = None) -> T:
        """Whether x is zero."""
        return self._apply(OPS["logical_not"], (x,), (), out)

    @_fusible(
        rules.where,
        rank_zero=RankZero.ARRAY,
        numpy={"where": _numpy_where},
        example=lambda x: ((spec_of(x.shape, dtypes.BOOL), x, x), ()),
    )
    def where(
        self, condition: T | HostArray, x1: T | Value, x2: T | Value, /, *, out: T | None = None
    ) -> T:
        """x1 where the bool `condition` holds, and x2 elsewhere."""
        return self._apply(OPS["where"], (condition, x1, x2), (), out)

    @_fusible(
        rules.ordering,
        ufunc="clip",
        numpy={"clip": _numpy_clip},
        example=lambda x: ((x, _NUMBER, _NUMBER), ()),
    )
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
        return self._apply(OPS["clip"], (x, min, max), (), out)

    @_costly(rules.analytic, ufunc="exp")
    def exp(self, x: T | Value, /, *, out: T | None = None) -> T:
        """e ** x."""
        return self._apply(OPS["exp"], (x,), (), out)

    @_costly(rules.analytic, ufunc="log")
    def log(self, x: T | Value, /, *, out: T | None = None) -> T:
        """The natural logarithm. A negative real gives NaN."""
        return self._apply(OPS["log"], (x,), (), out)

    @_costly(rules.analytic, ufunc="sin")
    def sin(self, x: T | Value, /, *, out: T | None = None) -> T:
        """The sine, of radians."""
        return self._apply(OPS["sin"], (x,), (), out)

    @_costly(rules.analytic, ufunc="cos")
    def cos(self, x: T | Value, /, *, out: T | None = None) -> T:
        """The cosine, of radians."""
        return self._apply(OPS["cos"], (x,), (), out)

    @Op(rules.real_analytic, Kind.ELEMENTWISE, ufunc="arctan2", is_costly=True)
    def atan2(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """The angle of the point (x2, x1), in radians from -pi to pi."""
        return self._binary(OPS["atan2"], x1, x2, out)

    @_costly(rules.analytic, ufunc="tanh")
    def tanh(self, x: T | Value, /, *, out: T | None = None) -> T:
        """The hyperbolic tangent."""
        return self._apply(OPS["tanh"], (x,), (), out)

    @_cheap(rules.analytic, ufunc="sqrt", is_exact=True)
    def sqrt(self, x: T | Value, /, *, out: T | None = None) -> T:
        """The square root. A negative real gives NaN."""
        return self._apply(OPS["sqrt"], (x,), (), out)

    @_costly(rules.analytic)
    def rsqrt(self, x: T | Value, /, *, out: T | None = None) -> T:
        """1 / sqrt(x)."""
        return self._apply(OPS["rsqrt"], (x,), (), out)

    @_costly(rules.power, ufunc="power")
    def pow(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """x1 ** x2. An integer to a negative power is 0, unless it is 1 or -1."""
        return self._binary(OPS["pow"], x1, x2, out)

    @_costly(rules.analytic, ufunc="expm1")
    def expm1(self, x: T | Value, /, *, out: T | None = None) -> T:
        """exp(x) - 1, accurate near zero."""
        return self._apply(OPS["expm1"], (x,), (), out)

    @_costly(rules.analytic, ufunc="log1p")
    def log1p(self, x: T | Value, /, *, out: T | None = None) -> T:
        """log(1 + x), accurate near zero."""
        return self._apply(OPS["log1p"], (x,), (), out)

    @_costly(rules.analytic, ufunc="log2")
    def log2(self, x: T | Value, /, *, out: T | None = None) -> T:
        """The logarithm to base 2."""
        return self._apply(OPS["log2"], (x,), (), out)

    @_costly(rules.analytic, ufunc="log10")
    def log10(self, x: T | Value, /, *, out: T | None = None) -> T:
        """The logarithm to base 10."""
        return self._apply(OPS["log10"], (x,), (), out)

    @_fusible(rules.real_analytic, ufunc="erf")  # The ufunc is SciPy's.
    def erf(self, x: T | Value, /, *, out: T | None = None) -> T:
        """The error function, of real values."""
        return self._apply(OPS["erf"], (x,), (), out)

    @_cheap(
        rules.astype,
        attributes=("dtype",),
        rank_zero=_LIKE_OPERAND,
        numpy={"astype": lambda s, x, dtype: s.astype(x, dtype)},
        example=lambda x: ((x,), (x.dtype,)),
    )
    def astype(self, x: T, /, dtype: DTypeLike) -> T:
        """A compact copy in `dtype`. Floats saturate into integers, and integers wrap."""
        return self._apply(OPS["astype"], (x,), (dtypes.resolve_dtype("astype", dtype),))


def _comparable(value: Any, other: Any) -> Any:
    """A Python integer that the other side's dtype cannot hold compares as an infinity does."""
    dtype = getattr(other, "dtype", None) if type(value) is int else None
    if not isinstance(dtype, np.dtype) or dtype.kind not in "iu":
        return value
    low, high = dtypes.integer_range(dtype)
    return value if low <= value <= high else np.inf if value > high else -np.inf


def _is_beyond(bound: Any, x: Any, infinity: float) -> bool:
    return type(bound) is int and _comparable(bound, x) == infinity
