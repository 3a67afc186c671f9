"""The order in which a generated loop visits its indices, and the facts that its code depends on.

Whatever moves with the index is a cursor: each array that is loaded or stored, each axis that an
`Index` reads, and the reduction's result. Axes are sorted and merged by the cursors' strides alone.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from tensact.backends.loops.array_checks import ArrayLayout, check_arrays
from tensact.backends.loops.expression import Index, Load, Loop
from tensact.tensors.errors import Unsupported
from tensact.tensors.layout import broadcast_strides, merged_axes
from tensact.tensors.spec import Shape

# How much of a row is done before the next, where an array lies across the rows.
_TILE = 256
_CACHE_LINE = 64


class Pace(enum.IntEnum):
    """How a cursor moves along the innermost axis."""

    STILL = 0
    UNIT = 1
    STRIDED = 2


class Cursors(NamedTuple):
    """What the cursors stand for, in their order. A reduction's result comes last."""

    arrays: tuple[int, ...]
    axes: tuple[int, ...]


class Form(NamedTuple):
    """All that a loop's code depends on."""

    loop: Loop
    paces: tuple[Pace, ...]
    rank: int
    # How many axes, the outermost, a reduction keeps. With none, each part gives a running total.
    kept: int


class Axis(NamedTuple):
    length: int
    # One for each cursor.
    strides: tuple[int, ...]


class Walk(NamedTuple):
    form: Form
    axes: tuple[Axis, ...]
    tile: int


def cursors_of(loop: Loop) -> Cursors:
    arrays = {step.array for step in loop.steps if isinstance(step, Load)}
    arrays.update(store.array for store in loop.stores)
    axes = {step.axis for step in loop.steps if isinstance(step, Index)}
    return Cursors(tuple(sorted(arrays)), tuple(sorted(axes)))


def plan_walk(loop: Loop, shape: Shape, layouts: Sequence[ArrayLayout]) -> Walk:
    check_arrays(loop, shape, layouts, strides_in_bytes=True)
    cursors, every = cursors_of(loop), range(len(shape))
    columns = [broadcast_strides(*layouts[slot][:2], len(shape)) for slot in cursors.arrays]
    columns += [tuple(int(axis == read) for axis in every) for read in cursors.axes]
    units = [layouts[slot][2].itemsize for slot in cursors.arrays] + [1] * len(cursors.axes)
    kept = 0
    if loop.reduction:
        kept = _kept_axes(loop.reduction.axes, shape)
        columns.append(tuple(_result_strides(shape, kept, layouts[loop.reduction.array])))
        units.append(0)
    axes = [Axis(shape[axis], tuple(column[axis] for column in columns)) for axis in every]
    arrays, once = len(cursors.arrays), Axis(1, tuple(units))
    outer = (_merged(axes[:kept], arrays) or [once]) if kept else []
    inner = _merged(axes[kept:], arrays) or [once]
    if len(outer) + len(inner) == 1:  # One row needs no code of its own.
        inner.insert(0, once)
    paces = tuple(
        Pace.STILL if stride == 0 else Pace.UNIT if stride == unit else Pace.STRIDED
        for stride, unit in zip(inner[-1].strides, units, strict=True)
    )
    tile = _TILE if _bring_crossing_axis_in(inner, arrays) else inner[-1].length
    return Walk(Form(loop, paces, len(outer) + len(inner), len(outer)), (*outer, *inner), tile)


def _kept_axes(reduced: tuple[int, ...], shape: Shape) -> int:
    kept = len(shape) - len(reduced)
    if sorted(reduced) != list(range(kept, len(shape))):
        raise Unsupported(f"run_loop: axes {reduced} of {shape} are not the last ones")
    if 0 in shape[kept:]:
        raise Unsupported("run_loop: the reduction has no terms")
    return kept


def _result_strides(shape: Shape, kept: int, result: ArrayLayout) -> list[int]:
    return [*result[1][:kept], *[0] * (len(shape) - kept)]


def _merged(axes: list[Axis], arrays: int) -> list[Axis]:
    """In memory order, and as few as the strides allow."""
    ordered = sorted(axes, key=lambda axis: -sum(map(abs, axis.strides[:arrays])))
    return [Axis(*axis) for axis in merged_axes(ordered)]


def _bring_crossing_axis_in(axes: list[Axis], arrays: int) -> bool:
    """Reorder `axes` for tiling, and say whether the loop needs it.

    It does if a row takes just one element from each of an array's cache lines. The axis that lies
    along those lines then moves next to the row's, so that the following rows reuse them.
    """
    for cursor in range(arrays):
        if abs(axes[-1].strides[cursor]) < _CACHE_LINE:
            continue
        for at, axis in enumerate(axes[:-1]):
            if axis.length > 1 and 0 < abs(axis.strides[cursor]) < _CACHE_LINE:
                axes.insert(len(axes) - 2, axes.pop(at))
                return True
    return False
