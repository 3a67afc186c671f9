"""Compiled vdot, norm_squared and axpby. Importing this module imports Numba.

Numba has no 16-bit floats, so float16 arrives as uint16 and bfloat16 as int16.
"""

from typing import Any

import numpy as np
from numba import types

from tensact.backends.cpu import jit
from tensact.backends.cpu.jit import address_of, by_type, compiled

# These two let a reduction vectorise and fuse its multiply-adds. Full fastmath would break NaN.
_REASSOCIATE = {"reassoc", "contract"}


def _from_float16(x: Any) -> Any:
    magnitude = np.uint32((x & 0x7FFF) << 13)
    # Scaling moves the exponent's bias, and normalises subnormals as it does.
    value = np.float32(np.uint32(magnitude).view(np.float32) * np.float32(2.0**112))
    if magnitude >= 0x0F800000:
        value = np.uint32(magnitude | 0x7F800000).view(np.float32)
    return -value if x & 0x8000 else value


def _from_bfloat16(x: Any) -> Any:
    return np.uint32((x & 0xFFFF) << 16).view(np.float32)


def _to_float16(x: Any, like: Any) -> Any:
    bits = np.int64(np.float32(x).view(np.uint32))
    magnitude = bits & 0x7FFFFFFF
    if magnitude >= 0x47800000:
        rounded = np.int64(0x7E00 if magnitude > 0x7F800000 else 0x7C00)
    elif magnitude < 0x38800000:
        rounded = np.int64(np.rint(abs(x) * 2.0**24))
    else:
        rounded = (magnitude - 0x38000000 + 0xFFF + ((magnitude >> 13) & 1)) >> 13
    return np.uint16(((bits >> 16) & 0x8000) | rounded)


def _to_bfloat16(x: Any, like: Any) -> Any:
    bits = np.int64(np.float32(x).view(np.uint32))
    if x != x:
        return np.int16((bits >> 16) | 0x40)
    return np.int16((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)


@by_type
def _load(x: Any) -> Any:
    return {types.uint16: _from_float16, types.int16: _from_bfloat16}.get(x, lambda x: x)


@by_type
def _stored(x: Any, like: Any) -> Any:
    return {types.uint16: _to_float16, types.int16: _to_bfloat16}.get(like, lambda x, like: x)


@by_type
def _double(x: Any) -> Any:
    if isinstance(x, types.Complex):
        return lambda x: np.complex128(x)
    return lambda x: np.float64(_load(x))


@compiled(fastmath=_REASSOCIATE)
def vdot(x: Any, y: Any, total: Any) -> Any:
    for i in range(x.size):
        total += _double(x[i]).conjugate() * _double(y[i])
    return total


@compiled(fastmath=_REASSOCIATE)
def sum_squares(x: Any) -> float:
    """For real `x`. A loop given one array as two arguments does not vectorise."""
    total = 0.0
    for i in range(x.size):
        value = _double(x[i])
        total += value * value
    return total


@compiled()
def axpby(alpha: Any, x: Any, beta: Any, y: Any) -> None:
    for i in range(x.size):
        y[i] = _stored(alpha * _load(x[i]) + beta * _load(y[i]), y[i])


@compiled(jit.__file__, fastmath=_REASSOCIATE)
def vdot_strided(x: Any, y: Any, shape: Any, start: int, stop: int, total: Any) -> Any:
    """Over row-major indices [start, stop). Each operand is (flat memory, strides, offset)."""
    (x_flat, x_strides, x_offset), (y_flat, y_strides, y_offset) = x, y
    x_step, y_step = x_strides[-1], y_strides[-1]
    while start < stop:
        count = min(shape[-1] - start % shape[-1], stop - start)
        x_at = address_of(start, shape, x_strides, x_offset)
        y_at = address_of(start, shape, y_strides, y_offset)
        for i in range(count):
            left = _double(x_flat[x_at + i * x_step])
            total += left.conjugate() * _double(y_flat[y_at + i * y_step])
        start += count
    return total


@compiled(jit.__file__)
def axpby_strided(alpha: Any, x: Any, beta: Any, y: Any, shape: Any, start: int, stop: int) -> None:
    flat, strides, offset = x
    step = strides[-1]
    while start < stop:
        count = min(shape[-1] - start % shape[-1], stop - start)
        at = address_of(start, shape, strides, offset)
        row = y[start : start + count]
        for i in range(count):
            row[i] = _stored(alpha * _load(flat[at + i * step]) + beta * _load(row[i]), row[i])
        start += count
