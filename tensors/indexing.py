"""NumPy's indexing, as rules on layouts and shapes."""

import math
import operator
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import numpy as np

from tensact.tensors.dtypes import BOOL
from tensact.tensors.errors import IndexOutOfRange, InvalidArgument, TensactError
from tensact.tensors.layout import Layout, LayoutFields, new_tuple, row_major
from tensact.tensors.spec import Shape, check_limits

_WHOLE = slice(None)
# These count among the integers, by inheritance.
_NOT_INDICES = (bool, np.timedelta64)
_NUMPY_INTEGERS = (np.int64, np.int32)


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
    view = _plainly_sliced(*layout, key) or _plainly_sliced(*layout, _plain_key(key, layout.shape))
    assert view is not None
    return new_tuple(Layout, view)


def plainly_indexed(
    lengths: Shape, steps: Shape, offset: int, key: Any
) -> LayoutFields | int | None:
    """What a usual key selects from a layout: a view of rank 1 or more, or an element's position.

    Any other key gives None, as does one that is not valid. This is not cached, because loops
    seldom repeat a key, and hashing one costs about as much.
    """
    try:  # The commonest keys need no loop.
        if type(key) is slice:
            start, stop, step = key.indices(lengths[0])
            if step == 1 and start < stop:
                if len(lengths) == 1:
                    return (stop - start,), steps, offset + start * steps[0]
                if 0 not in lengths:
                    return (stop - start, *lengths[1:]), steps, offset + start * steps[0]
        elif type(key) is int:
            if 0 <= key < lengths[0]:
                if len(lengths) == 1:
                    return key
                if 0 not in lengths:
                    return lengths[1:], steps[1:], offset + key * steps[0]
        elif type(key) is tuple and len(key) == 2 == len(lengths):
            rows, columns = key
            height, width = lengths
            if type(columns) is slice:
                start, stop, step = columns.indices(width)
                if step == 1 and start < stop:
                    down, across = steps
                    if type(rows) is int and 0 <= rows < height:
                        return (stop - start,), (across,), offset + rows * down + start * across
                    if type(rows) is slice:
                        top, bottom, step = rows.indices(height)
                        if step == 1 and top < bottom:
                            first = offset + top * down + start * across
                            return (bottom - top, stop - start), steps, first
            elif type(rows) is int is type(columns) and 0 <= rows < height and 0 <= columns < width:
                return rows * width + columns
    except (IndexError, TypeError, ValueError):
        return None
    if (position := _plain_position(lengths, key)) is not None:
        return position
    view = _plainly_sliced(lengths, steps, offset, key)
    return view if view is not None and lengths and view[0] else None


def _plain_position(shape: Shape, key: Any) -> int | None:
    """`element_position`, for the usual integers within range. Any other key gives None."""
    if type(key) is not tuple:
        key = (key,)
    if len(key) != len(shape) or not key or type(key[-1]) is slice:
        return None
    position = axis = 0
    for index in key:
        if type(index) is not int:
            if type(index) not in _NUMPY_INTEGERS:
                return None
            index = int(index)
        length = shape[axis]
        if not -length <= index < length:
            return None
        position, axis = position * length + index % length, axis + 1
    return position


def _plainly_sliced(lengths: Shape, steps: Shape, offset: int, key: Any) -> LayoutFields | None:
    """`sliced`, for a valid key whose integers are the usual types. Any other key gives None."""
    shape: Shape = ()
    strides: Shape = ()
    axis, is_wider, has_ellipsis = 0, False, False
    try:
        for index in key if type(key) is tuple else (key,):
            if type(index) is slice:
                start, stop, step = index.indices(lengths[axis])
                stride = steps[axis]
                offset += stride * start
                if step == 1:
                    shape += (stop - start if stop > start else 0,)
                else:
                    shape += (len(range(start, stop, step)),)
                    stride *= step if shape[-1] > 1 else 1
                strides += (stride,)
            elif type(index) is int or type(index) in _NUMPY_INTEGERS:
                length = lengths[axis]
                if not -length <= (index := operator.index(index)) < length:
                    return None
                offset += steps[axis] * (index % length)
            elif index is None:
                shape, strides = (*shape, 1), (*strides, 0)
                is_wider = True
                continue
            elif index is Ellipsis and not has_ellipsis:
                used = sum([x is not None for x in key]) - 1 if type(key) is tuple else 0
                end, has_ellipsis = axis + max(len(lengths) - used, 0), True
                shape, strides, axis = shape + lengths[axis:end], strides + steps[axis:end], end
                continue
            else:
                return None
            axis += 1
    except (IndexError, TypeError, ValueError):
        return None
    if axis < len(lengths):
        shape, strides = shape + lengths[axis:], strides + steps[axis:]
    if is_wider:
        check_limits("index", shape)
    return (shape, row_major(shape).strides, 0) if 0 in shape else (shape, strides, offset)


def _plain_key(key: Any, shape: Shape) -> tuple[Any, ...]:
    """The same key as `_plainly_sliced` takes it, or else the reason why it is not valid."""
    plain, axes = [], iter(range(len(shape)))
    for index in _one_index_an_axis(key, shape):
        if type(index) is slice:
            index = _checked_slice(index, shape[next(axes)])
        elif index is not None:
            index = _checked_index(index, next(axes), shape)
        plain.append(index)
    return tuple(plain)


def check_indices(shape: Shape, key: tuple[Any, ...], readable: type) -> None:
    """Refuse integers, and arrays of the `readable` type, that are out of range for their axes."""
    for index, axis in zip(key, first_axes(shape, key), strict=True):
        if type(index) is int:
            _checked_index(index, axis, shape)
        elif isinstance(index, readable) and not is_mask(index):
            array: Any = index
            for extreme in (array.min(), array.max()) if array.size else ():
                _checked_index(int(extreme), axis, shape)


def is_mask(index: Any) -> bool:
    return bool(getattr(index, "dtype", None) == BOOL)


def _axes_taken(index: Any) -> int:
    if index is None or index is Ellipsis:
        return 0
    return len(index.shape) if is_mask(index) else 1


def first_axes(shape: Shape, key: tuple[Any, ...]) -> list[int]:
    """The axis at which each index of a key begins."""
    counts = list(map(_axes_taken, key))
    ellipses = [at for at, index in enumerate(key) if index is Ellipsis]
    if len(ellipses) > 1:
        raise IndexOutOfRange("index: only one Ellipsis is allowed")
    if (used := sum(counts)) > len(shape):
        raise IndexOutOfRange(f"index: {used} indices are too many for shape {shape}")
    if ellipses:
        counts[ellipses[0]] = len(shape) - used
    return list(accumulate(counts, initial=0))[:-1]


def split_key(shape: Shape, key: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """For a key that holds arrays: the key of a view, and the key that then picks from that view.

    The second has no slice but `:`. It keeps the integers and the Ellipsis, because they decide
    where NumPy puts the arrays' axes.
    """
    basic: list[Any] = []
    picking: list[Any] = []
    for index, axis in zip(key, first_axes(shape, key), strict=True):
        if index is None or index is Ellipsis or type(index) is slice:
            basic.append(index)
            picking.append(index if index is Ellipsis else _WHOLE)
            continue
        if not hasattr(index, "shape") or isinstance(index, np.generic):
            index = _checked_index(index, axis, shape)
        elif is_mask(index):
            covered = shape[axis : axis + len(index.shape)]
            if any(n not in (0, due) for n, due in zip(index.shape, covered, strict=True)):
                raise IndexOutOfRange(
                    f"index: a mask of shape {index.shape} does not fit axis {axis} of {shape}"
                )
        elif index.dtype.kind not in "iu":
            raise IndexOutOfRange(f"index: an array must hold integers or bools, not {index.dtype}")
        basic += [_WHOLE] * _axes_taken(index)
        picking.append(index)
    return tuple(basic), tuple(picking)


def picked_shape(shape: Shape, key: tuple[Any, ...]) -> Shape | None:
    """The shape of what a picking key selects. None if it holds a mask that is not on the host."""
    firsts = first_axes(shape, key)
    places = [at for at, x in enumerate(key) if x is not Ellipsis and type(x) is not slice]
    picked: set[int] = set()
    shapes = []
    for at in places:
        index = key[at]
        picked.update(range(firsts[at], firsts[at] + _axes_taken(index)))
        if not is_mask(index):
            shapes.append(getattr(index, "shape", ()))
        elif isinstance(index, np.ndarray):
            shapes.append((int(np.count_nonzero(index)),))
        else:
            return None
    try:
        common = np.broadcast_shapes(*shapes)
    except ValueError:
        raise IndexOutOfRange(f"index: arrays of shapes {shapes} do not broadcast") from None
    kept = [n for axis, n in enumerate(shape) if axis not in picked]
    # As in NumPy, the arrays' axes come first if a slice or an Ellipsis stands between any two.
    first = firsts[places[0]] if places[-1] - places[0] < len(places) else 0
    return (*kept[:first], *common, *kept[first:])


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
        raise IndexOutOfRange("index: only one Ellipsis is allowed")
    used = sum(index is not None for index in indices) - len(ellipses)
    if used > len(shape):
        raise IndexOutOfRange(f"index: {used} indices are too many for shape {shape}")
    at = ellipses[0] if ellipses else len(indices)
    return indices[:at] + (slice(None),) * (len(shape) - used) + indices[at + 1 :]


def _checked_index(index: Any, axis: int, shape: Shape) -> int:
    if isinstance(index, _NOT_INDICES) or not hasattr(index, "__index__"):
        raise IndexOutOfRange(
            "index: only integers, slices, None, ... and arrays of integers or bools can index, "
            f"not {type(index).__name__}"
        )
    position = operator.index(index)
    if not -shape[axis] <= position < shape[axis]:
        raise IndexOutOfRange(f"index: {position} is out of range for axis {axis} of shape {shape}")
    return position % shape[axis]


def _checked_slice(index: slice, length: int) -> slice:
    try:
        start, stop, step = index.indices(length)
    except TensactError:  # A bound is a tensor that has failed.
        raise
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"index: {index}: {error}") from None
    # Going backwards, -1 is the place before the first element.
    return slice(0) if start < 0 else slice(start, None if stop < 0 else stop, step)
