"""Builds the loop for a group of queued ops.

The group is first reduced to an outline that holds no tensor, so its loop can be cached.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, cast

from tensact.backends.fusion.groups import Queued, loop_shape, place_of
from tensact.backends.loops.builder import LoopBuilder, Value
from tensact.backends.loops.expression import Load, Loop
from tensact.tensors import ops
from tensact.tensors.dtypes import Number
from tensact.tensors.ops import Kind
from tensact.tensors.plan import Plan, plan_for
from tensact.tensors.spec import Shape, Spec
from tensact.tensors.storage import Storage, View, storage_of

# Stands for a number among an op's operands.
_NUMBER = -1


class Outline(NamedTuple):
    """All that decides a group's loop. Tensors are numbered in order of appearance."""

    # Each op's plan, operands and destination.
    ops: tuple[tuple[Plan, tuple[int, ...], int], ...]
    # The tensors that nobody can read afterwards, and those of them whose buffers may be reused.
    unheld: tuple[int, ...]
    spare: tuple[int, ...]
    # Views that are not compact.
    strided: tuple[int, ...]


class Described(NamedTuple):
    outline: Outline
    # The storages, views and host arrays that the outline's numbers stand for.
    tensors: list[Any]
    numbers: list[Number]


class GroupLoop(NamedTuple):
    """The loop for an outline, and how to give it the tensors and numbers of a group."""

    loop: Loop
    shape: Shape
    size: int
    # The tensor in each of the loop's slots, with its spec, and which number each scalar is.
    slots: tuple[tuple[int, Spec], ...]
    scalars: tuple[int, ...]
    # Each new tensor that is stored, and its slot, which may be a spare input's.
    results: tuple[tuple[int, int], ...]
    # Whether a loop that fails halfway has destroyed an input.
    overwrites: bool
    # Bytes read and written.
    unfused_traffic: int
    fused_traffic: int
    # What else decides whether fusing is faster: the sizes, roughly, and the layouts.
    conditions: Hashable


def describe(
    group: Sequence[Queued], unheld: set[int], is_spare: Callable[[Storage], bool]
) -> Described:
    """`unheld` has the ids of the storages that only the group refers to."""
    numbering: dict[Hashable, int] = {}
    tensors: list[Any] = []
    numbers: list[Number] = []

    def number_of(x: Any, spec: Spec) -> int:
        if spec.is_number:
            numbers.append(x)
            return _NUMBER
        key = place_of(x) if type(x) is Storage or type(x) is View else id(x)
        number = numbering.setdefault(key, len(tensors))
        if number == len(tensors):
            tensors.append(x)
        return number

    rows = []
    for op in group:
        plan = op.plan
        operands = tuple(map(number_of, op.operands, plan.operands))
        at = plan.destination
        target = number_of(op.target, plan.result) if at is None else operands[at]
        rows.append((plan, operands, target))
    unreadable, spare, strided = [], [], []
    for number, x in enumerate(tensors):
        if type(x) is View and not x.layout.is_compact:
            strided.append(number)
        if (type(x) is Storage or type(x) is View) and id(storage_of(x)) in unheld:
            unreadable.append(number)
            if type(x) is Storage and not x.views and is_spare(x):
                spare.append(number)
    outline = Outline(tuple(rows), tuple(unreadable), tuple(spare), tuple(strided))
    return Described(outline, tensors, numbers)


def loop_for(outline: Outline) -> GroupLoop | None:
    """Gives None if nothing that the ops make is ever read."""
    shape = loop_shape(outline.ops[0][0])
    # The builder gets the outline's numbers in place of arrays and scalars.
    builder = LoopBuilder(shape)
    specs: dict[int, Spec] = {}
    values: dict[int, Value] = {}
    written: dict[int, bool] = {}  # For each tensor that is written, whether it is new.
    reduced: list[int] = []
    scalar_count = traffic = 0
    for plan, operands, target in outline.ops:
        inputs = []
        for index, (number, spec) in enumerate(zip(operands, plan.operands, strict=True)):
            if number == _NUMBER:
                inputs.append(builder.scalar(scalar_count, plan.dtype))
                scalar_count += 1
            elif index != plan.destination:
                specs[number] = spec
                inputs.append(values.get(number) or builder.load(number, spec.dtype, number))
                traffic += spec.nbytes
        specs[target] = plan.result
        traffic += plan.result.nbytes
        if plan.op is ops.NORM_SQUARED:
            plan = plan_for(ops.SUM_SQUARES, (None, False), False, *plan.operands)
        if plan.op.kind is Kind.REDUCTION:
            builder.reduce(plan, target, inputs[0], target)
            reduced.append(target)
            continue
        written.setdefault(target, plan.destination is None)
        if plan.op is ops.ASSIGN:
            values[target] = builder.cast(inputs[0], plan.result.dtype)
        else:
            values[target] = builder.apply_plan(plan, inputs)

    # The tensor whose buffer each new result goes to: its own, or a spare input's.
    homes = {target: target for target in reduced}
    spare = [number for number in outline.spare if specs[number].shape == shape]
    for target, is_new in written.items():
        if target in outline.unheld:
            continue
        home = target
        if is_new:
            home = next((x for x in spare if specs[x].dtype == specs[target].dtype), target)
            spare = [x for x in spare if x != home]
            homes[target] = home
        builder.store(home, values[target], home)
    loop, _, arrays, scalars = builder.finish()
    if not arrays:
        return None
    loaded = {step.array for step in loop.steps if isinstance(step, Load)}
    stored = {store.array for store in loop.stores}
    layouts = tuple((specs[x].shape == shape, x in outline.strided) for x in arrays)
    size = math.prod(shape)
    return GroupLoop(
        loop,
        shape,
        size,
        slots=tuple((x, specs[x]) for x in arrays),
        scalars=tuple(cast(list[int], scalars)),
        results=tuple((target, arrays.index(home)) for target, home in homes.items()),
        overwrites=bool(loaded & stored),
        unfused_traffic=traffic,
        fused_traffic=sum(specs[arrays[slot]].nbytes for slot in (*loaded, *stored)),
        conditions=(size.bit_length(), sum(shape[-1:]).bit_length(), layouts),
    )
