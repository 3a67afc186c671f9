"""Checks on the data that users bring."""

import sys
from itertools import chain
from typing import Any

import numpy as np

from tensact.tensors import dtypes
from tensact.tensors.conversion import convert
from tensact.tensors.dtypes import KINDS, DType, HostArray
from tensact.tensors.errors import InvalidArgument
from tensact.tensors.spec import MAX_RANK

# No other integer rounds to a float64 of this magnitude or less.
_EXACT_IN_DOUBLE = 2**53 - 1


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


def _from_array_like(what: str, data: Any, dtype: DType | None) -> HostArray:
    masked = sys.modules.get("numpy.ma")  # With the module not loaded, none can exist.
    refused = _first_of((Handle,) if masked is None else (Handle, masked.MaskedArray), data)
    if isinstance(refused, Handle):
        raise InvalidArgument(
            f"{what}: this would download {refused!r}; pass its get(), or join tensors with stack"
        )
    if refused is not None:
        raise InvalidArgument(
            f"{what}: a masked array would lose its mask; pass its .filled(value) instead"
        )
    if hasattr(data, "toarray"):
        raise InvalidArgument(f"{what}: {type(data).__name__} is sparse; pass its .toarray()")
    try:
        only_dlpack = hasattr(data, "__dlpack__") and not hasattr(data, "__array__")
        array = np.from_dlpack(data) if only_dlpack else np.asarray(data)
        if dtype is not None and KINDS[dtype] in "iu" and _is_python_integers(data):
            # NumPy checks Python integers against the dtype, where an array's would wrap.
            array = np.array(data, dtype)
        elif dtype is not None and KINDS[dtype] in "fc" and _holds_long_integers(array, data):
            array = array.astype(dtypes.promote(dtype, dtypes.FLOAT64))
    except (ValueError, TypeError, OverflowError, BufferError) as error:
        raise InvalidArgument(f"{what}: cannot read the {type(data).__name__}: {error}") from error
    if dtype is not None and KINDS[dtype] in "iu" and _blurs_items(array, data, dtype):
        return np.array([convert(host_array(what, item, dtype), dtype) for item in data])
    return array


def _first_of(kinds: tuple[type, ...], data: Any, depth: int = 0) -> object | None:
    """`data`, or an item of its nested lists, if it is of one of these kinds."""
    if not isinstance(data, list | tuple):
        return data if isinstance(data, kinds) else None
    types = set(map(type, data))
    if types <= {list, tuple}:  # A table's many short rows then need no call each.
        types = set(map(type, chain.from_iterable(data)))
    if depth < MAX_RANK and any(issubclass(kind, (*kinds, list, tuple)) for kind in types):
        for item in data:
            if (found := _first_of(kinds, item, depth + 1)) is not None:
                return found
    return None


def _holds_long_integers(array: HostArray, data: Any) -> bool:
    """Whether plain real numbers became objects, as they do beside an integer over 64 bits."""
    plain = array.dtype.kind == "O" and isinstance(data, int | list | tuple)
    return plain and all(isinstance(item, int | float) for item in array.flat)


def _blurs_items(array: HostArray, data: Any, dtype: DType) -> bool:
    """Whether the one dtype that NumPy found for a list changes what an item becomes as `dtype`.

    It may have rounded an integer to a float, or hidden whether a value that is out of range
    wraps, saturates or is refused.
    """
    if not isinstance(data, list | tuple) or array.dtype.kind not in "iuf" or not array.size:
        return False
    if array.dtype == dtype or set(map(type, data)) == {float}:
        return False
    low, high = dtypes.integer_range(dtype)
    least, most = array.min().item(), array.max().item()
    return not (least >= max(low, -_EXACT_IN_DOUBLE) and most <= min(high, _EXACT_IN_DOUBLE))


def _is_python_integers(data: Any) -> bool:
    if not isinstance(data, list | tuple):
        return isinstance(data, int | range)
    return set(map(type, data)) <= {int} or all(map(_is_python_integers, data))
