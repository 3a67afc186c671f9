"""StableHLO's gather and scatter, which move a window for each index vector."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensact.tensors import arguments
from tensact.tensors.dtypes import HostArray
from tensact.tensors.errors import (
    InvalidArgument,
    ShapeMismatch,
)
from tensact.tensors.layout import row_major
from tensact.tensors.ops.checks import (
    Outcome,
    Specs,
    require_arithmetic,
    require_indices,
    require_tensors,
)
from tensact.tensors.ops.definition import (
    OPS,
    Attributes,
    Dispatch,
    Kind,
    Op,
    OperationType,
    ShapeLike,
    T,
)
from tensact.tensors.ops.lookup import as_offsets, require_alike, require_window
from tensact.tensors.rank_zero import RankZero
from tensact.tensors.spec import Shape, Spec

# Updates that scatter_add places at a time, which bounds its temporaries and its hold on the GIL.
_SCATTER_BLOCK = 1 << 20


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
        left_out = self.dropped_axes + self.batching_axes
        return tuple([axis for axis in range(rank) if axis not in left_out])

    def batch_shape(self, indices: Shape) -> Shape:
        return indices[: self.vector_axis] + indices[self.vector_axis + 1 :]

    def batch_first(self, rank: int) -> Shape:
        """The axes of the gathered result, or of the updates, with those of a window last."""
        return tuple(a for a in range(rank) if a not in self.window_axes) + self.window_axes


def windows_of(indices: Any, numbers: Sequence[Any]) -> Windows:
    """From the first six attributes of a gather or a scatter_add."""
    vector_axis = len(indices.shape) - 1 if numbers[3] is None else numbers[3]
    return Windows(numbers[0], numbers[1], numbers[2], vector_axis, numbers[4], numbers[5])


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


_GATHER_NUMBERS = (
    "offset_dims",
    "collapsed_slice_dims",
    "start_index_map",
    "index_vector_dim",
    "operand_batching_dims",
    "start_indices_batching_dims",
)
_SCATTER_NUMBERS = (
    "update_window_dims",
    "inserted_window_dims",
    "scatter_dims_to_operand_dims",
    "index_vector_dim",
    "input_batching_dims",
    "scatter_indices_batching_dims",
)


def _gather(op: str, specs: Specs, *numbers: Any) -> Outcome:
    (x, indices), sizes = specs, numbers[6]
    windows = _checked_windows(op, x, indices, numbers, _GATHER_NUMBERS)
    require_window(op, "slice_sizes", sizes, x.shape)
    if any(sizes[axis] != 1 for axis in windows.dropped_axes) or any(
        sizes[axis] > 1 for axis in windows.batching_axes
    ):
        raise InvalidArgument(f"{op}: slice_sizes {sizes} must be 1 on collapsed and batching axes")
    shape = list(windows.batch_shape(indices.shape))
    for place, axis in zip(windows.window_axes, windows.spanned_axes(len(sizes)), strict=True):
        shape.insert(place, sizes[axis])
    return Outcome(tuple(shape), x.dtype)


def _scatter_add(op: str, specs: Specs, *numbers: Any) -> Outcome:
    x, indices, updates = specs
    windows = _checked_windows(op, x, indices, numbers, _SCATTER_NUMBERS)
    require_alike(op, x, updates)
    require_arithmetic(op, x.dtype)
    inside, batch = windows.window_axes, windows.batch_shape(indices.shape)
    outside = tuple(n for axis, n in enumerate(updates.shape) if axis not in inside)
    if outside != batch or len(updates.shape) != len(inside) + len(batch):
        raise ShapeMismatch(
            f"{op}: updates of shape {updates.shape}, without update_window_dims {inside}, must "
            f"have the shape {batch} that indices of shape {indices.shape} give"
        )
    spanned = tuple(x.shape[axis] for axis in windows.spanned_axes(len(x.shape)))
    require_window(op, "the update window", tuple(updates.shape[a] for a in inside), spanned)
    return Outcome(x.shape, x.dtype)


def _window_starts(xp: Any, indices: Any, windows: Windows) -> dict[int, Any]:
    """For each axis of x that has one, the start of every window, in row-major order."""
    batch, vector_axis = windows.batch_shape(indices.shape), windows.vector_axis
    others = [axis for axis in range(indices.ndim) if axis != vector_axis]
    has_vectors = vector_axis < indices.ndim
    vectors = indices.transpose(vector_axis, *others) if has_vectors else indices[None]
    components = as_offsets(xp, vectors).reshape(len(vectors), math.prod(batch))
    starts = dict(zip(windows.addressed_axes, components, strict=True))
    counters = xp.ix_(*map(xp.arange, batch)) if windows.batching_axes else ()
    for axis, own in zip(windows.batching_axes, windows.index_batching_axes, strict=True):
        starts[axis] = xp.broadcast_to(counters[own - (own > vector_axis)], batch).ravel()
    return starts


def _gathered(xp: Any, x: Any, indices: Any, slice_sizes: Shape, **numbers: Any) -> Any:
    windows = windows_of(indices, list(numbers.values()))
    starts, spanned = _window_starts(xp, indices, windows), windows.spanned_axes(x.ndim)
    window = tuple(slice_sizes[axis] for axis in spanned)
    places = [x.shape[axis] - max(slice_sizes[axis], 1) + 1 for axis in starts]
    # A view of every window that fits, by its starts and then its own axes.
    every = xp.lib.stride_tricks.as_strided(
        x, (*places, *window), [x.strides[axis] for axis in (*starts, *spanned)]
    )
    shape = windows.batch_shape(indices.shape) + window
    pairs = zip(starts.values(), places, strict=True)
    key = tuple(xp.minimum(xp.maximum(at, 0), count - 1) for at, count in pairs)
    found = every[key].reshape(shape) if key else xp.broadcast_to(every, shape)
    order = windows.batch_first(len(shape))
    return found.transpose([order.index(axis) for axis in range(len(shape))])


def scattered(
    xp: Any, x: Any, indices: Any, updates: Any, add_at: Any = np.add.at, **numbers: Any
) -> Any:
    """scatter_add's library call. CUDA brings an `add_at` that adds in NumPy's order."""
    if not updates.size:
        return x
    windows = windows_of(indices, list(numbers.values()))
    window = tuple(updates.shape[axis] for axis in windows.window_axes)
    rows = updates.transpose(windows.batch_first(updates.ndim)).reshape(-1, *window)
    starts, strides = _window_starts(xp, indices, windows), row_major(x.shape).strides
    counters = [xp.arange(n).reshape(n, *[1] * len(window[a + 1 :])) for a, n in enumerate(window)]
    within = dict(zip(windows.spanned_axes(x.ndim), counters, strict=True))
    # One more element takes the updates that fall outside x.
    flat = xp.zeros(x.size + 1, x.dtype)
    result = flat[:-1].reshape(x.shape)
    xp.copyto(result, x)
    block = max(1, _SCATTER_BLOCK // math.prod(window))
    for first in range(0, len(rows), block):
        values, position, inside = rows[first : first + block], xp.zeros((), np.int64), True
        for axis in {*starts, *within}:
            at = within.get(axis, 0)
            if axis in starts:
                at = at + starts[axis][first : first + block].reshape(-1, *[1] * len(window))
            inside = inside & (at >= 0) & (at < x.shape[axis])
            position = position + at * strides[axis]
        position = xp.broadcast_to(xp.where(xp.asarray(inside), position, x.size), values.shape)
        add_at(flat, position.ravel(), values.ravel())  # NumPy's quick loop is for vectors only.
    return result


_by_windows = partial(Op, category=OperationType.RANDOM_ACCESS, indices=range(1, 2))


class Gather(Dispatch[T]):
    @_by_windows(
        _gather, Kind.MOVEMENT, attributes=(*_GATHER_NUMBERS, "slice_sizes"), library=_gathered
    )
    def gather(
        self,
        x: T,
        start_indices: T | HostArray,
        /,
        *,
        offset_dims: ShapeLike,
        collapsed_slice_dims: ShapeLike,
        start_index_map: ShapeLike,
        slice_sizes: ShapeLike,
        index_vector_dim: int | None = None,
        operand_batching_dims: ShapeLike = (),
        start_indices_batching_dims: ShapeLike = (),
    ) -> T:
        """StableHLO's gather. Starts are clamped so that each slice fits within x.

        The index vectors lie along the last axis by default.
        """
        numbers = (
            *(offset_dims, collapsed_slice_dims, start_index_map, index_vector_dim),
            *(operand_batching_dims, start_indices_batching_dims, slice_sizes),
        )
        return self._apply(
            OPS["gather"], (x, start_indices), _dimension_numbers(OPS["gather"], numbers)
        )

    @_by_windows(
        _scatter_add, attributes=_SCATTER_NUMBERS, library=scattered, rank_zero=RankZero.ARRAY
    )
    def scatter_add(
        self,
        x: T,
        scatter_indices: T | HostArray,
        updates: T | HostArray,
        /,
        *,
        update_window_dims: ShapeLike,
        inserted_window_dims: ShapeLike,
        scatter_dims_to_operand_dims: ShapeLike,
        index_vector_dim: int | None = None,
        input_batching_dims: ShapeLike = (),
        scatter_indices_batching_dims: ShapeLike = (),
    ) -> T:
        """A copy of x after StableHLO's scatter with addition. Elements outside x are dropped."""
        numbers = (
            *(update_window_dims, inserted_window_dims, scatter_dims_to_operand_dims),
            *(index_vector_dim, input_batching_dims, scatter_indices_batching_dims),
        )
        attributes = _dimension_numbers(OPS["scatter_add"], numbers)
        return self._apply(OPS["scatter_add"], (x, scatter_indices, updates), attributes)


def _dimension_numbers(op: Op, numbers: Sequence[Any]) -> Attributes:
    def checked(name: str, value: Any) -> Any:
        if name != "index_vector_dim":
            return arguments.integers(op.name, name, value)
        return None if value is None else arguments.integer(op.name, name, value)

    return tuple(map(checked, op.attributes, numbers))
