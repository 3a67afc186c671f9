"""Compiled conversion loops. Importing this module imports Numba.

They work on raw addresses, so one loop serves any alignment, strides and writability. Dtypes that
Numba lacks arrive as integers, where int16 is bfloat16 and uint16 float16.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import intrinsic

from tensact.backends.cpu import jit
from tensact.backends.cpu.jit import address_of, by_type, compiled

_intrinsic: Callable[[Any], Any] = intrinsic


class Lookup(NamedTuple):
    """The address of a table that has the result for each of the source's bit patterns."""

    table: int


class Widen(NamedTuple):
    """From a 16-bit float to float32. Numba cannot tell empty tuples apart, hence the field."""

    unused: int = 0


class Saturate(NamedTuple):
    """From a float to an integer: the bounds as integers, and the floats that reach them."""

    low: Any
    high: Any
    floor: Any
    ceiling: Any


class Narrow(NamedTuple):
    """To a 16- or 8-bit float. All but the last three fields describe float32 bits."""

    dropped: Any  # How many bits of the significand are rounded away.
    offset: Any  # Just under half of the last kept bit, less the difference between the biases.
    ceiling: Any  # Larger magnitudes give what this one does.
    least_normal: Any
    magic: Any  # The float whose last bit is worth one subnormal step of the target.
    nan: Any
    payload: Any  # The bits that a NaN keeps.
    sign: Any


class Halve(NamedTuple):
    """From bfloat16 to float8, in 16-bit lanes: twice as many to a vector as `Narrow` has."""

    ceiling: Any
    base: Any  # The bits of the bfloat16 that lies five binades below the least normal result.
    dropped: Any
    offset: Any
    nan: Any


@_intrinsic
def _read(typing: Any, address: Any, offset: Any, like: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_pointer(context, builder, arguments, like), align=1)

    return like(types.intp, types.intp, like), generate


@_intrinsic
def _write(typing: Any, address: Any, offset: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _pointer(context, builder, arguments, value), align=1)
        return context.get_dummy_value()

    return types.none(types.intp, types.intp, value), generate


def _pointer(context: Any, builder: Any, arguments: Any, like: Any) -> Any:
    start = builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))
    at = builder.gep(start, [arguments[1]])
    return builder.bitcast(at, context.get_value_type(like).as_pointer())


@by_type
def _size(like: Any) -> Any:
    size = like.bitwidth // 8
    return lambda like: size


@by_type
def _cast(x: Any, like: Any) -> Any:
    scalar = np.dtype(like.name).type
    return lambda x, like: scalar(x)


@by_type
def _float32(x: Any) -> Any:
    if x == types.int16:
        return lambda x: np.uint32(np.uint32(x) << 16).view(np.float32)
    if x == types.uint16:
        return _from_float16
    return lambda x: np.float32(x)


def _from_float16(x: Any) -> Any:
    magnitude = np.uint32((x & 0x7FFF) << 13)
    # Scaling moves the exponent's bias, and normalises subnormals as it does.
    scaled = np.float32(np.uint32(magnitude).view(np.float32) * np.float32(2.0**112))
    special = np.uint32(magnitude | 0x7F800000)
    bits = special if magnitude >= 0x0F800000 else np.float32(scaled).view(np.uint32)
    return np.uint32(bits | np.uint32((x & 0x8000) << 16)).view(np.float32)


def _looked_up(x: Any, like: Any, rule: Any) -> Any:
    return _read(rule.table, np.intp(x) * _size(like), like)


def _widened(x: Any, like: Any, rule: Any) -> Any:
    return _float32(x)


def _saturated(x: Any, like: Any, rule: Any) -> Any:
    # Only a value in range may be cast: for any other the result is undefined.
    inside = x if (x > rule.floor) & (x < rule.ceiling) else _cast(0, x)
    result = rule.low if x <= rule.floor else _cast(inside, like)
    return rule.high if x >= rule.ceiling else result


def _narrowed(x: Any, like: Any, rule: Any) -> Any:
    # Numba widens all integer arithmetic to 64 bits. The casts keep the vector lanes at 32.
    bits = np.float32(_float32(x)).view(np.int32)
    magnitude = np.int32(bits & 0x7FFFFFFF)
    bounded = np.int32(min(magnitude, rule.ceiling))
    odd = _shifted(bounded, rule.dropped) & 1
    normal = _shifted(np.int32(bounded + rule.offset + odd), rule.dropped)
    aligned = np.float32(np.int32(bounded).view(np.float32) + np.int32(rule.magic).view(np.float32))
    subnormal = np.int32(np.float32(aligned).view(np.int32) - rule.magic)
    code = subnormal if bounded < rule.least_normal else normal
    nan = max(rule.nan, np.int32(_shifted(magnitude, rule.dropped) & rule.payload))
    code = nan if magnitude > 0x7F800000 else code
    return _cast(code | (np.int32(bits >> 31) & rule.sign), like)


@_intrinsic
def _shifted(typing: Any, bits: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.lshr(*arguments)

    return types.int32(types.int32, types.int32), generate


def _halved(x: Any, like: Any, rule: Any) -> Any:
    return _float8_bits(x, rule)


@_intrinsic
def _float8_bits(typing: Any, x: Any, rule: Any) -> Any:
    """Built by hand, because Numba has neither 16-bit arithmetic nor a saturating subtraction."""

    def generate(context: Any, build: Any, signature: Any, arguments: Any) -> Any:
        bits, word = arguments[0], arguments[0].type
        ceiling, base, dropped, offset, nan = (
            build.extract_value(arguments[1], field) for field in range(len(Halve._fields))
        )

        def excess(value: Any, floor: Any) -> Any:
            above = build.icmp_unsigned(">", value, floor)
            return build.select(above, build.sub(value, floor), word(0))

        magnitude = build.and_(bits, word(0x7FFF))
        bounded = build.select(build.icmp_unsigned("<", magnitude, ceiling), magnitude, ceiling)
        # The result's subnormals are evenly spaced, so each of their binades weighs twice the last.
        fixed = excess(bounded, base)
        for binade in range(4):
            fixed = build.add(fixed, excess(fixed, word(256 << binade)))
        odd = build.and_(build.lshr(fixed, dropped), word(1))
        code = build.lshr(build.add(build.add(fixed, offset), odd), dropped)
        code = build.select(build.icmp_signed(">", magnitude, word(0x7F80)), nan, code)
        signed = build.or_(code, build.and_(build.lshr(bits, word(8)), word(0x80)))
        return build.trunc(signed, context.get_value_type(types.uint8))

    return types.uint8(types.int16, rule), generate


@by_type
def _converted(x: Any, like: Any, rule: Any) -> Any:
    bodies = {
        Lookup: _looked_up,
        Widen: _widened,
        Saturate: _saturated,
        Narrow: _narrowed,
        Halve: _halved,
    }
    return bodies[rule.instance_class]


@compiled(jit.__file__, error_model="numpy")
def convert(source: Any, target: Any, shape: Any, rule: Any, start: int, stop: int) -> None:
    """Over row-major indices [start, stop). Each side is (address, byte strides, a scalar)."""
    (source_address, source_strides, x), (target_address, target_strides, y) = source, target
    source_step, target_step = source_strides[-1], target_strides[-1]
    while start < stop:
        count = min(shape[-1] - start % shape[-1], stop - start)
        reads = address_of(start, shape, source_strides, source_address)
        writes = address_of(start, shape, target_strides, target_address)
        if source_step == _size(x) and target_step == _size(y):  # Constant steps vectorise.
            for i in range(count):
                _write(writes, i * _size(y), _converted(_read(reads, i * _size(x), x), y, rule))
        else:
            for i in range(count):
                value = _converted(_read(reads, i * source_step, x), y, rule)
                _write(writes, i * target_step, value)
        start += count


@compiled()
def finite_peak(source: int, like: Any, start: int, stop: int) -> Any:
    """The largest finite magnitude. Magnitudes order as their bits do, and integers vectorise."""
    peak, source = np.int32(0), source + start * _size(like)
    for i in range(stop - start):
        bits = np.float32(_float32(_read(source, i * _size(like), like))).view(np.int32)
        magnitude = np.int32(bits & 0x7FFFFFFF)
        peak = max(peak, magnitude if magnitude < 0x7F800000 else np.int32(0))
    return np.int32(peak).view(np.float32)


@compiled(error_model="numpy")
def scale_for(peak: Any) -> Any:
    scale = np.float32(peak / np.float32(448))
    return scale if scale > 0 else np.float32(1)


@compiled(error_model="numpy")
def quantize_run(
    source: int, like: Any, target: int, scale: Any, rule: Any, start: int, stop: int
) -> None:
    source, target = source + start * _size(like), target + start
    for i in range(stop - start):
        scaled = np.float32(_float32(_read(source, i * _size(like), like)) / scale)
        _write(target, i, _converted(scaled, np.uint8(0), rule))


@compiled()
def quantize_rows(
    source: int, like: Any, target: int, scales: Any, width: int, rule: Any, first: int, last: int
) -> None:
    """Rows [first, last). Each is read twice, the second time from the cache."""
    for row in range(first, last):
        start, stop = row * width, (row + 1) * width
        scales[row] = scale_for(finite_peak(source, like, start, stop))
        quantize_run(source, like, target, scales[row], rule, start, stop)
