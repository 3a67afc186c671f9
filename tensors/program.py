"""A program is a fixed sequence of ops over numbered buffers and numbers, which holds no value.

Recordings, fusion's runs and the link all use this one form.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from tensact.tensors import ops
from tensact.tensors.costs import work_of
from tensact.tensors.layout import Layout, composed, element_of
from tensact.tensors.plan import Plan, plan_for
from tensact.tensors.spec import Spec, spec_of
from tensact.tensors.storage import Ref, Storage, View, layout_of, new_view, storage_of

# A buffer's number, with the layout of a view of it, or with None for all of it.
Place: TypeAlias = tuple[int, Layout | None]
# A place, or the position of one of the call's numbers.
Operand: TypeAlias = Place | int


class Nested(NamedTuple):
    """Runs another program on the step's operands: once, or for as long as its first is true."""

    program: "Program"
    repeats: bool


class KernelStep(NamedTuple):
    """Calls a kernel. Its operands are those of the call's tensors that it does not make."""

    # A `KernelCall` with no tensors, and the names of the scalars that are the step's numbers.
    call: Any
    varying: tuple[str, ...]


Action: TypeAlias = Plan | Nested | KernelStep


class Step(NamedTuple):
    action: Action
    operands: tuple[Operand, ...]
    # The new buffers that it fills.
    made: tuple[int, ...]

    @property
    def places(self) -> list[Place]:
        return [x for x in self.operands if isinstance(x, tuple)]

    @property
    def written(self) -> list[Place]:
        """The operands that it writes in place."""
        action = self.action
        if isinstance(action, Nested):
            places = self.places
            return [places[at] for at in action.program.written]
        if isinstance(action, KernelStep):
            specs = action.call.io_specs[action.call.made :]
            return [place for place, io in zip(self.places, specs, strict=True) if io.mut]
        at = action.destination
        return [] if at is None else [self.operands[at]]  # type: ignore[list-item]


class Program:
    """Its first `inputs` buffers are given to each call. Of the new ones, only `kept` outlive it.

    A program belongs to one session.
    """

    def __init__(
        self,
        specs: Sequence[Spec],
        inputs: int,
        steps: Sequence[Step],
        kept: Sequence[int] = (),
    ) -> None:
        self.specs, self.inputs, self.steps = tuple(specs), inputs, tuple(steps)
        self.kept = tuple(kept)
        written = {buffer for step in steps for buffer, _ in step.written}
        self.written = tuple(sorted(buffer for buffer in written if buffer < inputs))
        self.cost = sum(specs[buffer].nbytes for buffer in kept)
        nested = [step.action for step in steps if isinstance(step.action, Nested)]
        self.has_loop: bool = any(each.repeats or each.program.has_loop for each in nested)
        self.work: int = sum(map(self._work_of, steps))
        # Whatever its session keeps in order to run it.
        self.prepared: Any = None

    def _work_of(self, step: Step) -> int:
        if isinstance(step.action, Plan):
            return work_of(step.action)
        if isinstance(step.action, Nested):
            return step.action.program.work
        return sum(self.specs[buffer].size for buffer, _ in step.places)

    def outline(self) -> Hashable:
        """Equal for programs that differ at most inside their kernels and nested programs."""
        steps = tuple(
            step if isinstance(step.action, Plan) else (tuple(step.written), *step[1:])
            for step in self.steps
        )
        return self.specs, self.inputs, steps, self.kept


class Sent(NamedTuple):
    """A step whose operands are still storages, views and numbers."""

    action: Action
    operands: Sequence[Any]
    made: Sequence[Storage]


class Numbered(NamedTuple):
    program: Program
    inputs: list[Storage]
    numbers: list[Any]
    buffers: dict[Storage, int]


def program_of(sent: Sequence[Sent], first: Sequence[Storage], kept: Iterable[Storage]) -> Numbered:
    """Number all that the steps use. Each storage that none of them makes is an input."""
    sent = list(map(_without_position, sent))
    made = dict.fromkeys(storage for step in sent for storage in step.made)
    used = (storage_of(x) for step in sent for x in step.operands if isinstance(x, Storage | View))
    inputs = list(dict.fromkeys([*first, *(x for x in used if x not in made)]))
    buffers = {storage: number for number, storage in enumerate([*inputs, *made])}
    slots: dict[Hashable, int] = {}
    numbers: list[Any] = []

    def numbered(x: Any) -> Operand:
        if isinstance(x, Storage | View):
            return buffers[storage_of(x)], x.layout if isinstance(x, View) else None
        # By its text, because 1, 1.0 and True are equal, as are 0.0 and -0.0.
        key = repr(x) if isinstance(x, int | float | complex) else id(x)
        if slots.setdefault(key, len(numbers)) == len(numbers):
            numbers.append(x)
        return slots[key]

    steps = [
        Step(action, tuple(map(numbered, operands)), tuple(buffers[x] for x in new))
        for action, operands, new in sent
    ]
    outputs = dict.fromkeys(buffers[x] for x in kept if x in made)
    program = Program([x.spec for x in buffers], len(inputs), steps, list(outputs))
    return Numbered(program, inputs, numbers, buffers)


def _without_position(step: Sent) -> Sent:
    """An element's position never varies between calls, so it becomes a view of rank 0."""
    plan = step.action
    if not isinstance(plan, Plan) or plan.op.position is None:
        return step
    x, position, *value = step.operands
    element = new_view(storage_of(x), element_of(layout_of(x), position))
    op, specs = (ops.ASSIGN if value else ops.COPY), plan.operands[2:]
    plan = plan_for(op, (), False, spec_of((), x.spec.dtype), *specs)
    return Sent(plan, (element, *value), step.made)


def placed_in(ref: Ref, layout: Layout | None) -> Ref | None:
    """What a place means if its buffer is `ref`. None where that would take a copy."""
    if layout is None:
        return ref
    if isinstance(ref, Storage):
        return new_view(ref, layout)
    within = composed(ref.layout, layout)
    if within is None:
        return None
    view = new_view(ref.storage, within)
    view.pin = ref.pin
    return view
