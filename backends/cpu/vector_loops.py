"""Compiled vdot, norm_squared and axpby. Importing this module imports Numba.

Numba has no 16-bit floats, so they arrive as the integers of `conversion.STAND_INS`.
"""

from typing import Any

import numpy as np
from numba import types

from tensact.backends.cpu.conversion_loops import SOURCES, as_float
from tensact.backends.cpu.jit import address_of, by_type, compiled

# These two let a reduction vectorise and fuse its multiply-adds. Full fastmath would break NaN.
_REASSOCIATE = {"reassoc", "contract"}


@by_type
def _double(x: Any) -> Any:
    if isinstance(x, types.Complex):
        return lambda x: np.complex128(x)
    return lambda x: as_float(x, np.float64(0))


@compiled(*SOURCES, fastmath=_REASSOCIATE)
def vdot(x: Any, y: Any, total: Any) -> Any:
    for i in range(x.size):
        total += _double(x[i]).conjugate() * _double(y[i])
    return total


@compiled(*SOURCES, fastmath=_REASSOCIATE)
def sum_squares(x: Any) -> float:
    """For real `x`. A loop given one array as two arguments does not vectorise."""
    total = 0.0
    for i in range(x.size):
        value = _double(x[i])
        total += value * value
    return total


@compiled(*SOURCES)
def axpby(alpha: Any, x: Any, beta: Any, y: Any) -> None:
    """Computes in the type of `alpha` and `beta`."""
    for i in range(x.size):
        y[i] = as_float(alpha * as_float(x[i], alpha) + beta * as_float(y[i], beta), y[i])


@compiled(*SOURCES, fastmath=_REASSOCIATE)
def vdot_strided(x: Any, y: Any, shape: Any, start: int, stop: int, total: Any) -> Any:
    """Over row-major indices [start, stop). Each operand is (flat memory, strides, offset)."""
    (x_flat, x_strides, x_offset), (y_flat, y_strides, y_offset) = x, y
    x_stride, y_stride = x_strides[-1], y_strides[-1]
    while start < stop:
        count = min(shape[-1] - start % shape[-1], stop - start)
        x_at = address_of(start, shape, x_strides, x_offset)
        y_at = address_of(start, shape, y_strides, y_offset)
        for i in range(count):
            left = _double(x_flat[x_at + i * x_stride])
            total += left.conjugate() * _double(y_flat[y_at + i * y_stride])
        start += count
    return total


@compiled(*SOURCES)
def axpby_strided(alpha: Any, x: Any, beta: Any, y: Any, shape: Any, start: int, stop: int) -> None:
    flat, strides, offset = x
    stride = strides[-1]
    while start < stop:
        count = min(shape[-1] - start % shape[-1], stop - start)
        at = address_of(start, shape, strides, offset)
        row = y[start : start + count]
        for i in range(count):
            term = alpha * as_float(flat[at + i * stride], alpha)
            row[i] = as_float(term + beta * as_float(row[i], beta), row[i])
        start += count
