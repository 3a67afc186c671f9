"""The ops that reduce `axis`: one axis, several, or by default all; and running totals."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from tensact.tensors import arguments, dtypes
from tensact.tensors.arguments import normalize_axes
from tensact.tensors.dtypes import KINDS, DType
from tensact.tensors.errors import InvalidArgument, ShapeMismatch
from tensact.tensors.ops.checks import (
    Outcome,
    Specs,
    require_arithmetic,
    require_real,
    require_tensors,
)
from tensact.tensors.ops.definition import OPS, Dispatch, Kind, Op, ShapeLike, T
from tensact.tensors.spec import Shape, Spec

Axes: TypeAlias = tuple[int, ...] | None


def reduced_axes(op: str, shape: Shape, axis: Axes) -> tuple[int, ...]:
    return tuple(range(len(shape))) if axis is None else normalize_axes(op, axis, shape)


def _reduced_shape(op: str, x: Spec, axis: Axes, keepdims: bool) -> Shape:
    require_tensors(op, x)
    if axis is None and not keepdims:
        return ()
    axes = reduced_axes(op, x.shape, axis)
    return tuple(
        1 if at in axes else n for at, n in enumerate(x.shape) if keepdims or at not in axes
    )


def _accumulation(
    op: str, specs: Specs, axis: Axes, dtype: DType | None, keepdims: bool
) -> Outcome:
    (x,) = specs
    shape = _reduced_shape(op, x, axis, keepdims)
    if dtype is None:
        widened = {"b": dtypes.INT64, "i": dtypes.INT64, "u": dtypes.UINT64}
        dtype = widened.get(KINDS[x.dtype], x.dtype)
    require_arithmetic(op, dtype)
    dtypes.require_convertible(op, x.dtype, dtype)
    return Outcome(shape, dtype)


def _sum_squares(op: str, specs: Specs, axis: Axes, keepdims: bool) -> Outcome:
    shape, dtype, *_ = _accumulation(op, specs, axis, None, keepdims)
    return Outcome(shape, dtypes.real_dtype(dtype), dtype)


def _mean(op: str, specs: Specs, axis: Axes, keepdims: bool) -> Outcome:
    dtype = None if KINDS[specs[0].dtype] in "fc" else dtypes.FLOAT64
    return _accumulation(op, specs, axis, dtype, keepdims)


def _extreme(op: str, specs: Specs, axis: Axes, keepdims: bool) -> Outcome:
    (x,) = specs
    shape = _reduced_shape(op, x, axis, keepdims)
    require_arithmetic(op, x.dtype)
    require_real(op, x.dtype)
    for at in reduced_axes(op, x.shape, axis):
        if not x.shape[at]:
            raise ShapeMismatch(f"{op}: axis {at} of shape {x.shape} has no element to pick")
    return Outcome(shape, x.dtype)


def _extreme_position(op: str, specs: Specs, axis: Axes, keepdims: bool) -> Outcome:
    shape, dtype, *_ = _extreme(op, specs, axis, keepdims)
    return Outcome(shape, dtypes.INT64, dtype)


def _running(
    op: str, specs: Specs, axis: int | None, dtype: DType | None, initial: bool
) -> Outcome:
    shape = list(specs[0].shape or (1,))
    if axis is None and len(shape) > 1:
        raise InvalidArgument(f"{op}: shape {specs[0].shape} has several axes; name one")
    shape[normalize_axes(op, (axis or 0,), tuple(shape))[0]] += initial
    return Outcome(tuple(shape), _accumulation(op, specs, None, dtype, False).dtype)


def _running_sums(xp: Any, x: Any, axis: int | None, dtype: Any, include_initial: bool) -> Any:
    """x has been converted to the dtype that it is summed in."""
    axis = (axis or 0) % max(x.ndim, 1)
    # Given no axis, CuPy would use a scan whose order of additions varies from run to run.
    sums = xp.cumsum(xp.atleast_1d(x), axis, x.dtype)
    if not include_initial:
        return sums
    zeros = xp.zeros((*sums.shape[:axis], 1, *sums.shape[axis + 1 :]), x.dtype)
    return xp.concatenate([zeros, sums], axis)


def _numpy_cumsum(s: Any, a: Any, axis: int | None = None, dtype: Any = None) -> Any:
    return s.cumulative_sum(np.ravel(a) if axis is None else a, axis=axis, dtype=dtype)


def _numpy_cumulative_sum(
    s: Any, x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Any:
    return s.cumulative_sum(x, axis=axis, dtype=dtype, include_initial=include_initial)


def _numpy_accumulation(
    name: str, s: Any, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False
) -> Any:
    return getattr(s, name)(a, axis, dtype=dtype, keepdims=keepdims)


def _numpy_reduction(name: str, s: Any, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return getattr(s, name)(a, axis, keepdims=keepdims)


def _as_numpy(form: Callable[..., Any], name: str, *aliases: str) -> dict[str, Callable[..., Any]]:
    return dict.fromkeys((name, *aliases), partial(form, name))


_reduction = partial(
    Op,
    kind=Kind.REDUCTION,
    attributes=("axis", "keepdims"),
    fusible=True,
    example=lambda x: ((x,), (None, False)),
)
_with_dtype = partial(
    _reduction,
    _accumulation,
    attributes=("axis", "dtype", "keepdims"),
    example=lambda x: ((x,), (None, None, False)),
)


class Reduction(Dispatch[T]):
    @_with_dtype(priced_as="sum", numpy=_as_numpy(_numpy_accumulation, "sum", "add.reduce"))
    def sum(
        self,
        x: T,
        /,
        axis: ShapeLike | None = None,
        *,
        dtype: DTypeLike | None = None,
        keepdims: bool = False,
    ) -> T:
        """The sum over `axis`, or over all axes. Integers widen to 64 bits by default."""
        return self._accumulate(OPS["sum"], x, axis, dtype, keepdims)

    @_with_dtype(numpy=_as_numpy(_numpy_accumulation, "prod", "multiply.reduce"))
    def prod(
        self,
        x: T,
        /,
        axis: ShapeLike | None = None,
        *,
        dtype: DTypeLike | None = None,
        keepdims: bool = False,
    ) -> T:
        """The product. Integers widen to 64 bits by default."""
        return self._accumulate(OPS["prod"], x, axis, dtype, keepdims)

    @_reduction(_extreme, numpy=_as_numpy(_numpy_reduction, "max", "amax", "maximum.reduce"))
    def max(self, x: T, /, axis: ShapeLike | None = None, *, keepdims: bool = False) -> T:
        """The greatest value, or NaN if there is one."""
        return self._reduce(OPS["max"], x, axis, keepdims)

    @_reduction(_extreme, numpy=_as_numpy(_numpy_reduction, "min", "amin", "minimum.reduce"))
    def min(self, x: T, /, axis: ShapeLike | None = None, *, keepdims: bool = False) -> T:
        """The least value, or NaN if there is one."""
        return self._reduce(OPS["min"], x, axis, keepdims)

    @_reduction(_mean, priced_as="sum")
    def mean(self, x: T, /, axis: ShapeLike | None = None, *, keepdims: bool = False) -> T:
        """The mean. Integers give float64, and no elements give NaN."""
        return self._reduce(OPS["mean"], x, axis, keepdims)

    @_reduction(_sum_squares)
    def sum_squares(self, x: T, /, axis: ShapeLike | None = None, *, keepdims: bool = False) -> T:
        """The sum of squared magnitudes. Integers widen to 64 bits."""
        return self._reduce(OPS["sum_squares"], x, axis, keepdims)

    @_reduction(_extreme_position, numpy=_as_numpy(_numpy_reduction, "argmax"))
    def argmax(self, x: T, /, axis: ShapeLike | None = None, *, keepdims: bool = False) -> T:
        """The row-major position, within the reduced axes, of the first NaN or greatest value."""
        return self._reduce(OPS["argmax"], x, axis, keepdims)

    @_reduction(_extreme_position, numpy=_as_numpy(_numpy_reduction, "argmin"))
    def argmin(self, x: T, /, axis: ShapeLike | None = None, *, keepdims: bool = False) -> T:
        """The row-major position, within the reduced axes, of the first NaN or least value."""
        return self._reduce(OPS["argmin"], x, axis, keepdims)

    @Op(
        _running,
        attributes=("axis", "dtype", "include_initial"),
        library=_running_sums,
        numpy={"cumsum": _numpy_cumsum, "cumulative_sum": _numpy_cumulative_sum},
    )
    def cumulative_sum(
        self,
        x: T,
        /,
        *,
        axis: int | None = None,
        dtype: DTypeLike | None = None,
        include_initial: bool = False,
    ) -> T:
        """The running sums along `axis`, which a vector may leave out.

        With `include_initial` they start from 0. Integers widen to 64 bits by default.
        """
        what = "cumulative_sum"
        attributes = (
            None if axis is None else arguments.integer(what, "axis", axis),
            None if dtype is None else dtypes.resolve_dtype(what, dtype),
            arguments.flag(what, "include_initial", include_initial),
        )
        return self._apply(OPS[what], (x,), attributes)

    def _reduce(self, op: Op, x: T, axis: Any, keepdims: Any) -> T:
        if keepdims is not False and keepdims is not True:  # Spelled out to save a call.
            keepdims = arguments.flag(op.name, "keepdims", keepdims)
        axes = None if axis is None else arguments.integers(op.name, "axis", axis)
        return self._apply(op, (x,), (axes, keepdims))

    def _accumulate(self, op: Op, x: T, axis: Any, dtype: Any, keepdims: Any) -> T:
        if keepdims is not False and keepdims is not True:
            keepdims = arguments.flag(op.name, "keepdims", keepdims)
        result = None if dtype is None else dtypes.resolve_dtype(op.name, dtype)
        axes = None if axis is None else arguments.integers(op.name, "axis", axis)
        return self._apply(op, (x,), (axes, result, keepdims))
