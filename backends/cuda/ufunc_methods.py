"""The methods of ufuncs, from elementwise calls.

CuPy has them for only a few ufuncs. Its `at` uses atomics, and its `reduceat` subtracts running
sums, so that one large element spoils all later results.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tensact.backends.cuda.allocation import allocate
from tensact.backends.cuda.routine_indexing import on_device, positions
from tensact.backends.cuda.scatter import add_in_order

_ASSOCIATIVE = """
    add bitwise_and bitwise_or bitwise_xor fmax fmin gcd hypot lcm logaddexp logaddexp2 logical_and
    logical_or logical_xor maximum minimum multiply
"""
_REDUCTIONS = {"add": "sum", "multiply": "prod"}


class Ufunc(NamedTuple):
    numpy: Any
    cupy: Callable[..., Any]

    @property
    def name(self) -> str:
        return str(self.numpy.__name__)

    @property
    def is_associative(self) -> bool:
        return self.name in _ASSOCIATIVE.split()

    def rows(self, xp: Any, array: Any, axis: int, dtype: Any) -> Any:
        """A copy with `axis` first, in the dtype that NumPy accumulates in."""
        dtype = self.numpy.accumulate(np.ones(1, array.dtype), dtype=dtype).dtype
        return xp.moveaxis(on_device(xp, array), axis, 0).astype(dtype, order="C")


def _scan(xp: Any, ufunc: Ufunc, rows: Any, ranks: Any, longest: int) -> Any:
    """Accumulate in place within runs of rows. A row's rank is its place within its run."""
    ranks, step = ranks.reshape(-1, *[1] * (rows.ndim - 1)), 1
    while step < longest:
        if ufunc.is_associative:  # Each pass doubles how far back a row has looked.
            combined = ufunc.cupy(rows[:-step], rows[step:])
            rows[step:] = xp.where(ranks[step:] >= step, combined, rows[step:])
            step *= 2
        else:
            rows[1:] = xp.where(ranks[1:] == step, ufunc.cupy(rows[:-1], rows[1:]), rows[1:])
            step += 1
    return rows


def _accumulate(xp: Any, ufunc: Ufunc, array: Any, axis: int = 0, dtype: Any = None) -> Any:
    if ufunc.name in _REDUCTIONS:
        return getattr(xp, f"cum{_REDUCTIONS[ufunc.name]}")(array, axis, dtype)
    rows = ufunc.rows(xp, array, axis, dtype)
    if ufunc.is_associative:
        _scan(xp, ufunc, rows, xp.arange(len(rows)), len(rows))
    else:
        for at in range(1, len(rows)):
            rows[at] = ufunc.cupy(rows[at - 1], rows[at])
    return xp.moveaxis(rows, 0, axis)


def _reduce(
    xp: Any,
    ufunc: Ufunc,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    keepdims: bool = False,
    initial: Any = None,
) -> Any:
    array = on_device(xp, array)
    axes = range(array.ndim) if axis is None or not array.ndim else axis
    rows = array
    for each in normalize_axis_tuple(axes, array.ndim):
        if ufunc.name in _REDUCTIONS and initial is None:
            rows = getattr(xp, _REDUCTIONS[ufunc.name])(rows, each, dtype, keepdims=True)
            continue
        rows = ufunc.rows(xp, rows, each, dtype)
        first = ufunc.numpy.identity if initial is None and not len(rows) else initial
        if first is not None:
            if initial is not None and not isinstance(axis, int):
                raise NotImplementedError("`initial` needs one axis")
            start = xp.broadcast_to(xp.asarray(first).astype(rows.dtype), (1, *rows.shape[1:]))
            rows = xp.concatenate([start, rows])
        if not len(rows):
            raise ValueError(f"zero-size array to reduction operation {ufunc.name}")
        while ufunc.is_associative and len(rows) > 1:
            pairs = ufunc.cupy(rows[:-1:2], rows[1::2])
            rows = xp.concatenate([pairs, rows[2 * len(pairs) :]])
        rows = xp.moveaxis(_accumulate(xp, ufunc, rows, 0, rows.dtype)[-1:], 0, each)
    return rows if keepdims else xp.squeeze(rows, normalize_axis_tuple(axes, array.ndim))


def _reduceat(
    xp: Any, ufunc: Ufunc, array: Any, indices: Any, axis: int = 0, dtype: Any = None
) -> Any:
    array, starts = on_device(xp, array), on_device(xp, indices).astype(np.int64)
    rows = ufunc.rows(xp, array, normalize_axis_index(axis, array.ndim), dtype)
    if not starts.size:
        return xp.moveaxis(rows[:0], 0, axis)
    if not 0 <= int(starts.min()) <= int(starts.max()) < len(rows):
        raise IndexError(f"an index is out-of-bounds in {ufunc.name}.reduceat [0, {len(rows)})")
    lengths = xp.maximum(xp.concatenate([starts[1:], xp.full(1, len(rows))]) - starts, 1)
    ends = xp.cumsum(lengths)
    places = xp.arange(int(ends[-1]))
    runs = xp.searchsorted(ends, places, side="right")
    ranks = places - (ends - lengths)[runs]
    scanned = _scan(xp, ufunc, rows[starts[runs] + ranks], ranks, int(lengths.max()))
    return xp.moveaxis(scanned[ends - 1], 0, axis)


def _updated(xp: Any, ufunc: Ufunc, x: Any, key: tuple[Any, ...], values: Any) -> Any:
    """A copy of x, as `at` leaves it."""
    picked = positions(xp, x.shape, key)
    if not picked.size:
        return x
    targets = picked.ravel()
    kinds = [getattr(value, "dtype", value) for value in values]
    dtype = np.result_type(x.dtype, *kinds)
    operands = [
        xp.broadcast_to(xp.asarray(value).astype(dtype), picked.shape).ravel() for value in values
    ]
    flat = xp.concatenate([x.ravel(), xp.zeros(1, x.dtype)])  # `add_in_order` needs a spare.
    if ufunc.name == "add" and dtype == x.dtype:
        add_in_order(flat, targets, *operands)
        return flat[:-1].reshape(x.shape)
    order = xp.argsort(targets, kind="stable")
    targets, operands = targets[order], [operand[order] for operand in operands]
    ranks = xp.arange(targets.size) - xp.searchsorted(targets, targets)
    longest = int(ranks.max()) + 1
    # A conversion back to x's dtype after each update would not be associative.
    if ufunc.is_associative and ufunc.numpy(*np.ones(2, dtype)).dtype == dtype == x.dtype:
        totals = _scan(xp, ufunc, operands[0], ranks, longest)
        last = xp.searchsorted(targets, targets, side="right") - 1
        flat[targets] = ufunc.cupy(flat[targets], totals[last])
    else:
        for rank in range(longest):  # No two updates of one rank meet.
            now = xp.flatnonzero(ranks == rank)
            flat[targets[now]] = ufunc.cupy(flat[targets[now]], *[each[now] for each in operands])
    return flat[:-1].reshape(x.shape)


def _at(xp: Any, ufunc: Ufunc, x: Any, key: tuple[Any, ...], *values: Any) -> None:
    """The two steps are retried apart, so that a lack of memory applies no update twice."""
    updated = allocate(lambda: _updated(xp, ufunc, x, key, values))
    allocate(lambda: xp.copyto(x, updated))


METHODS: dict[str, Callable[..., Any]] = {
    "accumulate": _accumulate,
    "at": _at,
    "reduce": _reduce,
    "reduceat": _reduceat,
}
