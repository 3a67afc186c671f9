"""What `tensor[key]` and `tensor[key] = value` send."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from tensact.backends.library.routines import Unshaped
from tensact.numpy_api import routines
from tensact.numpy_api.creation import as_tensor
from tensact.sender import BaseTensor, Sender, T, check_writable, is_scalar, ref_of
from tensact.tensors import arguments, dtypes, foreign, ops
from tensact.tensors.conversion import convert
from tensact.tensors.dtypes import DType
from tensact.tensors.errors import DTypeMismatch, IndexOutOfRange, ShapeMismatch
from tensact.tensors.host import Handle, first_of, host_array
from tensact.tensors.indexing import (
    check_indices,
    element_position,
    first_axes,
    is_mask,
    picked_shape,
    split_key,
)
from tensact.tensors.input_numbers import InputNumber
from tensact.tensors.layout import broadcasts_to
from tensact.tensors.plan import plan_for
from tensact.tensors.routines.templates import Splitter
from tensact.tensors.spec import Shape, spec_of
from tensact.tensors.storage import layout_of, new_view, storage_of

Key: TypeAlias = tuple[Any, ...]

_BASIC = frozenset({int, slice, type(None), type(...)})
_LISTS = (list, range, tuple)
_WHOLE = slice(None)
_BY_MASK = Unshaped("tensact.index", None, Splitter("").split((Handle(), (Handle(),)), {}), False)


def is_basic(key: Any) -> bool:
    return _BASIC.issuperset(map(type, key)) if type(key) is tuple else type(key) in _BASIC


def _index(sender: Sender[T], index: Any) -> Any:
    """One index of a key, with anything that NumPy takes for an array as an array or a Tensor."""
    if isinstance(index, (BaseTensor, np.integer)) or type(index) in _BASIC:
        return index
    if isinstance(index, InputNumber):
        return as_tensor(sender.session(), index)
    if isinstance(index, _LISTS) and first_of((Handle,), index) is not None:
        return as_tensor(sender.session(), index)
    if not isinstance(index, (bool, *_LISTS)) and not hasattr(index, "__array__"):
        return index
    try:
        array = host_array("index", index)
    except DTypeMismatch:
        raise IndexOutOfRange("index: an array must hold bools, or integers of 64 bits") from None
    # Lists with no number in them become floats.
    return array.astype(dtypes.INT64) if isinstance(index, _LISTS) and not array.size else array


def _indices(sender: Sender[T], key: Any) -> Key:
    return tuple([_index(sender, index) for index in (key if isinstance(key, tuple) else (key,))])


def _arrays_in(key: Key) -> list[Any]:
    return [index for index in key if isinstance(index, (BaseTensor, np.ndarray))]


def read(sender: Sender[T], x: T, key: Any, pending_view: Callable[[T, Key, Shape], T]) -> T:
    if _picks_plainly(x, indices := key if type(key) is tuple else (key,)):
        if is_mask(indices[0]) and dtypes.NAMES[x.dtype] not in dtypes.FROM_ML_DTYPES:
            picks: T = sender.produce(_BY_MASK, (x, indices[0]))
            return picks
        return picked(sender, x, indices)
    if not is_basic(key) and (arrays := _arrays_in(key := _indices(sender, key))):
        if all(isinstance(i, BaseTensor) and is_scalar(i) and not is_mask(i) for i in arrays):
            basic, picking = split_key(x.shape, key)
            shape = picked_shape(sender.view(ops.SLICE, x, basic).shape, picking)
            if shape or any(index is Ellipsis for index in key):
                return pending_view(x, key, shape or ())  # NumPy's integer scalars give a view.
        return picked(sender, x, key)
    position = element_position(x.shape, key)
    if position is None:
        return sender.view(ops.SLICE, x, key)
    return sender.apply(ops.GET_ELEMENT, (x, position))


def _picks_plainly(x: BaseTensor, key: Key) -> bool:
    """Whether the key needs no further check.

    It is then a lone mask over x's first axes, or else integer Tensors of one shape.
    """
    if not key or not isinstance(key[0], BaseTensor) or not (shape := key[0].shape):
        return False
    if len(key) == 1 and is_mask(key[0]):
        return shape == x.shape[: len(shape)]
    for index in key:
        if not isinstance(index, BaseTensor) or (index.shape, index.dtype) != (shape, dtypes.INT64):
            return False
    return len(key) <= x.ndim and 0 not in x.shape


def prepared(sender: Sender[T], x: T, key: Any) -> tuple[T, Key, Shape | None]:
    """A view of x, the key that picks from it, and the shape of what that picks if it is known."""
    if _picks_plainly(x, indices := key if type(key) is tuple else (key,)):
        shape = (*indices[0].shape, *x.shape[len(indices) :])
        return x, indices, None if is_mask(indices[0]) else shape
    basic, picking = split_key(x.shape, _indices(sender, key))
    is_whole = all(index is Ellipsis or index == _WHOLE for index in basic)
    view = x if is_whole else sender.view(ops.SLICE, _as_array(sender, x), (*basic,))
    check_indices(view.shape, picking, np.ndarray)
    has_picks = any(index is not Ellipsis and type(index) is not slice for index in picking)
    return view, picking, picked_shape(view.shape, picking) if has_picks else view.shape


def picked(sender: Sender[T], x: T, key: Key) -> T:
    """A copy of what a key with arrays selects. It waits only for a mask that is a Tensor."""
    s, (view, picking, shape) = sender.session(), prepared(sender, x, key)
    picks = [at for at, i in enumerate(picking) if i is not Ellipsis and type(i) is not slice]
    result: T
    if shape is None:
        result = routines.call_and_wait(s, "tensact.index", (view, picking), {})
        # A routine gets bfloat16 and float8 as their bits.
        return result if result.dtype == x.dtype else reinterpreted(result, x.dtype, s)
    if len(picks) == 1 and not is_mask(index := picking[picks[0]]):
        result = s.take(view, index, first_axes(view.shape, picking)[picks[0]])
    else:
        result = routines.send(s, "tensact.index", shape, x.dtype, view, picking)
    if not shape and any(index is Ellipsis for index in key):
        return sender.view(ops.SLICE, result, ...)  # NumPy then gives an array, not a scalar.
    return result


def reinterpreted(x: T, dtype: DType, s: Any) -> T:
    """A copy of x's bytes, as elements of `dtype`."""
    shape = x.shape
    if dtype.itemsize != x.dtype.itemsize:
        if not shape or shape[-1] * x.dtype.itemsize % dtype.itemsize:
            raise ShapeMismatch(f"view: the rows of {x.dtype}{list(shape)} are no whole {dtype}s")
        shape = (*shape[:-1], shape[-1] * x.dtype.itemsize // dtype.itemsize)
    is_narrow = dtypes.NAMES[dtype] in dtypes.FROM_ML_DTYPES
    exposed = f"u{dtype.itemsize}" if is_narrow else dtype.name
    result: T = routines.send(s, "tensact.reinterpret", shape, dtype, x, exposed, shape)
    return result


def _as_array(sender: Sender[T], x: T) -> T:
    """Indexing a scalar would give a copy, which is no use to a write."""
    ref = ref_of(x)
    return sender.handle(new_view(storage_of(ref), layout_of(ref))) if is_scalar(x) else x


def write(sender: Sender[T], x: T, key: Any, value: Any) -> None:
    if type(value) not in (int, float) and not isinstance(value, BaseTensor):
        value = _plain_value(sender, value, x.dtype)
    if not is_basic(key) and _arrays_in(key := _indices(sender, key)):
        _write_picked(sender, x, key, value)
        return
    position = element_position(x.shape, key)
    if position is not None:
        sender.apply(ops.SET_ELEMENT, (x, position, value))
        return
    whole = key is Ellipsis or (type(key) is slice and key == _WHOLE and x.ndim > 0)
    destination = x if whole else sender.view(ops.SLICE, _as_array(sender, x), key)
    value = _without_leading_ones(value, destination.ndim)
    # `x[1:] += y` ends by assigning the view to itself, which must need no further room.
    ours, theirs = ref_of(destination), sender.view_behind(value)
    if theirs and storage_of(theirs) is storage_of(ours) and layout_of(theirs) == layout_of(ours):
        check_writable("assign", ours)
    else:
        sender.apply(ops.ASSIGN, (destination, value))


def _plain_value(sender: Sender[T], value: Any, dtype: DType) -> Any:
    if foreign.is_torch_tensor(value):
        return host_array("assign", value)
    if not isinstance(value, _LISTS):
        return value
    if first_of((Handle,), value) is None:
        return host_array("assign", value, dtype)
    return as_tensor(sender.session(), value, dtype)


def _without_leading_ones(value: Any, rank: int) -> Any:
    """As in NumPy, a value may have more axes than its destination if they are of length 1."""
    count = getattr(value, "ndim", 0) - rank
    return value[(0,) * count + (...,)] if count > 0 and set(value.shape[:count]) == {1} else value


def in_dtype(sender: Sender[T], value: Any, dtype: DType) -> Any:
    """A Tensor or a NumPy array, converted as assignment converts."""
    value = _plain_value(sender, value, dtype)
    if isinstance(value, BaseTensor):
        return value if value.dtype == dtype else sender.session().astype(value, dtype)  # type: ignore[arg-type]
    if isinstance(value, InputNumber):
        return as_tensor(sender.session(), value, dtype)
    scalar = arguments.as_scalar("assign", value)
    if scalar is None:
        array = host_array("assign", value, dtype)
        return array if array.dtype == dtype else convert(array, dtype)
    numbers: list[Any] = [None, scalar[1]]
    plan_for(ops.ASSIGN, (), False, spec_of((), dtype), scalar[0]).convert_scalars(numbers)
    return np.array(numbers[1], dtype)


def _write_picked(sender: Sender[T], x: T, key: Key, value: Any) -> None:
    s, (view, picking, shape) = sender.session(), prepared(sender, x, key)
    value = in_dtype(sender, value, x.dtype)
    picks = [at for at, i in enumerate(picking) if i is not Ellipsis and type(i) is not slice]
    mask = picking[picks[0]]
    is_storage = dtypes.NAMES[x.dtype] in dtypes.FLOAT8S
    if len(picks) == 1 and is_mask(mask) and mask.size and not value.ndim and not is_storage:
        after = view.ndim - first_axes(view.shape, picking)[picks[0]] - mask.ndim
        number = value[()] if isinstance(value, np.ndarray) else value
        s.where(mask[(..., *[None] * after)] if after else mask, number, view, out=view)
        return
    if shape is not None:
        value = _without_leading_ones(value, len(shape))
        if not broadcasts_to(value.shape, shape):
            raise ShapeMismatch(f"assign: shape {value.shape} does not broadcast to {shape}")
    routines.send(s, "tensact.set_index", view.shape, view.dtype, view, picking, value)
