"""Compiled conversion loops. Importing this module imports Numba.

They work on raw addresses, so one loop serves any alignment, strides and writability. Dtypes that
Numba lacks arrive as the integers of `STAND_INS`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import intrinsic

from tensact.backends.cpu import conversion, jit
from tensact.backends.cpu.conversion import STAND_INS
from tensact.backends.cpu.generator import lane_values, lanes
from tensact.backends.cpu.generator.lanes import Lanes
from tensact.backends.cpu.jit import address_of, by_type, compiled
from tensact.tensors import dtypes
from tensact.tensors.dtypes import NAMES, DType

# What a loop that calls `as_float` must pass to `compiled`.
SOURCES = (__file__, conversion.__file__, jit.__file__, lane_values.__file__, lanes.__file__)

_intrinsic: Callable[[Any], Any] = intrinsic
_loop = compiled(*SOURCES, error_model="numpy")
_STOOD_FOR = {integer: name for name, integer in STAND_INS.items()}


class Lookup(NamedTuple):
    """The address of a table that has the result for each of the source's bit patterns."""

    table: int


class Saturate(NamedTuple):
    """From a float to an integer. The field is there because Numba confuses empty tuples."""

    unused: int = 0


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


@_intrinsic
def as_float(typing: Any, x: Any, like: Any) -> Any:
    """`x` converted to the type of `like`. Integers of 16 bits or fewer stand in for floats."""
    source, target = (dtypes.by_name(_STOOD_FOR.get(each.name, each.name)) for each in (x, like))
    return like(x, like), _conversion(source, target)


@_intrinsic
def _saturated(typing: Any, x: Any, like: Any) -> Any:
    return like(x, like), _conversion(dtypes.by_name(x.name), dtypes.by_name(like.name))


def _conversion(source: DType, target: DType) -> Callable[..., Any]:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        x = Lanes(builder, arguments[0])
        if NAMES[source] == "bfloat16" and NAMES[target] in dtypes.FLOAT8S:
            return _bfloat16_to_float8(x, target).value
        return lane_values.converted((x,), source, target)[0].value

    return generate


def _bfloat16_to_float8(bits: Lanes, target: DType) -> Lanes:
    """In 16-bit lanes, of which a vector has twice as many as on the way through float32."""
    kept, bias, ceiling, nan, _ = lane_values.NARROW_FORMATS[NAMES[target]]

    def excess(value: Lanes, floor: int) -> Lanes:
        return value.like(0).unless(lane_values.compare(value, ">", floor, "u"), value - floor)

    magnitude = bits & 0x7FFF
    bounded = magnitude.at_most(lane_values.float32_bits(ceiling) >> 16)
    # Count from five binades below the least normal result. The result's subnormals are evenly
    # spaced, so each of their binades weighs twice the last, which scales the count by 16.
    fixed, dropped = excess(bounded, (128 - bias - 5) << 7), 7 - kept + 4
    for binade in range(4):
        fixed += excess(fixed, 256 << binade)
    code = (fixed + ((1 << dropped - 1) - 1) + (fixed >> dropped & 1)) >> dropped
    signed = code.unless(magnitude > 0x7F80, nan) | bits >> 8 & 0x80
    return signed.cast("trunc", lane_values.stored_type(target))


@by_type
def _converted(x: Any, like: Any, rule: Any) -> Any:
    """`rule` is a `Lookup`, a `Saturate`, or None for a conversion to a float."""
    if rule == types.none:
        return lambda x, like, rule: as_float(x, like)
    if rule.instance_class is Saturate:
        return lambda x, like, rule: _saturated(x, like)
    return lambda x, like, rule: _read(rule.table, np.intp(x) * _size(like), like)


@_loop
def convert(source: Any, target: Any, shape: Any, rule: Any, start: int, stop: int) -> None:
    """Over row-major indices [start, stop). Each side is (address, byte strides, a scalar)."""
    (source_address, source_strides, x), (target_address, target_strides, y) = source, target
    source_stride, target_stride = source_strides[-1], target_strides[-1]
    while start < stop:
        count = min(shape[-1] - start % shape[-1], stop - start)
        reads = address_of(start, shape, source_strides, source_address)
        writes = address_of(start, shape, target_strides, target_address)
        if source_stride == _size(x) and target_stride == _size(y):  # This vectorises.
            for i in range(count):
                _write(writes, i * _size(y), _converted(_read(reads, i * _size(x), x), y, rule))
        else:
            for i in range(count):
                value = _converted(_read(reads, i * source_stride, x), y, rule)
                _write(writes, i * target_stride, value)
        start += count


@_loop
def finite_peak(source: int, like: Any, start: int, stop: int) -> Any:
    """The largest finite magnitude. Magnitudes order as their bits do, and integers vectorise."""
    peak, source = np.int32(0), source + start * _size(like)
    for i in range(stop - start):
        value = as_float(_read(source, i * _size(like), like), np.float32(0))
        magnitude = np.int32(np.float32(value).view(np.int32) & 0x7FFFFFFF)
        peak = max(peak, magnitude if magnitude < 0x7F800000 else np.int32(0))
    return np.int32(peak).view(np.float32)


@_loop
def scale_for(peak: Any) -> Any:
    scale = np.float32(peak / np.float32(448))
    return scale if scale > 0 else np.float32(1)


@_loop
def quantize_part(
    source: int, like: Any, target: int, scale: Any, rule: Any, start: int, stop: int
) -> None:
    source, target = source + start * _size(like), target + start
    for i in range(stop - start):
        scaled = as_float(_read(source, i * _size(like), like), scale) / scale
        _write(target, i, as_float(scaled, rule))


@_loop
def quantize_rows(
    source: int, like: Any, target: int, scales: Any, width: int, rule: Any, first: int, last: int
) -> None:
    """Rows [first, last). Each is read twice, the second time from the cache."""
    for row in range(first, last):
        start, stop = row * width, (row + 1) * width
        scales[row] = scale_for(finite_peak(source, like, start, stop))
        quantize_part(source, like, target, scales[row], rule, start, stop)
