"""Builds a `LoopCall` step by step, with the dtypes that its ops would have unfused."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from tensact.backends.loops.expression import (
    Apply,
    Index,
    Load,
    Lookup,
    Loop,
    LoopCall,
    Reduce,
    Scalar,
    Step,
    Store,
    operands_of,
)
from tensact.tensors import ops
from tensact.tensors.arguments import as_scalar
from tensact.tensors.dtypes import INT64, DType, Number
from tensact.tensors.errors import InvalidArgument
from tensact.tensors.ops.definition import Attributes
from tensact.tensors.ops.reduction import reduced_axes
from tensact.tensors.plan import Plan, plan_for
from tensact.tensors.spec import Shape, spec_of


class Value(NamedTuple):
    """What a step gives at each index."""

    step: int
    dtype: DType


def plan_step(
    op: ops.Op, operands: Iterable[Any], attributes: Attributes, symbol: type[Any]
) -> tuple[Plan, list[Any]]:
    """Plan an op on single elements: numbers, and instances of `symbol`, which have a dtype."""
    specs, values = [], []
    for x in operands:
        found = (spec_of((), x.dtype), x) if isinstance(x, symbol) else as_scalar(op.name, x)
        if found is None:
            raise InvalidArgument(
                f"{op.name}: takes traced values and numbers, not {x!r:.80}; read a slice at an "
                "index, as in x[i], and pass an array as a tensor"
            )
        specs.append(found[0])
        values.append(found[1])
    plan = plan_for(op, attributes, False, *specs)
    plan.convert_scalars(values)
    return plan, values


class LoopBuilder:
    """Equal steps are added only once, and `finish` drops those that nothing needs.

    Arrays with the same `key` share a slot; by default an array's key is its identity. Numbers
    never share one, so that the loop is the same whatever their values.
    """

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self._places: dict[Step, int] = {}
        self._slots: dict[Hashable, int] = {}
        self._arrays: list[Any] = []
        self._scalars: list[Number] = []
        self._stores: dict[int, int] = {}
        self._reduction: Reduce | None = None
        self._checks: list[int] = []

    @property
    def steps(self) -> tuple[Step, ...]:
        """All that have been added, whether or not anything needs them."""
        return tuple(self._places)

    def index(self, axis: int) -> Value:
        return self._add(Index(axis, INT64))

    def scalar(self, number: Number, dtype: DType) -> Value:
        """A number that `dtype` holds exactly."""
        self._scalars.append(number)
        return self._add(Scalar(len(self._scalars) - 1, dtype))

    def load(self, array: Any, dtype: DType, key: Hashable = None) -> Value:
        return self._add(Load(self._slot(array, key), dtype))

    def lookup(self, table: Any, position: Value, dtype: DType, key: Hashable = None) -> Value:
        return self._add(Lookup(self._slot(table, key), position.step, dtype))

    def cast(self, value: Value, dtype: DType) -> Value:
        if value.dtype == dtype:
            return value
        return self._add(Apply(ops.ASTYPE, (value.step,), dtype))

    def apply(self, op: ops.Op, operands: Sequence[Any], attributes: Attributes = ()) -> Value:
        """An elementwise op on values, Python numbers and NumPy scalars. Its rule may refuse."""
        return self.apply_plan(*plan_step(op, operands, attributes, Value))

    def apply_plan(self, plan: Plan, inputs: Sequence[Value | Number]) -> Value:
        """An elementwise op, astype or copy that was planned already, without its `out`.

        Numbers are as `Plan.convert_scalars` left them, which is how a queued op holds them.
        """
        values = [x if isinstance(x, Value) else self.scalar(x, plan.dtype) for x in inputs]
        if plan.op is ops.ASTYPE or plan.op is ops.COPY:
            return self.cast(values[0], plan.result.dtype)
        kept = int(plan.op is ops.WHERE)  # Its condition stays bool.
        values[kept:] = [self.cast(value, plan.dtype) for value in values[kept:]]
        return self._add(Apply(plan.op, tuple(x.step for x in values), plan.result.dtype))

    def store(self, array: Any, value: Value, key: Hashable = None) -> None:
        """Write a value of the array's dtype. It replaces an earlier store to that slot."""
        self._stores[self._slot(array, key)] = value.step

    def reduce(self, plan: Plan, array: Any, value: Value, key: Hashable = None) -> None:
        """Close the loop with a reduction op, planned for an operand of the loop's shape."""
        axes = tuple(sorted(reduced_axes(plan.op.name, self.shape, plan.attributes[0])))
        step = self.cast(value, plan.dtype).step
        self._reduction = Reduce(self._slot(array, key), plan.op, step, axes, plan.result.dtype)

    def check(self, fault: Value) -> int:
        """Add a check, and give its number. The loop reports that if `fault` is true anywhere."""
        self._checks.append(fault.step)
        return len(self._checks) - 1

    def finish(self) -> LoopCall:
        """Renumbers steps, arrays and scalars, so that unused ones do not change the loop's key."""
        steps, reduction = list(self._places), self._reduction
        live = {*self._stores.values(), *self._checks, *([reduction.value] if reduction else [])}
        for place in reversed(range(len(steps))):
            if place in live:
                live.update(operands_of(steps[place]))
        places = {old: new for new, old in enumerate(sorted(live))}
        arrays: dict[int, int] = {}
        scalars: list[Number] = []

        def slot(old: int) -> int:
            return arrays.setdefault(old, len(arrays))

        def renumbered(step: Step) -> Step:
            if isinstance(step, Apply):
                return Apply(step.op, tuple(places[x] for x in step.operands), step.dtype)
            if isinstance(step, Load):
                return Load(slot(step.array), step.dtype)
            if isinstance(step, Lookup):
                return Lookup(slot(step.array), places[step.position], step.dtype)
            if isinstance(step, Scalar):
                scalars.append(self._scalars[step.slot])
                return Scalar(len(scalars) - 1, step.dtype)
            return step

        kept = tuple(renumbered(steps[old]) for old in places)
        stores = tuple(Store(slot(array), places[step]) for array, step in self._stores.items())
        if reduction is not None:
            reduction = reduction._replace(
                array=slot(reduction.array), value=places[reduction.value]
            )
        loop = Loop(kept, stores, reduction, tuple(places[step] for step in self._checks))
        return LoopCall(loop, self.shape, [self._arrays[old] for old in arrays], scalars)

    def _add(self, step: Step) -> Value:
        return Value(self._places.setdefault(step, len(self._places)), step.dtype)

    def _slot(self, array: Any, key: Hashable) -> int:
        slot = self._slots.setdefault(id(array) if key is None else key, len(self._arrays))
        if slot == len(self._arrays):
            self._arrays.append(array)
        return slot
