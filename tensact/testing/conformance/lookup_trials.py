"""Trials of the ops that read or write at positions which are values themselves."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tensact.tensors.dtypes import DType
from tensact.testing.conformance.expected import exactly, summed
from tensact.testing.conformance.layouts import laid_out, under_every_layout
from tensact.testing.conformance.samples import ARITHMETIC, INEXACT, sample, wide, with_extremes
from tensact.testing.conformance.structure_trials import operands
from tensact.testing.conformance.trial import Trial, Trials

# Starts within a 4 × 5 operand: inside, repeated, sticking out, negative and far outside.
_STARTS = np.array([[1, 2], [0, 0], [1, 2], [3, 4], [-1, 1], [2**63 - 1, -(2**63)]])


def _block(shape: Sequence[int], starts: Any, sizes: Sequence[int]) -> tuple[slice, ...]:
    columns = zip(shape, map(int, starts), sizes, strict=True)
    return tuple(slice(at := max(0, min(start, n - size)), at + size) for n, start, size in columns)


def _take(dtype: DType) -> Iterator[Trial]:
    for turn, x in enumerate(operands(dtype, (3, 4))):
        indices = laid_out(np.array([[2, -1], [0, -3]]), turn + 1)
        for axis in (None, 0, -1):
            yield Trial(exactly(np.take(x.values, indices.values, axis)), x, indices, axis)
    a = sample((3, 4), dtype)
    for given in (np.array(2), np.zeros(0, int), np.array([1, 0], np.uint8), -1):
        yield Trial(exactly(np.take(a, given, 0)), a, given, 0)
    yield Trial(exactly(a[:2, :0]), a[:, :0], np.array([0, 1]), 0)
    yield Trial(exactly(a[0, 0]), a[0, 0, ...], np.array(0))
    for outside in (3, -4, 2**32, -(2**63)):
        yield Trial(None, a, np.array([0, outside]), 0)


def _gather(dtype: DType) -> Iterator[Trial]:
    for turn, x in enumerate(operands(dtype, (4, 5))):
        a, starts = x.values, laid_out(_STARTS, turn + 1)
        windows = np.stack([a[_block(a.shape, start, (2, 3))] for start in _STARTS])
        numbers = {"collapsed_slice_dims": (), "start_index_map": (0, 1), "slice_sizes": (2, 3)}
        yield Trial(exactly(windows), x, starts, offset_dims=(1, 2), **numbers)
        yield Trial(exactly(windows[:0]), x, _STARTS[:0], offset_dims=(1, 2), **numbers)
        moved = exactly(np.moveaxis(windows, 0, 1))
        yield Trial(moved, x, _STARTS.T, offset_dims=(0, 2), index_vector_dim=0, **numbers)
        # One element of each row.
        yield Trial(
            exactly(a[range(4), [3, 0, 4, 1]]),
            *(x, np.array([[3], [0], [9], [1]])),
            offset_dims=(),
            collapsed_slice_dims=1,
            start_index_map=1,
            slice_sizes=(1, 1),
            operand_batching_dims=0,
            start_indices_batching_dims=0,
        )


def _scatter_add(dtype: DType) -> Iterator[Trial]:
    if dtype not in ARITHMETIC:
        return
    updates, rows = sample((len(_STARTS), 2, 3), dtype, 1), sample(4, dtype, 2)
    for turn, x in enumerate(under_every_layout(with_extremes((4, 5), dtype))):
        numbers = {"inserted_window_dims": (), "scatter_dims_to_operand_dims": (0, 1)}
        places = [
            (int(_STARTS[window, 0]) + row, int(_STARTS[window, 1]) + column)
            for window, row, column in np.ndindex(updates.shape)
        ]
        given = laid_out(_STARTS, turn + 1), laid_out(updates, turn + 2)
        due = _scattered(x.values, places, updates)
        yield Trial(due, x, *given, update_window_dims=(1, 2), **numbers)
        nothing = _STARTS[:0], updates[:0]
        yield Trial(
            _scattered(x.values, [], nothing[1]), x, *nothing, update_window_dims=(1, 2), **numbers
        )
        # One element of each row.
        yield Trial(
            _scattered(x.values, list(enumerate([3, 0, 9, 1])), rows),
            *(x, np.array([[3], [0], [9], [1]]), rows),
            update_window_dims=(),
            inserted_window_dims=1,
            scatter_dims_to_operand_dims=1,
            input_batching_dims=0,
            scatter_indices_batching_dims=0,
        )


def _scattered(a: Any, places: list[tuple[int, int]], updates: Any) -> Any:
    total, terms = (wide(a), wide(updates)) if a.dtype in INEXACT else (a.copy(), updates)
    magnitude = np.abs(wide(a))
    for (row, column), term in zip(places, terms.flat, strict=True):
        if 0 <= row < a.shape[0] and 0 <= column < a.shape[1]:
            total[row, column] += term
            magnitude[row, column] += abs(term)
    return summed(total, a.dtype, 4, magnitude)


def _blocks() -> Iterator[tuple[Any, list[Any], tuple[int, int]]]:
    """Each start, its parts as numbers or as rank-0 tensors, and a size: one whole, one empty."""
    for turn, start in enumerate(_STARTS):
        given = start.tolist() if turn % 2 == 0 else [np.array(at) for at in start]
        yield start, given, {1: (4, 5), 2: (0, 1)}.get(turn, (2, 3))


def _dynamic_slice(dtype: DType) -> Iterator[Trial]:
    for x in operands(dtype, (4, 5)):
        for start, given, sizes in _blocks():
            yield Trial(exactly(x.values[_block(x.shape, start, sizes)]), x, given, sizes)
    a = sample((), dtype)
    yield Trial(exactly(a), a, [], ())
    a = sample((0, 3), dtype)
    yield Trial(exactly(a[:, 1:]), a, [0, 1], (0, 2))


def _dynamic_update_slice(dtype: DType) -> Iterator[Trial]:
    for turn, x in enumerate(operands(dtype, (4, 5))):
        for start, given, sizes in _blocks():
            due, update = x.values.copy(), sample(sizes, dtype, 1)
            due[_block(x.shape, start, sizes)] = update
            yield Trial(exactly(due), x, laid_out(update, turn + 1), given)
    a, update = sample((), dtype), sample((), dtype, 1)
    yield Trial(exactly(update), a, update, [])


TRIALS: dict[str, Trials] = {
    "take": _take,
    "gather": _gather,
    "scatter_add": _scatter_add,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
}
