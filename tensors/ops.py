"""The op table: each op's name, class and rule. Back ends add only the computation."""

import enum
from collections.abc import Callable
from dataclasses import dataclass

from tensact.tensors import indexing, layout, rules


class OperationType(enum.Enum):
    """How an op walks its operands, which decides the representation that suits it."""

    SEQUENTIAL = "sequential"
    RANDOM_ACCESS = "random_access"
    MATRIX_OP = "matrix_op"


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    rule: Callable[..., rules.Outcome]
    # The row of the selector's cost table that prices this op.
    priced_as: str
    category: OperationType = OperationType.SEQUENTIAL
    # Keyword names of the arguments that follow the operands.
    attributes: tuple[str, ...] = ()
    # The operand that an in-place op writes, and whether its old values matter.
    destination: int | None = None
    reads_destination: bool = False
    # The operand that must not overlap the destination, which must then be compact.
    disjoint: int | None = None
    # The operand that is a row-major position and not a value.
    position: int | None = None


@dataclass(frozen=True, eq=False)
class ViewOp:
    """An op that moves no data. Its rule gives None where a copy must come first."""

    name: str
    rule: Callable[..., layout.Layout | None]


_RANDOM = OperationType.RANDOM_ACCESS
_CREATION = ("shape", "dtype")

UPLOAD = Op("upload", rules.same, "upload")
ZEROS = Op("zeros", rules.filled, "full", attributes=_CREATION)
ONES = Op("ones", rules.filled, "full", attributes=_CREATION)
FULL = Op("full", rules.filled, "full", attributes=_CREATION)
ARANGE = Op("arange", rules.arange, "add", attributes=("start", "stop", "step", "dtype"))

ADD = Op("add", rules.arithmetic, "add")
SUBTRACT = Op("subtract", rules.signed_arithmetic, "add")
MULTIPLY = Op("multiply", rules.arithmetic, "add")
DIVIDE = Op("divide", rules.division, "add")
NEGATIVE = Op("negative", rules.signed_arithmetic, "add")
SQRT = Op("sqrt", rules.analytic, "add")
ASTYPE = Op("astype", rules.astype, "add", attributes=("dtype",))
ASSIGN = Op("assign", rules.assign, "add", destination=0)

SUM = Op("sum", rules.summation, "sum", attributes=("axis", "dtype", "keepdims"))
MATMUL = Op("matmul", rules.matmul, "matmul", OperationType.MATRIX_OP)
VDOT = Op("vdot", rules.vdot, "vdot")
NORM_SQUARED = Op("norm_squared", rules.norm_squared, "vdot")
AXPBY = Op("axpby", rules.axpby, "axpby", destination=3, reads_destination=True, disjoint=1)

GET_ELEMENT = Op("get_element", rules.get_element, "get_element", _RANDOM, position=1)
SET_ELEMENT = Op(
    "set_element",
    rules.set_element,
    "set_element",
    _RANDOM,
    destination=0,
    reads_destination=True,
    position=1,
)

RESHAPE = ViewOp("reshape", layout.reshaped)
PERMUTE_DIMS = ViewOp("permute_dims", layout.permuted)
BROADCAST_TO = ViewOp("broadcast_to", layout.broadcast)
SLICE = ViewOp("index", indexing.sliced)

OPS: dict[str, Op] = {op.name: op for op in list(globals().values()) if isinstance(op, Op)}
