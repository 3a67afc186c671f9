"""The op table: each op's name, class and rule. Back ends add only the computation."""

import enum
from collections.abc import Callable
from dataclasses import dataclass

from tensact.tensors import indexing, layout
from tensact.tensors.rank_zero import RankZero
from tensact.tensors.rules import (
    contraction,
    creation,
    elementwise,
    lookup,
    neural,
    reduction,
    structure,
)
from tensact.tensors.rules.basics import Outcome


class OperationType(enum.Enum):
    """How an op walks its operands, which decides the representation that suits it."""

    SEQUENTIAL = "sequential"
    RANDOM_ACCESS = "random_access"
    MATRIX_OP = "matrix_op"


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    rule: Callable[..., Outcome]
    # The row of the selector's cost table that prices this op. With none, it prefers strided.
    priced_as: str | None = None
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
    # Operands from here on are indices, which keep their own dtype.
    indices_from: int | None = None
    # Operands from here on reach the op's method as one list.
    listed_from: int | None = None
    # The keyword under which the last operand, or that list, reaches the op's method.
    last_keyword: str | None = None
    # Whether a result of rank 0 is a scalar, as that of NumPy's own function is.
    rank_zero: RankZero = RankZero.SCALAR


@dataclass(frozen=True, eq=False)
class ViewOp:
    """An op that moves no data. Its rule gives None where a copy must come first."""

    name: str
    rule: Callable[..., layout.Layout | None]
    rank_zero: RankZero


_RANDOM, _MATRIX = OperationType.RANDOM_ACCESS, OperationType.MATRIX_OP
_ARRAY, _LIKE_OPERAND = RankZero.ARRAY, RankZero.LIKE_OPERAND
_CREATION = ("shape", "dtype")
_DIAGONAL = ("offset", "axis1", "axis2")
_REDUCTION = ("axis", "keepdims")
_ACCUMULATION = ("axis", "dtype", "keepdims")

UPLOAD = Op("upload", structure.same, "upload", rank_zero=_ARRAY)
ZEROS = Op("zeros", creation.filled, "full", attributes=_CREATION, rank_zero=_ARRAY)
ONES = Op("ones", creation.filled, "full", attributes=_CREATION, rank_zero=_ARRAY)
FULL = Op("full", creation.filled, "full", attributes=_CREATION, rank_zero=_ARRAY)
ARANGE = Op("arange", creation.arange, "add", attributes=("start", "stop", "step", "dtype"))

ADD = Op("add", elementwise.arithmetic, "add")
SUBTRACT = Op("subtract", elementwise.signed_arithmetic, "add")
MULTIPLY = Op("multiply", elementwise.arithmetic, "add")
DIVIDE = Op("divide", elementwise.division, "add")
NEGATIVE = Op("negative", elementwise.signed_arithmetic, "add")
FLOOR_DIVIDE = Op("floor_divide", elementwise.floored)
REMAINDER = Op("remainder", elementwise.floored)
CONJ = Op("conj", elementwise.arithmetic)
REAL = Op("real", elementwise.real_valued, "add", rank_zero=_LIKE_OPERAND)
IMAG = Op("imag", elementwise.real_valued, "add", rank_zero=_LIKE_OPERAND)
ABS = Op("abs", elementwise.real_valued)
SIGN = Op("sign", elementwise.signed_arithmetic)
MAXIMUM = Op("maximum", elementwise.ordering, "add")
MINIMUM = Op("minimum", elementwise.ordering, "add")
CLIP = Op("clip", elementwise.ordering)
EQUAL = Op("equal", elementwise.equality, "add")
NOT_EQUAL = Op("not_equal", elementwise.equality, "add")
LESS = Op("less", elementwise.comparison, "add")
LESS_EQUAL = Op("less_equal", elementwise.comparison, "add")
GREATER = Op("greater", elementwise.comparison, "add")
GREATER_EQUAL = Op("greater_equal", elementwise.comparison, "add")
LOGICAL_AND = Op("logical_and", elementwise.logical)
LOGICAL_OR = Op("logical_or", elementwise.logical)
LOGICAL_XOR = Op("logical_xor", elementwise.logical)
LOGICAL_NOT = Op("logical_not", elementwise.logical)
WHERE = Op("where", elementwise.where, rank_zero=_ARRAY)

SQRT = Op("sqrt", elementwise.analytic, "add")
EXP = Op("exp", elementwise.analytic)
LOG = Op("log", elementwise.analytic)
SIN = Op("sin", elementwise.analytic)
COS = Op("cos", elementwise.analytic)
TANH = Op("tanh", elementwise.analytic)
RSQRT = Op("rsqrt", elementwise.analytic)
EXPM1 = Op("expm1", elementwise.analytic)
LOG1P = Op("log1p", elementwise.analytic)
ERF = Op("erf", elementwise.real_analytic)
POW = Op("pow", elementwise.power)

ASTYPE = Op("astype", elementwise.astype, "add", attributes=("dtype",), rank_zero=_LIKE_OPERAND)
ASSIGN = Op("assign", structure.assign, "add", destination=0)
COPY = Op("copy", structure.same, "add", rank_zero=_LIKE_OPERAND)
DIAGONAL = Op("diagonal", structure.diagonal, attributes=_DIAGONAL)
EMBED_DIAGONAL = Op("embed_diagonal", structure.embed_diagonal, attributes=_DIAGONAL)
TRIL = Op("tril", structure.triangle, attributes=("k",))
TRIU = Op("triu", structure.triangle, attributes=("k",))
CONCAT = Op("concat", structure.concat, attributes=("axis",), listed_from=0)
STACK = Op("stack", structure.stack, attributes=("axis",), listed_from=0)
PAD = Op(
    "pad",
    structure.pad,
    attributes=("low", "high", "interior"),
    last_keyword="value",
    rank_zero=_ARRAY,
)

SUM = Op("sum", reduction.accumulation, "sum", attributes=_ACCUMULATION)
PROD = Op("prod", reduction.accumulation, attributes=_ACCUMULATION)
MAX = Op("max", reduction.extreme, attributes=_REDUCTION)
MIN = Op("min", reduction.extreme, attributes=_REDUCTION)
MEAN = Op("mean", reduction.mean, "sum", attributes=_REDUCTION)
SUM_SQUARES = Op("sum_squares", reduction.sum_squares, attributes=_REDUCTION)
ARGMAX = Op("argmax", reduction.extreme_position, attributes=_REDUCTION)
ARGMIN = Op("argmin", reduction.extreme_position, attributes=_REDUCTION)

MATMUL = Op("matmul", contraction.matmul, "matmul", _MATRIX)
DOT_GENERAL = Op(
    "dot_general",
    contraction.dot_general,
    category=_MATRIX,
    attributes=("dimension_numbers", "conj_lhs", "conj_rhs", "alpha", "beta"),
)
VDOT = Op("vdot", contraction.vdot, "vdot")
NORM_SQUARED = Op("norm_squared", contraction.norm_squared, "vdot")
AXPBY = Op("axpby", contraction.axpby, "axpby", destination=3, reads_destination=True, disjoint=1)

GET_ELEMENT = Op("get_element", lookup.get_element, "get_element", _RANDOM, position=1)
SET_ELEMENT = Op(
    "set_element",
    lookup.set_element,
    "set_element",
    _RANDOM,
    destination=0,
    reads_destination=True,
    position=1,
)
TAKE = Op("take", lookup.take, None, _RANDOM, ("axis",), indices_from=1)
GATHER = Op("gather", lookup.gather, None, _RANDOM, (*lookup.GATHER_NUMBERS, "slice_sizes"))
SCATTER_ADD = Op(
    "scatter_add", lookup.scatter_add, None, _RANDOM, lookup.SCATTER_NUMBERS, rank_zero=_ARRAY
)
DYNAMIC_SLICE = Op(
    "dynamic_slice",
    lookup.dynamic_slice,
    category=_RANDOM,
    attributes=("slice_sizes",),
    indices_from=1,
    listed_from=1,
    rank_zero=_ARRAY,
    last_keyword="start_indices",
)
DYNAMIC_UPDATE_SLICE = Op(
    "dynamic_update_slice",
    lookup.dynamic_update_slice,
    category=_RANDOM,
    indices_from=2,
    listed_from=2,
    rank_zero=_ARRAY,
    last_keyword="start_indices",
)

SOFTMAX = Op("softmax", neural.softmax, attributes=("axis",))
LAYER_NORM = Op("layer_norm", neural.layer_norm, attributes=("eps",))
GELU = Op("gelu", neural.gelu, attributes=("approximate",))

RESHAPE = ViewOp("reshape", layout.reshaped, _LIKE_OPERAND)
PERMUTE_DIMS = ViewOp("permute_dims", layout.permuted, _LIKE_OPERAND)
BROADCAST_TO = ViewOp("broadcast_to", layout.broadcast, _ARRAY)
FLIP = ViewOp("flip", layout.flipped, RankZero.SCALAR)
SLICE = ViewOp("index", indexing.sliced, _ARRAY)

OPS: dict[str, Op] = {op.name: op for op in list(globals().values()) if isinstance(op, Op)}
