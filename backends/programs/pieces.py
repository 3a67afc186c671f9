"""Rewrites a program's steps as pieces, each of which a loop can compute at every index."""

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple, TypeAlias

from tensact.backends.loops.expression import is_step
from tensact.tensors import dtypes, ops
from tensact.tensors.aliasing import overlap
from tensact.tensors.dtypes import KINDS
from tensact.tensors.indexing import sliced
from tensact.tensors.layout import Layout, row_major
from tensact.tensors.ops.reduction import reduced_axes
from tensact.tensors.plan import Plan, plan_for
from tensact.tensors.program import Operand, Program, Step
from tensact.tensors.spec import Shape, Spec, spec_of

# A join of more parts is no single piece, because each part needs a loop of its own.
_MAX_JOINED = 4
# From this size, a sum across rows is quicker in the back end's own kernel than in a loop.
_MAX_CROSSING_REDUCTION = 1 << 11


class Window(NamedTuple):
    """A place whose layout is spelled out."""

    buffer: int
    layout: Layout


class Constant(NamedTuple):
    value: int


# An integer is the position of one of the call's numbers.
Source: TypeAlias = Window | Constant | int


class Piece(NamedTuple):
    """An elementwise op, a reduction or a concat. With no plan, it copies or converts."""

    plan: Plan | None
    sources: tuple[Source, ...]
    target: Window
    shape: Shape

    @property
    def reads(self) -> list[Window]:
        return [x for x in self.sources if isinstance(x, Window)]

    @property
    def is_reduction(self) -> bool:
        return self.plan is not None and self.plan.op.kind is ops.Kind.REDUCTION

    @property
    def is_join(self) -> bool:
        return self.plan is not None and self.plan.op is ops.CONCAT


class Cutter:
    """It adds buffers of its own to `specs`, for what lies between the pieces of one step."""

    def __init__(self, program: Program, supports: Callable[[Plan], bool]) -> None:
        self.specs, self.inputs = list(program.specs), program.inputs
        self._supports = supports

    def source(self, operand: Operand) -> Source:
        if isinstance(operand, int):
            return operand
        return self.whole(operand[0]) if operand[1] is None else Window(operand[0], operand[1])

    def whole(self, buffer: int) -> Window:
        return Window(buffer, row_major(self.specs[buffer].shape))

    def pieces_of(self, step: Step) -> list[Piece] | None:
        """None if the step has to run as it is."""
        plan = step.action
        if not isinstance(plan, Plan) or plan.has_several:
            return None
        if not all(spec.size for spec in (plan.result, *plan.operands)):
            return None
        sources = tuple(map(self.source, step.operands))
        target = sources[plan.destination] if not step.made else self.whole(step.made[0])  # type: ignore[index]
        assert isinstance(target, Window)
        pieces = self._cut(plan, sources[: len(plan.inputs)], target)
        if pieces is None or not all(
            x.plan is None or x.is_join or self._supports(x.plan) for x in pieces
        ):
            return None
        return [part for piece in pieces for part in self._apart(piece)]

    def _cut(self, plan: Plan, sources: tuple[Source, ...], target: Window) -> list[Piece] | None:
        op, shape = plan.op, target.layout.shape
        if is_step(op) or op is ops.SILU:
            return [Piece(plan, sources, target, shape)]
        if op in (ops.COPY, ops.ASSIGN, ops.FULL):
            return [Piece(None, sources[-1:], target, shape)]
        if op in (ops.ZEROS, ops.ONES):
            return [Piece(None, (Constant(int(op is ops.ONES)),), target, shape)]
        if op is ops.CONCAT and len(sources) <= _MAX_JOINED:
            return [Piece(plan, sources, target, shape)]
        if op in (ops.CONCAT, ops.STACK):
            parts = zip(sources, parts_of(plan, target), strict=True)
            return [Piece(None, (x,), part, part.layout.shape) for x, part in parts]
        if op.kind is ops.Kind.REDUCTION and op.fusible:
            return self._reduction(plan, sources[0], target)
        if op not in (ops.VDOT, ops.AXPBY) or dtypes.working_dtype(plan.dtype) != plan.dtype:
            return None
        if op is ops.VDOT:
            return self._vdot(plan, sources, target)
        terms = [self._new(plan.result), self._new(plan.result)]
        factors = [plan_for(ops.MULTIPLY, (), False, *plan.inputs[at : at + 2]) for at in (0, 2)]
        return [
            Piece(factors[0], sources[:2], terms[0], shape),
            Piece(factors[1], sources[2:], terms[1], shape),
            Piece(plan_for(ops.ADD, (), False, plan.result, plan.result), (*terms,), target, shape),
        ]

    def _reduction(self, plan: Plan, x: Source, target: Window) -> list[Piece] | None:
        shape = plan.inputs[0].shape
        if plan.op is ops.NORM_SQUARED:
            plan = plan_for(ops.SUM_SQUARES, (None, False), False, *plan.inputs)
        axes = reduced_axes(plan.op.name, shape, plan.attributes[0])
        is_crossing = min(axes, default=0) != len(shape) - len(axes)
        if not axes or (is_crossing and plan.size > _MAX_CROSSING_REDUCTION):
            return None
        return [Piece(plan, (x,), target, shape)]

    def _vdot(self, plan: Plan, sources: tuple[Source, ...], target: Window) -> list[Piece] | None:
        """Its products are taken in double precision, as its own kernel's are."""
        shape = plan.inputs[0].shape
        if KINDS[plan.dtype] == "c" or not shape:
            return None
        wide, double = spec_of(shape, dtypes.FLOAT64), spec_of((), dtypes.FLOAT64)
        terms, total = self._new(wide), self._new(double)
        return [
            Piece(plan_for(ops.MULTIPLY, (), False, wide, wide), sources, terms, shape),
            Piece(plan_for(ops.SUM, (None, None, False), False, wide), (terms,), total, shape),
            Piece(None, (total,), target, ()),
        ]

    def _new(self, spec: Spec) -> Window:
        self.specs.append(spec)
        return self.whole(len(self.specs) - 1)

    def _apart(self, piece: Piece) -> list[Piece]:
        """A piece that overlaps itself, as `x[1:] += x[:-1]` does, goes through a new buffer."""
        target = piece.target
        others = (x.layout for x in piece.reads if x.buffer == target.buffer and x != target)
        if not any(overlap(layout, target.layout) for layout in others):
            return [piece]
        between = self._new(spec_of(piece.shape, self.specs[target.buffer].dtype))
        return [piece._replace(target=between), Piece(None, (between,), target, piece.shape)]


def joined_axis(plan: Plan) -> int:
    return int(plan.attributes[0] % len(plan.result.shape))


def bounds_of(plan: Plan) -> list[int]:
    """Where each part of a concat starts, and where the last one ends."""
    axis = joined_axis(plan)
    return list(accumulate((spec.shape[axis] for spec in plan.inputs), initial=0))


def parts_of(plan: Plan, target: Window) -> list[Window]:
    """Where each part of a concat or a stack goes."""
    before = (slice(None),) * joined_axis(plan)
    keys: list[int | slice] = list(range(len(plan.inputs)))
    if plan.op is ops.CONCAT:
        bounds = bounds_of(plan)
        keys = list(map(slice, bounds, bounds[1:]))
    return [Window(target.buffer, sliced(target.layout, (*before, key, ...))) for key in keys]
