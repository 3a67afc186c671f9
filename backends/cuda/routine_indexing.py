"""Routines that pick and arrange elements. CuPy wraps an index that NumPy would refuse."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tensact.backends.library.own_routines import check_key
from tensact.tensors.indexing import is_mask


def on_device(xp: Any, value: Any) -> Any:
    """`asarray`, for lists that mix device arrays and numbers too."""
    if isinstance(value, list | tuple) and any(
        isinstance(item, xp.ndarray | list | tuple) for item in value
    ):
        return xp.stack([on_device(xp, item) for item in value])
    return xp.asarray(value)


def along(axis: int, index: Any) -> tuple[Any, ...]:
    return *[slice(None)] * axis, index


def _with_axis(a: Any, axis: int | None) -> tuple[Any, int]:
    if axis is None or not a.ndim:
        a, axis = a.ravel(), axis or 0
    return a, normalize_axis_index(axis, a.ndim)


def _integers(indices: Any) -> Any:
    if indices.size and indices.dtype.kind not in "biu":
        raise IndexError(f"indices must be integers, not {indices.dtype}")
    return indices if indices.dtype.kind in "iu" else indices.astype(np.int64)


def positions(xp: Any, shape: tuple[int, ...], key: tuple[Any, ...]) -> Any:
    """Where each element that `key` picks lies in a compact array of this shape."""
    total = 0 if shape else xp.zeros((), np.int64)[key]
    for axis, length in enumerate(shape):
        inner = shape[axis + 1 :]
        steps = (xp.arange(length) * math.prod(inner)).reshape(length, *[1] * len(inner))
        total = total + xp.broadcast_to(steps, shape)[key]
    return total


def set_index(xp: Any, x: Any, key: tuple[Any, ...], value: Any) -> None:
    """Of the values for one element CuPy stores any, so each is replaced by the last."""
    check_key(xp, x, key)
    if value.size > 1 and any(isinstance(i, xp.ndarray) and not is_mask(i) for i in key):
        picked = positions(xp, x.shape, key)
        targets = picked.ravel()
        order = xp.argsort(targets, kind="stable")
        last = order[xp.searchsorted(targets[order], targets, side="right") - 1]
        if extra := max(0, value.ndim - picked.ndim):
            value = value.reshape(value.shape[extra:])
        value = xp.broadcast_to(value, picked.shape).ravel()[last].reshape(picked.shape)
    x[key] = value


def _brought_in_range(xp: Any, indices: Any, length: int, mode: str) -> Any:
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"mode is 'raise', 'wrap' or 'clip', not {mode!r}")
    if mode == "raise" or not length:
        return indices
    indices = indices.astype(np.int64)
    return indices % length if mode == "wrap" else xp.clip(indices, 0, length - 1)


def _take(xp: Any, a: Any, indices: Any, axis: int | None = None, mode: str = "raise") -> Any:
    a, axis = _with_axis(a, axis)
    indices = _brought_in_range(xp, _integers(indices), a.shape[axis], mode)
    check_key(xp, a, along(axis, indices))
    return xp.take(a, indices, axis)


def _take_along_axis(xp: Any, a: Any, indices: Any, axis: int | None = -1) -> Any:
    a, axis = _with_axis(a, axis)
    check_key(xp, a, along(axis, indices))
    return xp.take_along_axis(a, indices, axis)


def _choose(xp: Any, a: Any, choices: Any, mode: str = "raise") -> Any:
    a = _brought_in_range(xp, _integers(a), len(choices), mode)
    if a.size and not 0 <= int(a.min()) <= int(a.max()) < len(choices):
        raise ValueError("invalid entry in choice array")
    a, *choices = xp.broadcast_arrays(a, *[on_device(xp, choice) for choice in choices])
    return xp.take_along_axis(xp.stack(choices), a[None], 0)[0]


def _select(xp: Any, condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    result = default
    for mask, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        result = xp.where(on_device(xp, mask), choice, result)
    return result


def _piecewise(xp: Any, x: Any, condlist: Any, funclist: Any, *args: Any, **kwargs: Any) -> Any:
    masks = on_device(xp, condlist).astype(bool)
    masks = list(masks[None] if masks.ndim == x.ndim else masks)
    if len(funclist) == len(masks) + 1:
        masks.append(~xp.stack(masks).any(axis=0))
    result = xp.zeros_like(x)
    for mask, piece in zip(masks, funclist, strict=True):
        if not callable(piece):
            result[mask] = piece
        elif (values := x[mask]).size:
            result[mask] = piece(values, *args, **kwargs)
    return result


def _compress(xp: Any, condition: Any, a: Any, axis: int | None = None) -> Any:
    if condition.ndim != 1:
        raise ValueError("condition must be a 1-d array")
    return _take(xp, a, xp.flatnonzero(condition), axis)


def _delete(xp: Any, a: Any, obj: Any, axis: int | None = None) -> Any:
    a, axis = _with_axis(a, axis)
    if not isinstance(obj, slice) and not is_mask(obj := on_device(xp, obj)):
        check_key(xp, a, along(axis, obj := _integers(obj)))
    return xp.delete(a, obj, axis)


def _insert(xp: Any, a: Any, obj: Any, values: Any, axis: int | None = None) -> Any:
    a, axis = _with_axis(a, axis)
    length, values = a.shape[axis], on_device(xp, values)
    at = xp.arange(*obj.indices(length)) if isinstance(obj, slice) else on_device(xp, obj)
    at = xp.flatnonzero(at) if is_mask(at) else _integers(at).astype(np.int64)
    if at.ndim > 1:
        raise ValueError("the indices must be a scalar or have one dimension")
    if at.size and not -length <= int(at.min()) <= int(at.max()) <= length:
        raise IndexError(f"an index is out of bounds for axis {axis} with size {length}")
    if at.size == 1:  # Then any number of values go in at that one place.
        values = values.reshape((1,) * (a.ndim - values.ndim) + values.shape)
        values = values if at.ndim else xp.moveaxis(values, 0, axis)
        at = xp.broadcast_to(at.ravel(), (values.shape[axis],))
    added = xp.broadcast_to(values, (*a.shape[:axis], at.size, *a.shape[axis + 1 :]))
    # A stable sort puts each new element before the old one that has its index.
    places = xp.concatenate([xp.where(at < 0, at + length, at), xp.arange(length)])
    joined = xp.concatenate([added.astype(a.dtype), a], axis)
    return xp.take(joined, xp.argsort(places, kind="stable"), axis)


def _repeat(xp: Any, a: Any, repeats: Any, axis: int | None = None) -> Any:
    a, axis = _with_axis(a, axis)
    if isinstance(repeats, int | np.integer):
        return xp.repeat(a, int(repeats), axis)
    counts = xp.broadcast_to(_integers(on_device(xp, repeats)), (a.shape[axis],)).astype(np.int64)
    if (counts < 0).any():
        raise ValueError("repeats may not contain negative values")
    sources = xp.searchsorted(xp.cumsum(counts), xp.arange(int(counts.sum())), side="right")
    return xp.take(a, sources, axis)


def _searchsorted(xp: Any, a: Any, v: Any, side: str = "left", sorter: Any = None) -> Any:
    if sorter is not None and a.size and not 0 <= int(sorter.min()) <= int(sorter.max()) < a.size:
        raise ValueError("Sorter index out of range.")
    return xp.searchsorted(a, v, side, sorter)


def _lexsort(xp: Any, keys: Any, axis: int = -1) -> Any:
    """CuPy needs one array of keys, and a common dtype could round them."""
    order = None
    for key in keys:
        key = on_device(xp, key)
        ordered = key if order is None else xp.take_along_axis(key, order, axis)
        step = xp.argsort(ordered, axis, kind="stable")
        order = step if order is None else xp.take_along_axis(order, step, axis)
    return order


def _ignoring(name: str, *hints: str) -> Callable[..., Any]:
    """For keywords that only choose a method. CuPy's sorts are all stable."""
    return lambda xp, *args, **options: getattr(xp, name)(
        *args, **{key: value for key, value in options.items() if key not in hints}
    )


def _clip(xp: Any, a: Any, a_min: Any = None, a_max: Any = None, **ends: Any) -> Any:
    return xp.clip(a, ends.pop("min", a_min), ends.pop("max", a_max), **ends)


ADAPTERS: dict[str, Callable[..., Any]] = {
    **{
        name: _ignoring(name, "kind", "stable")
        for name in ("argpartition", "argsort", "isin", "partition", "sort")
    },
    "choose": _choose,
    "clip": _clip,
    "compress": _compress,
    "delete": _delete,
    "extract": lambda xp, condition, a: _take(xp, a, xp.flatnonzero(condition)),
    "insert": _insert,
    "lexsort": _lexsort,
    "piecewise": _piecewise,
    "putmask": lambda xp, a, mask, values: xp.putmask(a, mask.reshape(a.shape), values),
    "repeat": _repeat,
    "searchsorted": _searchsorted,
    "select": _select,
    "take": _take,
    "take_along_axis": _take_along_axis,
    "unique": _ignoring("unique", "sorted"),
}
