"""The few largest or smallest elements along an axis."""

from typing import Any, Generic, Literal, NamedTuple

import numpy as np

from tensact.tensors import arguments, dtypes
from tensact.tensors.dtypes import HostArray
from tensact.tensors.errors import InvalidArgument
from tensact.tensors.ops.checks import (
    Outcome,
    Specs,
    require_arithmetic,
    require_real,
    require_tensors,
)
from tensact.tensors.ops.definition import OPS, Dispatch, Op, T
from tensact.tensors.windows import block_size, blocks


class TopKResult(NamedTuple, Generic[T]):
    values: T
    indices: T


def _top_k(op: str, specs: Specs, k: int, axis: int, mode: str) -> list[Outcome]:
    (x,) = specs
    require_tensors(op, x)
    require_arithmetic(op, x.dtype)
    require_real(op, x.dtype)
    if mode not in ("largest", "smallest"):
        raise InvalidArgument(f"{op}: mode is 'largest' or 'smallest', not {mode!r}")
    (axis,) = arguments.normalize_axes(op, (axis,), x.shape)
    if k > x.shape[axis]:
        raise InvalidArgument(f"{op}: k is {k}, but axis {axis} of shape {x.shape} is shorter")
    shape = (*x.shape[:axis], k, *x.shape[axis + 1 :])
    return [Outcome(shape, x.dtype), Outcome(shape, dtypes.INT64)]


def _ranked(xp: Any, x: Any, k: int, axis: int, mode: str) -> list[Any]:
    """Nothing is negated, which would go wrong for NaN and for the integers' extremes."""
    x = x.swapaxes(axis, -1)
    rows, is_largest = x.reshape(-1, x.shape[-1]), mode == "largest"
    values, indices = xp.empty((len(rows), k), x.dtype), xp.empty((len(rows), k), dtypes.INT64)
    for part in blocks(rows.shape[:1], block_size(x) // rows.shape[1]):
        block = xp.ascontiguousarray(rows[part])
        starts = xp.arange(0, block.size, block.shape[1])[:, None]
        if k == 1 and is_largest:
            places = xp.argmax(block, axis=1)[:, None] + starts
        else:
            is_host = isinstance(block, np.ndarray)
            # A GPU sorts every element: CuPy's argpartition does too, and a shortlist would wait.
            places = _shortlist(block, k, is_largest) if is_host else xp.arange(block.size)
            # A stable sort of the reversed row, read backwards, puts the first of equals first.
            step = -1 if is_largest else 1
            places = xp.ascontiguousarray(places.reshape(len(block), -1)[:, ::step])
            keys = block.take(places)
            order = _stable_order(keys) if is_host else xp.argsort(keys, axis=1, kind="stable")
            firsts = xp.arange(0, keys.size, keys.shape[1])[:, None]
            places = places.take(order[:, ::step][:, :k] + firsts)
        values[part], indices[part] = block.take(places), places - starts
    return [each.reshape(*x.shape[:-1], k).swapaxes(axis, -1) for each in (values, indices)]


def _shortlist(rows: HostArray, k: int, is_largest: bool) -> HostArray:
    """The flat positions of each row's best k, in rising order. It takes linear time."""
    count, length = rows.shape
    kth = length - k if is_largest else k - 1
    bar = np.partition(rows, kth, axis=1)[:, kth, None]
    chosen = ~(rows < bar) if is_largest else rows <= bar
    bar_is_nan = np.isnan(bar[:, 0])
    if not bar_is_nan.any() and np.count_nonzero(chosen) == count * k:
        return np.flatnonzero(chosen)

    # Take all that beat the bar, and fill up with the first that equal it.
    tied = rows == bar
    chosen ^= tied
    tied[bar_is_nan] = np.isnan(rows[bar_is_nan])
    chosen[bar_is_nan] = False if is_largest else ~tied[bar_is_nan]
    lacking = k - np.bincount(np.flatnonzero(chosen) // length, minlength=count)
    ties = np.flatnonzero(tied)
    turns = np.searchsorted(ties, np.arange(count) * length)[:, None] + np.arange(k)
    chosen.put(ties[turns[np.arange(k) < lacking[:, None]]], True)
    return np.flatnonzero(chosen)


def _stable_order(keys: HostArray) -> Any:
    """On long rows, NumPy's stable argsort takes several times as long as this."""
    length = keys.shape[1]
    if not 32 < length < 2**31 or keys.itemsize <= 2:
        return np.argsort(keys, axis=1, kind="stable")
    order = np.argsort(keys, axis=1)
    ranked = keys.take(order + np.arange(0, keys.size, length)[:, None])
    repeats = np.zeros(keys.shape, bool)
    repeats[:, 1:] = (ranked[:, 1:] == ranked[:, :-1]) | np.isnan(ranked[:, :-1])
    # Sort each run of equal keys by position, with the run's number in the high bits.
    tied = np.flatnonzero(repeats | np.roll(repeats, -1))
    runs = np.cumsum(~repeats.take(tied)) << 32
    order.put(tied, np.sort(runs | order.take(tied)) - runs)
    return order


class Ranking(Dispatch[T]):
    @Op(_top_k, attributes=("k", "axis", "mode"), library=_ranked)
    def top_k(
        self, x: T, /, k: int, *, axis: int = -1, mode: Literal["largest", "smallest"] = "largest"
    ) -> TopKResult[T]:
        """The k largest or smallest values along `axis`, best first, and their indices.

        Of equal values the one at the lower index comes first. NaN counts as the largest.
        """
        count = arguments.at_least("top_k", "k", k, 0)
        attributes = (count, arguments.integer("top_k", "axis", axis), str(mode))
        return TopKResult(*self._apply_several(OPS["top_k"], (x,), attributes))
