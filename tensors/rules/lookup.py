"""Rules of the ops that read or write at positions which are values themselves."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensact.tensors.arguments import normalize_axes
from tensact.tensors.errors import (
    DTypeMismatch,
    IndexOutOfRange,
    InvalidArgument,
    ShapeMismatch,
)
from tensact.tensors.rules.basics import (
    Outcome,
    Specs,
    require_arithmetic,
    require_indices,
    require_tensors,
)
from tensact.tensors.rules.structure import assign
from tensact.tensors.spec import Shape, Spec


class Windows(NamedTuple):
    """StableHLO's dimension numbers, under names that serve gather and scatter alike."""

    # Axes of the gathered result, or of the updates, that run within a window.
    window_axes: Shape
    # Axes of x along which a window is one element wide, and which it drops.
    dropped_axes: Shape
    # The axis of x that each component of an index vector addresses.
    addressed_axes: Shape
    # The axis of the indices that holds the vectors. Their rank, for vectors of one component.
    vector_axis: int
    # Axes of x, and of the indices, that go in step.
    batching_axes: Shape
    index_batching_axes: Shape

    def spanned_axes(self, rank: int) -> Shape:
        """The axes of x that `window_axes` run along, in order."""
        return tuple(a for a in range(rank) if a not in self.dropped_axes + self.batching_axes)

    def batch_shape(self, indices: Shape) -> Shape:
        return indices[: self.vector_axis] + indices[self.vector_axis + 1 :]

    def batch_first(self, rank: int) -> Shape:
        """The axes of the gathered result, or of the updates, with those of a window last."""
        return tuple(a for a in range(rank) if a not in self.window_axes) + self.window_axes


def windows_of(indices: Spec, numbers: Sequence[Any]) -> Windows:
    """From the first six attributes of a gather or a scatter_add."""
    windows = Windows(*numbers[:6])
    return windows._replace(vector_axis=len(indices.shape) - 1) if numbers[3] is None else windows


def get_element(op: str, specs: Specs) -> Outcome:
    return Outcome((), specs[0].dtype)


def set_element(op: str, specs: Specs) -> Outcome:
    destination, _, value = specs
    if value.shape:
        raise ShapeMismatch(f"{op}: a value of shape {value.shape} does not fit one element, ()")
    return assign(op, (destination, value))


def take(op: str, specs: Specs, axis: int | None) -> Outcome:
    x, indices = specs
    require_tensors(op, x)
    require_indices(op, indices)
    shape = (x.size,) if axis is None else x.shape
    (axis,) = normalize_axes(op, (axis or 0,), shape)
    if indices.size and not shape[axis]:
        raise IndexOutOfRange(f"{op}: axis {axis} of shape {shape} has no element to take")
    return Outcome(shape[:axis] + indices.shape + shape[axis + 1 :], x.dtype)


def require_in_range(lowest: int, highest: int, shape: Shape, axis: int | None) -> None:
    """Refuse a take whose extreme indices are these."""
    length = math.prod(shape) if axis is None else shape[axis]
    if lowest < -length or highest >= length:
        index = highest if highest >= length else lowest
        shown = index if index.bit_length() < 128 else f"of {index.bit_length()} bits"
        where = f"the {length} elements" if axis is None else f"axis {axis % len(shape)}"
        raise IndexOutOfRange(f"take: index {shown} is out of range for {where} of shape {shape}")


def _require_axes(op: str, name: str, axes: Shape, rank: int, *, in_order: bool = False) -> None:
    if len(set(axes)) != len(axes) or not all(0 <= axis < rank for axis in axes):
        raise InvalidArgument(f"{op}: {name} {axes} must be distinct axes of rank {rank}")
    if in_order and list(axes) != sorted(axes):
        raise InvalidArgument(f"{op}: {name} {axes} must be sorted")


def _checked_windows(
    op: str, x: Spec, indices: Spec, numbers: Sequence[Any], names: Sequence[str]
) -> Windows:
    require_tensors(op, x, indices)
    require_indices(op, indices)
    windows, rank = windows_of(indices, numbers), len(x.shape)
    inside, dropped, addressed, vector_axis, batching, index_batching = windows
    if not 0 <= vector_axis <= len(indices.shape):
        raise InvalidArgument(f"{op}: {names[3]} {vector_axis} is out of range for {indices}")
    _require_axes(op, names[1], dropped, rank, in_order=True)
    _require_axes(op, names[4], batching, rank, in_order=True)
    _require_axes(op, f"{names[1]} with {names[4]}", dropped + batching, rank)
    _require_axes(op, f"{names[2]} with {names[4]}", addressed + batching, rank)
    _require_axes(op, names[5], index_batching, len(indices.shape))
    if vector_axis in index_batching:
        raise InvalidArgument(f"{op}: {names[5]} {index_batching} holds {names[3]} {vector_axis}")
    if len(inside) + len(dropped) + len(batching) != rank:
        raise InvalidArgument(
            f"{op}: {names[0]} {inside}, {names[1]} {dropped} and {names[4]} {batching} must "
            f"together have one entry for each axis of shape {x.shape}"
        )
    whole_rank = len(inside) + len(windows.batch_shape(indices.shape))
    _require_axes(op, names[0], inside, whole_rank, in_order=True)
    if len(addressed) != (*indices.shape, 1)[vector_axis]:
        raise ShapeMismatch(
            f"{op}: {names[2]} {addressed} does not fit the index vectors along axis "
            f"{vector_axis} of shape {indices.shape}"
        )
    if [x.shape[axis] for axis in batching] != [indices.shape[axis] for axis in index_batching]:
        raise ShapeMismatch(
            f"{op}: batching axes {batching} of shape {x.shape} and {index_batching} of "
            f"{indices.shape} differ"
        )
    return windows


def _require_window(op: str, name: str, window: Shape, shape: Shape) -> None:
    if len(window) != len(shape) or not all(
        0 <= w <= n for w, n in zip(window, shape, strict=True)
    ):
        raise ShapeMismatch(f"{op}: {name} {window} does not fit within shape {shape}")


GATHER_NUMBERS = (
    "offset_dims",
    "collapsed_slice_dims",
    "start_index_map",
    "index_vector_dim",
    "operand_batching_dims",
    "start_indices_batching_dims",
)
SCATTER_NUMBERS = (
    "update_window_dims",
    "inserted_window_dims",
    "scatter_dims_to_operand_dims",
    "index_vector_dim",
    "input_batching_dims",
    "scatter_indices_batching_dims",
)


def gather(op: str, specs: Specs, *numbers: Any) -> Outcome:
    (x, indices), sizes = specs, numbers[6]
    windows = _checked_windows(op, x, indices, numbers, GATHER_NUMBERS)
    _require_window(op, "slice_sizes", sizes, x.shape)
    if any(sizes[axis] != 1 for axis in windows.dropped_axes) or any(
        sizes[axis] > 1 for axis in windows.batching_axes
    ):
        raise InvalidArgument(f"{op}: slice_sizes {sizes} must be 1 on collapsed and batching axes")
    shape = list(windows.batch_shape(indices.shape))
    for place, axis in zip(windows.window_axes, windows.spanned_axes(len(sizes)), strict=True):
        shape.insert(place, sizes[axis])
    return Outcome(tuple(shape), x.dtype)


def scatter_add(op: str, specs: Specs, *numbers: Any) -> Outcome:
    x, indices, updates = specs
    windows = _checked_windows(op, x, indices, numbers, SCATTER_NUMBERS)
    _require_alike(op, x, updates)
    require_arithmetic(op, x.dtype)
    inside, batch = windows.window_axes, windows.batch_shape(indices.shape)
    outside = tuple(n for axis, n in enumerate(updates.shape) if axis not in inside)
    if outside != batch or len(updates.shape) != len(inside) + len(batch):
        raise ShapeMismatch(
            f"{op}: updates of shape {updates.shape}, without update_window_dims {inside}, must "
            f"have the shape {batch} that indices of shape {indices.shape} give"
        )
    spanned = tuple(x.shape[axis] for axis in windows.spanned_axes(len(x.shape)))
    _require_window(op, "the update window", tuple(updates.shape[a] for a in inside), spanned)
    return Outcome(x.shape, x.dtype)


def _require_alike(op: str, x: Spec, update: Spec) -> None:
    require_tensors(op, update)
    if update.dtype != x.dtype:
        raise DTypeMismatch(f"{op}: the update is {update.dtype}, but x is {x.dtype}")


def dynamic_slice(op: str, specs: Specs, sizes: Shape) -> Outcome:
    x, starts = specs[0], specs[1:]
    require_tensors(op, x)
    require_indices(op, *starts)
    if len(starts) != len(x.shape) or any(start.shape for start in starts):
        raise ShapeMismatch(
            f"{op}: shape {x.shape} needs one rank-0 start for each axis, not {list(starts)}"
        )
    _require_window(op, "the slice", sizes, x.shape)
    return Outcome(sizes, x.dtype)


def dynamic_update_slice(op: str, specs: Specs) -> Outcome:
    x, update, *starts = specs
    _require_alike(op, x, update)
    dynamic_slice(op, (x, *starts), update.shape)
    return Outcome(x.shape, x.dtype)
