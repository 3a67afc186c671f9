"""Compiled loops that run outside the GIL. Importing this module imports Numba.

Numba has no 16-bit floats, so float16 arrives as uint16 and bfloat16 as int16.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba import types
from numba.extending import overload

F = TypeVar("F", bound=Callable[..., Any])

# These two let a reduction vectorise and fuse its multiply-adds. Full fastmath would break NaN.
_REASSOCIATE = {"reassoc", "contract"}


def _compiled(*sources: str, **options: Any) -> Callable[[F], F]:
    """A loop that is cached on disk. `sources` are the other files that hold code which it calls.

    Numba notices changes only in the loop's own file, so their digest goes into the cache's name.
    """

    def decorate(function: F) -> F:
        try:
            if sources:
                code = b"".join(Path(source).read_bytes() for source in sources)
                function.__qualname__ += "_" + hashlib.sha256(code).hexdigest()[:16]
            return cast(F, numba.njit(nogil=True, cache=True, **options)(function))
        except (RuntimeError, OSError):  # There is nowhere to keep a cache, or no source.
            return cast(F, numba.njit(nogil=True, **options)(function))

    return decorate


def _by_type(choose: Callable[..., Any]) -> Any:
    """A function for compiled code, whose body `choose` picks from the arguments' types."""

    def compiled_only(*arguments: Any) -> None:
        raise TypeError(f"{choose.__name__} runs only in compiled code")

    overload(compiled_only, strict=False)(choose)
    return compiled_only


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


@_by_type
def _load(x: Any) -> Any:
    return {types.uint16: _from_float16, types.int16: _from_bfloat16}.get(x, lambda x: x)


@_by_type
def _stored(x: Any, like: Any) -> Any:
    return {types.uint16: _to_float16, types.int16: _to_bfloat16}.get(like, lambda x, like: x)


@_by_type
def _double(x: Any) -> Any:
    if isinstance(x, types.Complex):
        return lambda x: np.complex128(x)
    return lambda x: np.float64(_load(x))


@_compiled(fastmath=_REASSOCIATE)
def vdot(x: Any, y: Any, total: Any) -> Any:
    for i in range(x.size):
        total += _double(x[i]).conjugate() * _double(y[i])
    return total


@_compiled(fastmath=_REASSOCIATE)
def sum_squares(x: Any) -> float:
    """For real `x`. A loop given one array as two arguments does not vectorise."""
    total = 0.0
    for i in range(x.size):
        value = _double(x[i])
        total += value * value
    return total


@_compiled()
def axpby(alpha: Any, x: Any, beta: Any, y: Any) -> None:
    for i in range(x.size):
        y[i] = _stored(alpha * _load(x[i]) + beta * _load(y[i]), y[i])


@_compiled()
def _address(index: int, shape: Any, strides: Any, offset: int) -> int:
    for axis in range(shape.size - 1, -1, -1):
        offset += index % shape[axis] * strides[axis]
        index //= shape[axis]
    return offset


@_compiled(fastmath=_REASSOCIATE)
def vdot_strided(x: Any, y: Any, shape: Any, start: int, stop: int, total: Any) -> Any:
    """Over row-major indices [start, stop). Each operand is (flat memory, strides, offset)."""
    (x_flat, x_strides, x_offset), (y_flat, y_strides, y_offset) = x, y
    x_step, y_step = x_strides[-1], y_strides[-1]
    while start < stop:
        count = min(shape[-1] - start % shape[-1], stop - start)
        x_at = _address(start, shape, x_strides, x_offset)
        y_at = _address(start, shape, y_strides, y_offset)
        for i in range(count):
            left = _double(x_flat[x_at + i * x_step])
            total += left.conjugate() * _double(y_flat[y_at + i * y_step])
        start += count
    return total


@_compiled()
def axpby_strided(alpha: Any, x: Any, beta: Any, y: Any, shape: Any, start: int, stop: int) -> None:
    flat, strides, offset = x
    step = strides[-1]
    while start < stop:
        count = min(shape[-1] - start % shape[-1], stop - start)
        at = _address(start, shape, strides, offset)
        row = y[start : start + count]
        for i in range(count):
            row[i] = _stored(alpha * _load(flat[at + i * step]) + beta * _load(row[i]), row[i])
        start += count
