"""How each dtype is held in compiled code, and converted.

A bool is one bit, a 16- or 8-bit float is its bits, and a complex number is two floats.
The conversions give the bits that tensors/conversion.py gives.
"""

from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir

from tensact.backends.cpu.generator.lanes import Lanes, Operand
from tensact.backends.cpu.generator.loop_rules import is_narrow_float
from tensact.tensors import dtypes
from tensact.tensors.conversion import FLOAT8_E4M3FN_MAX
from tensact.tensors.dtypes import KINDS, NAMES, DType

# One part, or a complex number's two.
Value: TypeAlias = tuple[Lanes, ...]

BIT, INT32, INT64 = ir.IntType(1), ir.IntType(32), ir.IntType(64)
FLOAT, DOUBLE = ir.FloatType(), ir.DoubleType()

# Significand bits, exponent bias, the magnitude at which it overflows or saturates, its least NaN,
# and the bits that a NaN keeps.
_NARROW_FORMATS = {
    "float16": (10, 15, 65536.0, 0x7C01, 0x7FFF),
    "bfloat16": (7, 127, np.inf, 0x7FC0, 0),
    "float8_e4m3fn": (3, 7, FLOAT8_E4M3FN_MAX, 0x7F, 0),
    "float8_e5m2": (2, 15, 65536.0, 0x7E, 0),
}


def stored_type(dtype: DType) -> Any:
    """The type of each part in memory."""
    if KINDS[dtype] in "fc" and not is_narrow_float(dtype):
        return FLOAT if dtypes.real_dtype(dtype).itemsize == 4 else DOUBLE
    return ir.IntType(8 * dtype.itemsize)


def compare(x: Lanes, relation: str, y: Operand, kind: str) -> Lanes:
    """As Python compares numbers of that kind: only != holds for NaN."""
    if kind == "f":
        method = "fcmp_unordered" if relation == "!=" else "fcmp_ordered"
    else:
        method = "icmp_signed" if kind == "i" else "icmp_unsigned"
    return Lanes(x.builder, getattr(x.builder, method)(relation, x.value, x.like(y).value))


def converted(value: Value, source: DType, target: DType) -> Value:
    if source == target:
        return value
    parts = [_real(x, dtypes.real_dtype(source), dtypes.real_dtype(target)) for x in value]
    if KINDS[target] == "c" and len(parts) == 1:
        parts.append(parts[0].like(0))
    return tuple(parts)


def _float32_bits(number: float) -> int:
    return int(np.float32(number).view(np.int32))


def _real(x: Lanes, source: DType, target: DType) -> Lanes:
    if NAMES[source] == "bfloat16" and NAMES[target] in dtypes.FLOAT8S:
        return _bfloat16_to_float8(x, target)
    if is_narrow_float(source):
        x, source = _widened(x, NAMES[source]), dtypes.FLOAT32
    if is_narrow_float(target):
        return _narrowed(_real(x, source, dtypes.FLOAT32), target)
    kind, element = KINDS[source], stored_type(target)
    if KINDS[target] == "b":
        return compare(x, "!=", 0, kind)
    if kind == "f":
        return x.resized(target.itemsize) if KINDS[target] == "f" else _saturated(x, target)
    if KINDS[target] == "f":
        return x.cast("sitofp" if kind == "i" else "uitofp", element)
    extend = "sext" if kind == "i" else "zext"
    return x.cast("trunc" if x.itemsize > target.itemsize else extend, element)


def _saturated(x: Lanes, target: DType) -> Lanes:
    low, high = dtypes.integer_range(target)
    is_low, is_high = compare(x, "<=", low, "f"), compare(x, ">=", float(high + 1), "f")
    # Only a value in range may be cast: for any other the result is undefined.
    inside = x.like(0).unless((x > low) & (x < float(high + 1)), x)
    result = inside.cast("fptosi" if KINDS[target] == "i" else "fptoui", stored_type(target))
    return result.unless(is_low, low).unless(is_high, high)


def _widened(x: Lanes, name: str) -> Lanes:
    """To float32."""
    top = x.cast("zext", INT32) << 32 - 8 * x.itemsize
    if name == "bfloat16":
        return top.from_bits()
    exponent_bits = 4 if name == "float8_e4m3fn" else 5
    magnitude = (top & 0x7FFFFFFF) >> 8 - exponent_bits
    # Scaling moves the exponent's bias, and normalises subnormals as it does.
    bits: Lanes = (magnitude.from_bits() * 2.0 ** (128 - 2 ** (exponent_bits - 1))).bits()
    if name == "float8_e4m3fn":
        bits = bits.unless(magnitude > 0x07E00000, 0x7FC00000)
    else:
        bits = bits.unless(magnitude > 0x0F7FFFFF, magnitude | 0x7F800000)
    if name == "float8_e5m2":
        bits = bits.unless(magnitude > 0x0F800000, 0x7FC00000)
    return (bits | top & 1 << 31).from_bits()


def _narrowed(x: Lanes, target: DType) -> Lanes:
    """From float32, rounding to the nearest and ties to even."""
    kept, bias, ceiling, nan, payload = _NARROW_FORMATS[NAMES[target]]
    dropped, rebias = 23 - kept, (127 - bias) << 23
    bits, almost_half = x.bits(), (1 << dropped - 1) - 1
    magnitude = bits & 0x7FFFFFFF
    if NAMES[target] == "bfloat16":  # It has float32's sign and exponent, so rounding is all.
        rounded = bits + almost_half + (bits >> dropped & 1)
        rounded = rounded.unless(magnitude > 0x7F800000, bits & 1 << 31 | nan << dropped)
        return (rounded >> dropped).cast("trunc", stored_type(target))
    bounded = magnitude.at_most(_float32_bits(ceiling))
    code = (bounded + (almost_half - rebias) + (bounded >> dropped & 1)) >> dropped
    # The last bit of this float is worth the target's least subnormal, so adding it rounds.
    magic = rebias + (1 + dropped << 23)
    aligned = bounded.from_bits() + bounded.like(magic).from_bits()
    code = code.unless(bounded < rebias + (1 << 23), aligned.bits() - magic)
    code = code.unless(magnitude > 0x7F800000, (magnitude >> dropped & payload).at_least(nan))
    signed = code | (bits & 1 << 31) >> 32 - 8 * target.itemsize
    return signed.cast("trunc", stored_type(target))


def _bfloat16_to_float8(bits: Lanes, target: DType) -> Lanes:
    """In 16-bit lanes, of which a vector has twice as many as on the way through float32."""
    kept, bias, ceiling, nan, _ = _NARROW_FORMATS[NAMES[target]]

    def excess(value: Lanes, floor: int) -> Lanes:
        return value.like(0).unless(compare(value, ">", floor, "u"), value - floor)

    magnitude = bits & 0x7FFF
    bounded = magnitude.at_most(_float32_bits(ceiling) >> 16)
    # Count from five binades below the least normal result. The result's subnormals are evenly
    # spaced, so each of their binades weighs twice the last, which scales the count by 16.
    fixed, dropped = excess(bounded, (128 - bias - 5) << 7), 7 - kept + 4
    for binade in range(4):
        fixed += excess(fixed, 256 << binade)
    code = (fixed + ((1 << dropped - 1) - 1) + (fixed >> dropped & 1)) >> dropped
    signed = code.unless(magnitude > 0x7F80, nan) | bits >> 8 & 0x80
    return signed.cast("trunc", stored_type(target))
