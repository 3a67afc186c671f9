"""Runs a program op by op, through a session's executor."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tensact.backends.execution.executor import Executor
from tensact.tensors import ops
from tensact.tensors.plan import Plan, plan_for
from tensact.tensors.program import KernelStep, Nested, Program, Step, placed_in
from tensact.tensors.storage import Ref, Storage, View, new_storage, storage_of

# Runs a nested program on its inputs and numbers, to fill its new storages.
RunNested: TypeAlias = Callable[[Nested, Sequence[Ref], Sequence[Any], Sequence[Storage]], None]


def last_uses(program: Program) -> list[list[int]]:
    """For each step, the buffers that no later one needs."""
    last = {}
    for at, step in enumerate(program.steps):
        last.update(dict.fromkeys([*step.made, *(buffer for buffer, _ in step.places)], at))
    dying: list[list[int]] = [[] for _ in program.steps]
    for buffer, at in last.items():
        dying[at].append(buffer)
    return dying


def new_buffers(
    program: Program, inputs: Sequence[Ref], targets: Sequence[Storage]
) -> list[Ref | None]:
    buffers: list[Ref | None] = [*inputs, *[None] * (len(program.specs) - len(inputs))]
    for buffer, target in zip(program.kept, targets, strict=True):
        buffers[buffer] = target
    return buffers


class Interpreter:
    def __init__(self, executor: Executor, run_nested: RunNested) -> None:
        self._executor, self._run_nested = executor, run_nested
        self._run = executor.run_within_limits if executor.memory.is_limited else executor.run

    def run_step(
        self, program: Program, step: Step, buffers: list[Any], numbers: Sequence[Any]
    ) -> None:
        operands: list[Any] = []
        copies: dict[int, Storage] = {}
        for operand in step.operands:
            if isinstance(operand, int):
                operands.append(numbers[operand])
                continue
            buffer, layout = operand
            ref = placed_in(buffers[buffer], layout)
            if ref is None:  # The program reshapes an input that is not compact this time.
                copies[buffer] = copies.get(buffer) or self._copy(buffers[buffer])
                ref = placed_in(copies[buffer], layout)
            operands.append(ref)
        made = []
        for buffer in step.made:
            made.append(storage := buffers[buffer] or new_storage(program.specs[buffer]))
            buffers[buffer] = storage
        self.act(step, operands, made)
        for buffer, layout in step.written if copies else ():
            if placed_in(buffers[buffer], layout) is None:
                self._assign(buffers[buffer], copies[buffer])

    def act(self, step: Step, operands: list[Any], made: Sequence[Storage]) -> None:
        action = step.action
        if isinstance(action, Plan):
            if action.has_several:
                self._executor.run_several(action, operands, made)
            else:
                at = action.destination
                self._run(action, operands, made[0] if at is None else storage_of(operands[at]))
            return
        refs = [x for x in operands if isinstance(x, Storage | View)]
        numbers = operands[len(refs) :]
        if isinstance(action, KernelStep):
            self._call_kernel(action, [*made, *refs], numbers)
        else:
            self._run_nested(action, refs, numbers, made)

    def _call_kernel(self, action: KernelStep, refs: list[Ref], numbers: list[Any]) -> None:
        from tensact.backends.kernels.invocation import run_kernel

        scalars = dict(action.call.scalars)
        for name, number in zip(action.varying, numbers, strict=True):
            scalars[name] = type(scalars[name])(number)
        run_kernel(self._executor, action.call._replace(refs=refs, scalars=scalars))

    def _copy(self, ref: Ref) -> Storage:
        copy = new_storage(ref.spec)
        self._run(plan_for(ops.COPY, (), False, ref.spec), [ref], copy)
        return copy

    def _assign(self, destination: Ref, value: Storage) -> None:
        plan = plan_for(ops.ASSIGN, (), False, destination.spec, value.spec)
        self._run(plan, [destination, value], storage_of(destination))
