"""The ops that only move elements, in plain Python."""

import operator
from collections.abc import Callable
from typing import Any

from tensact.backends.lists.loading import gather, loader, zero_of
from tensact.tensors import ops, windows
from tensact.tensors.layout import row_major
from tensact.tensors.plan import Kernel, Plan
from tensact.tensors.rounding import Values


def _moved(plan: Plan) -> Kernel:
    is_pad = plan.op is ops.PAD
    parts = plan.inputs[:1] if is_pad else plan.inputs
    moves = windows.moves(plan, [row_major(spec.shape) for spec in parts])
    loaders = [loader(spec, plan.dtype, spec.shape) for spec in plan.inputs]
    zero, size = zero_of(plan.dtype), plan.result.size

    def move(*operands: Any) -> Values:
        result = (loaders[1](operands[1]) if is_pad else [zero]) * size
        for operand, source, target in moves:
            values = gather(loaders[operand](operands[operand]), source)
            for position, value in zip(target.positions(), values, strict=True):
                result[position] = value
        return result

    return move


def _triangle(plan: Plan) -> Kernel:
    (rows, columns), (k,), zero = plan.result.shape[-2:], plan.attributes, zero_of(plan.dtype)
    keeps = operator.le if plan.op is ops.TRIL else operator.ge
    return lambda x: [
        value if keeps(at % columns - at // columns % rows, k) else zero
        for at, value in enumerate(x)
    ]


BINDERS: dict[ops.Op, Callable[[Plan], Kernel]] = {
    ops.COPY: lambda plan: list,
    ops.DIAGONAL: _moved,
    ops.EMBED_DIAGONAL: _moved,
    ops.TRIL: _triangle,
    ops.TRIU: _triangle,
    ops.CONCAT: _moved,
    ops.STACK: _moved,
    ops.PAD: _moved,
}
