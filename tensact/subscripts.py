"""What `tensor[key]` and `tensor[key] = value` send."""

from typing import Any

import numpy as np

from tensact.sender import BaseTensor, Sender, T, check_writable, ref_of
from tensact.tensors import dtypes, foreign, ops
from tensact.tensors.errors import InvalidArgument
from tensact.tensors.host import host_array
from tensact.tensors.indexing import element_position, lookup_in
from tensact.tensors.rank_zero import ScalarSpec
from tensact.tensors.storage import View, layout_of, storage_of

# What NumPy takes for an array of indices. A tuple is one only within the tuple of a key.
_ARRAYS = (BaseTensor, np.ndarray, list, range, tuple)


def _holds_array(key: Any) -> bool:
    if type(key) is tuple:
        return any(isinstance(index, _ARRAYS) for index in key)
    return isinstance(key, _ARRAYS)


def _plain(key: Any) -> tuple[Any, ...]:
    """The key as a tuple, in which each rank-0 NumPy array has become the number that it holds."""
    indices = key if isinstance(key, tuple) else (key,)
    return tuple(i[()] if type(i) is np.ndarray and not i.ndim else i for i in indices)


def read(sender: Sender[T], x: T, key: Any) -> T:
    if _holds_array(key):
        if _holds_array(plain := _plain(key)):
            return _looked_up(sender, x, plain)
        return sender.session().copy(read(sender, x, plain))  # As in NumPy, an array key copies.
    position = element_position(x.shape, key)
    if position is None:
        return sender.view(ops.SLICE, x, key)
    return sender.apply(ops.GET_ELEMENT, (x, position))


def _looked_up(sender: Sender[T], x: T, key: tuple[Any, ...]) -> T:
    """One array of integers among basic indices is a `take` from a view."""
    places = [at for at, index in enumerate(key) if isinstance(index, _ARRAYS)]
    if len(places) > 1:
        raise InvalidArgument("index: only one array can index at a time; use gather for more")
    session, indices = sender.session(), key[places[0]]
    if isinstance(indices, list | range | tuple) and indices:
        indices = host_array("index", indices)
        if not indices.size:  # Lists with no number in them become floats.
            indices = indices.astype(dtypes.INT64)
    if getattr(indices, "dtype", dtypes.INT64) == dtypes.BOOL:
        raise InvalidArgument("index: a mask's values would decide the shape; use where instead")
    basic, axis, comes_first = lookup_in(x.shape, key, places[0])
    taken = session.take(sender.view(ops.SLICE, x, basic), indices, axis)
    if not taken.ndim and any(index is Ellipsis for index in key):
        return read(sender, taken, ...)  # With an Ellipsis, NumPy gives an array, not a scalar.
    if not comes_first:
        return taken
    own = range(axis, axis + len(getattr(indices, "shape", (0,))))
    return session.permute_dims(taken, [*own, *(a for a in range(taken.ndim) if a not in own)])


def write(sender: Sender[T], x: T, key: Any, value: Any) -> None:
    if _holds_array(key) and _holds_array(key := _plain(key)):
        raise InvalidArgument(
            "index: a list, an array or a tensor can index only for reading; to write, use where "
            "for a mask, and scatter_add or dynamic_update_slice for positions"
        )
    ref, position = ref_of(x), element_position(x.shape, key)
    if position is not None:
        sender.apply(ops.SET_ELEMENT, (x, position, value))
        return
    whole = key is Ellipsis or (type(key) is slice and key == slice(None) and x.ndim > 0)
    if not whole and type(ref.spec) is ScalarSpec:  # Indexing it would give a copy to write.
        x = sender.handle(View(storage_of(ref), layout_of(ref)))
    destination = x if whole else sender.view(ops.SLICE, x, key)
    if foreign.is_torch_tensor(value):
        value = host_array("assign", value)
    if isinstance(value, list | tuple | range):
        value = host_array("assign", value, x.dtype)
    elif isinstance(value, BaseTensor | np.ndarray):
        value = _without_leading_ones(value, value.ndim - destination.ndim)
    # `x[1:] += y` ends by assigning the view to itself, which must need no further room.
    ours, theirs = ref_of(destination), ref_of(value) if isinstance(value, BaseTensor) else None
    if theirs and storage_of(theirs) is storage_of(ours) and layout_of(theirs) == layout_of(ours):
        check_writable("assign", ours)
    else:
        sender.apply(ops.ASSIGN, (destination, value))


def _without_leading_ones(value: Any, count: int) -> Any:
    """As in NumPy, a value may have more axes than its destination if they are of length 1."""
    return value[(0,) * count + (...,)] if count > 0 and set(value.shape[:count]) == {1} else value
