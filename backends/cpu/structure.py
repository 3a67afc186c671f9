"""The ops that only move elements."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tensact.backends.cpu.conversion import convert, convert_into
from tensact.backends.system.threads import ThreadPolicy
from tensact.tensors import ops, windows
from tensact.tensors.dtypes import HostArray
from tensact.tensors.layout import row_major
from tensact.tensors.plan import Kernel, Plan
from tensact.tensors.storage import flat_span, strided_view


def _copy(plan: Plan, threads: ThreadPolicy) -> Kernel:
    return partial(convert, dtype=plan.dtype, threads=threads)


def _placed(plan: Plan, threads: ThreadPolicy) -> Kernel:
    """Whole operands, each into its own part of the result."""
    moves = windows.moves(plan, [row_major(spec.shape) for spec in plan.inputs])
    allocate: Kernel = np.zeros if windows.needs_fill(plan) else np.empty
    shape, dtype = plan.result.shape, plan.dtype

    def place(*parts: HostArray) -> HostArray:
        result: HostArray = allocate(shape, dtype)
        for operand, _, target in moves:
            convert_into(parts[operand], strided_view(result, target), threads)
        return result

    return place


def _cut(plan: Plan, threads: ThreadPolicy) -> Kernel:
    """Some of one operand's elements, over pad's value if there is one."""
    shape, dtype = plan.result.shape, plan.dtype

    def cut(x: HostArray, value: Any = None) -> HostArray:
        result = np.empty(shape, dtype)
        if value is not None:
            result[...] = value
        span, layout = flat_span(x)
        for _, source, target in windows.moves(plan, [layout]):
            convert_into(strided_view(span, source), strided_view(result, target), threads)
        return result

    return cut


def _triangle(plan: Plan, threads: ThreadPolicy) -> Kernel:
    shape, dtype = plan.result.shape, plan.dtype
    rows, columns = shape[-2:]
    k = min(max(plan.attributes[0], -rows), columns)
    keeps = np.less_equal if plan.op is ops.TRIL else np.greater_equal

    def triangle(x: HostArray) -> HostArray:
        result = np.zeros(shape, dtype)
        if result.size:
            np.copyto(result, x, where=keeps(np.arange(columns), np.arange(k, k + rows)[:, None]))
        return result

    return triangle


BINDERS: dict[ops.Op, Callable[[Plan, ThreadPolicy], Kernel]] = {
    ops.COPY: _copy,
    ops.DIAGONAL: _cut,
    ops.EMBED_DIAGONAL: _placed,
    ops.TRIL: _triangle,
    ops.TRIU: _triangle,
    ops.CONCAT: _placed,
    ops.STACK: _placed,
    ops.PAD: _cut,
}
