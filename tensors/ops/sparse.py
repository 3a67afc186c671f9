"""Ops on a matrix in compressed sparse rows (CSR): its products, and its dense parts."""

import math
from typing import Any

import numpy as np

from tensact.tensors import arguments
from tensact.tensors.dtypes import NAMES, HostArray
from tensact.tensors.errors import DTypeMismatch, ShapeMismatch
from tensact.tensors.ops.checks import Outcome, Specs, promoted, require_tensors
from tensact.tensors.ops.definition import OPS, Dispatch, Op, OperationType, T
from tensact.tensors.spec import Shape

INDEX_DTYPES = ("int32", "int64")


def _require_csr(op: str, specs: Specs) -> None:
    data, indices, indptr = specs[:3]
    require_tensors(op, *specs)
    if NAMES[indices.dtype] not in INDEX_DTYPES or indptr.dtype != indices.dtype:
        raise DTypeMismatch(
            f"{op}: indices and indptr must both be int32 or both int64, not {indices.dtype} "
            f"and {indptr.dtype}"
        )
    are_vectors = len(data.shape) == len(indptr.shape) == 1
    if not are_vectors or indices.shape != data.shape or not indptr.size:
        raise ShapeMismatch(
            f"{op}: data and indices must be vectors of one length, and indptr a vector that is "
            f"not empty, but their shapes are {data.shape}, {indices.shape} and {indptr.shape}"
        )


def _csr_matmul(op: str, specs: Specs, columns: int, transposed: bool) -> Outcome:
    _require_csr(op, specs)
    data, _, indptr, x = specs
    shape = (columns, indptr.size - 1) if transposed else (indptr.size - 1, columns)
    if len(x.shape) not in (1, 2) or x.shape[0] != shape[1]:
        raise ShapeMismatch(
            f"{op}: a sparse matrix of shape {shape} takes a vector or a matrix of {shape[1]} "
            f"rows, not shape {x.shape}"
        )
    return Outcome((shape[0], *x.shape[1:]), promoted(op, (data, x)))


def _dense_shape(rows: int, columns: int, diagonal: int | None) -> Shape:
    if diagonal is None:
        return rows, columns
    return (max(0, min(rows + min(diagonal, 0), columns - max(diagonal, 0))),)


def _csr_to_dense(op: str, specs: Specs, columns: int, diagonal: int | None) -> Outcome:
    _require_csr(op, specs)
    return Outcome(_dense_shape(specs[2].size - 1, columns, diagonal), promoted(op, specs[:1]))


def entry_rows(xp: Any, indptr: Any, count: int) -> Any:
    """The row of each of `count` entries. It is out of range for one that no row holds."""
    return xp.searchsorted(indptr, xp.arange(count, dtype=np.int64), side="right") - 1


def _sum_of_terms(
    xp: Any, data: Any, indices: Any, indptr: Any, x: Any, columns: int, transposed: bool
) -> Any:
    """Gives the same bits as the native kernels: each term is rounded, then added in order."""
    height, rows = len(indptr) - 1, entry_rows(xp, indptr, len(data))
    inside = (rows >= 0) & (rows < height) & (indices >= 0) & (indices < columns)
    sources, targets = (rows, indices) if transposed else (indices, rows)
    factors = x[sources[inside]]
    values = data[inside].reshape(-1, *[1] * (x.ndim - 1))
    terms = values * factors
    if terms.dtype.kind == "c":  # NumPy's complex product may use a fused multiply-add.
        terms.real = values.real * factors.real - values.imag * factors.imag
        terms.imag = values.real * factors.imag + values.imag * factors.real
    result = xp.zeros((columns if transposed else height, *x.shape[1:]), x.dtype)
    xp.add.at(result, targets[inside], terms)
    return result


def densified(
    xp: Any,
    data: Any,
    indices: Any,
    indptr: Any,
    columns: int,
    diagonal: int | None,
    add_at: Any = np.add.at,
) -> Any:
    """csr_to_dense's library call. CUDA brings an `add_at` that adds in NumPy's order."""
    height = len(indptr) - 1
    shape = _dense_shape(height, columns, diagonal)
    flat = xp.zeros(math.prod(shape) + 1, data.dtype)  # The last element takes what is dropped.
    if data.size:
        rows, indices = entry_rows(xp, indptr, data.size), indices.astype(np.int64)
        kept = (rows >= 0) & (rows < height) & (indices >= 0) & (indices < columns)
        if diagonal is None:
            places = rows * columns + indices
        else:
            kept, places = kept & (indices - rows == diagonal), xp.minimum(rows, indices)
        add_at(flat, xp.where(kept, places, flat.size - 1), data)
    return flat[:-1].reshape(shape)


class Sparse(Dispatch[T]):
    @Op(
        _csr_matmul,
        attributes=("columns", "transposed"),
        library=_sum_of_terms,
        category=OperationType.RANDOM_ACCESS,
        indices=range(1, 3),
    )
    def csr_matmul(
        self,
        data: T | HostArray,
        indices: T | HostArray,
        indptr: T | HostArray,
        x: T | HostArray,
        /,
        *,
        columns: int,
        transposed: bool = False,
    ) -> T:
        """`A @ x`, or `A.T @ x`, for the CSR matrix A of these arrays. `s.sparse` is built on it.

        Entries outside the matrix are dropped. The values are unspecified if `indptr` decreases.
        """
        attributes = (
            arguments.at_least("csr_matmul", "columns", columns, 0),
            arguments.flag("csr_matmul", "transposed", transposed),
        )
        return self._apply(OPS["csr_matmul"], (data, indices, indptr, x), attributes)

    @Op(
        _csr_to_dense,
        attributes=("columns", "diagonal"),
        library=densified,
        category=OperationType.RANDOM_ACCESS,
        indices=range(1, 3),
    )
    def csr_to_dense(
        self,
        data: T | HostArray,
        indices: T | HostArray,
        indptr: T | HostArray,
        /,
        *,
        columns: int,
        diagonal: int | None = None,
    ) -> T:
        """The CSR matrix that `csr_matmul` would take, or only its elements [i, i + diagonal]."""
        attributes = (
            arguments.at_least("csr_to_dense", "columns", columns, 0),
            None if diagonal is None else arguments.integer("csr_to_dense", "diagonal", diagonal),
        )
        return self._apply(OPS["csr_to_dense"], (data, indices, indptr), attributes)
