"""Rules of the ops that only move elements, and so take every dtype."""

from tensact.tensors import dtypes
from tensact.tensors.arguments import normalize_axes
from tensact.tensors.errors import (
    InvalidArgument,
    ShapeMismatch,
)
from tensact.tensors.layout import broadcasts_to
from tensact.tensors.rules.basics import (
    Outcome,
    Specs,
    promoted,
    require_fitting_scalar,
    require_tensors,
)
from tensact.tensors.spec import Shape


def same(op: str, specs: Specs) -> Outcome:
    require_tensors(op, *specs)
    return Outcome(specs[0].shape, specs[0].dtype)


def assign(op: str, specs: Specs) -> Outcome:
    destination, value = specs
    if not broadcasts_to(value.shape, destination.shape):
        raise ShapeMismatch(f"{op}: shape {value.shape} does not broadcast to {destination.shape}")
    dtypes.require_convertible(op, value.dtype, destination.dtype)
    return Outcome(destination.shape, destination.dtype)


def diagonal(op: str, specs: Specs, offset: int, axis1: int, axis2: int) -> Outcome:
    shape, dtype, *_ = same(op, specs)
    rows, columns = normalize_axes(op, (axis1, axis2), shape)
    length = max(0, min(shape[rows] + min(offset, 0), shape[columns] - max(offset, 0)))
    kept = [n for axis, n in enumerate(shape) if axis not in (rows, columns)]
    return Outcome((*kept, length), dtype)


def embed_diagonal(op: str, specs: Specs, offset: int, axis1: int, axis2: int) -> Outcome:
    shape, dtype, *_ = _of_rank(op, specs, 1)
    result, side = list(shape[:-1]), shape[-1] + abs(offset)
    for axis in sorted(normalize_axes(op, (axis1, axis2), (*result, side, side))):
        result.insert(axis, side)
    return Outcome(tuple(result), dtype)


def triangle(op: str, specs: Specs, k: int) -> Outcome:
    return _of_rank(op, specs, 2)


def _of_rank(op: str, specs: Specs, least: int) -> Outcome:
    outcome = same(op, specs)
    if len(outcome.shape) < least:
        raise ShapeMismatch(f"{op}: shape {outcome.shape} must have rank {least} or more")
    return outcome


def _joined(op: str, specs: Specs) -> Outcome:
    if not specs:
        raise InvalidArgument(f"{op}: needs at least one tensor")
    shape, dtype, *_ = same(op, specs)
    return Outcome(shape, dtype if all(x.dtype == dtype for x in specs) else promoted(op, specs))


def concat(op: str, specs: Specs, axis: int) -> Outcome:
    shape, dtype, *_ = _joined(op, specs)
    (axis,) = normalize_axes(op, (axis,), shape)
    before, after = shape[:axis], shape[axis + 1 :]
    for other in (spec.shape for spec in specs):
        if (len(other), other[:axis], other[axis + 1 :]) != (len(shape), before, after):
            raise ShapeMismatch(f"{op}: shapes {shape} and {other} may differ only in axis {axis}")
    return Outcome((*before, sum(spec.shape[axis] for spec in specs), *after), dtype)


def stack(op: str, specs: Specs, axis: int) -> Outcome:
    shape, dtype, *_ = _joined(op, specs)
    for spec in specs:
        if spec.shape != shape:
            raise ShapeMismatch(f"{op}: shapes {shape} and {spec.shape} must be equal")
    (axis,) = normalize_axes(op, (axis,), (len(specs), *shape))
    return Outcome((*shape[:axis], len(specs), *shape[axis:]), dtype)


def pad(op: str, specs: Specs, low: Shape, high: Shape, interior: Shape) -> Outcome:
    x, value = specs
    require_tensors(op, x)
    require_fitting_scalar(op, "value", value, x.dtype)
    interior = interior or (0,) * len(x.shape)
    given = f"low {low}, high {high} and interior {interior}"
    if not len(low) == len(high) == len(interior) == len(x.shape):
        raise InvalidArgument(f"{op}: {given} need one entry for each axis of shape {x.shape}")
    if min(interior, default=0) < 0:
        raise InvalidArgument(f"{op}: interior {interior} must not be negative")
    columns = zip(x.shape, low, high, interior, strict=True)
    shape = tuple(before + n + max(n - 1, 0) * gap + after for n, before, after, gap in columns)
    if min(shape, default=0) < 0:
        raise ShapeMismatch(f"{op}: {given} crop more than shape {x.shape} has")
    return Outcome(shape, x.dtype)
