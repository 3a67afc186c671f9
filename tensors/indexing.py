"""NumPy's basic indexing, as rules on layouts."""

import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensact.tensors.errors import IndexOutOfRange, InvalidArgument
from tensact.tensors.layout import Layout, row_major
from tensact.tensors.spec import Shape, check_limits

_INTEGERS = (int, np.integer)
# These count among the integers, by inheritance.
_NOT_INDICES = (bool, np.timedelta64)


def element_position(shape: Shape, key: Any) -> int | None:
    """The row-major position that an all-integer index names; None for any other index."""
    indices = key if isinstance(key, tuple) else (key,)
    if len(indices) != len(shape):
        return None
    position = 0
    for axis, index in enumerate(indices):
        if index is None or index is Ellipsis or type(index) is slice:
            return None
        position = position * shape[axis] + _checked_index(index, axis, shape)
    return position


def sliced(layout: Layout, key: Any) -> Layout:
    """The view that integers, slices, None and one Ellipsis select."""
    shape: list[int] = []
    strides: list[int] = []
    offset, axis = layout.offset, 0
    for index in _one_index_an_axis(key, layout.shape):
        if index is None:
            shape.append(1)
            strides.append(0)
            continue
        stride = layout.strides[axis]
        if type(index) is slice:
            taken = _checked_slice(index, layout.shape[axis])
            shape.append(len(taken))
            strides.append(stride * taken.step if len(taken) > 1 else stride)
            offset += stride * taken.start
        else:
            offset += stride * _checked_index(index, axis, layout.shape)
        axis += 1
    check_limits("index", tuple(shape))
    if 0 in shape:
        return row_major(tuple(shape))
    return Layout(tuple(shape), tuple(strides), offset)


def lookup_in(shape: Shape, key: tuple[Any, ...], at: int) -> tuple[tuple[Any, ...], int, bool]:
    """For a key with an array at `at`: the key of the view to take from, and along which axis.

    The flag says that NumPy puts the array's axes first, as it does once a slice, None or
    Ellipsis parts the array from an integer.
    """
    whole = slice(None)
    basic = (*key[:at], whole, *key[at + 1 :])
    axis = 0
    for index in _one_index_an_axis(basic, shape):
        if index is whole:
            break
        axis += index is None or type(index) is slice
    picks = [n for n, i in enumerate(key) if not (i is None or i is ... or type(i) is slice)]
    return basic, axis, picks[-1] - picks[0] >= len(picks)


def blocks(shape: Shape, limit: int) -> Iterator[Any]:
    """The keys of views of at most `limit` elements, which cover `shape` in row-major order."""
    if math.prod(shape) <= limit:
        yield ...
        return
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= limit)
    step = limit // math.prod(shape[axis + 1 :])
    for outer in np.ndindex(shape[:axis]):
        for start in range(0, shape[axis], step):
            yield (*outer, slice(start, start + step))


def _one_index_an_axis(key: Any, shape: Shape) -> tuple[Any, ...]:
    indices = key if isinstance(key, tuple) else (key,)
    ellipses = [at for at, index in enumerate(indices) if index is Ellipsis]
    if len(ellipses) > 1:
        raise InvalidArgument("index: only one Ellipsis is allowed")
    used = sum(index is not None for index in indices) - len(ellipses)
    if used > len(shape):
        raise IndexOutOfRange(f"index: {used} indices are too many for shape {shape}")
    at = ellipses[0] if ellipses else len(indices)
    return indices[:at] + (slice(None),) * (len(shape) - used) + indices[at + 1 :]


def _checked_index(index: Any, axis: int, shape: Shape) -> int:
    if isinstance(index, _NOT_INDICES) or not isinstance(index, _INTEGERS):
        raise InvalidArgument(
            f"index: only integers, slices, None and ... can index, not {type(index).__name__}"
        )
    position = operator.index(index)
    if not -shape[axis] <= position < shape[axis]:
        raise IndexOutOfRange(f"index: {position} is out of range for axis {axis} of shape {shape}")
    return position % shape[axis]


def _checked_slice(index: slice, length: int) -> range:
    try:
        return range(length)[index]
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"index: {index}: {error}") from None
