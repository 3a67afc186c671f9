"""The elementwise ops in generated code, with the edge cases of cpu/elementwise.py."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from llvmlite import ir

from tensact.backends.cpu.generator import vector_math
from tensact.backends.cpu.generator.lane_flow import Carried, any_lane, chosen, each_lane
from tensact.backends.cpu.generator.lane_values import (
    DOUBLE,
    FLOAT,
    Value,
    compare,
    converted,
)
from tensact.backends.cpu.generator.lanes import Lanes, declared
from tensact.backends.cpu.generator.machine_code import CONVERTS_FLOAT16
from tensact.tensors import dtypes, ops
from tensact.tensors.dtypes import KINDS, DType
from tensact.tensors.errors import Unsupported

Formulas: TypeAlias = dict[ops.Op, Callable[..., Any]]

# Multiplying out a float's power is within 4 epsilons for these exponents.
_LEAST_PRODUCT, _GREATEST_PRODUCT = -4, 8

_RELATIONS = {
    ops.EQUAL: "==",
    ops.NOT_EQUAL: "!=",
    ops.LESS: "<",
    ops.LESS_EQUAL: "<=",
    ops.GREATER: ">",
    ops.GREATER_EQUAL: ">=",
}


def _for_arithmetic(value: Value, source: DType, target: DType) -> Value:
    """`converted`, to or from a working dtype, where a signalling NaN may become a quiet one."""
    if CONVERTS_FLOAT16 and (source, target) == (dtypes.FLOAT16, dtypes.FLOAT32):
        return (value[0].cast("bitcast", ir.HalfType()).cast("fpext", FLOAT),)
    if CONVERTS_FLOAT16 and (source, target) == (dtypes.FLOAT32, dtypes.FLOAT16):
        return (value[0].cast("fptrunc", ir.HalfType()).cast("bitcast", ir.IntType(16)),)
    return converted(value, source, target)


def _from_c(name: str, *arguments: Lanes) -> Lanes:
    """A function of the C library's maths."""
    builder, element = arguments[0].builder, arguments[0].element
    name += "f" * (arguments[0].itemsize == 4)
    function = declared(builder, name, element, len(arguments))
    return each_lane(lambda *values: builder.call(function, values), *arguments)


def _extreme(relation: str, kind: str, x: Lanes, y: Lanes) -> Lanes:
    picked = y.unless(compare(x, relation, y, kind), x)
    return picked.unless(compare(x, "!=", x, kind), x) if kind == "f" else picked


def _sign(kind: str, x: Lanes) -> Lanes:
    sign = x.unless(compare(x, "==", 0, kind), 0).unless(compare(x, ">", 0, kind), 1)
    return sign if kind == "u" else sign.unless(x < 0, -1)


def _integer_divmod(kind: str, x: Lanes, y: Lanes) -> tuple[Lanes, Lanes]:
    is_zero, is_minus_one = compare(y, "==", 0, kind), compare(y, "==", -1, kind)
    # The processor traps on a zero, and on the least integer over -1.
    y = y.unless(is_zero | is_minus_one if kind == "i" else is_zero, 1)
    sign = "s" if kind == "i" else "u"
    if x.itemsize < 8:  # There is no vector division of integers, but a double's is exact enough.
        ratio = x.cast(f"{sign}itofp", DOUBLE) / y.cast(f"{sign}itofp", DOUBLE)
        quotient = ratio.cast(f"fpto{sign}i", x.element)
    else:
        quotient = x.emit(f"{sign}div", y.value)
    rest = x - quotient * y
    if kind == "i":
        is_past = compare(rest, "!=", 0, kind) & ((rest ^ y) < 0)
        quotient = quotient.unless(is_past, quotient - 1).unless(is_minus_one, x.like(0) - x)
        rest = rest.unless(is_past, rest + y)
    return quotient.unless(is_zero, 0), rest


def _float_divmod(x: Lanes, y: Lanes) -> tuple[Lanes, Lanes]:
    rest = _from_c("fmod", x, y)
    has_rest = compare(rest, "!=", 0, "f")
    is_past = has_rest & ((y < 0) ^ (rest < 0))
    near = (x - rest) / y
    near = near.unless(is_past, near - 1)
    quotient = near.call("floor")
    quotient = quotient.unless(near - quotient > 0.5, quotient + 1)
    quotient = quotient.unless(compare(near, "==", 0, "f"), x.like(0).call("copysign", x / y))
    rest = x.like(0).call("copysign", y).unless(has_rest, rest.unless(is_past, rest + y))
    return quotient.unless(compare(y, "==", 0, "f"), x / y), rest


def _by_squaring(base: Lanes, exponent: Lanes) -> Lanes:
    """`exponent` is unsigned, and may be one integer for all lanes."""
    state = Carried(base.builder, power=base.like(1), base=base, exponent=exponent)
    with state.repeat(lambda: any_lane(compare(state["exponent"], "!=", 0, "u"))):
        power, base, exponent = state["power"], state["base"], state["exponent"]
        is_odd = compare(exponent & 1, "!=", 0, "u")
        state.update(power=power.unless(is_odd, power * base), base=base * base)
        state.update(exponent=exponent >> 1)
    return state["power"]


def _integer_pow(kind: str, base: Lanes, exponent: Lanes) -> Lanes:
    if kind == "u":
        return _by_squaring(base, exponent)
    power = _by_squaring(base, exponent.unless(exponent < 0, exponent & 1))
    vanishes = compare(base, "!=", 1, kind) & compare(base, "!=", -1, kind)
    return power.unless(vanishes & (exponent < 0), 0)


def _float_pow(base: Lanes, exponent: Lanes) -> Lanes:
    return _from_c("pow", base, exponent)


def _uniform_pow(base: Lanes, exponent: Lanes) -> Lanes:
    """With one exponent for the whole row, so that the branches on it are predicted."""

    def product() -> Lanes:
        factor = chosen([(exponent < 0, lambda: base.like(1) / base)], lambda: base)
        return _by_squaring(factor, abs(exponent).cast("fptosi", ir.IntType(32)))

    def root() -> Lanes:  # Unlike sqrt, pow drops the sign of -0 and of -infinity.
        return abs(base.unless(compare(base, "==", -float("inf"), "f"), -base).call("sqrt"))

    bounded = exponent.at_least(_LEAST_PRODUCT).at_most(_GREATEST_PRODUCT)
    cases = [
        (compare(exponent, "==", 2, "f"), lambda: base * base),
        (compare(exponent, "==", 3, "f"), lambda: base * base * base),
        (compare(exponent, "==", 0.5, "f"), root),
        (compare(exponent, "==", bounded.call("floor"), "f"), product),
    ]
    return chosen(cases, lambda: _float_pow(base, base.like(exponent)))


def _shift(instruction: str, x: Lanes, count: Lanes) -> Lanes:
    """LLVM leaves a shift by the width or more undefined. A negative count is a huge one."""
    last = 8 * x.itemsize - 1
    is_beyond = compare(count, ">", last, "u")
    shifted = x.emit(instruction, count.unless(is_beyond, last).value)
    return shifted if instruction == "ashr" else shifted.unless(is_beyond, 0)


def _is_nan(x: Lanes) -> Lanes:
    return compare(x, "!=", x, "f")


def _is_infinite(x: Lanes) -> Lanes:
    return compare(abs(x), "==", math.inf, "f")


def _is_finite(x: Lanes) -> Lanes:
    return abs(x) < math.inf


def _complex_multiply(x: Value, y: Value) -> Value:
    (a, b), (c, d) = x, y
    return a * c - b * d, a * d + b * c


def _complex_divide(x: Value, y: Value) -> Value:
    """Smith's way, which divides through by the divisor's larger part so that nothing overflows."""
    (a, b), (c, d) = x, y
    is_real = compare(abs(c), ">=", abs(d), "f")
    large, small = d.unless(is_real, c), c.unless(is_real, d)
    ratio = small / large
    scale = a.like(1) / (large + small * ratio)
    real = (a * ratio + b).unless(is_real, a + b * ratio) * scale
    imaginary = (b * ratio - a).unless(is_real, b - a * ratio) * scale
    is_zero = is_real & compare(c, "==", 0, "f")
    return real.unless(is_zero, a / abs(c)), imaginary.unless(is_zero, b / abs(c))


def _complex_equal(x: Value, y: Value) -> Lanes:
    return compare(x[0], "==", y[0], "f") & compare(x[1], "==", y[1], "f")


def _real_formulas(kind: str) -> Formulas:
    maximum, minimum = partial(_extreme, ">", kind), partial(_extreme, "<", kind)
    divide = _float_divmod if kind == "f" else partial(_integer_divmod, kind)
    return {
        ops.ADD: operator.add,
        ops.SUBTRACT: operator.sub,
        ops.MULTIPLY: operator.mul,
        ops.NEGATIVE: lambda x: x.like(0) - x,
        ops.FLOOR_DIVIDE: lambda x, y: divide(x, y)[0],
        ops.REMAINDER: lambda x, y: divide(x, y)[1],
        ops.POW: partial(_integer_pow, kind),
        **dict.fromkeys((ops.CONJ, ops.REAL, ops.ABS), lambda x: x),
        ops.IMAG: lambda x: x.like(0),
        ops.SIGN: partial(_sign, kind),
        ops.MAXIMUM: maximum,
        ops.MINIMUM: minimum,
        ops.CLIP: lambda x, low, high: minimum(maximum(x, low), high),
    }


_WHOLE: Formulas = {
    ops.BITWISE_AND: operator.and_,
    ops.BITWISE_OR: operator.or_,
    ops.BITWISE_XOR: operator.xor,
    ops.BITWISE_INVERT: lambda x: x.emit("not_"),
    ops.BITWISE_LEFT_SHIFT: partial(_shift, "shl"),
    ops.BITWISE_RIGHT_SHIFT: partial(_shift, "lshr"),
    **dict.fromkeys((ops.FLOOR, ops.CEIL, ops.TRUNC), lambda x: x),
    **dict.fromkeys((ops.ISNAN, ops.ISINF), lambda x: compare(x, "!=", x, "u")),
    ops.ISFINITE: lambda x: compare(x, "==", x, "u"),
}
_BOOL: Formulas = {
    ops.ADD: operator.or_,
    ops.MULTIPLY: operator.and_,
    ops.LOGICAL_OR: operator.or_,
    ops.LOGICAL_AND: operator.and_,
    ops.LOGICAL_XOR: operator.xor,
    ops.LOGICAL_NOT: lambda x: x ^ 1,
}
_SIGNED: Formulas = {
    ops.ABS: lambda x: x.unless(x < 0, x.like(0) - x),
    ops.BITWISE_RIGHT_SHIFT: partial(_shift, "ashr"),
}
_FLOAT: Formulas = {
    ops.DIVIDE: operator.truediv,
    ops.NEGATIVE: operator.neg,
    ops.ABS: abs,
    ops.POW: _float_pow,
    ops.SQRT: lambda x: x.call("sqrt"),
    ops.RSQRT: lambda x: x.like(1) / x.call("sqrt"),
    **{
        op: operator.methodcaller("call", op.name)
        for op in (ops.FLOOR, ops.CEIL, ops.TRUNC, ops.RINT)
    },
    ops.ISNAN: _is_nan,
    ops.ISINF: _is_infinite,
    ops.ISFINITE: _is_finite,
}
_REAL = {
    kind: _real_formulas(kind) | own
    for kind, own in (("b", _WHOLE | _BOOL), ("u", _WHOLE), ("i", _WHOLE | _SIGNED), ("f", _FLOAT))
}
_COMPLEX: Formulas = {
    ops.ADD: lambda x, y: (x[0] + y[0], x[1] + y[1]),
    ops.SUBTRACT: lambda x, y: (x[0] - y[0], x[1] - y[1]),
    ops.MULTIPLY: _complex_multiply,
    ops.DIVIDE: _complex_divide,
    ops.NEGATIVE: lambda x: (-x[0], -x[1]),
    ops.CONJ: lambda x: (x[0], -x[1]),
    ops.REAL: lambda x: x[:1],
    ops.IMAG: lambda x: x[1:],
    ops.ABS: lambda x: (_magnitude(*x),),
    ops.EQUAL: lambda x, y: (_complex_equal(x, y),),
    ops.NOT_EQUAL: lambda x, y: (_complex_equal(x, y) ^ 1,),
    ops.RINT: lambda x: (x[0].call("rint"), x[1].call("rint")),
    ops.ISNAN: lambda x: (_is_nan(x[0]) | _is_nan(x[1]),),
    ops.ISINF: lambda x: (_is_infinite(x[0]) | _is_infinite(x[1]),),
    ops.ISFINITE: lambda x: (_is_finite(x[0]) & _is_finite(x[1]),),
}


def _magnitude(real: Lanes, imaginary: Lanes) -> Lanes:
    """Scaled by the larger part, so that nothing overflows. Infinity wins over NaN."""
    a, b = real.call("fabs"), imaginary.call("fabs")
    larger, smaller = a.unless(a < b, b), b.unless(a < b, a)
    ratio = (smaller / larger).unless(compare(smaller, "==", 0, "f"), 0)
    result = larger * (ratio * ratio + 1).call("sqrt")
    return result.unless(_is_infinite(a) | _is_infinite(b), math.inf)


def _copysign(x: Lanes, y: Lanes) -> Lanes:
    if not isinstance(x.element, ir.IntType):
        return x.call("copysign", y)
    return x & 0x7FFF | y & 0x8000


# These take a 16-bit float as its bits.
_ON_SIGN_BITS: Formulas = {ops.SIGNBIT: lambda x: x.bits() < 0, ops.COPYSIGN: _copysign}


def applied(op: ops.Op, operands: Sequence[Value], source: DType, target: DType) -> Value:
    """The op's result as `target`. Its operands are `source`, but for the condition of `where`.

    An operand with one lane stands for every lane.
    """
    count, kind, working = max(x[0].count for x in operands), KINDS[source], source
    if op is ops.ASTYPE:
        return converted(operands[0], source, target)
    if op in _ON_SIGN_BITS:
        return (_ON_SIGN_BITS[op](*[x.repeated(count) for (x,) in operands]),)
    if op is not ops.WHERE:
        working = dtypes.working_dtype(source)
        operands = [_for_arithmetic(x, source, working) for x in operands]
    if op is ops.POW and kind == "f" and operands[1][0].count == 1:
        return _for_arithmetic((_uniform_pow(operands[0][0], operands[1][0]),), working, target)
    operands = [tuple(part.repeated(count) for part in x) for x in operands]
    if op is ops.WHERE:
        (condition,), if_true, if_false = operands
        return tuple(y.unless(condition, x) for x, y in zip(if_true, if_false, strict=True))
    if kind == "c":
        result: Value = _COMPLEX[op](*operands)
        return result
    reals = [x for (x,) in operands]
    if op in _RELATIONS:
        return (compare(reals[0], _RELATIONS[op], reals[1], kind),)
    formula = _REAL[kind].get(op) or (kind == "f" and vector_math.FORMULAS.get(op.name))
    if not formula:
        raise Unsupported(f"run_loop: no loop computes {op.name} in {source}")
    result = (formula(*reals),)
    return result if KINDS[target] == "b" else _for_arithmetic(result, working, target)
