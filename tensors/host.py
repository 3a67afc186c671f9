"""Checks on the data that users bring."""

import sys
from typing import Any

import numpy as np

from tensact.tensors import dtypes
from tensact.tensors.dtypes import KINDS, DType, HostArray
from tensact.tensors.errors import InvalidArgument
from tensact.tensors.spec import MAX_RANK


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
    if _is_masked(data):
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
    return array


def _is_masked(data: Any, depth: int = 0) -> bool:
    masked = sys.modules.get("numpy.ma")  # With the module not loaded, none can exist.
    if masked is None:
        return False
    if not isinstance(data, list | tuple):
        return isinstance(data, masked.MaskedArray)
    nested = (masked.MaskedArray, list, tuple)
    return (
        depth < MAX_RANK
        and any(issubclass(kind, nested) for kind in set(map(type, data)))
        and any(_is_masked(item, depth + 1) for item in data)
    )


def _holds_long_integers(array: HostArray, data: Any) -> bool:
    """Whether plain real numbers became objects, as they do beside an integer over 64 bits."""
    plain = array.dtype.kind == "O" and isinstance(data, int | list | tuple)
    return plain and all(isinstance(item, int | float) for item in array.flat)


def _is_python_integers(data: Any) -> bool:
    if not isinstance(data, list | tuple):
        return isinstance(data, int | range)
    return set(map(type, data)) <= {int} or all(map(_is_python_integers, data))
