"""Shares attention's work out to blocks, by shapes alone: lengths are read only on the GPU."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from tensact.backends.cuda import launch
from tensact.backends.cuda.allocation import empty
from tensact.backends.cuda.array import DeviceArray
from tensact.backends.cuda.attention_source import KEYS, ROWS, attention_program, merge_program
from tensact.backends.cuda.launch import Axis, Strides, ceil_div, power_of_two_from
from tensact.backends.cuda.prelude import BLOCK
from tensact.tensors.dtypes import INT64
from tensact.tensors.layout import merged_axes
from tensact.tensors.ops.attention import scale_of
from tensact.tensors.plan import OpFunction, Plan
from tensact.tensors.spec import spec_of

# Keys are split until about this many blocks have work, so that a few queries fill a GPU.
BUSY_BLOCKS = 512
# One thread merges an element's splits.
_MAX_SPLITS = 64
# Walks of this rank or less share a kernel.
_LEAST_RANK = 4
# How many sets of strides a plan remembers its arguments for.
_MAX_LAYOUTS = 32


def bind_attention(plan: Plan) -> OpFunction:
    result, (causal, scale) = plan.result, plan.attributes
    if not result.size:
        return lambda *operands: empty(result)
    *batch, heads, queries, values = result.shape
    groups, keys, features = plan.inputs[1].shape[-3:]
    rows, width = heads // groups * queries, min(BLOCK, power_of_two_from(values))
    tiles = math.prod(batch) * groups * ceil_div(rows, ROWS) * ceil_div(values, width)
    splits = max(1, min(BUSY_BLOCKS // tiles, ceil_div(keys, KEYS), _MAX_SPLITS))
    parts = spec_of((result.size // values, splits, values + 2), plan.dtype)
    grid, merge_grid = map(launch.grid_of, (tiles * splits, ceil_div(result.size, BLOCK)))
    merge_counts = np.int64(result.size), np.int64(values), np.int32(splits)

    @lru_cache(_MAX_LAYOUTS)
    def geometry(q: Strides, k: Strides, v: Strides, lengths: Strides) -> tuple[int, Any]:
        """The rank of the walk, and the arguments that follow the operands."""
        along = zip(q, k, v, lengths or (0,) * len(batch), strict=False)
        axes: list[Axis] = [*zip(batch, along, strict=True)]
        axes.append((groups, (q[-3] * (heads // groups), k[-3], v[-3], 0)))
        axes = merged_axes(axes) or [(1, (0,) * 4)]
        rank = max(len(axes), _LEAST_RANK)
        counts = tiles * splits, rows, queries, keys, features, values, *q[-3:], *k[-2:], *v[-2:]
        return rank, (
            plan.dtype.type(scale_of(scale, features)),
            *map(np.int64, counts),
            *map(np.int32, (causal, width, splits)),
            launch.walk_argument(axes, rank),
        )

    def attention(
        q: DeviceArray, k: DeviceArray, v: DeviceArray, lengths: DeviceArray | int
    ) -> DeviceArray:
        if isinstance(lengths, DeviceArray):
            strides = lengths.layout.strides
        else:
            lengths, strides = min(max(lengths, 0), keys), ()
        rank, arguments = geometry(q.layout.strides, k.layout.strides, v.layout.strides, strides)
        dtype, *given = launch.array_or_number(lengths, INT64)
        out = empty(result)
        target = out if splits == 1 else empty(parts)
        addresses = [np.uint64(x.address) for x in (target, q, k, v)]
        program = attention_program(rank, result.dtype, q.dtype, k.dtype, v.dtype, dtype)
        program.launch(grid, (*addresses, *given, *arguments))
        if splits > 1:
            merged = np.uint64(out.address), addresses[0], *merge_counts
            merge_program(result.dtype).launch(merge_grid, merged)
        return out

    return attention
