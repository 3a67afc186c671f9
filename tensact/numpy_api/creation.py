"""NumPy's functions that make an array from data or from a shape."""

from typing import Any

import numpy as np

from tensact.recordings.assumptions import assume, is_compact
from tensact.sender import BaseSession, BaseTensor, T, is_scalar, ref_of, sender_of
from tensact.tensors import arguments, dtypes, ops
from tensact.tensors.dtypes import KINDS
from tensact.tensors.errors import DTypeMismatch, InvalidArgument
from tensact.tensors.host import Handle, first_of
from tensact.tensors.input_numbers import InputNumber
from tensact.tensors.storage import layout_of, storage_of


def as_tensor(s: BaseSession[T], value: Any, dtype: Any = None) -> Any:
    """A Tensor as it is, and any other data on the session. Lists may hold Tensors."""
    if isinstance(value, BaseTensor):
        return value if dtype is None or value.dtype == dtype else astype(s, value, dtype)
    if isinstance(value, InputNumber):
        return s.full((), value, dtype)[()]  # type: ignore[arg-type, index]
    if first_of((Handle, InputNumber), value) is None:
        return s.tensor(value, dtype)
    return s.stack([as_tensor(s, item, dtype) for item in value])


def holds_tensors(value: Any) -> bool:
    """Whether it is a list, such as `[x[0], 1]`, that must be joined to be one operand."""
    return isinstance(value, (list, tuple)) and first_of((Handle, InputNumber), value) is not None


def astype(s: BaseSession[T], x: Any, dtype: Any, *, copy: bool = True) -> Any:
    s, wanted = sender_of(x).session(), dtypes.resolve_dtype("astype", dtype)
    if wanted == x.dtype and not copy:
        return x
    if wanted == dtypes.BOOL and KINDS[x.dtype] == "c":
        return s.not_equal(x, 0)
    return s.astype(x, wanted)


def _asarray(
    s: BaseSession[T], a: Any, dtype: Any = None, order: Any = None, *, copy: bool | None = None
) -> Any:
    wanted = None if dtype is None else dtypes.resolve_dtype("asarray", dtype)
    is_own = isinstance(a, BaseTensor) and sender_of(a) is sender_of(s)
    if copy is False and not (is_own and (wanted is None or wanted == a.dtype)):
        raise InvalidArgument("asarray: copy=False cannot be, since this needs a copy")
    if isinstance(a, BaseTensor) and not is_own:
        return _asarray(s, sender_of(a).transfer(a, s, None), wanted, order, copy=copy)
    x = as_tensor(s, a, wanted)
    if is_scalar(x):
        return sender_of(s).view(ops.SLICE, x, ...)  # A copy that is an array.
    is_scattered = order == "C" and not layout_of(ref_of(x)).is_compact
    result = s.copy(x) if x is a and (copy or is_scattered) else x
    if x is a and order == "C" and not copy and storage_of(ref_of(x)).failure is not None:
        # In a recording, a view tells the writes through the result from those of `x` itself.
        result = sender_of(s).view(ops.SLICE, result, ...)
        assume("asarray in order 'C'", ref_of(x), is_compact, ref_of(result))
    return result


def _array(
    s: BaseSession[T],
    object: Any,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: Any = None,
    subok: bool = False,
    ndmin: int = 0,
) -> Any:
    x = _asarray(s, object, dtype, order, copy=copy)
    return x if x.ndim >= ndmin else s.reshape(x, (1,) * (ndmin - x.ndim) + x.shape)


def _from_dlpack(s: BaseSession[T], x: Any, *, copy: bool | None = None) -> Any:
    if copy is False and not isinstance(x, BaseTensor):
        raise BufferError("from_dlpack: a Tensor holds a copy, so copy=False cannot be")
    return _asarray(s, x, copy=copy)


def _full(s: BaseSession[T], shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C") -> T:
    if arguments.as_scalar("full", fill_value) is not None:
        return s.full(shape, fill_value, dtype)
    return s.copy(s.broadcast_to(as_tensor(s, fill_value, dtype), shape))


def _full_like(
    s: BaseSession[T],
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "K",
    subok: bool = True,
    shape: Any = None,
) -> T:
    shape, dtype = a.shape if shape is None else shape, a.dtype if dtype is None else dtype
    is_zero = type(fill_value) is int and not fill_value
    return s.zeros(shape, dtype) if is_zero else _full(s, shape, fill_value, dtype)


def _arange(
    s: BaseSession[T], start: Any = 0, stop: Any = None, step: Any = 1, dtype: Any = None
) -> Any:
    bounds = [x.item() if hasattr(x, "item") else x for x in (start, stop, step)]
    bounds[2] = 1 if step is None else bounds[2]
    try:
        return s.arange(*bounds, dtype=dtype)  # type: ignore[misc]
    except DTypeMismatch:  # NumPy truncates the first two values, and continues from them.
        return s.tensor(np.arange(*bounds, dtype=dtype))


def _zeros(s: BaseSession[T], shape: Any, dtype: Any = None, order: Any = "C") -> T:
    return s.zeros(shape, dtype)


def _constant_like(value: int) -> Any:
    return lambda s, a, dtype=None, order="K", subok=True, shape=None: _full_like(
        s, a, value, dtype, shape=shape
    )


# Results are always row-major, so `order` changes only speed and is ignored. `empty` gives zeros.
FORMS: dict[str, Any] = {
    "arange": _arange,
    "array": _array,
    "asanyarray": _asarray,
    "asarray": _asarray,
    "ascontiguousarray": lambda s, a, dtype=None: _array(
        s, a, dtype, copy=None, order="C", ndmin=1
    ),
    "asfortranarray": lambda s, a, dtype=None: _array(s, a, dtype, copy=None, ndmin=1),
    "astype": astype,
    "copy": lambda s, a, order="K", subok=False: _asarray(s, a, copy=True),
    "empty": _zeros,
    "empty_like": _constant_like(0),
    "from_dlpack": _from_dlpack,
    "full": _full,
    "full_like": _full_like,
    "ones": lambda s, shape, dtype=None, order="C": s.ones(shape, dtype),
    "ones_like": _constant_like(1),
    "zeros": _zeros,
    "zeros_like": _constant_like(0),
}
