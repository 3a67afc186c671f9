"""The product of a matrix in compressed sparse rows (CSR) with a dense vector or matrix."""

from typing import Any

import numpy as np

from tensact.tensors import arguments
from tensact.tensors.dtypes import NAMES, HostArray
from tensact.tensors.errors import DTypeMismatch, ShapeMismatch
from tensact.tensors.ops.checks import Outcome, Specs, promoted, require_tensors
from tensact.tensors.ops.definition import OPS, Dispatch, Op, OperationType, T

INDEX_DTYPES = ("int32", "int64")


def _csr_matmul(op: str, specs: Specs, columns: int, transposed: bool) -> Outcome:
    data, indices, indptr, x = specs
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
    shape = (columns, indptr.size - 1) if transposed else (indptr.size - 1, columns)
    if len(x.shape) not in (1, 2) or x.shape[0] != shape[1]:
        raise ShapeMismatch(
            f"{op}: a sparse matrix of shape {shape} takes a vector or a matrix of {shape[1]} "
            f"rows, not shape {x.shape}"
        )
    return Outcome((shape[0], *x.shape[1:]), promoted(op, (data, x)))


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
