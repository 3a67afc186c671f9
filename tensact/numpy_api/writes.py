"""NumPy's functions that write one of their arguments, and `out=`. None of them waits."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tensact.numpy_api import routines, subscripts
from tensact.numpy_api.creation import as_tensor, holds_tensors
from tensact.numpy_api.views import diagonal_view, flat_view
from tensact.sender import BaseSession, BaseTensor, T, check_writable, ref_of, sender_of
from tensact.tensors import arguments, dtypes, ops
from tensact.tensors.dtypes import KINDS
from tensact.tensors.errors import (
    InvalidArgument,
    ShapeMismatch,
    Unsupported,
    WrongType,
    as_numpy_error,
)
from tensact.tensors.indexing import is_mask
from tensact.tensors.layout import broadcasts_to
from tensact.tensors.spec import Spec
from tensact.tensors.storage import layout_of

# A result converts to its own kind of dtype, or to a later one.
_KIND_ORDER = "buifc"


def require_tensor_out(name: str, out: object) -> None:
    if not isinstance(out, BaseTensor):
        raise Unsupported(
            f"{name}: writing into a NumPy array would download the Tensor; "
            "use tensor.get(), or leave the result on the session"
        )


def _require_fit(name: str, result: Spec | BaseTensor, out: BaseTensor, casting: str) -> None:
    """As in NumPy, a result may broadcast to `out`, but not convert to a lower kind of dtype."""
    if result.shape != out.shape and (
        name.endswith("matmul") or not broadcasts_to(result.shape, out.shape)
    ):
        raise ShapeMismatch(f"{name}: out has shape {out.shape}, the result {result.shape}")
    if casting == "same_kind":
        fits = _KIND_ORDER.index(KINDS[result.dtype]) <= _KIND_ORDER.index(KINDS[out.dtype])
    else:
        fits = np.can_cast(result.dtype, out.dtype, casting)  # type: ignore[arg-type]
    if not fits:
        raise WrongType(f"{name}: out has dtype {out.dtype}, the result {result.dtype}")
    check_writable(name, ref_of(out))


def compute_and_assign(op: ops.Op, operands: Sequence[Any], out: T) -> T:
    """Send an op, and then an assignment that broadcasts and converts its result into `out`."""
    sender = sender_of(out)
    _require_fit(op.name, sender.plan(op, operands)[0].result, out, "same_kind")
    return sender.apply(ops.ASSIGN, (out, getattr(sender.session(), op.name)(*operands)))


def into_out(
    name: str, result: Any, out: Any, casting: str = "same_kind", where: Any = True
) -> Any:
    if out is None:
        return result
    require_tensor_out(name, out)
    _require_fit(name, result, out, casting)
    sender = sender_of(out)
    if where is True:
        return sender.apply(ops.ASSIGN, (out, result))
    s = sender.session()
    mask = s.broadcast_to(as_tensor(s, where), out.shape)
    return s.where(mask, subscripts.in_dtype(sender, result, out.dtype), out, out=out)


def _copyto(s: Any, dst: Any, src: Any, casting: str = "same_kind", where: Any = True) -> None:
    require_tensor_out("copyto", dst)
    if type(src) in dtypes.PYTHON_DTYPES:  # A Python number takes any dtype of its kind or higher.
        src = np.array(src, dtypes.promote_weak(dst.dtype, dtypes.PYTHON_DTYPES[type(src)]))
    source = src if isinstance(src, np.ndarray) else as_tensor(s, src)
    while source.ndim > dst.ndim and len(source) == 1:
        source = source[0]
    into_out("copyto", source, dst, casting, where)


def _fill_diagonal(s: Any, a: Any, val: Any, wrap: bool = False) -> None:
    require_tensor_out("fill_diagonal", a)
    if a.ndim < 2 or (a.ndim > 2 and len(set(a.shape)) > 1):
        raise ShapeMismatch(f"fill_diagonal: shape {a.shape} is no matrix's and no cube's")
    if type(val) in (int, float) and a.size and not wrap:
        diagonal_view(a)[:] = val
        return
    value, length = subscripts.in_dtype(sender_of(a), _listed(s, val), a.dtype), min(a.shape)
    if value.shape in ((), (1,), (length,)) and length and not wrap:
        diagonal_view(a)[...] = value
    else:
        routines.write(s, "numpy.fill_diagonal", a, value, bool(wrap))


def _listed(s: Any, value: Any) -> Any:
    return as_tensor(s, value) if isinstance(value, (list, tuple, range)) else value


def _masked(name: str, s: Any, a: Any, mask: Any, values: Any) -> None:
    """`place` or `putmask`."""
    require_tensor_out(name, a)
    mask, values = (
        as_tensor(s, mask, bool),
        subscripts.in_dtype(sender_of(a), _listed(s, values), a.dtype),
    )
    if mask.size != a.size:
        raise ShapeMismatch(f"{name}: the mask has {mask.size} elements, the tensor {a.size}")
    if values.size == 1:
        a[mask.reshape(a.shape)] = values.reshape(())
    else:
        routines.write(s, f"numpy.{name}", a, mask, values)


def write_repeating(s: Any, x: Any, key: Any, value: Any) -> None:
    """`x.flat[key] = value`, in which the values repeat, or are cut, to fit."""
    values = subscripts.in_dtype(sender_of(x), value, x.dtype)
    if type(key) is list and key:
        key = as_tensor(s, key) if holds_tensors(key) else np.asarray(key)
    if values.size == 1:
        write_flat(x, key, values.reshape(()))
    elif is_mask(key):
        _masked("place", s, x, key, values)
    elif values.size:
        key = slice(None) if key is Ellipsis else key
        shape = (len(range(x.size)[key]),) if type(key) is slice else np.shape(key)
        fits = not shape or values.shape == shape
        write_flat(x, key, values if fits else np.resize(values, shape))


def write_flat(x: Any, key: Any, value: Any) -> None:
    if layout_of(ref_of(x)).is_compact and x.ndim:
        flat_view(x)[key] = value
        return
    flat = x.flatten()
    flat[key] = value
    x[...] = flat.reshape(x.shape)


def _put(s: Any, a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    require_tensor_out("put", a)
    indices = np.ravel(as_tensor(s, ind) if holds_tensors(ind) else ind)
    if mode not in ("raise", "wrap", "clip"):
        raise InvalidArgument(f"put: mode is 'raise', 'wrap' or 'clip', not {mode!r}")
    if is_mask(indices):  # Here they are the numbers 0 and 1.
        indices = indices.astype(np.int64)
    if mode != "raise" and a.size:
        indices = indices.astype(np.int64)
        indices = indices % a.size if mode == "wrap" else np.clip(indices, 0, a.size - 1)
    if indices.size:
        write_repeating(s, a, indices, v)


def _put_along_axis(s: Any, arr: Any, indices: Any, values: Any, axis: int | None) -> None:
    require_tensor_out("put_along_axis", arr)
    if axis is None:
        write_flat(arr, indices, values)
        return
    if np.ndim(indices) != arr.ndim:
        raise ShapeMismatch(
            f"put_along_axis: shapes {arr.shape} and {np.shape(indices)} differ in rank"
        )
    key = list(np.ix_(*map(np.arange, arr.shape)))
    key[arguments.normalize_axes("put_along_axis", (axis,), arr.shape)[0]] = indices
    arr[tuple(key)] = values


def _nan_to_num(s: Any, x: Any, copy: bool = True, **values: Any) -> Any:
    result = routines.call(s, "numpy.nan_to_num", (x,), values)
    return result if copy else into_out("nan_to_num", result, x)


def ufunc_at(s: BaseSession[T], name: str, ufunc: Any, a: Any, key: Any, *values: Any) -> None:
    require_tensor_out(name, a)
    view, picking, shape = subscripts.prepared(sender_of(a), a, key)
    operands = [_listed(s, value) for value in values]
    trial = [np.ones(1, x.dtype) if hasattr(x, "dtype") else x for x in operands]
    try:  # Whatever fails on the session would cost the user the whole tensor.
        with np.errstate(all="ignore"):
            ufunc.at(np.ones(1, a.dtype), [0], *trial)
    except Exception as error:
        raise as_numpy_error(name, error) from None
    if shape is not None and not all(broadcasts_to(np.shape(x), shape) for x in operands):
        raise ShapeMismatch(f"{name}: shape {np.shape(operands[0])} does not broadcast to {shape}")
    routines.write(s, name, view, picking, *operands)


FORMS: dict[str, Any] = {
    "copyto": _copyto,
    "fill_diagonal": _fill_diagonal,
    "nan_to_num": _nan_to_num,
    "place": partial(_masked, "place"),
    "put": _put,
    "put_along_axis": _put_along_axis,
    "putmask": partial(_masked, "putmask"),
}
