"""The ops that read or write at positions which are values themselves, in plain Python."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any

from tensact.backends.lists.loading import gather, rounding
from tensact.tensors import ops
from tensact.tensors.layout import permuted, row_major
from tensact.tensors.plan import Kernel, Plan
from tensact.tensors.rounding import Values
from tensact.tensors.rules.lookup import Windows, require_in_range, windows_of
from tensact.tensors.spec import Shape
from tensact.tensors.windows import clamped_block


def _take(plan: Plan) -> Kernel:
    (operand, index), (axis,) = plan.inputs, plan.attributes
    shape, at = ((operand.size,), 0) if axis is None else (operand.shape, axis % len(operand.shape))
    length, run = shape[at], math.prod(shape[at + 1 :])

    def take(x: Values, indices: Any) -> Values:
        indices = [indices] if index.is_number else indices
        if indices:
            require_in_range(min(indices), max(indices), operand.shape, axis)
        result: Values = []
        for block in range(0, len(x), length * run or 1):
            for first in (block + taken % length * run for taken in indices):
                result += x[first : first + run]
        return result

    return take


def _window_starts(indices: Values, shape: Shape, windows: Windows, rank: int) -> Iterator[Values]:
    """Where in x each window starts, in row-major order."""
    vector_axis, strides = windows.vector_axis, (*row_major(shape).strides, 0)
    for place in product(*map(range, windows.batch_shape(shape))):
        place = (*place[:vector_axis], 0, *place[vector_axis:])
        first, start = sum(map(operator.mul, place, strides)), [0] * rank
        for component, axis in enumerate(windows.addressed_axes):
            start[axis] = indices[first + component * strides[vector_axis]]
        for axis, own in zip(windows.batching_axes, windows.index_batching_axes, strict=True):
            start[axis] = place[own]
        yield start


def _gather(plan: Plan) -> Kernel:
    (operand, index), shape = plan.inputs, plan.result.shape
    if not plan.result.size:
        return lambda x, indices: []
    windows, layout = windows_of(index, plan.attributes), row_major(operand.shape)
    sizes = tuple(max(size, 1) for size in plan.attributes[6])  # A batching axis may say 0.
    targets = permuted(row_major(shape), windows.batch_first(len(shape)))

    def gather_windows(x: Values, indices: Values) -> Values:
        found: Values = []
        for start in _window_starts(indices, index.shape, windows, len(sizes)):
            found += gather(x, clamped_block(layout, start, sizes))
        return _written(found, targets.positions(), found)

    return gather_windows


def _scatter_add(plan: Plan) -> Kernel:
    (_, index, update), shape, finish = plan.inputs, plan.result.shape, rounding(plan.dtype)
    if not update.size:
        return lambda x, indices, updates: list(x)
    windows, strides = windows_of(index, plan.attributes), row_major(shape).strides
    sources = permuted(row_major(update.shape), windows.batch_first(len(update.shape)))
    sizes = [1] * len(shape)
    for axis, own in zip(windows.spanned_axes(len(shape)), windows.window_axes, strict=True):
        sizes[axis] = update.shape[own]

    def scatter_add(x: Values, indices: Values, updates: Values) -> Values:
        result, terms = list(x), iter(gather(updates, sources))
        for start in _window_starts(indices, index.shape, windows, len(shape)):
            window = (range(at, at + size) for at, size in zip(start, sizes, strict=True))
            for place in product(*window):
                term = next(terms)
                if all(0 <= at < n for at, n in zip(place, shape, strict=True)):
                    result[sum(map(operator.mul, place, strides))] += term
        return finish(result)

    return scatter_add


def _written(base: Values, positions: Sequence[int], values: Values) -> Values:
    result = list(base)
    for position, value in zip(positions, values, strict=True):
        result[position] = value
    return result


def _numbers(starts: Sequence[Any]) -> list[int]:
    return [start[0] if type(start) is list else start for start in starts]


def _dynamic_slice(plan: Plan) -> Kernel:
    layout, sizes = row_major(plan.inputs[0].shape), plan.result.shape
    return lambda x, *starts: gather(x, clamped_block(layout, _numbers(starts), sizes))


def _dynamic_update_slice(plan: Plan) -> Kernel:
    layout, sizes = row_major(plan.result.shape), plan.inputs[1].shape
    return lambda x, update, *starts: _written(
        x, clamped_block(layout, _numbers(starts), sizes).positions(), update
    )


BINDERS: dict[ops.Op, Callable[[Plan], Kernel]] = {
    ops.TAKE: _take,
    ops.GATHER: _gather,
    ops.SCATTER_ADD: _scatter_add,
    ops.DYNAMIC_SLICE: _dynamic_slice,
    ops.DYNAMIC_UPDATE_SLICE: _dynamic_update_slice,
}
