"""Orders a program's work into stages: fused loops, and the steps that have to run as they are.

Pieces join a group if they have its shape, and reach each buffer that it writes through one layout
only, so that what happens at one index is independent of every other. Several groups are open at a
time. None depends on another, so an unrelated op in between does not break a chain.
"""

import itertools
import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

from tensact.backends.loops.builder import LoopBuilder, Value
from tensact.backends.loops.expression import Loop
from tensact.backends.programs.pieces import (
    Constant,
    Cutter,
    Piece,
    Source,
    Window,
    bounds_of,
    joined_axis,
)
from tensact.tensors.layout import Layout, broadcast_strides, permuted, row_major
from tensact.tensors.plan import Plan
from tensact.tensors.program import Program
from tensact.tensors.spec import Shape, Spec

# These bound a loop's code, the search for a piece's group, and the loops that joins cut it into.
_MAX_PIECES = 32
_MAX_OPEN_GROUPS = 8
_MAX_REGIONS = 27


class LoopStage(NamedTuple):
    loop: Loop
    shape: Shape
    arrays: tuple[Window, ...]
    scalars: tuple[Constant | int, ...]


class StepStage(NamedTuple):
    """The program's step with this index."""

    index_: int
    buffers: tuple[int, ...]


Stage: TypeAlias = LoopStage | StepStage


class Schedule(NamedTuple):
    stages: list[Stage]
    # The program's, and then those of the buffers that were added.
    specs: list[Spec]


def buffers_of(stage: Stage) -> Iterable[int]:
    return stage.buffers if isinstance(stage, StepStage) else (x.buffer for x in stage.arrays)


def last_stages(stages: Iterable[Stage]) -> dict[int, int]:
    """For each buffer, the place of the last stage that uses it."""
    return {buffer: at for at, stage in enumerate(stages) for buffer in buffers_of(stage)}


class _Group:
    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.pieces: list[Piece] = []
        # None among the layouts stands for a read at some other index, as a join's is.
        self.layouts: dict[int, set[Layout | None]] = {}
        self.written: set[int] = set()
        # For each axis that a join cuts, where.
        self.cuts: dict[int, set[int]] = {}

    def add(self, piece: Piece) -> None:
        self.pieces.append(piece)
        for x in piece.reads:
            self.layouts.setdefault(x.buffer, set()).add(None if piece.is_join else x.layout)
        self.layouts.setdefault(piece.target.buffer, set()).add(piece.target.layout)
        self.written.add(piece.target.buffer)
        if piece.is_join:
            assert piece.plan is not None
            self.cuts.setdefault(joined_axis(piece.plan), set()).update(bounds_of(piece.plan))

    def shared_with(self, used: Iterable[int], written: Iterable[int]) -> set[int]:
        """The buffers that fix the order between this group and some other work."""
        return self.written.intersection(used) | self.layouts.keys() & set(written)

    def takes(self, other: "_Group") -> bool:
        if other.shape != self.shape or len(self.pieces) + len(other.pieces) > _MAX_PIECES:
            return False
        for buffer in self.shared_with(other.layouts, other.written):
            layout, *more = self.layouts[buffer] | other.layouts[buffer]
            if more or layout is None or layout.shape != self.shape:
                return False
        cuts = [self.cuts.get(axis, set()) | other.cuts.get(axis, set()) for axis in self._axes]
        regions = math.prod(len(bounds) - 1 for bounds in cuts if bounds)
        return regions <= (1 if other.pieces[-1].is_reduction else _MAX_REGIONS)

    @property
    def _axes(self) -> range:
        return range(len(self.shape))

    def regions(self) -> Iterator[tuple[tuple[int, int], ...]]:
        """The start and stop, on each axis, of each box within which no join changes its part."""
        bounds = (sorted(self.cuts.get(axis, {0, self.shape[axis]})) for axis in self._axes)
        return itertools.product(*map(itertools.pairwise, bounds))


def schedule(program: Program, supports: Callable[[Plan], bool]) -> Schedule:
    """`supports` says whether the back end's loops can compute an op."""
    cutter = Cutter(program, supports)
    work: list[Piece | StepStage] = []
    for at, step in enumerate(program.steps):
        pieces = cutter.pieces_of(step)
        used = tuple({*step.made, *(buffer for buffer, _ in step.places)})
        work += [StepStage(at, used)] if pieces is None else pieces
    lasting = {*range(program.inputs), *program.kept}
    ordered = _grouped(_without_final_copies(work, cutter, lasting), program)
    last_use = {buffer: at for at, x in enumerate(ordered) for buffer in _used_by(x)}
    stages: list[Stage] = []
    for at, each in enumerate(ordered):
        if isinstance(each, StepStage):
            stages.append(each)
        elif stored := {x for x in each.written if x in lasting or last_use[x] > at}:
            stages += [_loop(each, box, stored, cutter.specs) for box in each.regions()]
    return Schedule(stages, cutter.specs)


def _used_by(work: Piece | StepStage | _Group) -> Iterable[int]:
    if isinstance(work, Piece):
        return [x.buffer for x in (*work.reads, work.target)]
    return work.buffers if isinstance(work, StepStage) else work.layouts


def _without_final_copies(
    work: list[Piece | StepStage], cutter: Cutter, lasting: set[int]
) -> list[Piece | StepStage]:
    """Where a result is only made to replace a whole tensor, compute it in that tensor instead."""
    uses: dict[int, list[int]] = {}
    for at, each in enumerate(work):
        for buffer in _used_by(each):
            uses.setdefault(buffer, []).append(at)
    result: list[Piece | StepStage | None] = list(work)
    settled: set[int] = set()
    for at, copy in enumerate(work):
        if not isinstance(copy, Piece) or copy.plan or not isinstance(copy.sources[0], Window):
            continue
        old, new = copy.target, copy.sources[0]
        if (
            new.buffer in lasting
            or settled & {old.buffer, new.buffer}
            or uses[new.buffer][-1] != at
        ):
            continue
        users = [result[index] for index in uses[new.buffer]]
        first, made = uses[new.buffer][0], users[0]
        is_alike = cutter.specs[old.buffer].dtype == cutter.specs[new.buffer].dtype
        if not (is_alike and old == cutter.whole(old.buffer) == (old.buffer, new.layout)):
            continue
        if not all(isinstance(x, Piece) for x in users) or not isinstance(made, Piece):
            continue
        is_aligned = not (made.is_join or made.is_reduction)
        if made.target != new or new.buffer in (x.buffer for x in made.reads):
            continue
        if any(x.buffer == old.buffer and not (x == old and is_aligned) for x in made.reads):
            continue
        if any(first < index < at for index in uses[old.buffer]) or new.buffer < cutter.inputs:
            continue
        for index, user in zip(uses[new.buffer], users, strict=True):
            result[index] = _renamed(user, new.buffer, old.buffer)
        result[at] = None
        settled |= {old.buffer, new.buffer}
    return [each for each in result if each is not None]


def _renamed(piece: Any, before: int, after: int) -> Piece:
    def renamed(x: Any) -> Any:
        return Window(after, x.layout) if isinstance(x, Window) and x.buffer == before else x

    return Piece(piece.plan, tuple(map(renamed, piece.sources)), renamed(piece.target), piece.shape)


def _grouped(work: list[Piece | StepStage], program: Program) -> list[_Group | StepStage]:
    ordered: list[_Group | StepStage] = []
    open_groups: list[_Group] = []

    def close(group: _Group) -> None:
        open_groups.remove(group)
        ordered.append(group)

    for each in work:
        if isinstance(each, StepStage):
            step = program.steps[each.index_]
            written = [*step.made, *(buffer for buffer, _ in step.written)]
            for group in [x for x in open_groups if x.shared_with(each.buffers, written)]:
                close(group)
            ordered.append(each)
            continue
        new = _Group(each.shape)
        new.add(each)
        for group in [x for x in open_groups if x.shared_with(new.layouts, new.written)]:
            if not group.takes(new):
                close(group)
                continue
            open_groups.remove(group)
            for piece in new.pieces:
                group.add(piece)
            new = group
        open_groups.append(new)
        if each.is_reduction:
            close(new)
        elif len(open_groups) > _MAX_OPEN_GROUPS:
            close(open_groups[0])
    return [*ordered, *open_groups]


def _cropped(x: Window, box: Iterable[tuple[int, int]]) -> Window:
    """The part of a window, broadcast to the loop's rank, that lies within a box."""
    starts, stops = zip(*box, strict=True) if box else ((), ())
    strides = broadcast_strides(x.layout.shape, x.layout.strides, len(starts))
    offset = x.layout.offset + sum(map(int.__mul__, starts, strides))
    return Window(x.buffer, Layout(tuple(map(int.__sub__, stops, starts)), strides, offset))


def _loop(
    group: _Group, box: tuple[tuple[int, int], ...], stored: set[int], specs: list[Spec]
) -> LoopStage:
    """The builder gets windows in place of arrays, and sources in place of scalars."""
    builder = LoopBuilder(tuple(stop - start for start, stop in box))
    values: dict[Window, Value] = {}
    scalars: dict[tuple[Source, Any], Value] = {}

    def value_of(x: Any, dtype: Any, within: Iterable[tuple[int, int]] = box) -> Value:
        if not isinstance(x, Window):
            return scalars.get((x, dtype)) or scalars.setdefault(
                (x, dtype), builder.scalar(x, dtype)
            )
        x = _cropped(x, within)
        return values.get(x) or builder.load(x, specs[x.buffer].dtype, x)

    for piece in group.pieces:
        plan, sources, target, _ = piece
        dtype = specs[target.buffer].dtype
        if plan is None:
            value = builder.cast(value_of(sources[0], dtype), dtype)
        elif piece.is_join:
            axis, bounds = joined_axis(plan), bounds_of(plan)
            part = bisect_right(bounds, box[axis][0]) - 1
            within = list(box)
            within[axis] = box[axis][0] - bounds[part], box[axis][1] - bounds[part]
            value = builder.cast(value_of(sources[part], dtype, within), dtype)
        elif piece.is_reduction:
            if target.buffer in stored:
                builder.reduce(plan, target, value_of(sources[0], plan.dtype), target)
            continue
        else:
            value = builder.apply_plan(plan, [value_of(x, plan.dtype) for x in sources])
        values[target := _cropped(target, box)] = value
        if target.buffer in stored:
            builder.store(target, value, target)
    loop, shape, arrays, numbers = builder.finish()
    return _reducing_last_axes(LoopStage(loop, shape, tuple(arrays), tuple(numbers)))  # type: ignore[arg-type]


def loop_of(piece: Piece, specs: list[Spec]) -> LoopStage:
    group = _Group(piece.shape)
    group.add(piece)
    return _loop(group, next(group.regions()), group.written, specs)


def _reducing_last_axes(stage: LoopStage) -> LoopStage:
    loop, shape, arrays, _ = stage
    if loop.reduction is None:
        return stage
    kept = [axis for axis in range(len(shape)) if axis not in loop.reduction.axes]
    order = (*kept, *loop.reduction.axes)
    turned = [
        Window(x.buffer, row_major(tuple(shape[axis] for axis in kept)))
        if at == loop.reduction.array
        else Window(x.buffer, permuted(x.layout, order))
        for at, x in enumerate(arrays)
    ]
    reduction = loop.reduction._replace(axes=tuple(range(len(kept), len(shape))))
    shape = tuple(shape[axis] for axis in order)
    return LoopStage(loop._replace(reduction=reduction), shape, tuple(turned), stage.scalars)
