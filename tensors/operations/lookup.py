"""The ops that read or write at positions which are values themselves."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensact.tensors import arguments, dtypes, ops
from tensact.tensors.dtypes import HostArray
from tensact.tensors.errors import DTypeMismatch, ShapeMismatch
from tensact.tensors.host import host_array
from tensact.tensors.operations.base import Dispatch, ShapeLike, T
from tensact.tensors.plan import Attributes
from tensact.tensors.rules.lookup import require_in_range
from tensact.tensors.spec import MAX_RANK


class Lookup(Dispatch[T]):
    def take(self, x: T, indices: T | HostArray | ShapeLike, /, axis: int | None = None) -> T:
        """The elements at `indices` along `axis`, or along flattened x.

        Negative indices count from the end. One that is out of range fails the op.
        """
        axis = None if axis is None else arguments.integer("take", "axis", axis)
        is_listed = isinstance(indices, list | tuple | range)
        given: Any = _index_array(indices, x, axis) if is_listed else indices
        _check_on_host(given, x, axis)
        return self._apply(
            ops.TAKE, (x, self._listed_indices(given) if is_listed else given), (axis,)
        )

    def _listed_indices(self, indices: HostArray) -> Any:
        """An operand for indices that came as a Python sequence."""
        return indices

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
        return self._apply(ops.GATHER, (x, start_indices), _dimension_numbers(ops.GATHER, numbers))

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
        attributes = _dimension_numbers(ops.SCATTER_ADD, numbers)
        return self._apply(ops.SCATTER_ADD, (x, scatter_indices, updates), attributes)

    def dynamic_slice(
        self, x: T, /, start_indices: T | HostArray | Sequence[T | int], slice_sizes: ShapeLike
    ) -> T:
        """A copy of the block at these starts, which are clamped so that it fits within x."""
        sizes = arguments.integers("dynamic_slice", "slice_sizes", slice_sizes)
        starts = self._starts("dynamic_slice", start_indices)
        return self._apply(ops.DYNAMIC_SLICE, (x, *starts), (sizes,))

    def dynamic_update_slice(
        self, x: T, update: T | HostArray, /, start_indices: T | HostArray | Sequence[T | int]
    ) -> T:
        """A copy of x with `update` at these starts, which are clamped so that it fits."""
        starts = self._starts("dynamic_update_slice", start_indices)
        return self._apply(ops.DYNAMIC_UPDATE_SLICE, (x, update, *starts))

    def _starts(self, what: str, starts: Any) -> Sequence[Any]:
        """One number or rank-0 tensor an axis. A vector is cut into views, which queues nothing."""
        if len(getattr(starts, "shape", ())) != 1:
            return arguments.sequence(what, "start_indices", starts)
        if starts.shape[0] > MAX_RANK:
            raise ShapeMismatch(f"{what}: {starts.shape[0]} starts are more than any rank")
        if isinstance(starts, np.ndarray):
            return list(starts)
        return [self._view(ops.SLICE, starts, (axis, ...)) for axis in range(starts.shape[0])]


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
    elif isinstance(indices, np.ndarray | np.integer) and indices.dtype.kind in "iu":
        values = np.asarray(indices)
        if values.size:
            require_in_range(int(values.min()), int(values.max()), shape, axis)


def _dimension_numbers(op: ops.Op, numbers: Sequence[Any]) -> Attributes:
    def checked(name: str, value: Any) -> Any:
        if name != "index_vector_dim":
            return arguments.integers(op.name, name, value)
        return None if value is None else arguments.integer(op.name, name, value)

    return tuple(map(checked, op.attributes, numbers))
