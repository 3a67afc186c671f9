"""What each elementwise op and each reduction computes, as C++ over the prelude's functions."""

from typing import NamedTuple

from tensact.tensors import ops
from tensact.tensors.dtypes import COMPLEX128, KINDS, NAMES, DType, working_dtype
from tensact.tensors.plan import Plan


class Formula(NamedTuple):
    """A C++ expression, and its operands' one-letter names.

    The operands arrive in the plan's dtype, with 16-bit floats as float32.
    """

    name: str
    operands: str
    expression: str


# Unwidened, so that a copy within one dtype keeps every bit.
COPY = Formula("copy", "x", "x_stored")

_EXPRESSIONS: dict[ops.Op, tuple[str, str]] = {
    ops.ADD: ("xy", "add(x, y)"),
    ops.SUBTRACT: ("xy", "subtract(x, y)"),
    ops.MULTIPLY: ("xy", "multiply(x, y)"),
    ops.DIVIDE: ("xy", "divide(x, y)"),
    ops.FLOOR_DIVIDE: ("xy", "floor_divide(x, y)"),
    ops.REMAINDER: ("xy", "floor_remainder(x, y)"),
    ops.NEGATIVE: ("x", "negative(x)"),
    ops.CONJ: ("x", "conjugate(x)"),
    ops.REAL: ("x", "real_part(x)"),
    ops.IMAG: ("x", "imaginary_part(x)"),
    ops.ABS: ("x", "magnitude(x)"),
    ops.SIGN: ("x", "sign(x)"),
    ops.MAXIMUM: ("xy", "maximum(x, y)"),
    ops.MINIMUM: ("xy", "minimum(x, y)"),
    ops.CLIP: ("xab", "clip(x, a, b)"),
    ops.EQUAL: ("xy", "equal(x, y)"),
    ops.NOT_EQUAL: ("xy", "not_equal(x, y)"),
    ops.LESS: ("xy", "less(x, y)"),
    ops.LESS_EQUAL: ("xy", "less_equal(x, y)"),
    ops.GREATER: ("xy", "greater(x, y)"),
    ops.GREATER_EQUAL: ("xy", "greater_equal(x, y)"),
    ops.LOGICAL_AND: ("xy", "logical_and(x, y)"),
    ops.LOGICAL_OR: ("xy", "logical_or(x, y)"),
    ops.LOGICAL_XOR: ("xy", "logical_xor(x, y)"),
    ops.LOGICAL_NOT: ("x", "logical_not(x)"),
    ops.WHERE: ("cxy", "where(c, x, y)"),
    ops.SQRT: ("x", "root(x)"),
    ops.RSQRT: ("x", "reciprocal_root(x)"),
    ops.EXP: ("x", "exponential(x)"),
    ops.EXPM1: ("x", "exponential_minus_one(x)"),
    ops.LOG: ("x", "logarithm(x)"),
    ops.LOG1P: ("x", "logarithm_of_one_plus(x)"),
    ops.SIN: ("x", "sine(x)"),
    ops.COS: ("x", "cosine(x)"),
    ops.TANH: ("x", "hyperbolic_tangent(x)"),
    ops.ERF: ("x", "error_function(x)"),
    ops.POW: ("xy", "power(x, y)"),
    ops.GELU: ("x", "gelu(x)"),
    ops.AXPBY: ("axby", "add(multiply(a, x), multiply(b, y))"),
}
ELEMENTWISE = {op: Formula(op.name, *row) for op, row in _EXPRESSIONS.items()}
_GELU_BY_TANH = Formula("gelu_by_tanh", "x", "gelu_by_tanh(x)")


def formula_of(plan: Plan) -> Formula:
    """The formula of a plan whose op is in ELEMENTWISE."""
    if plan.op is ops.GELU and plan.attributes[0] == "tanh":
        return _GELU_BY_TANH
    if plan.op in (ops.CONJ, ops.REAL) and KINDS[plan.dtype] != "c":
        return COPY
    return ELEMENTWISE[plan.op]


class Fold(NamedTuple):
    """A reduction. Its expressions may name `Total`, the type that it carries."""

    name: str
    operands: str
    # Gives `total` with one more term in it. The operands are not widened.
    update: str
    # The function that makes one total of two.
    combine: str = "add"
    start: str = "{}"
    # The result, from `total` and the `count` of terms.
    finish: str = "total"
    # The fold that goes over partial totals, if this one cannot.
    over_totals: "Fold | None" = None
    # Whether `update` takes the term's row-major `position`. The total is then a `Candidate`.
    locates: bool = False

    def total_for(self, result: DType) -> DType:
        """The dtype that totals are stored as. A Candidate takes the room of a complex128."""
        return COMPLEX128 if self.locates else working_dtype(result)

    def carried_as(self, total: DType) -> str:
        return "Candidate" if self.locates else NAMES[total]


def _plain(name: str, combine: str, start: str = "{}", finish: str = "total") -> Fold:
    return Fold(name, "x", f"{combine}(total, widen(x))", combine, start, finish)


SUM = _plain("sum", "add")
_BEST = _plain("best", "better", "no_candidate()", "total.position")._replace(locates=True)


def _locating(name: str, greatest: str) -> Fold:
    update = f"better(total, candidate<{greatest}>(widen(x), position))"
    return _BEST._replace(name=name, update=update, over_totals=_BEST)


REDUCTIONS: dict[ops.Op, Fold] = {
    ops.SUM: SUM,
    ops.PROD: _plain("prod", "multiply", "cast<Total>(1)"),
    ops.MAX: _plain("max", "maximum", "extreme<Total>(false)"),
    ops.MIN: _plain("min", "minimum", "extreme<Total>(true)"),
    ops.MEAN: _plain("mean", "add", finish="mean_of(total, count)"),
    ops.SUM_SQUARES: Fold(
        "sum_squares", "x", "add(total, squared_magnitude(widen(x)))", over_totals=SUM
    ),
    ops.ARGMAX: _locating("argmax", "true"),
    ops.ARGMIN: _locating("argmin", "false"),
}
VDOT = Fold("vdot", "xy", "add_dot(total, x, y)", over_totals=SUM)
NORM_SQUARED = Fold("norm_squared", "x", "add_square(total, x)", over_totals=SUM)
