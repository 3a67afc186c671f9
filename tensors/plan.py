"""A plan is an op that its rule has accepted for given operand specs."""

import copy
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeAlias

from tensact.tensors.dtypes import DType
from tensact.tensors.errors import DTypeMismatch, InvalidArgument, NumberOutOfRange, ShapeMismatch
from tensact.tensors.input_numbers import NumberIsInput, applied, example_of
from tensact.tensors.layout import Layout
from tensact.tensors.ops import Op
from tensact.tensors.ops.checks import Outcome
from tensact.tensors.ops.definition import Attributes
from tensact.tensors.rounding import scalar_converter
from tensact.tensors.spec import Shape, Spec, spec_of

# Takes a plan's operands. It gives the result, or else writes the destination among them.
OpFunction: TypeAlias = Callable[..., Any]

# For each cache of plans. A triangular loop makes one for each of its ops at each length.
MAX_PLANS = 16_384


class Plan:
    """Immutable, and hashed by identity. With `has_out`, the last operand is `out=`."""

    __slots__ = (
        "__weakref__",
        "attributes",
        "cost",
        "destination",
        "dtype",
        "fusible_bytes",
        "has_out",
        "has_several",
        "inputs",
        "op",
        "operands",
        "origin",
        "overwrites",
        "result",
        "results",
        "scalars",
        "size",
    )

    def __init__(self, op: Op, attributes: Attributes, has_out: bool, *operands: Spec) -> None:
        self.op = op
        self.attributes = attributes
        self.has_out = has_out
        self.origin = ""  # In debug mode, the line of the user's code that sent it.
        self.operands = operands
        self.inputs = operands[:-1] if has_out else operands
        outcome = op.rule(op.name, self.inputs, *attributes)
        first = operands[0] if operands else None
        if isinstance(outcome, list):
            self.has_several, self.results = True, [_spec(op, each, first) for each in outcome]
            outcome = outcome[0]
        else:
            self.has_several, self.results = False, [_spec(op, outcome, first)]
        self.result = result = self.results[0]
        # What the op computes in.
        self.dtype = outcome.dtype if outcome.operand_dtype is None else outcome.operand_dtype
        self.destination = len(self.inputs) if has_out else op.destination
        if has_out:
            _check_out(op, self.result, operands[-1])
        # Whether the op sets every element of its destination without reading one.
        self.overwrites = self.destination is not None and (
            not (op.reads_destination or outcome.accumulates)
            or (op.position is not None and self.result.size == 1)
        )
        # One plain loop, because a shape that never repeats pays for this at every op.
        size, largest, carried, scalars = -1, result.nbytes, 0, []
        for index, spec in enumerate(operands):
            if not spec.is_number:
                size = spec.size if spec.size > size else size
                largest = spec.nbytes if spec.nbytes > largest else largest
                carried += spec.nbytes if spec.is_host else 0
            elif index != op.position and index not in op.indices:
                scalars.append((index, scalar_converter(spec.dtype, self.dtype, spec.is_weak)))
        self.scalars = tuple(scalars)
        # The largest operand decides the representation.
        self.size = result.size if size < 0 else size
        # The bytes of its largest tensor, if a loop could run it together with others, or else 0.
        self.fusible_bytes = largest if (op.fusible or op.only_copies) and result.size else 0
        # Bytes that the op holds or will allocate, for back-pressure.
        made = 0
        for spec in self.results if self.destination is None else ():
            made += spec.nbytes
        self.cost: int = carried if carried > made else made

    def __repr__(self) -> str:
        operands, results = (", ".join(map(repr, each)) for each in (self.operands, self.results))
        return f"{self.op.name}({operands}) -> {results}"

    def convert_scalars(self, values: list[Any]) -> None:
        """Make each scalar among `values` a Python number that the plan's dtype holds exactly."""
        for index, converter in self.scalars:
            try:
                try:
                    values[index] = converter(values[index])
                except NumberIsInput:
                    values[index] = applied(converter, values[index])
            except OverflowError:
                number = example_of(values[index])
                bits = number.bit_length()
                shown = number if bits < 128 else f"an integer of {bits} bits"
                raise NumberOutOfRange(
                    f"{self.op.name}: {shown} is out of range for {self.dtype}"
                ) from None


def _spec(op: Op, outcome: Outcome, first: Spec | None) -> Spec:
    shape, dtype = outcome.shape, outcome.dtype
    try:
        return spec_of(shape, dtype) if shape else op.rank_zero.result(shape, dtype, first)
    except InvalidArgument as error:  # It is over a limit.
        raise InvalidArgument(f"{op.name}: {str(error).partition(': ')[2]}") from None


plan_for = lru_cache(MAX_PLANS)(Plan)


@lru_cache(maxsize=4096)
def sent_from(plan: Plan, origin: str) -> Plan:
    located = copy.copy(plan)
    located.origin = origin
    return located


def example_plan(op: Op, shape: Shape, dtype: DType) -> Plan:
    """A typical plan of an op with a list kernel, for the selector to time or explain."""
    x = spec_of(shape, dtype)
    operands, attributes = ((x,) * op.arity, ()) if op.example is None else op.example(x)
    return Plan(op, attributes, False, *operands)


def _check_out(op: Op, result: Spec, out: Spec) -> None:
    if out.shape != result.shape:
        raise ShapeMismatch(f"{op.name}: out has shape {out.shape}, the result {result.shape}")
    if out.dtype != result.dtype:
        raise DTypeMismatch(f"{op.name}: out has dtype {out.dtype}, the result {result.dtype}")


def check_destination(what: str, layout: Layout, *, compact: bool = False) -> None:
    """Refuse a view that cannot be written."""
    if not layout.is_injective:
        raise InvalidArgument(f"{what}: cannot write {layout}, a broadcast view or sliding windows")
    if compact and not layout.is_compact:
        raise InvalidArgument(f"{what}: the destination must be compact, but is {layout}")


def overlap_error(op: Op, source: Layout, destination: Layout) -> InvalidArgument:
    return InvalidArgument(f"{op.name}: x, {source}, overlaps the destination y, {destination}")
