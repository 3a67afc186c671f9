"""Writes reading and writing at integer indices, as LLVM instructions.

The function copies blocks of bytes between a table, at the places that the indices pick, and
another array. Its words are the addresses of the table, the other array and each index; the
bytes in a block; the length and stride of each picked axis; and for each loop its length and its
stride in each of those arrays. It returns 1, with nothing written, if an index is out of range.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from llvmlite import ir

from tensact.backends.cpu.generator import lane_memory as memory
from tensact.backends.cpu.generator.code_cache import PickForm
from tensact.backends.cpu.generator.lane_flow import Carried
from tensact.backends.cpu.generator.lane_values import BIT, INT32, compare, converted
from tensact.backends.cpu.generator.lanes import Lanes
from tensact.backends.cpu.generator.machine_code import new_function
from tensact.tensors.dtypes import INT64, KINDS, DType


def _copy(target: Lanes, source: Lanes, count: Lanes) -> None:
    arguments = [target.value, source.value, count.value, BIT(0)]
    kind = ir.FunctionType(ir.VoidType(), [x.type for x in arguments])
    builder = target.builder
    builder.call(builder.module.declare_intrinsic("llvm.memcpy.p0.p0.i64", (), kind), arguments)


def _index(word: Lanes, dtype: DType | None, length: Lanes) -> Lanes:
    """A negative one counts from the end."""
    if dtype is not None:
        (word,) = converted(memory.load(memory.pointer(word), dtype, 1), dtype, INT64)
    is_unsigned = dtype is not None and KINDS[dtype] == "u"
    return word if is_unsigned else word.unless(word < 0, word + length)


def write_pick(form: PickForm) -> Any:
    builder, word = new_function()
    starts = [word() for _ in range(2 + len(form.indices))]
    block = word()
    axes = [(word(), word()) for _ in form.indices]
    loops = [(word(), [word() for _ in starts]) for _ in range(form.loops)]

    def places() -> Iterator[tuple[Lanes, Lanes, list[Lanes]]]:
        with ExitStack() as nest:
            state, cursors = Carried(builder), starts
            for length, strides in loops:
                at = nest.enter_context(state.count(0, length))
                cursors = [x + at * stride for x, stride in zip(cursors, strides, strict=True)]
            table, other, *sources = cursors
            yield table, other, list(map(_index, sources, form.indices, (n for n, _ in axes)))

    for _, _, indices in places():
        for index, (length, _) in zip(indices, axes, strict=True):
            with builder.if_then(compare(index, ">=", length, "u").value, likely=False):
                builder.ret(INT32(1))
    for table, other, indices in places():
        for index, (_, stride) in zip(indices, axes, strict=True):
            table += index * stride
        target, source = (table, other) if form.writes else (other, table)
        _copy(memory.pointer(target), memory.pointer(source), block)
    builder.ret(INT32(0))
    return builder.function
