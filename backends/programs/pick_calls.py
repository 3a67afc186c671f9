"""Native calls for `take`, and for reading and writing at integer tensors of indices."""

import math
from typing import Any

import numpy as np

from tensact.backends.cpu.generator.code_cache import PickForm, code_for
from tensact.backends.programs.call_words import MAX_WORK, NativeCall, Word, word_of
from tensact.backends.programs.pieces import Source, Window
from tensact.tensors import ops
from tensact.tensors.dtypes import KINDS
from tensact.tensors.layout import Layout, broadcast_strides, row_major
from tensact.tensors.plan import Plan

_READ, _WRITE = "tensact.index", "tensact.set_index"
_PICKED, _WHOLE, _ELLIPSIS = ("operand",), ("slice", None, None, None), ("ellipsis",)
# For more blocks than this, NumPy's own loops make up for the call from Python.
_MAX_BLOCKS = 2048


def is_pick(plan: Plan) -> bool:
    return plan.op is ops.TAKE or plan.op.name in (_READ, _WRITE)


def _picked_axes(plan: Plan, rank: int) -> tuple[list[int], int] | None:
    """The axes that the indices pick along, and where the result has the indices' own axes."""
    if plan.op is ops.TAKE:
        axis = 0 if rank == 1 else plan.attributes[0]
        return None if axis is None or not rank else ([axis % rank], axis % rank)
    key: list[Any] = list(plan.attributes[0][0][1][1:])
    if not set(key) <= {_PICKED, _WHOLE, _ELLIPSIS} or _PICKED not in key:
        return None
    places = [at for at, index in enumerate(key) if index == _PICKED]
    gap = key.index(_ELLIPSIS) if _ELLIPSIS in key else len(key)
    axes = [at if at < gap else at + rank - len(key) for at in places]
    # As in NumPy, indices that stand apart in the key put their axes first.
    return axes, axes[0] if places[-1] - places[0] < len(places) else 0


def _loops(
    table: Layout, other: Layout, indices: list[Layout], axes: list[int], first: int
) -> list[tuple[int, ...]]:
    """Each loop's length, and its strides in the table, the other array and the indices."""
    common = np.broadcast_shapes(*(index.shape for index in indices))
    kept = [axis for axis in range(len(table.shape)) if axis not in axes]
    others = list(broadcast_strides(other.shape, other.strides, len(common) + len(kept)))
    along = [broadcast_strides(index.shape, index.strides, len(common)) for index in indices]
    loops = [(n, 0, others.pop(first), *rest) for n, *rest in zip(common, *along, strict=True)]
    for axis, stride in zip(kept, others, strict=True):
        loops.append((table.shape[axis], table.strides[axis], stride, *[0] * len(indices)))
    return [loop for loop in loops if loop[0] > 1]


def pick_call(plan: Plan, sources: list[Source], result: Window | None) -> NativeCall | None:
    """With no result, the last source is the value to write."""
    table, *indices, other = [*sources, result] if result else sources
    specs = [*plan.inputs, plan.result] if result else plan.inputs
    dtype, index_specs = specs[0].dtype, specs[1:-1]
    if not isinstance(table, Window) or not isinstance(other, Window) or specs[-1].dtype != dtype:
        return None
    if not all(x.size for x in specs) or any(KINDS[x.dtype] not in "iu" for x in index_specs):
        return None
    if not result and any(x.buffer == table.buffer for x in sources[1:] if isinstance(x, Window)):
        return None
    if (picked := _picked_axes(plan, len(table.layout.shape))) is None:
        return None
    layouts = [x.layout if isinstance(x, Window) else row_major(()) for x in indices]
    loops, block = _loops(table.layout, other.layout, layouts, *picked), 1
    while loops and loops[-1][1:] == (block, block, *[0] * len(indices)):
        block *= loops.pop()[0]
    blocks = math.prod(loop[0] for loop in loops)
    if blocks > _MAX_BLOCKS or blocks * block > MAX_WORK:
        return None
    words: list[Word] = [table, other, *(word_of(x, "q") for x in indices), block * dtype.itemsize]
    for axis in picked[0]:
        words += table.layout.shape[axis], table.layout.strides[axis] * dtype.itemsize
    units = [1, dtype.itemsize, dtype.itemsize, *(x.dtype.itemsize for x in index_specs)]
    words += [n * unit for loop in loops for n, unit in zip(loop, units, strict=True)]
    index_dtypes = tuple(None if x.is_number else x.dtype for x in index_specs)
    return NativeCall(code_for(PickForm(index_dtypes, len(loops), not result)), words)
