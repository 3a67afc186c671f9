"""A plan is an op that its rule has accepted for given operand specs."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeAlias

from tensact.tensors import ops
from tensact.tensors.errors import DTypeMismatch, InvalidArgument, ShapeMismatch
from tensact.tensors.layout import Layout
from tensact.tensors.ops import SET_ELEMENT, Op
from tensact.tensors.rounding import scalar_converter
from tensact.tensors.rules import elementwise, reduction
from tensact.tensors.spec import Role, Spec, check_limits

Attributes: TypeAlias = tuple[Any, ...]
# Takes a plan's operands. It gives the result, or else writes the destination among them.
Kernel: TypeAlias = Callable[..., Any]

# The ops that a fused loop can hold, by the family of their rule.
ELEMENTWISE = {op for op in ops.OPS.values() if op.rule.__module__ == elementwise.__name__}
REDUCTIONS = {op for op in ops.OPS.values() if op.rule.__module__ == reduction.__name__}
REDUCTIONS.add(ops.NORM_SQUARED)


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
        "inputs",
        "op",
        "operands",
        "overwrites",
        "result",
        "scalars",
        "size",
    )

    def __init__(self, op: Op, attributes: Attributes, has_out: bool, *operands: Spec) -> None:
        self.op = op
        self.attributes = attributes
        self.has_out = has_out
        self.operands = operands
        self.inputs = operands[:-1] if has_out else operands
        outcome = op.rule(op.name, self.inputs, *attributes)
        check_limits(op.name, outcome.shape, outcome.dtype.itemsize)
        self.result = op.rank_zero.result(outcome.shape, outcome.dtype, *operands[:1])
        # What the op computes in.
        self.dtype = outcome.dtype if outcome.operand_dtype is None else outcome.operand_dtype
        self.destination = len(self.inputs) if has_out else op.destination
        if has_out:
            _check_out(op, self.result, operands[-1])
        # Whether the op sets every element of its destination without reading one.
        self.overwrites = self.destination is not None and (
            not (op.reads_destination or outcome.accumulates)
            or (op is SET_ELEMENT and self.result.size == 1)
        )
        # The largest operand decides the representation.
        tensors = [spec for spec in operands if not spec.is_number]
        self.size = max(spec.size for spec in tensors or [self.result])
        # The bytes of its largest tensor, if a loop could run it together with others, or else 0.
        self.fusible_bytes = 0
        if self.result.size and (op in ELEMENTWISE or op in REDUCTIONS or op is ops.ASSIGN):
            self.fusible_bytes = max(spec.nbytes for spec in (self.result, *tensors))
        # Bytes that the op holds or will allocate, for back-pressure.
        carried = sum(spec.nbytes for spec in operands if spec.role is Role.HOST)
        self.cost: int = max(carried, self.result.nbytes if self.destination is None else 0)
        self.scalars = tuple(
            (index, scalar_converter(spec.dtype, self.dtype, spec.role is Role.WEAK))
            for index, spec in enumerate(operands[: op.indices_from])
            if spec.is_number and index != op.position
        )

    def __repr__(self) -> str:
        return f"{self.op.name}({', '.join(map(repr, self.operands))}) -> {self.result}"

    def convert_scalars(self, values: list[Any]) -> None:
        """Make each scalar among `values` a Python number that the plan's dtype holds exactly."""
        for index, converter in self.scalars:
            try:
                values[index] = converter(values[index])
            except OverflowError:
                bits = values[index].bit_length()
                shown = values[index] if bits < 128 else f"an integer of {bits} bits"
                raise InvalidArgument(
                    f"{self.op.name}: {shown} is out of range for {self.dtype}"
                ) from None


plan_for = lru_cache(maxsize=4096)(Plan)


def _check_out(op: Op, result: Spec, out: Spec) -> None:
    if out.shape != result.shape:
        raise ShapeMismatch(f"{op.name}: out has shape {out.shape}, the result {result.shape}")
    if out.dtype != result.dtype:
        raise DTypeMismatch(f"{op.name}: out has dtype {out.dtype}, the result {result.dtype}")


def check_destination(what: str, layout: Layout, *, compact: bool = False) -> None:
    """Refuse a view that cannot be written."""
    if not layout.is_injective:
        raise InvalidArgument(f"{what}: cannot write the broadcast view {layout}")
    if compact and not layout.is_compact:
        raise InvalidArgument(f"{what}: the destination must be compact, but is {layout}")


def overlap_error(op: Op, source: Layout, destination: Layout) -> InvalidArgument:
    return InvalidArgument(f"{op.name}: x, {source}, overlaps the destination y, {destination}")
