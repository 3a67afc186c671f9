"""The loop language: one loop over a shape, which kernels and fusion write and generators read.

A `Loop` holds no size, stride or scalar value, so it is the key of its compiled code. It cannot
reach outside its arrays: an array is walked in step with the loop, or is a flat table whose
positions the loop's author has brought into range.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from tensact.tensors.dtypes import DType, Number
from tensact.tensors.ops import Kind, Op
from tensact.tensors.spec import Shape


@dataclass(frozen=True, slots=True)
class Index:
    """The loop's index along one axis, as int64."""

    axis: int
    dtype: DType


@dataclass(frozen=True, slots=True)
class Scalar:
    """One of the call's numbers, which `dtype` holds exactly."""

    slot: int
    dtype: DType


@dataclass(frozen=True, slots=True)
class Load:
    """The element, at the loop's index, of an array that broadcasts to the loop's shape."""

    array: int
    dtype: DType


@dataclass(frozen=True, slots=True)
class Lookup:
    """The element of a compact, rank-1 array at an int64 step's value, which is always in range."""

    array: int
    position: int
    dtype: DType


@dataclass(frozen=True, slots=True)
class Apply:
    """An elementwise op or astype, on earlier steps that have the dtype which it computes in.

    Its value is the op's own, rounded to `dtype` as if it were stored.
    """

    op: Op
    operands: tuple[int, ...]
    dtype: DType


Step: TypeAlias = Index | Scalar | Load | Lookup | Apply


def is_step(op: Op) -> bool:
    """Whether the op can be an `Apply` step."""
    return op.fusible and op.kind is Kind.ELEMENTWISE


def operands_of(step: Step) -> tuple[int, ...]:
    if isinstance(step, Apply):
        return step.operands
    return (step.position,) if isinstance(step, Lookup) else ()


class Store(NamedTuple):
    """Write a step's value to an injective array of the loop's shape and that step's dtype."""

    array: int
    value: int


class Reduce(NamedTuple):
    """Write a reduction op's result to a compact array, with or without the reduced axes."""

    array: int
    op: Op
    # A step that has the dtype which the op computes in.
    value: int
    axes: tuple[int, ...]
    dtype: DType


class Loop(NamedTuple):
    """A step is named by its position. At each index, all loads come before any store."""

    steps: tuple[Step, ...]
    stores: tuple[Store, ...]
    reduction: Reduce | None = None
    # Bool steps that mark a fault. Running a loop gives the first that was true at any index.
    checks: tuple[int, ...] = ()


class LoopCall(NamedTuple):
    """A loop with all that it runs on. The arrays are a back end's own values.

    A written array shares memory with another only as the very same view, and then has the same
    slot, so indices may run in any order and at once.
    """

    loop: Loop
    shape: Shape
    arrays: Sequence[Any]
    scalars: Sequence[Number]
