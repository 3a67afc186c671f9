"""Rules of the ops that reduce axes, and of those that normalise along one."""

from typing import TypeAlias

from tensact.tensors import dtypes
from tensact.tensors.arguments import normalize_axes
from tensact.tensors.dtypes import KINDS, DType
from tensact.tensors.errors import (
    ShapeMismatch,
)
from tensact.tensors.rules.basics import (
    Outcome,
    Specs,
    require_arithmetic,
    require_real,
    require_tensors,
)
from tensact.tensors.spec import Shape, Spec

Axes: TypeAlias = tuple[int, ...] | None


def reduced_axes(op: str, shape: Shape, axis: Axes) -> tuple[int, ...]:
    return tuple(range(len(shape))) if axis is None else normalize_axes(op, axis, shape)


def _reduced_shape(op: str, x: Spec, axis: Axes, keepdims: bool) -> Shape:
    require_tensors(op, x)
    axes = reduced_axes(op, x.shape, axis)
    return tuple(
        1 if at in axes else n for at, n in enumerate(x.shape) if keepdims or at not in axes
    )


def accumulation(op: str, specs: Specs, axis: Axes, dtype: DType | None, keepdims: bool) -> Outcome:
    (x,) = specs
    shape = _reduced_shape(op, x, axis, keepdims)
    if dtype is None:
        widened = {"b": dtypes.INT64, "i": dtypes.INT64, "u": dtypes.UINT64}
        dtype = widened.get(KINDS[x.dtype], x.dtype)
    require_arithmetic(op, dtype)
    dtypes.require_convertible(op, x.dtype, dtype)
    return Outcome(shape, dtype)


def sum_squares(op: str, specs: Specs, axis: Axes, keepdims: bool) -> Outcome:
    shape, dtype, *_ = accumulation(op, specs, axis, None, keepdims)
    return Outcome(shape, dtypes.real_dtype(dtype), dtype)


def mean(op: str, specs: Specs, axis: Axes, keepdims: bool) -> Outcome:
    dtype = None if KINDS[specs[0].dtype] in "fc" else dtypes.FLOAT64
    return accumulation(op, specs, axis, dtype, keepdims)


def extreme(op: str, specs: Specs, axis: Axes, keepdims: bool) -> Outcome:
    (x,) = specs
    shape = _reduced_shape(op, x, axis, keepdims)
    require_arithmetic(op, x.dtype)
    require_real(op, x.dtype)
    for at in reduced_axes(op, x.shape, axis):
        if not x.shape[at]:
            raise ShapeMismatch(f"{op}: axis {at} of shape {x.shape} has no element to pick")
    return Outcome(shape, x.dtype)


def extreme_position(op: str, specs: Specs, axis: Axes, keepdims: bool) -> Outcome:
    shape, dtype, *_ = extreme(op, specs, axis, keepdims)
    return Outcome(shape, dtypes.INT64, dtype)
