"""What `tensor[key]` and `tensor[key] = value` send."""

from typing import TYPE_CHECKING, Any

import numpy as np

from tensact.tensors import dtypes, ops
from tensact.tensors.errors import InvalidArgument
from tensact.tensors.host import host_array
from tensact.tensors.indexing import element_position, lookup_in
from tensact.tensors.storage import Ref, layout_of, storage_of

if TYPE_CHECKING:
    from tensact.actors.tensor import Tensor


def read(x: "Tensor", key: Any) -> "Tensor":
    session = x._session
    arrays = (type(x), np.ndarray, list)
    if isinstance(key, arrays) or (type(key) is tuple and any(isinstance(k, arrays) for k in key)):
        return _looked_up(x, key if type(key) is tuple else (key,), arrays)
    position = element_position(x.shape, key)
    if position is None:
        return session._view(ops.SLICE, x, key)
    return session._apply(ops.GET_ELEMENT, (x, position))


def _looked_up(x: "Tensor", key: tuple[Any, ...], arrays: tuple[type, ...]) -> "Tensor":
    """One array of integers among basic indices is a `take` from a view."""
    places = [at for at, index in enumerate(key) if isinstance(index, arrays)]
    if len(places) > 1:
        raise InvalidArgument("index: only one array can index at a time; use gather for more")
    session, indices = x._session, key[places[0]]
    if isinstance(indices, list) and indices:
        indices = host_array("index", indices)
    if getattr(indices, "dtype", dtypes.INT64) == dtypes.BOOL:
        raise InvalidArgument("index: a mask's values would decide the shape; use where instead")
    basic, axis, comes_first = lookup_in(x.shape, key, places[0])
    taken = session.take(session._view(ops.SLICE, x, basic), indices, axis)
    if not comes_first:
        return taken
    own = range(axis, axis + len(getattr(indices, "shape", (0,))))
    return session.permute_dims(taken, [*own, *(a for a in range(taken.ndim) if a not in own)])


def write(x: "Tensor", key: Any, value: Any) -> None:
    session, position = x._session, element_position(x.shape, key)
    if position is not None:
        session._apply(ops.SET_ELEMENT, (x, position, value))
        return
    whole = key is Ellipsis or (type(key) is slice and key == slice(None) and x.ndim > 0)
    destination = x if whole else session._view(ops.SLICE, x, key)
    if isinstance(value, list | tuple | range):
        value = host_array("assign", value, x.dtype)
    elif isinstance(value, type(x) | np.ndarray):
        extra = value.ndim - destination.ndim
        if extra > 0 and value.shape[:extra] == (1,) * extra:  # NumPy drops these axes too.
            value = value[(0,) * extra + (...,)]
    # `x[1:] += y` ends by assigning the view to itself, which must need no further room.
    if isinstance(value, type(x)) and _is_same_view(value._ref, destination._ref):
        session._check_writable("assign", destination._ref)
    else:
        session._apply(ops.ASSIGN, (destination, value))


def _is_same_view(a: Ref, b: Ref) -> bool:
    return storage_of(a) is storage_of(b) and layout_of(a) == layout_of(b)
