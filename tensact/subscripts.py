"""What `tensor[key]` and `tensor[key] = value` send."""

from typing import TYPE_CHECKING, Any

import numpy as np

from tensact.tensors import dtypes, foreign, ops
from tensact.tensors.errors import InvalidArgument
from tensact.tensors.host import Handle, host_array
from tensact.tensors.indexing import element_position, lookup_in
from tensact.tensors.rank_zero import ScalarSpec
from tensact.tensors.storage import Ref, View, layout_of, storage_of

if TYPE_CHECKING:
    from tensact.tensor import Tensor


# What NumPy takes for an array of indices. A tuple is one only within the tuple of a key.
_ARRAYS = (Handle, np.ndarray, list, range, tuple)


def _holds_array(key: Any) -> bool:
    if type(key) is tuple:
        return any(isinstance(index, _ARRAYS) for index in key)
    return isinstance(key, _ARRAYS)


def _plain(key: Any) -> tuple[Any, ...]:
    """With rank-0 NumPy arrays as the numbers that they hold."""
    indices = key if isinstance(key, tuple) else (key,)
    return tuple(i[()] if type(i) is np.ndarray and not i.ndim else i for i in indices)


def read(x: "Tensor", key: Any) -> "Tensor":
    session = x._session
    if _holds_array(key):
        if _holds_array(plain := _plain(key)):
            return _looked_up(x, plain)
        return session.copy(read(x, plain))  # An array in the key makes a copy, as in NumPy.
    position = element_position(x.shape, key)
    if position is None:
        return session._view(ops.SLICE, x, key)
    return session._apply(ops.GET_ELEMENT, (x, position))


def _looked_up(x: "Tensor", key: tuple[Any, ...]) -> "Tensor":
    """One array of integers among basic indices is a `take` from a view."""
    places = [at for at, index in enumerate(key) if isinstance(index, _ARRAYS)]
    if len(places) > 1:
        raise InvalidArgument("index: only one array can index at a time; use gather for more")
    session, indices = x._session, key[places[0]]
    if isinstance(indices, list | range | tuple) and indices:
        indices = host_array("index", indices)
        if not indices.size:  # Lists with no number in them become floats.
            indices = indices.astype(dtypes.INT64)
    if getattr(indices, "dtype", dtypes.INT64) == dtypes.BOOL:
        raise InvalidArgument("index: a mask's values would decide the shape; use where instead")
    basic, axis, comes_first = lookup_in(x.shape, key, places[0])
    taken = session.take(session._view(ops.SLICE, x, basic), indices, axis)
    if not taken.ndim and any(index is Ellipsis for index in key):
        return taken[...]  # With an Ellipsis, NumPy gives an array and not a scalar.
    if not comes_first:
        return taken
    own = range(axis, axis + len(getattr(indices, "shape", (0,))))
    return session.permute_dims(taken, [*own, *(a for a in range(taken.ndim) if a not in own)])


def write(x: "Tensor", key: Any, value: Any) -> None:
    if _holds_array(key) and _holds_array(key := _plain(key)):
        raise InvalidArgument(
            "index: a list, an array or a tensor can index only for reading; to write, use where "
            "for a mask, and scatter_add or dynamic_update_slice for positions"
        )
    session, position = x._session, element_position(x.shape, key)
    if position is not None:
        session._apply(ops.SET_ELEMENT, (x, position, value))
        return
    whole = key is Ellipsis or (type(key) is slice and key == slice(None) and x.ndim > 0)
    if not whole and type(x._ref.spec) is ScalarSpec:  # Indexing it would give a copy to write.
        x = type(x)(session, View(storage_of(x._ref), layout_of(x._ref)))
    destination = x if whole else session._view(ops.SLICE, x, key)
    if foreign.is_torch_tensor(value):
        value = host_array("assign", value)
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
