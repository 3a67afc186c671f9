"""Checks on the data that users bring."""

import sys
from itertools import chain
from typing import Any

import numpy as np

from tensact.tensors import dtypes, foreign
from tensact.tensors.conversion import convert
from tensact.tensors.dtypes import KINDS, DType, HostArray
from tensact.tensors.errors import InvalidArgument
from tensact.tensors.spec import MAX_RANK

# No other integer rounds to a float64 of this magnitude or less.
_EXACT_IN_DOUBLE = 2**53 - 1
_FLOATS = (float, np.floating)


class Handle:
    """A value that has to be waited for, which NumPy would do silently through `__array__`."""

    __slots__ = ()


def host_array(what: str, data: Any, dtype: DType | None = None) -> HostArray:
    """`data` as an array of a supported dtype that converts to `dtype`. It may alias `data`."""
    if type(data) is not np.ndarray:
        data = _from_array_like(what, data, dtype)
    array: HostArray = data
    native = dtypes.resolve_dtype(what, array.dtype)
    if dtype is not None:
        dtypes.require_convertible(what, native, dtype)
    return array if array.dtype.isnative else array.astype(native)


def shaped(what: str, operand: Any) -> Any:
    """A Tensor as it is, and anything else as an array."""
    return operand if isinstance(operand, Handle) else host_array(what, operand)


def _from_array_like(what: str, data: Any, dtype: DType | None) -> HostArray:
    if foreign.is_torch_tensor(data):
        return foreign.torch_values(what, data)
    masked = sys.modules.get("numpy.ma")  # With the module not loaded, none can exist.
    kinds = (Handle,) if masked is None else (Handle, masked.MaskedArray)
    refused = first_of((*kinds, *foreign.torch_types()), data)
    if foreign.is_torch_tensor(refused):
        data = _without_torch(what, data)
        refused = first_of(kinds, data)
    if isinstance(refused, Handle):
        raise InvalidArgument(
            f"{what}: this would download {refused!r}; pass its get(), or join tensors with stack"
        )
    if refused is not None:
        raise InvalidArgument(
            f"{what}: a masked array would lose its mask; pass its .filled(value) instead"
        )
    if hasattr(data, "toarray"):
        raise InvalidArgument(
            f"{what}: {type(data).__name__} is sparse; pass its .toarray(), or keep it sparse "
            "with s.sparse(matrix) and multiply with @"
        )
    try:
        only_dlpack = hasattr(data, "__dlpack__") and not hasattr(data, "__array__")
        array = np.from_dlpack(data) if only_dlpack else np.asarray(data)
        if dtype is not None and KINDS[dtype] in "iu" and _is_python_integers(data):
            # NumPy checks Python integers against the dtype, where an array's would wrap.
            array = np.array(data, dtype)
        elif dtype is not None and KINDS[dtype] in "fc" and _holds_long_integers(array, data):
            array = array.astype(dtypes.promote(dtype, dtypes.FLOAT64))
    except (ValueError, TypeError, OverflowError, BufferError, RuntimeError) as error:
        raise foreign.unreadable(what, data, error) from error
    if dtype is not None and KINDS[dtype] in "iu" and _may_blur_items(array, data, dtype):
        return _items_as(what, array, data, dtype)
    return array


def _without_torch(what: str, data: Any, depth: int = 0) -> Any:
    """Nested lists, with an array in place of each of PyTorch's tensors."""
    if isinstance(data, list | tuple) and depth < MAX_RANK:
        return [_without_torch(what, item, depth + 1) for item in data]
    return foreign.torch_values(what, data) if foreign.is_torch_tensor(data) else data


def first_of(kinds: tuple[type, ...], data: Any, depth: int = 0) -> object | None:
    """`data`, or an item of its nested lists, if it is of one of these kinds."""
    if not isinstance(data, (list, tuple)):
        return data if isinstance(data, kinds) else None
    if data and depth < MAX_RANK and isinstance(data[0], kinds):
        return data[0]
    types = set(map(type, data))
    if types <= {list, tuple}:  # A table's many short rows then need no call each.
        types = set(map(type, chain.from_iterable(data)))
    if depth < MAX_RANK and any(issubclass(kind, (*kinds, list, tuple)) for kind in types):
        for item in data:
            if (found := first_of(kinds, item, depth + 1)) is not None:
                return found
    return None


def _holds_long_integers(array: HostArray, data: Any) -> bool:
    """Whether plain real numbers became objects, as they do beside an integer over 64 bits."""
    plain = array.dtype.kind == "O" and isinstance(data, int | list | tuple)
    return plain and all(isinstance(item, int | float) for item in array.flat)


def _may_blur_items(array: HostArray, data: Any, dtype: DType) -> bool:
    """Whether the one dtype that NumPy found for a list may change what an item becomes.

    It may have rounded an integer to a float, or hidden whether a value that is out of range
    wraps, saturates or is refused.
    """
    if not isinstance(data, list | tuple) or array.dtype.kind not in "iuf" or array.dtype == dtype:
        return False
    items: Any = data
    for _ in range(array.ndim - 1):
        if not set(map(type, items)) <= {list, tuple}:
            break
        items = list(chain.from_iterable(items))
    types = set(map(type, items))
    if types == {np.ndarray}:
        return len({item.dtype for item in items}) > 1
    is_one_kind = (
        all(issubclass(each, kind) for each in types) for kind in (_FLOATS, np.signedinteger)
    )
    return not any(is_one_kind) and types != {array.dtype.type}


def _items_as(what: str, array: HostArray, data: Any, dtype: DType) -> HostArray:
    """`array` as `dtype`, with each integer that it has blurred taken from `data` again."""
    low, high = dtypes.integer_range(dtype)
    if array.dtype.kind == "f":
        low, high = max(low, -_EXACT_IN_DOUBLE), min(high, _EXACT_IN_DOUBLE)
        array = array.astype(dtypes.FLOAT64, copy=False)
    result = convert(array, dtype)
    for position in np.argwhere((array < low) | (array > high)).tolist():
        item = data
        for index in position:
            item = (item if isinstance(item, list | tuple) else np.asarray(item))[index]
        if not isinstance(item, _FLOATS):
            result[tuple(position)] = convert(host_array(what, item, dtype), dtype)
    return result


def _is_python_integers(data: Any) -> bool:
    if not isinstance(data, list | tuple):
        return isinstance(data, int | range)
    return set(map(type, data)) <= {int} or all(map(_is_python_integers, data))
