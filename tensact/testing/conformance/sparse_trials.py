"""Trials of the sparse ops, against sums of their terms taken one at a time."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from tensact.tensors.dtypes import DType, HostArray
from tensact.testing.conformance.expected import Expected, summed
from tensact.testing.conformance.layouts import laid_out, under_every_layout
from tensact.testing.conformance.samples import ARITHMETIC, INEXACT, sample, wide, with_extremes
from tensact.testing.conformance.trial import Trial, Trials

# A 4 × 5 matrix with an empty row, an empty column, and unsorted and repeated entries.
_INDICES, _INDPTR, _COLUMNS = np.array([0, 4, 2, 1, 1, 4, 0]), np.array([0, 3, 3, 6, 7]), 5
_STRAY_INDICES = np.array([0, 5, -1, 1, 2**63 - 1, -(2**63), 2**32])
_STRAY_INDPTR = np.array([-9, 3, 3, 6, 2**40])


def csr_product(
    data: HostArray,
    indices: HostArray,
    indptr: HostArray,
    x: HostArray,
    columns: int,
    transposed: bool,
) -> Expected:
    """What `csr_matmul` must give, for `data` and `x` of one dtype."""
    dtype, shape = x.dtype, (columns if transposed else len(indptr) - 1, *x.shape[1:])
    if dtype in INEXACT:
        data, x = wide(data), wide(x)
    total, magnitude = np.zeros(shape, x.dtype), np.zeros(shape)
    for row, (start, stop) in enumerate(pairwise(np.clip(indptr, 0, len(data)).tolist())):
        for value, column in zip(data[start:stop], indices[start:stop].tolist(), strict=True):
            if 0 <= column < columns:
                source, target = (row, column) if transposed else (column, row)
                term = value * x[source]
                total[target] += term
                magnitude[target] += np.abs(term)
    return summed(total, dtype, len(data) + 2, magnitude)


def _csr_matmul(dtype: DType) -> Iterator[Trial]:
    if dtype not in ARITHMETIC:
        return
    data = sample(len(_INDICES), dtype, 1)
    for transposed in (False, True):
        options = {"columns": _COLUMNS, "transposed": transposed}
        length = len(_INDPTR) - 1 if transposed else _COLUMNS
        for shape, index in (((length,), np.int32), ((length, 3), np.int64)):
            pattern = _INDICES.astype(index), _INDPTR.astype(index)
            for turn, x in enumerate(under_every_layout(with_extremes(shape, dtype))):
                given = [laid_out(array, turn) for array in (data, *pattern)]
                arrays = given[0].values, given[1].values, given[2].values, x.values
                yield Trial(csr_product(*arrays, _COLUMNS, transposed), *given, x, **options)
        vector = sample(length, dtype)
        for arrays in (
            (data, _STRAY_INDICES, _STRAY_INDPTR, vector),
            (data[:0], _INDICES[:0], 0 * _INDPTR, vector),
            (data, _INDICES, _INDPTR, sample((length, 0), dtype)),
            (data, _INDICES, _INDPTR[:1], vector[:0] if transposed else vector),
        ):
            due = csr_product(arrays[0], arrays[1], arrays[2], arrays[3], _COLUMNS, transposed)
            yield Trial(due, *arrays, **options)


def csr_dense(
    data: HostArray, indices: HostArray, indptr: HostArray, columns: int, diagonal: int | None
) -> Expected:
    """What `csr_to_dense` must give."""
    values = wide(data) if data.dtype in INEXACT else data
    shape = len(indptr) - 1, columns
    total, magnitude = np.zeros(shape, values.dtype), np.zeros(shape)
    for row, (start, stop) in enumerate(pairwise(np.clip(indptr, 0, len(data)).tolist())):
        for value, column in zip(values[start:stop], indices[start:stop].tolist(), strict=True):
            if 0 <= column < columns:
                total[row, column] += value
                magnitude[row, column] += np.abs(value)
    if diagonal is not None:
        total, magnitude = total.diagonal(diagonal), magnitude.diagonal(diagonal)
    return summed(total, data.dtype, len(data), magnitude)


def _csr_to_dense(dtype: DType) -> Iterator[Trial]:
    if dtype not in ARITHMETIC:
        return
    data = with_extremes(_INDICES.shape, dtype)
    for diagonal in (None, 0, -1, 2, 7):
        options = {"columns": _COLUMNS, "diagonal": diagonal}
        for turn, x in enumerate(under_every_layout(data)):
            indices, indptr = (
                laid_out(each.astype(np.int32), turn) for each in (_INDICES, _INDPTR)
            )
            due = csr_dense(x.values, indices.values, indptr.values, _COLUMNS, diagonal)
            yield Trial(due, x, indices, indptr, **options)
        for arrays in (
            (data, _STRAY_INDICES, _STRAY_INDPTR),
            (data[:0], _INDICES[:0], 0 * _INDPTR),
            (data, _INDICES, _INDPTR[:1]),
        ):
            due = csr_dense(arrays[0], arrays[1], arrays[2], _COLUMNS, diagonal)
            yield Trial(due, *arrays, **options)


TRIALS: dict[str, Trials] = {"csr_matmul": _csr_matmul, "csr_to_dense": _csr_to_dense}
