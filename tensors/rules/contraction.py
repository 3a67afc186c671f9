"""Rules of the products that sum over axes, and of the vector ops."""

import math
from typing import NamedTuple, TypeAlias

import numpy as np

from tensact.tensors import dtypes
from tensact.tensors.arguments import normalize_axes
from tensact.tensors.dtypes import KINDS, DType, Number
from tensact.tensors.errors import (
    DTypeMismatch,
    ShapeMismatch,
    Unsupported,
)
from tensact.tensors.rules.basics import (
    Outcome,
    Specs,
    promoted,
    require_arithmetic,
    require_fitting_scalar,
    require_tensors,
)
from tensact.tensors.spec import Shape, Spec

# ((contracting axes of x1, of x2), (batch axes of x1, of x2))
DimensionNumbers: TypeAlias = tuple[tuple[Shape, Shape], tuple[Shape, Shape]]


class Sides(NamedTuple):
    """One operand's axes in a dot_general, by the part that they play."""

    batch: Shape
    free: Shape
    contracting: Shape


def matmul(op: str, specs: Specs) -> Outcome:
    x, y = specs
    shapes = f"shapes {x.shape} and {y.shape}"
    if not x.shape or not y.shape:
        raise ShapeMismatch(f"{op}: {shapes} must both have an axis")
    inner, columns = (y.shape[0], ()) if len(y.shape) == 1 else (y.shape[-2], y.shape[-1:])
    if x.shape[-1] != inner:
        raise ShapeMismatch(f"{op}: {shapes} differ in the contracted axis")
    try:
        batch = np.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    except ValueError:
        raise ShapeMismatch(f"{op}: the batch axes of {shapes} do not broadcast") from None
    return Outcome(batch + x.shape[-2:-1] + columns, promoted(op, specs))


def sides_of(
    op: str, shapes: tuple[Shape, Shape], numbers: DimensionNumbers
) -> tuple[Sides, Sides]:
    sides = []
    for shape, contracting, batch in zip(shapes, *numbers, strict=True):
        named = normalize_axes(op, batch + contracting, shape)
        free = tuple(axis for axis in range(len(shape)) if axis not in named)
        sides.append(Sides(named[: len(batch)], free, named[len(batch) :]))
    return sides[0], sides[1]


def terms_of(shape: Shape, numbers: DimensionNumbers | None) -> int:
    """The products that each result sums, by x1's shape. `numbers` is None for a matmul."""
    return shape[-1] if numbers is None else math.prod(shape[axis] for axis in numbers[0][0])


def dot_general(
    op: str,
    specs: Specs,
    numbers: DimensionNumbers,
    conj_lhs: bool,
    conj_rhs: bool,
    alpha: Number,
    beta: Number,
) -> Outcome:
    require_tensors(op, *specs)
    x, y = specs
    left, right = sides_of(op, (x.shape, y.shape), numbers)
    for part in ("batch", "contracting"):
        own, other = getattr(left, part), getattr(right, part)
        if [x.shape[axis] for axis in own] != [y.shape[axis] for axis in other]:
            raise ShapeMismatch(
                f"{op}: {part} axes {own} of shape {x.shape} and {other} of {y.shape} differ"
            )
    dtype = promoted(op, specs)
    for name, factor in (("alpha", alpha), ("beta", beta)):
        if not _holds(dtype, factor):
            raise DTypeMismatch(f"{op}: {name} is {factor}, but the result is {dtype}")
    shape = [x.shape[axis] for axis in left.batch + left.free]
    return Outcome((*shape, *(y.shape[axis] for axis in right.free)), dtype, None, beta != 0)


def _holds(dtype: DType, factor: Number) -> bool:
    """By value alone, because 2, 2.0 and 2+0j find the same cached plan."""
    if KINDS[dtype] == "c" or factor.imag:
        return KINDS[dtype] == "c"
    if KINDS[dtype] == "f":
        return True
    low, high = (0, 1) if dtype == dtypes.BOOL else dtypes.integer_range(dtype)
    return low <= factor.real <= high and factor.real % 1 == 0


def _vectors(op: str, *specs: Spec) -> Spec:
    require_tensors(op, *specs)
    x, y = specs[0], specs[-1]
    if x.shape != y.shape:
        raise ShapeMismatch(f"{op}: shapes {x.shape} and {y.shape} must be equal")
    if x.dtype != y.dtype:
        raise DTypeMismatch(f"{op}: dtypes {x.dtype} and {y.dtype} must be equal")
    require_arithmetic(op, x.dtype)
    if KINDS[x.dtype] not in "fc":
        raise Unsupported(f"{op}: takes float and complex dtypes, not {x.dtype}")
    return x


def vdot(op: str, specs: Specs) -> Outcome:
    return Outcome((), _vectors(op, *specs).dtype)


def norm_squared(op: str, specs: Specs) -> Outcome:
    dtype = _vectors(op, *specs).dtype
    return Outcome((), dtypes.real_dtype(dtype), dtype)


def axpby(op: str, specs: Specs) -> Outcome:
    alpha, x, beta, y = specs
    _vectors(op, x, y)
    for name, scalar in (("alpha", alpha), ("beta", beta)):
        require_fitting_scalar(op, name, scalar, y.dtype)
    return Outcome(y.shape, y.dtype)
