"""The ops that move blocks of elements, as a fill and some copies between layouts."""

from collections.abc import Sequence
from typing import NamedTuple

from tensact.tensors import ops
from tensact.tensors.arguments import normalize_axes
from tensact.tensors.layout import Layout, row_major
from tensact.tensors.plan import Plan
from tensact.tensors.spec import Shape


class Move(NamedTuple):
    """Copy `source`, in one operand's storage, to `target`, in the compact result. Never empty."""

    operand: int
    source: Layout
    target: Layout


def needs_fill(plan: Plan) -> bool:
    """Whether the moves leave gaps, which hold pad's value or else zero."""
    return plan.op is ops.PAD or plan.op is ops.EMBED_DIAGONAL


def moves(plan: Plan, layouts: Sequence[Layout]) -> list[Move]:
    """For diagonal, embed_diagonal, concat, stack and pad, whose value needs no layout.

    The parts of a concat or a stack may differ from the result in dtype.
    """
    result, x = row_major(plan.result.shape), layouts[0]
    if plan.op is ops.DIAGONAL:
        pairs = [(diagonal(x, *plan.attributes), result)]
    elif plan.op is ops.EMBED_DIAGONAL:
        pairs = [(x, diagonal(result, *plan.attributes))]
    elif plan.op is ops.PAD:
        pairs = [_padded(x, result, *plan.attributes)]
    else:
        places = _places(result, plan.attributes[0], [part.shape for part in layouts])
        pairs = list(zip(layouts, places, strict=True))
    return [Move(operand, *pair) for operand, pair in enumerate(pairs) if pair[0].size]


def diagonal(layout: Layout, offset: int, axis1: int, axis2: int) -> Layout:
    """The diagonal of two axes, as a new last axis."""
    shape, strides, start = layout
    rows, columns = normalize_axes("diagonal", (axis1, axis2), shape)
    length = max(0, min(shape[rows] + min(offset, 0), shape[columns] - max(offset, 0)))
    if length:
        start += offset * strides[columns] if offset > 0 else -offset * strides[rows]
    kept = [axis for axis in range(len(shape)) if axis not in (rows, columns)]
    return Layout(
        (*(shape[axis] for axis in kept), length),
        (*(strides[axis] for axis in kept), strides[rows] + strides[columns]),
        start,
    )


def clamped_block(layout: Layout, starts: Sequence[int], sizes: Shape) -> Layout:
    """The block of a dynamic slice, moved as little as it takes to lie within `layout`."""
    axes = zip(starts, sizes, layout.shape, layout.strides, strict=True)
    shift = sum(min(max(start, 0), n - size) * stride for start, size, n, stride in axes)
    return Layout(sizes, layout.strides, layout.offset + shift)


def _places(result: Layout, axis: int, parts: Sequence[Shape]) -> list[Layout]:
    """Where each part of a concat, or of a stack, lies."""
    axis %= len(result.shape)
    strides, step = result.strides, result.strides[axis]
    if len(parts[0]) < len(result.shape):
        strides = strides[:axis] + strides[axis + 1 :]
        return [Layout(shape, strides, at * step) for at, shape in enumerate(parts)]
    places, offset = [], 0
    for shape in parts:
        places.append(Layout(shape, strides, offset))
        offset += shape[axis] * step
    return places


def _padded(
    x: Layout, result: Layout, low: Shape, high: Shape, interior: Shape
) -> tuple[Layout, Layout]:
    """The elements of x that no crop removes, and where they land."""
    shape, strides, source, target = [], [], x.offset, 0
    for axis, gap in enumerate(interior or (0,) * len(low)):
        step = gap + 1
        # Element i lands at low + i * step.
        first = max(0, -(low[axis] // step))
        end = min(x.shape[axis], (result.shape[axis] - 1 - low[axis]) // step + 1)
        shape.append(max(0, end - first))
        # A step that is never taken may be too large for a machine word.
        strides.append(result.strides[axis] * (step if end - first > 1 else 1))
        source += first * x.strides[axis]
        target += (low[axis] + first * step) * result.strides[axis]
    return Layout(tuple(shape), x.strides, source), Layout(tuple(shape), tuple(strides), target)
