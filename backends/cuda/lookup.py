"""take, gather and the dynamic slices. Indices stay on the device, in their own dtype."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensact.backends.cuda import lookup_sources
from tensact.backends.cuda.allocation import as_cupy, empty
from tensact.backends.cuda.array import DeviceArray
from tensact.backends.cuda.elementwise import converted, copier
from tensact.backends.cuda.flag import Flag
from tensact.backends.cuda.launch import Strides, offset_of, walk_over
from tensact.backends.cuda.prelude import DTYPE_CODES
from tensact.tensors import ops
from tensact.tensors.dtypes import NAMES, HostArray
from tensact.tensors.layout import Layout
from tensact.tensors.ops.gather import Windows, windows_of
from tensact.tensors.ops.lookup import require_in_range
from tensact.tensors.plan import Kernel, Plan
from tensact.tensors.spec import MAX_RANK, Shape, spec_of
from tensact.tensors.windows import clamped_block


class Start(NamedTuple):
    """The prelude's `Start`."""

    address: int
    code: int
    last: int
    stride: int
    period: int = 1
    width: int = 1


def starts_argument(starts: Sequence[Start]) -> HostArray:
    """The prelude's `Starts`, as the array of one element that CuPy passes by value."""
    words = np.zeros(1 + MAX_RANK * len(Start._fields), np.int64)
    given = [len(starts), *(word for start in starts for word in start)]
    words[: len(given)] = given
    return words.view(f"V{words.nbytes}")


def _code(indices: DeviceArray) -> int:
    return DTYPE_CODES[NAMES[indices.dtype]]


def components(indices: DeviceArray, windows: Windows) -> list[tuple[int, int]]:
    """The address and dtype code of each component of the first index vector."""
    step = (*indices.layout.strides, 0)[windows.vector_axis] * indices.dtype.itemsize
    count = len(windows.addressed_axes)
    return [(indices.address + at * step, _code(indices)) for at in range(count)]


def window_strides(windows: Windows, x: Strides, indices: Strides) -> tuple[Strides, Strides]:
    """The strides of x and of the indices along each axis of a gathered result, or of updates."""
    in_step = dict(zip(windows.index_batching_axes, windows.batching_axes, strict=True))
    batch = [axis for axis in range(len(indices)) if axis != windows.vector_axis]
    own = [x[in_step[axis]] if axis in in_step else 0 for axis in batch]
    other = [indices[axis] for axis in batch]
    for place, axis in zip(windows.window_axes, windows.spanned_axes(len(x)), strict=True):
        own.insert(place, x[axis])
        other.insert(place, 0)
    return tuple(own), tuple(other)


class _CheckedIndices(DeviceArray):
    """Known to be in range, so that take need not wait."""

    __slots__ = ()


def checked_on_host(plan: Plan, values: HostArray, indices: DeviceArray) -> DeviceArray:
    """A take's `indices`, which were uploaded from `values`, if all are in range."""
    if values.size:
        shape, (axis,) = plan.inputs[0].shape, plan.attributes
        require_in_range(int(values.min()), int(values.max()), shape, axis)
    return _CheckedIndices(indices.memory, indices.dtype, indices.layout)


def _take(plan: Plan) -> Kernel:
    (axis,), shape, spec = plan.attributes, plan.inputs[0].shape, plan.result
    first, end = (0, len(shape)) if axis is None else (axis % len(shape), axis % len(shape) + 1)
    length = math.prod(shape[first:end])
    check = lookup_sources.check_indices()
    program = lookup_sources.take(lookup_sources.carrier(spec.dtype))

    def require_valid(indices: DeviceArray) -> None:
        flag, walk = Flag(), walk_over(indices.shape, indices.layout.strides)
        source = np.uint64(indices.address), np.int32(_code(indices))
        check.launch_over(indices.layout.size, flag.argument, *source, np.int64(length), walk)
        if flag.wait_is_raised():  # The host's check names the index.
            checked_on_host(plan, as_cupy(converted(indices, indices.dtype)).get(), indices)

    def take_one(x: DeviceArray, index: int) -> DeviceArray:
        require_in_range(index, index, shape, axis)
        _, strides, offset = x.layout
        offset += offset_of(shape[first:end], strides[first:end], index % length)
        part = Layout(spec.shape, strides[:first] + strides[end:], offset)
        return converted(x.under(part), x.dtype)

    def take(x: DeviceArray, indices: DeviceArray) -> DeviceArray:
        if indices.layout.size and type(indices) is not _CheckedIndices:
            require_valid(indices)
        out, strides, picks = empty(spec), x.layout.strides, indices.layout.strides
        own = (*strides[:first], *[0] * len(picks), *strides[end:])
        other = (*[0] * first, *picks, *[0] * (len(shape) - end))
        program.launch_over(
            spec.size,
            *(np.uint64(array.address) for array in (out, x, indices)),
            np.int32(_code(indices)),
            np.int64(length),
            walk_over(spec.shape, own, other),
            walk_over(shape[first:end], strides[first:end]),
        )
        return out

    return take_one if plan.inputs[1].is_number else take


def _mover(plan: Plan, shape: Shape, *, into_whole: bool) -> Kernel:
    """Takes the windows, of `shape`, the whole, the strides of a walk over them, and the starts."""
    program = lookup_sources.move_windows(lookup_sources.carrier(plan.result.dtype))
    size, direction = math.prod(shape), np.int32(into_whole)

    def move(
        windows: DeviceArray, whole: DeviceArray, strides: Sequence[Strides], starts: list[Start]
    ) -> None:
        walk = walk_over(shape, windows.layout.strides, *strides)
        addresses = np.uint64(windows.address), np.uint64(whole.address)
        program.launch_over(size, *addresses, direction, walk, starts_argument(starts))

    return move


def _gather(plan: Plan) -> Kernel:
    spec, sizes = plan.result, plan.attributes[6]
    windows = windows_of(plan.inputs[1], plan.attributes)
    move = _mover(plan, spec.shape, into_whole=False)

    def gather(x: DeviceArray, indices: DeviceArray) -> DeviceArray:
        out, (shape, strides, _) = empty(spec), x.layout
        starts = [
            Start(*source, shape[axis] - sizes[axis], strides[axis])
            for source, axis in zip(
                components(indices, windows), windows.addressed_axes, strict=True
            )
        ]
        move(out, x, window_strides(windows, strides, indices.layout.strides), starts)
        return out

    return gather


def _block_mover(plan: Plan, sizes: Shape, *, into_whole: bool) -> Kernel:
    """Takes a block of `sizes`, the whole, and a number or a rank-0 array for each axis."""
    move, still = _mover(plan, sizes, into_whole=into_whole), (0,) * len(sizes)
    spec = spec_of(sizes, plan.result.dtype)
    copy = copier(spec, spec).into

    def move_block(block: DeviceArray, whole: DeviceArray, starts: Sequence[Any]) -> None:
        shape, strides, _ = whole.layout
        numbers = [0 if isinstance(start, DeviceArray) else start for start in starts]
        part = whole.under(clamped_block(whole.layout, numbers, sizes))
        on_device = [
            Start(start.address, _code(start), length - size, stride)
            for start, length, size, stride in zip(starts, shape, sizes, strides, strict=True)
            if isinstance(start, DeviceArray)
        ]
        if on_device:
            move(block, part, (strides, still), on_device)
        elif into_whole:
            copy(part, (block,))
        else:
            copy(block, (part,))

    return move_block


def _dynamic_slice(plan: Plan) -> Kernel:
    move = _block_mover(plan, plan.result.shape, into_whole=False)

    def dynamic_slice(x: DeviceArray, *starts: Any) -> DeviceArray:
        move(out := empty(plan.result), x, starts)
        return out

    return dynamic_slice


def _dynamic_update_slice(plan: Plan) -> Kernel:
    move = _block_mover(plan, plan.inputs[1].shape, into_whole=True)

    def update_slice(x: DeviceArray, update: DeviceArray, *starts: Any) -> DeviceArray:
        move(update, out := converted(x, x.dtype), starts)
        return out

    return update_slice


BINDERS: dict[ops.Op, Callable[[Plan], Kernel]] = {
    ops.TAKE: _take,
    ops.GATHER: _gather,
    ops.DYNAMIC_SLICE: _dynamic_slice,
    ops.DYNAMIC_UPDATE_SLICE: _dynamic_update_slice,
}
