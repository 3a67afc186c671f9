"""Native calls for `take`, and for reading and writing at integer tensors of indices."""

import math
from typing import Any

import numpy as np

from tensact.backends.cpu.generator.code_cache import PickForm, code_for
from tensact.backends.programs.call_words import MAX_WORK, NativeCall, Word
from tensact.backends.programs.pieces import Source, Window
from tensact.tensors import ops
from tensact.tensors.dtypes import KINDS
from tensact.tensors.layout import Layout, broadcast_strides
from tensact.tensors.plan import Plan

_READ, _WRITE = "tensact.index", "tensact.set_index"
_PICKED, _WHOLE, _ELLIPSIS = ("operand",), ("slice", None, None, None), ("ellipsis",)
# For more blocks than this, NumPy's own loops make up for the call from Python.
_MAX_BLOCKS = 2048


def is_pick(plan: Plan) -> bool:
    return plan.op is ops.TAKE or plan.op.name in (_READ, _WRITE)


def _picked_axes(plan: Plan, rank: int) -> tuple[dict[int, int | None], int] | None:
    """Each picked axis with its index, or None for a tensor; and where the tensors' own axes go."""
    if plan.op is ops.TAKE:
        axis = 0 if rank == 1 else plan.attributes[0]
        return None if axis is None or not rank else ({axis % rank: None}, axis % rank)
    key: list[Any] = list(plan.attributes[0][0][1][1:])
    places = [at for at, index in enumerate(key) if index not in (_WHOLE, _ELLIPSIS)]
    if _PICKED not in key or any(key[at] != _PICKED and type(key[at]) is not int for at in places):
        return None
    gap = key.index(_ELLIPSIS) if _ELLIPSIS in key else len(key)
    axes = {
        at if at < gap else at + rank - len(key): None if key[at] == _PICKED else key[at]
        for at in places
    }
    # As in NumPy, indices that stand apart in the key put their axes first.
    return axes, min(axes) if places[-1] - places[0] < len(places) else 0


def pick_call(plan: Plan, sources: list[Source], result: Window | None) -> NativeCall | None:
    """With no result, the last source is the value to write."""
    windows = [x for x in (*sources, result) if isinstance(x, Window)]
    specs = [*plan.inputs, plan.result] if result else plan.inputs
    if len(windows) < len(specs) or not all(x.layout.size for x in windows):
        return None
    (table, *indices, other), dtype = windows, specs[0].dtype
    index_dtypes = tuple(spec.dtype for spec in specs[1:-1])
    if specs[-1].dtype != dtype or any(KINDS[each] not in "iu" for each in index_dtypes):
        return None
    if result is None and any(x.buffer == table.buffer for x in windows[1:]):
        return None
    if (picked := _picked_axes(plan, len(table.layout.shape))) is None:
        return None
    (axes, first), (shape, strides, offset) = picked, table.layout
    offset += sum(index % shape[at] * strides[at] for at, index in axes.items() if index)
    table = Window(table.buffer, Layout(shape, strides, offset))
    common = np.broadcast_shapes(*(x.layout.shape for x in indices))
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    rank = len(common) + len(kept)
    others = list(broadcast_strides(other.layout.shape, other.layout.strides, rank))
    own = [others.pop(first) for _ in common]
    along = zip(*(broadcast_strides(*x.layout[:2], len(common)) for x in indices), strict=True)
    # Each loop's length, and its strides in the table, the other array and the indices.
    loops = [(n, 0, stride, *rest) for n, stride, rest in zip(common, own, along, strict=True)]
    unmoved = (0,) * len(indices)
    loops += [(shape[at], strides[at], x, *unmoved) for at, x in zip(kept, others, strict=True)]
    loops, block = [loop for loop in loops if loop[0] > 1], 1
    while loops and loops[-1][1:] == (block, block, *unmoved):
        block *= loops.pop()[0]
    blocks = math.prod(loop[0] for loop in loops)
    if blocks > _MAX_BLOCKS or blocks * block > MAX_WORK:
        return None
    sizes = [1, *(x.itemsize for x in (dtype, dtype, *index_dtypes))]
    words: list[Word] = [table, other, *indices, block * dtype.itemsize]
    varying = [axis for axis, index in axes.items() if index is None]
    words += [n for axis in varying for n in (shape[axis], strides[axis] * dtype.itemsize)]
    words += [n * size for loop in loops for n, size in zip(loop, sizes, strict=True)]
    return NativeCall(code_for(PickForm(index_dtypes, len(loops), result is None)), words)
