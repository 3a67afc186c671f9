"""How a program crosses to a worker."""

from collections.abc import Callable, Sequence
from typing import Any

from tensact.actors.remote import kernels, wire
from tensact.tensors.layout import Layout
from tensact.tensors.plan import Plan
from tensact.tensors.program import Action, KernelStep, Nested, Program, Step
from tensact.tensors.rank_zero import RankZero, ScalarSpec

_PLAN, _NESTED, _KERNEL = range(3)


def describe(program: Program, attach_kernel: Callable[[Any], Any]) -> tuple[Any, ...]:
    """Each distinct action is described once."""
    actions = {id(step.action): step.action for step in program.steps}
    numbers = {key: number for number, key in enumerate(actions)}
    return (
        [_described(action, attach_kernel) for action in actions.values()],
        [(x.shape, x.dtype, type(x) is ScalarSpec) for x in program.specs],
        program.inputs,
        [(numbers[id(action)], operands, made) for action, operands, made in program.steps],
        program.kept,
    )


def _described(action: Action, attach_kernel: Callable[[Any], Any]) -> tuple[Any, ...]:
    if isinstance(action, Plan):
        return _PLAN, *wire.describe_plan(action)
    if isinstance(action, Nested):
        return _NESTED, describe(action.program, attach_kernel), action.repeats
    return (
        _KERNEL,
        attach_kernel(action.call.kernel),
        kernels.describe_call(action.call),
        action.varying,
    )


def rebuild(described: Sequence[Any], kernel_of: Callable[[Any], Any]) -> Program:
    actions, specs, inputs, steps, kept = described
    actions = [_action(kernel_of, *each) for each in actions]
    return Program(
        [(RankZero.SCALAR if is_scalar else RankZero.ARRAY).result(*x) for *x, is_scalar in specs],
        inputs,
        [Step(actions[at], tuple(map(_operand, operands)), made) for at, operands, made in steps],
        kept,
    )


def _action(kernel_of: Callable[[Any], Any], kind: int, *fields: Any) -> Action:
    if kind == _PLAN:
        return wire.rebuild_plan(*fields)
    if kind == _NESTED:
        return Nested(rebuild(fields[0], kernel_of), fields[1])
    return KernelStep(kernels.rebuild_call(kernel_of(fields[0]), (), *fields[1]), fields[2])


def _operand(described: Any) -> Any:
    if type(described) is int or described[1] is None:
        return described
    return described[0], Layout(*described[1])
