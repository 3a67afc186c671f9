"""What each elementwise op and each reduction computes, as C++ over the prelude's functions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tensact.tensors import dtypes, ops
from tensact.tensors.dtypes import KINDS, DType
from tensact.tensors.errors import Unsupported

# Steps that only this back end's own loops have. A step has no attributes, so each GELU is an op.
GELU_FORMS = {
    "none": replace(ops.GELU, name="gelu"),
    "tanh": replace(ops.GELU, name="gelu_by_tanh"),
}
ACCUMULATE = replace(ops.AXPBY, name="accumulate")
OVER_ROOT = replace(ops.AXPBY, name="over_root")
VDOT_TERM = replace(ops.MULTIPLY, name="vdot")
_BEST = replace(ops.ARGMAX, name="best")

# Each op's function. The operands arrive in the plan's dtype, with 16-bit floats as float32.
ELEMENTWISE: dict[ops.Op, str] = {
    ops.ADD: "add",
    ops.SUBTRACT: "subtract",
    ops.MULTIPLY: "multiply",
    ops.DIVIDE: "divide",
    ops.FLOOR_DIVIDE: "floor_divide",
    ops.REMAINDER: "floor_remainder",
    ops.NEGATIVE: "negative",
    ops.CONJ: "conjugate",
    ops.REAL: "real_part",
    ops.IMAG: "imaginary_part",
    ops.ABS: "magnitude",
    ops.SIGN: "sign",
    ops.MAXIMUM: "maximum",
    ops.MINIMUM: "minimum",
    ops.CLIP: "clip",
    ops.EQUAL: "equal",
    ops.NOT_EQUAL: "not_equal",
    ops.LESS: "less",
    ops.LESS_EQUAL: "less_equal",
    ops.GREATER: "greater",
    ops.GREATER_EQUAL: "greater_equal",
    ops.LOGICAL_AND: "logical_and",
    ops.LOGICAL_OR: "logical_or",
    ops.LOGICAL_XOR: "logical_xor",
    ops.LOGICAL_NOT: "logical_not",
    ops.BITWISE_AND: "bitwise_and",
    ops.BITWISE_OR: "bitwise_or",
    ops.BITWISE_XOR: "bitwise_xor",
    ops.BITWISE_INVERT: "bitwise_invert",
    ops.BITWISE_LEFT_SHIFT: "shift_left",
    ops.BITWISE_RIGHT_SHIFT: "shift_right",
    ops.FLOOR: "round_down",
    ops.CEIL: "round_up",
    ops.TRUNC: "round_to_zero",
    ops.RINT: "round_to_even",
    ops.ISNAN: "is_nan",
    ops.ISINF: "is_infinite",
    ops.ISFINITE: "is_finite",
    ops.SIGNBIT: "sign_bit",
    ops.COPYSIGN: "with_sign",
    ops.WHERE: "where",
    ops.SQRT: "root",
    ops.RSQRT: "reciprocal_root",
    ops.EXP: "exponential",
    ops.EXPM1: "exponential_minus_one",
    ops.LOG: "logarithm",
    ops.LOG1P: "logarithm_of_one_plus",
    ops.LOG2: "binary_logarithm",
    ops.LOG10: "decimal_logarithm",
    ops.SIN: "sine",
    ops.COS: "cosine",
    ops.TANH: "hyperbolic_tangent",
    ops.ERF: "error_function",
    ops.SILU: "silu",
    ops.POW: "power",
    ops.AXPBY: "axpby",
    VDOT_TERM: "conjugate_times",
    **{op: op.name for op in (*GELU_FORMS.values(), ACCUMULATE, OVER_ROOT)},
}


def is_left_to_cupy(op: ops.Op, dtype: DType) -> bool:
    """CuPy's are as good as ours would be. `prelude/complex_analytic.py` has those that are not."""
    return KINDS[dtype] == "c" and op in (ops.SIN, ops.COS, ops.TANH, ops.LOG2, ops.LOG10)


def expression(op: ops.Op, dtype: DType, operands: Sequence[str]) -> str:
    """The value of `op` on operands of `dtype`, before it is cast to the result's."""
    if op in (ops.COPY, ops.ASTYPE) or (op in (ops.CONJ, ops.REAL) and KINDS[dtype] != "c"):
        return operands[0]  # Unwidened, so that a copy within one dtype keeps every bit.
    if op not in ELEMENTWISE or is_left_to_cupy(op, dtype):
        raise Unsupported(f"run_loop: no loop computes {op.name} of {dtype}")
    return f"{ELEMENTWISE[op]}({', '.join(f'widen({x})' for x in operands)})"


class Fold(NamedTuple):
    """A reduction. Its expressions may name `Total`, the type that it carries."""

    # Gives `total` with one more term in it. `{}` is that term, with 16-bit floats as float32.
    update: str
    # The function that makes one total of two.
    combine: str = "add"
    start: str = "{}"
    # The result, from `total` and the `count` of terms.
    finish: str = "total"
    # The op that goes over partial totals, if this one cannot.
    over_totals: ops.Op | None = None
    # Whether `update` takes the term's row-major `position`. The total is then a `Candidate`.
    locates: bool = False


def total_dtype(op: ops.Op, term: DType) -> DType:
    """What totals are stored as. A Candidate takes the room of a complex128."""
    if FOLDS[op].locates:
        return dtypes.COMPLEX128
    if op is ops.NORM_SQUARED:
        return dtypes.FLOAT64
    return dtypes.working_dtype(dtypes.real_dtype(term) if op is ops.SUM_SQUARES else term)


def _plain(combine: str, start: str = "{}", finish: str = "total") -> Fold:
    return Fold(f"{combine}(total, {{}})", combine, start, finish)


def _locating(term: str) -> Fold:
    return Fold(f"better(total, {term})", "better", "no_candidate()", "total.position", _BEST, True)


REDUCTIONS: dict[ops.Op, Fold] = {
    ops.SUM: _plain("add"),
    ops.PROD: _plain("multiply", "cast<Total>(1)"),
    ops.MAX: _plain("maximum", "extreme<Total>(false)"),
    ops.MIN: _plain("minimum", "extreme<Total>(true)"),
    ops.MEAN: _plain("add", finish="mean_of(total, count)"),
    ops.SUM_SQUARES: Fold("add(total, squared_magnitude({}))", over_totals=ops.SUM),
    ops.ARGMAX: _locating("candidate<true>({}, position)"),
    ops.ARGMIN: _locating("candidate<false>({}, position)"),
}
FOLDS = REDUCTIONS | {
    ops.NORM_SQUARED: Fold("add_square(total, {})", over_totals=ops.SUM),
    _BEST: _locating("stored_candidate({})"),
}
