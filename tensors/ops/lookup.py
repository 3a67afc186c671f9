"""The ops that read or write at positions which are values themselves."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tensact.tensors import arguments, dtypes, indexing
from tensact.tensors.arguments import normalize_axes
from tensact.tensors.dtypes import HostArray
from tensact.tensors.errors import (
    DTypeMismatch,
    IndexOutOfRange,
    ShapeMismatch,
)
from tensact.tensors.host import host_array
from tensact.tensors.ops.checks import (
    Outcome,
    Specs,
    require_indices,
    require_tensors,
)
from tensact.tensors.ops.definition import (
    OPS,
    Dispatch,
    Kind,
    Op,
    OperationType,
    ShapeLike,
    T,
    ViewOp,
)
from tensact.tensors.ops.structure import assign
from tensact.tensors.rank_zero import RankZero
from tensact.tensors.spec import MAX_BYTES, MAX_RANK, WEAK_SPECS, Shape, Spec


def _get_element(op: str, specs: Specs) -> Outcome:
    return Outcome((), specs[0].dtype)


def _set_element(op: str, specs: Specs) -> Outcome:
    destination, _, value = specs
    if value.shape:
        raise ShapeMismatch(f"{op}: a value of shape {value.shape} does not fit one element, ()")
    return assign(op, (destination, value))


def _take(op: str, specs: Specs, axis: int | None) -> Outcome:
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


def require_window(op: str, name: str, window: Shape, shape: Shape) -> None:
    if len(window) != len(shape) or not all(
        0 <= w <= n for w, n in zip(window, shape, strict=True)
    ):
        raise ShapeMismatch(f"{op}: {name} {window} does not fit within shape {shape}")


def require_alike(op: str, x: Spec, update: Spec) -> None:
    require_tensors(op, update)
    if update.dtype != x.dtype:
        raise DTypeMismatch(f"{op}: the update is {update.dtype}, but x is {x.dtype}")


def _dynamic_slice(op: str, specs: Specs, sizes: Shape) -> Outcome:
    x, starts = specs[0], specs[1:]
    require_tensors(op, x)
    require_indices(op, *starts)
    if len(starts) != len(x.shape) or any(start.shape for start in starts):
        raise ShapeMismatch(
            f"{op}: shape {x.shape} needs one rank-0 start for each axis, not {list(starts)}"
        )
    require_window(op, "the slice", sizes, x.shape)
    return Outcome(sizes, x.dtype)


def _dynamic_update_slice(op: str, specs: Specs) -> Outcome:
    x, update, *starts = specs
    require_alike(op, x, update)
    _dynamic_slice(op, (x, *starts), update.shape)
    return Outcome(x.shape, x.dtype)


def _taken(xp: Any, x: Any, indices: Any, axis: int | None) -> Any:
    indices = xp.asarray(indices)
    require_in_range(int(indices.min()), int(indices.max()), x.shape, axis)
    indices = indices.astype(np.int64, copy=False)
    if x.flags.c_contiguous:
        return x.take(indices, axis)
    # `take` would first copy all of x.
    if axis is None:
        return x[xp.unravel_index(indices.ravel() % x.size, x.shape)].reshape(indices.shape)
    return x[(*[slice(None)] * (axis % x.ndim), indices)]


def as_offsets(xp: Any, indices: Any) -> Any:
    """As int64. A huge index stays outside any tensor, but becomes safe to add to."""
    if indices.itemsize == 8:
        lowest = -MAX_BYTES if indices.dtype.kind == "i" else 0
        indices = xp.minimum(xp.maximum(indices, lowest), MAX_BYTES)  # Quicker than `clip`.
    return indices.astype(np.int64)


def _block(xp: Any, shape: Shape, starts: Sequence[Any], sizes: Shape) -> tuple[Any, ...]:
    """The key of a block, moved as little as it takes to fit."""
    key: list[Any] = []
    for n, start, size in zip(shape, starts, sizes, strict=True):
        if not isinstance(start, (int, np.ndarray)):
            return _block_on_gpu(xp, shape, starts, sizes)
        first = min(max(int(start), 0), n - size)
        key.append(slice(first, first + size))
    return (*key, ...)


def _block_on_gpu(xp: Any, shape: Shape, starts: Sequence[Any], sizes: Shape) -> tuple[Any, ...]:
    """As index arrays, because reading a start that is on a GPU would wait for the stream."""
    lasts = [n - size for n, size in zip(shape, sizes, strict=True)]
    firsts = [
        min(max(start, 0), last) if isinstance(start, int) else as_offsets(xp, start).clip(0, last)
        for start, last in zip(starts, lasts, strict=True)
    ]
    return tuple(xp.ix_(*(xp.arange(size) + at for at, size in zip(firsts, sizes, strict=True))))


def _with_block(xp: Any, x: Any, update: Any, *starts: Any) -> Any:
    result = xp.empty(x.shape, x.dtype)
    xp.copyto(result, x)
    result[_block(xp, x.shape, starts, update.shape)] = update
    return result


SLICE = ViewOp(indexing.sliced, RankZero.ARRAY, "index", takes_index=True)

_NUMBER = WEAK_SPECS[int]
_lookup = partial(Op, kind=Kind.MOVEMENT, category=OperationType.RANDOM_ACCESS)
_dynamic = partial(_lookup, rank_zero=RankZero.ARRAY, last_keyword="start_indices")

_lookup(
    _get_element,
    name="get_element",
    priced_as="get_element",
    example=lambda x: ((x, _NUMBER), ()),
    position=1,
).register()
_lookup(
    _set_element,
    name="set_element",
    priced_as="set_element",
    example=lambda x: ((x, _NUMBER, _NUMBER), ()),
    destination=0,
    reads_destination=True,
    position=1,
).register()


class Lookup(Dispatch[T]):
    @_lookup(
        _take,
        attributes=("axis",),
        library=_taken,
        numpy={"take": lambda s, a, indices, axis=None: s.take(a, indices, axis)},
        indices=range(1, 2),
        checks_indices=True,
    )
    def take(self, x: T, indices: T | HostArray | ShapeLike, /, axis: int | None = None) -> T:
        """The elements at `indices` along `axis`, or along flattened x.

        Negative indices count from the end. One that is out of range fails the op.
        """
        axis = None if axis is None else arguments.integer("take", "axis", axis)
        is_listed = isinstance(indices, (list, tuple, range))
        given: Any = _index_array(indices, x, axis) if is_listed else indices
        _check_on_host(given, x, axis)
        return self._apply(
            OPS["take"], (x, self._listed_indices(given) if is_listed else given), (axis,)
        )

    def _listed_indices(self, indices: HostArray) -> Any:
        """An operand for indices that came as a Python sequence."""
        return indices

    @_dynamic(
        _dynamic_slice,
        attributes=("slice_sizes",),
        library=lambda xp, x, *starts, slice_sizes: x[_block(xp, x.shape, starts, slice_sizes)],
        indices=range(1, 1 + MAX_RANK),
        listed_from=1,
    )
    def dynamic_slice(
        self, x: T, /, start_indices: T | HostArray | Sequence[T | int], slice_sizes: ShapeLike
    ) -> T:
        """A copy of the block at these starts, which are clamped so that it fits within x."""
        sizes = arguments.integers("dynamic_slice", "slice_sizes", slice_sizes)
        starts = self._starts("dynamic_slice", start_indices)
        return self._apply(OPS["dynamic_slice"], (x, *starts), (sizes,))

    @_dynamic(
        _dynamic_update_slice, library=_with_block, indices=range(2, 2 + MAX_RANK), listed_from=2
    )
    def dynamic_update_slice(
        self, x: T, update: T | HostArray, /, start_indices: T | HostArray | Sequence[T | int]
    ) -> T:
        """A copy of x with `update` at these starts, which are clamped so that it fits."""
        starts = self._starts("dynamic_update_slice", start_indices)
        return self._apply(OPS["dynamic_update_slice"], (x, update, *starts))

    def _starts(self, what: str, starts: Any) -> Sequence[Any]:
        """One number or rank-0 tensor an axis. A vector is cut into views, which queues nothing."""
        if len(getattr(starts, "shape", ())) != 1:
            return arguments.sequence(what, "start_indices", starts)
        if starts.shape[0] > MAX_RANK:
            raise ShapeMismatch(f"{what}: {starts.shape[0]} starts are more than any rank")
        if isinstance(starts, np.ndarray):
            return list(starts)
        return [self._view(SLICE, starts, (axis, ...)) for axis in range(starts.shape[0])]


def _index_array(indices: Any, x: Any, axis: int | None) -> HostArray:
    try:
        array = host_array("take", indices)
    except DTypeMismatch:
        _check_each(indices, x, axis)
        raise
    if array.dtype.kind == "f":
        _check_each(indices, x, axis)
    return array if array.size else array.astype(dtypes.INT64)


def _check_each(indices: Any, x: Any, axis: int | None) -> None:
    """NumPy makes floats or objects of huge integers, which would hide that they are too large."""
    for index in np.array(indices, object).flat:
        _check_on_host(index, x, axis)


def _check_on_host(indices: Any, x: Any, axis: int | None) -> None:
    """Refuse at the call what the op would fail on. Other faults are left to its rule."""
    shape = getattr(x, "shape", None)
    if shape is None or (axis is not None and not -len(shape) <= axis < len(shape)):
        return
    if type(indices) is int:
        require_in_range(indices, indices, shape, axis)
    elif isinstance(indices, (np.ndarray, np.integer)) and indices.dtype.kind in "iu":
        values = np.asarray(indices)
        if values.size:
            require_in_range(int(values.min()), int(values.max()), shape, axis)
