"""NumPy's functions that run on the caller: questions that need no data, and saving to files."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tensact.sender import BaseTensor, ref_of
from tensact.tensors.aliasing import overlap
from tensact.tensors.storage import layout_of, storage_of
from tensact.tensors.trees import map_leaves


def _blank(x: BaseTensor) -> Any:
    return np.broadcast_to(np.zeros((), x.dtype), x.shape)


def _replacing(
    replace: Callable[[Any], Any], function: Any, s: Any, /, *args: Any, **kwargs: Any
) -> Any:
    args, kwargs = map_leaves(
        lambda x: replace(x) if isinstance(x, BaseTensor) else x, (args, kwargs)
    )
    return function(*args, **kwargs)


def _number(x: Any) -> Any:
    return np.asarray(x)[()] if isinstance(x, BaseTensor) else x


def _of_the_shape(function: Any, s: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Only the array is a blank. The values of a later argument, such as `k`, do matter."""
    kwargs |= {key: _number(kwargs[key]) for key in kwargs.keys() & {"axis", "k"}}
    return _replacing(_blank, function, s, *args[:1], *map(_number, args[1:]), **kwargs)


def _shares_memory(s: Any, a: Any, b: Any, max_work: int | None = None) -> bool:
    if not isinstance(a, BaseTensor) or not isinstance(b, BaseTensor):
        return False
    first, second = ref_of(a), ref_of(b)
    return storage_of(first) is storage_of(second) and overlap(layout_of(first), layout_of(second))


_NEED_NO_DATA = """
    can_cast common_type diag_indices_from einsum_path iscomplexobj isrealobj ndim result_type shape
"""
_NEED_A_SHAPE = "size tril_indices_from triu_indices_from"
# Asking for a file or for text is asking for the values.
_DOWNLOAD = "array2string array_repr array_str save savetxt savez savez_compressed"
FORMS: dict[str, Any] = {
    **{name: partial(_replacing, _blank, getattr(np, name)) for name in _NEED_NO_DATA.split()},
    **{name: partial(_replacing, np.asarray, getattr(np, name)) for name in _DOWNLOAD.split()},
    **{name: partial(_of_the_shape, getattr(np, name)) for name in _NEED_A_SHAPE.split()},
    "may_share_memory": _shares_memory,
    "shares_memory": _shares_memory,
}
