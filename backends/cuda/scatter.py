"""scatter_add without atomics, so that a run repeats bit for bit.

The updates are cut into rows, along the window axes that no index moves. Two rows then land on the
same elements or on none in common. They are sorted by where they land, and those that meet are
added in the CPU's order.
"""

import math
from collections.abc import Sequence

import numpy as np

from tensact.backends.cuda import lookup_sources
from tensact.backends.cuda.allocation import empty
from tensact.backends.cuda.array import DeviceArray
from tensact.backends.cuda.elementwise import converted
from tensact.backends.cuda.launch import Program, Strides, walk_over
from tensact.backends.cuda.lookup import Start, components, starts_argument, window_strides
from tensact.tensors.dtypes import INT64, NAMES, HostArray
from tensact.tensors.layout import row_major
from tensact.tensors.ops.gather import windows_of
from tensact.tensors.plan import Kernel, Plan
from tensact.tensors.spec import spec_of


def _sorted(aims: DeviceArray, merge: Program) -> DeviceArray:
    rows, run = aims.shape[0], 1
    spare = empty(spec_of(aims.shape, aims.dtype))
    while run < rows:
        merge.launch_over(rows, np.uint64(spare.address), np.uint64(aims.address), np.int64(run))
        aims, spare, run = spare, aims, run * lookup_sources.MERGED_RUNS
    return aims


def bind_scatter_add(plan: Plan) -> Kernel:
    _, index, update = plan.inputs
    shape, dtype, lengths = plan.result.shape, plan.result.dtype, update.shape
    if not update.size or not plan.result.size:
        return lambda x, indices, updates: converted(x, dtype)
    windows, strides = windows_of(index, plan.attributes), row_major(shape).strides
    # For each axis of x that a window runs along, that axis of the updates.
    runs_along = dict(zip(windows.spanned_axes(len(shape)), windows.window_axes, strict=True))
    within = [own for axis, own in runs_along.items() if axis not in windows.addressed_axes]
    across = [own for own in windows.batch_first(len(lengths)) if own not in within]
    rows, width = (math.prod(lengths[own] for own in axes) for axes in (across, within))
    periods = dict(zip(across, row_major(tuple(lengths[a] for a in across)).strides, strict=True))
    bounds = []
    for axis in windows.addressed_axes:
        own = runs_along.get(axis)
        window = (1, 1) if own is None else (periods[own], lengths[own])
        bounds.append((shape[axis] - 1, strides[axis], *window))
    # A start brings the whole offset along its axis, so the walk must not.
    unaddressed = tuple(0 if a in windows.addressed_axes else s for a, s in enumerate(strides))
    aim, merge = lookup_sources.aim_updates(), lookup_sources.merge_aims()
    add = lookup_sources.add_rows(NAMES[dtype])

    def walk(axes: Sequence[int], *operands: Strides) -> HostArray:
        return walk_over(*(tuple(each[own] for own in axes) for each in (lengths, *operands)))

    def scatter_add(x: DeviceArray, indices: DeviceArray, updates: DeviceArray) -> DeviceArray:
        out, aims = converted(x, dtype), empty(spec_of((rows, 2), INT64))
        target, picks = window_strides(windows, unaddressed, indices.layout.strides)
        source, sources = updates.layout.strides, components(indices, windows)
        starts = starts_argument([Start(*a, *b) for a, b in zip(sources, bounds, strict=True)])
        aim.launch_over(rows, np.uint64(aims.address), walk(across, target, source, picks), starts)
        aims = _sorted(aims, merge)
        add.launch_over(
            update.size,
            *(np.uint64(array.address) for array in (out, updates, aims)),
            *(np.int64(rows), np.int64(width), walk(within, target, source)),
        )
        return out

    return scatter_add
