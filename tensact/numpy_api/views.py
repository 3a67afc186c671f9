"""NumPy's functions that give views. Most are run on a phantom, whose layout is then read back.

A phantom is a NumPy array with a tensor's layout and elements of no bytes, so it needs no memory.
"""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tensact.numpy_api.creation import as_tensor
from tensact.recordings.assumptions import assume, is_compact
from tensact.sender import BaseSession, BaseTensor, T, ref_of, sender_of
from tensact.tensors import arguments, layout, ops
from tensact.tensors.dtypes import HostArray
from tensact.tensors.errors import InvalidArgument, Unsupported, as_numpy_error
from tensact.tensors.host import Handle, first_of
from tensact.tensors.layout import Layout, check_window, row_major
from tensact.tensors.ops.checks import broadcast_shapes
from tensact.tensors.rank_zero import RankZero
from tensact.tensors.routines.templates import is_supported
from tensact.tensors.storage import layout_of, storage_of
from tensact.tensors.trees import map_leaves

_PLACED = ops.ViewOp(lambda _, placed: placed, RankZero.LIKE_OPERAND, "view")


def _phantom(own: Layout) -> HostArray:
    """Its address is one more than the offset, since NumPy takes 0 for no address."""
    interface = {"version": 3, "typestr": "|V0", "data": (own.offset + 1, False)}
    interface |= {"shape": own.shape, "strides": own.strides}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _placed(x: T, placed: Layout) -> T:
    if not placed.size:
        placed = row_major(placed.shape)
    check_window(row_major((storage_of(ref_of(x)).spec.size,)), placed)
    return sender_of(x).view(_PLACED, x, placed)


def flat_view(x: T) -> T:
    """Of a compact tensor. Unlike `reshape`, it stays a view in a recording, for any strides."""
    return _placed(x, Layout((x.size,), (1,), layout_of(ref_of(x)).offset))


def diagonal_view(x: T) -> T:
    """The elements whose indices are all equal."""
    own = layout_of(ref_of(x))
    return sender_of(x).view(_PLACED, x, Layout((min(own.shape),), (sum(own.strides),), own.offset))


def _view_like(x: T, phantom: HostArray) -> T:
    address = phantom.__array_interface__["data"][0]
    return _placed(x, Layout(phantom.shape, phantom.strides, address - 1))


def _viewed(
    function: Callable[..., Any], s: BaseSession[T], a: Any, /, *args: Any, **kw: Any
) -> Any:
    x = as_tensor(s, a)
    args, kw = map_leaves(lambda v: np.asarray(v) if isinstance(v, BaseTensor) else v, (args, kw))
    try:
        outcome = function(_phantom(layout_of(ref_of(x))), *args, **kw)
    except Exception as error:
        raise as_numpy_error(function.__name__, error) from None
    return map_leaves(partial(_view_like, x), outcome)


def _at_least(function: Callable[..., Any], rank: int, s: BaseSession[T], *arrays: Any) -> Any:
    tensors = [as_tensor(s, a) for a in arrays]
    results = [x if x.ndim >= rank else _viewed(function, s, x) for x in tensors]
    return results[0] if len(results) == 1 else tuple(results)


def _broadcast_arrays(s: BaseSession[T], *arrays: Any, subok: bool = False) -> tuple[Any, ...]:
    """Strings and objects, which no tensor can hold, stay NumPy's."""
    given = [x if first_of((Handle,), x) is not None else np.asarray(x) for x in arrays]
    parts = [
        x if type(x) is np.ndarray and not is_supported(x.dtype) else as_tensor(s, x) for x in given
    ]
    shape = broadcast_shapes("broadcast_arrays", (), *(x.shape for x in parts))
    return tuple(x if x.shape == shape else np.broadcast_to(x, shape) for x in parts)


def _unstack(s: BaseSession[T], x: Any, *, axis: int = 0) -> tuple[T, ...]:
    return tuple(_viewed(np.moveaxis, s, x, axis, 0))


def _by_stride(own: Layout) -> list[int]:
    return sorted(range(len(own.shape)), key=lambda axis: -abs(own.strides[axis]))


def _is_by_columns(own: Layout) -> bool:
    return layout.permuted(own, None).is_compact and not own.is_compact


def _in_c_order(what: str, x: Any, order: str | None) -> Any:
    """The view of x whose row-major order is x's `order`."""
    if order in ("C", None):
        return x
    own = layout_of(ref_of(x))
    if order == "K":
        assume(f"{what} in order 'K'", ref_of(x), _by_stride)
        return x.transpose(_by_stride(own))
    if order not in ("A", "F"):
        raise InvalidArgument(f"{what}: order is 'C', 'F', 'A' or 'K', not {order!r}")
    if order == "A":
        assume(f"{what} in order 'A'", ref_of(x), _is_by_columns)
    return x.T if order == "F" or _is_by_columns(own) else x


def reshape(s: Any, a: Any, shape: Any, order: str = "C", *, copy: bool | None = None) -> Any:
    if order != "C" and (source := _in_c_order("reshape", a, order)) is not a:
        return reshape(s, source, arguments.integers("reshape", "shape", shape)[::-1], copy=copy).T
    if copy is False:
        lengths = arguments.integers("reshape", "each dimension", shape)
        if layout.reshaped(layout_of(ref_of(a)), lengths) is None:
            raise InvalidArgument("reshape: copy=False cannot be, since this needs a copy")
    return s.reshape(s.copy(a) if copy else a, shape)


def ravel(s: Any, a: Any, order: str = "C", *, copy: bool = False) -> Any:
    """Unlike `reshape`, this gives a view only of what is compact."""
    x = _in_c_order("ravel", a, order)
    if copy:
        return s.reshape(s.copy(x), -1)
    flat = s.reshape(x if layout_of(ref_of(x)).is_compact else s.copy(x), -1)
    assume("ravel", ref_of(x), is_compact, ref_of(flat))
    return flat


def _as_strided(
    s: BaseSession[T],
    x: Any,
    shape: Any = None,
    strides: Any = None,
    subok: bool = False,
    writeable: bool = True,
) -> Any:
    """Unlike NumPy's, it refuses to reach outside the tensor's storage."""
    x = as_tensor(s, x)
    own = layout_of(ref_of(x))
    assume("as_strided", storage_of(ref_of(x)), is_compact)
    shape = own.shape if shape is None else arguments.shape_argument("as_strided", shape)
    if strides is None:
        steps = row_major(shape).strides if own.is_compact else own.strides
        return _placed(x, Layout(shape, steps, own.offset))
    given = arguments.integers("as_strided", "each stride", strides)
    if any(n % x.dtype.itemsize for n in given) or len(given) != len(shape):
        raise InvalidArgument(f"as_strided: {given} is not whole elements for each axis of {shape}")
    return _placed(x, Layout(shape, tuple(n // x.dtype.itemsize for n in given), own.offset))


def _einsum(s: BaseSession[T], subscripts: Any, x: Any) -> Any:
    """As in NumPy, one operand that is not summed gives a view, which can be written."""
    if not isinstance(subscripts, str) or not isinstance(x, BaseTensor) or not x.ndim:
        raise Unsupported("einsum: this is no view")
    given, arrow, wanted = subscripts.replace(" ", "").partition("->")
    letters = given.replace(".", "")
    if set(given) != set(wanted) if arrow else len(set(letters)) < len(letters):
        raise Unsupported("einsum: this is a sum, and no view")

    def einsum(phantom: HostArray) -> Any:
        return np.einsum(subscripts, phantom)

    return _viewed(einsum, s, x)


_ON_A_PHANTOM = """
    array_split dsplit fliplr flipud hsplit matrix_transpose moveaxis rollaxis rot90
    split squeeze swapaxes vsplit
"""
FORMS: dict[str, Any] = {
    **{name: partial(_viewed, getattr(np, name)) for name in _ON_A_PHANTOM.split()},
    **{f"atleast_{n}d": partial(_at_least, getattr(np, f"atleast_{n}d"), n) for n in (1, 2, 3)},
    "broadcast_arrays": _broadcast_arrays,
    "einsum": _einsum,
    "lib.stride_tricks.as_strided": _as_strided,
    "lib.stride_tricks.sliding_window_view": partial(_viewed, sliding_window_view),
    "linalg.matrix_transpose": partial(_viewed, np.matrix_transpose),
    "expand_dims": lambda s, a, axis: _viewed(np.expand_dims, s, a[...] if not a.ndim else a, axis),
    "ravel": ravel,
    "reshape": reshape,
    "unstack": _unstack,
}
