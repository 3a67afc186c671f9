"""The ops that read or write at positions which are values themselves."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensact.backends.cpu.conversion import convert, convert_into
from tensact.backends.system.threads import ThreadPolicy
from tensact.tensors import dtypes, ops
from tensact.tensors.dtypes import HostArray
from tensact.tensors.layout import Layout, row_major
from tensact.tensors.plan import Kernel, Plan
from tensact.tensors.rules.lookup import Windows, require_in_range, windows_of
from tensact.tensors.spec import MAX_BYTES, Shape
from tensact.tensors.storage import flat_span, strided_view

# Updates that scatter_add places at a time, which bounds its temporaries and its hold on the GIL.
_SCATTER_BLOCK = 1 << 20


def _take(plan: Plan, threads: ThreadPolicy) -> Kernel:
    (axis,), shape, dtype = plan.attributes, plan.result.shape, plan.dtype

    def take(x: HostArray, indices: Any) -> HostArray:
        # As a vector, so that NumPy always gives a new array.
        flat = np.ravel(indices)
        if flat.size:
            require_in_range(int(flat.min()), int(flat.max()), x.shape, axis)
        if not plan.result.size:
            return np.empty(shape, dtype)
        flat = flat.astype(np.intp, copy=False)
        if x.flags.c_contiguous:
            return x.take(flat, axis).reshape(shape)
        # np.take would first copy all of x.
        if axis is None:
            taken = x[np.unravel_index(flat % x.size, x.shape)]
        else:
            key: tuple[Any, ...] = (*[slice(None)] * (axis % x.ndim), flat)
            taken = x[key]
        return np.ascontiguousarray(taken).reshape(shape)

    return take


def _window_starts(indices: HostArray, windows: Windows) -> dict[int, HostArray]:
    """For each axis of x that has one, the start of every window, in row-major order."""
    batch, vector_axis = windows.batch_shape(indices.shape), windows.vector_axis
    vectors = np.moveaxis(indices, vector_axis, 0) if vector_axis < indices.ndim else indices[None]
    if indices.itemsize == 8:  # Still outside any tensor, but safe to convert and to add to.
        vectors = np.clip(vectors, -MAX_BYTES if indices.dtype.kind == "i" else 0, MAX_BYTES)
    components = vectors.astype(np.int64).reshape(len(vectors), math.prod(batch))
    starts = dict(zip(windows.addressed_axes, components, strict=True))
    counters = np.indices(batch, sparse=True) if windows.batching_axes else ()
    for axis, own in zip(windows.batching_axes, windows.index_batching_axes, strict=True):
        starts[axis] = np.broadcast_to(counters[own - (own > vector_axis)], batch).ravel()
    return starts


def _gather(plan: Plan, threads: ThreadPolicy) -> Kernel:
    (operand, index), sizes = plan.inputs, plan.attributes[6]
    shape, dtype = plan.result.shape, plan.dtype
    if not plan.result.size:
        return lambda x, indices: np.empty(shape, dtype)
    windows = windows_of(index, plan.attributes)
    spanned, batch = windows.spanned_axes(len(sizes)), windows.batch_shape(index.shape)
    window = tuple(sizes[axis] for axis in spanned)
    last = [n - max(size, 1) for n, size in zip(operand.shape, sizes, strict=True)]
    order = np.argsort(windows.batch_first(len(shape)))

    def gather(x: HostArray, indices: HostArray) -> HostArray:
        starts = _window_starts(indices, windows)
        span, (_, strides, offset) = flat_span(x)
        # A view of every window that fits, by its starts and then its own axes.
        every = Layout(
            (*(last[axis] + 1 for axis in starts), *window),
            tuple(strides[axis] for axis in (*starts, *spanned)),
            offset,
        )
        found = strided_view(span, every)
        if not starts:
            return np.array(np.broadcast_to(found, batch + window).transpose(order), order="C")
        found = found[tuple(np.clip(at, 0, last[axis]) for axis, at in starts.items())]
        return np.asarray(found.reshape(batch + window).transpose(order), order="C")

    return gather


def _scatter_add(plan: Plan, threads: ThreadPolicy) -> Kernel:
    _, index, update = plan.inputs
    shape, dtype, working = plan.result.shape, plan.dtype, dtypes.working_dtype(plan.dtype)
    if not update.size or not plan.result.size:
        return lambda x, indices, updates: convert(x, dtype, threads)
    windows = windows_of(index, plan.attributes)
    window = tuple(update.shape[axis] for axis in windows.window_axes)
    order, spanned = windows.batch_first(len(update.shape)), windows.spanned_axes(len(shape))
    block = max(1, _SCATTER_BLOCK // math.prod(window))

    def scatter_add(x: HostArray, indices: HostArray, updates: HostArray) -> HostArray:
        result, starts = convert(x, working, threads), _window_starts(indices, windows)
        rows = updates.transpose(order).reshape(-1, *window)
        within = dict(zip(spanned, np.indices(window, sparse=True), strict=True))
        for first in range(0, len(rows), block):
            part = slice(first, first + block)
            values = rows[part] if dtype == working else convert(rows[part], working)
            places: dict[int, HostArray] = dict(within)
            for axis, start in starts.items():
                places[axis] = start[part].reshape(-1, *[1] * len(window)) + within.get(axis, 0)
            _add_at(result, places, values)
        return result if dtype == working else convert(result, dtype, threads)

    return scatter_add


def _add_at(result: HostArray, places: dict[int, HostArray], values: HostArray) -> None:
    """`places` has coordinates by axis, 0 where it has none. Values outside are dropped."""
    strides = row_major(result.shape).strides
    position, inside = np.zeros((), np.int64), np.ones((), bool)
    for axis, at in places.items():
        inside = inside & (at >= 0) & (at < result.shape[axis])
        position = position + at * strides[axis]
    position = np.broadcast_to(position, values.shape)
    if not inside.all():
        inside = np.broadcast_to(inside, values.shape)
        position, values = position[inside], values[inside]
    # NumPy's quick loop is for vectors only.
    np.add.at(result.reshape(-1), position.ravel(), values.ravel())


def _block(x: HostArray, starts: Sequence[Any], sizes: Shape) -> HostArray:
    axes = zip(starts, sizes, x.shape, strict=True)
    firsts = [min(max(int(start), 0), n - size) for start, size, n in axes]
    key: list[Any] = [slice(at, at + size) for at, size in zip(firsts, sizes, strict=True)]
    block: HostArray = x[(*key, ...)]  # The Ellipsis keeps rank 0 a view.
    return block


def _dynamic_slice(plan: Plan, threads: ThreadPolicy) -> Kernel:
    sizes, dtype = plan.result.shape, plan.dtype
    return lambda x, *starts: convert(_block(x, starts, sizes), dtype, threads)


def _dynamic_update_slice(plan: Plan, threads: ThreadPolicy) -> Kernel:
    def update_slice(x: HostArray, update: HostArray, *starts: Any) -> HostArray:
        result = convert(x, x.dtype, threads)
        convert_into(update, _block(result, starts, update.shape), threads)
        return result

    return update_slice


BINDERS: dict[ops.Op, Callable[[Plan, ThreadPolicy], Kernel]] = {
    ops.TAKE: _take,
    ops.GATHER: _gather,
    ops.SCATTER_ADD: _scatter_add,
    ops.DYNAMIC_SLICE: _dynamic_slice,
    ops.DYNAMIC_UPDATE_SLICE: _dynamic_update_slice,
}
