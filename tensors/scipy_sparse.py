"""Reads SciPy's sparse matrices. SciPy is imported only once a user has brought one.

SciPy's native conversions trust their indices, and users can write those. So the arrays are copied
and checked here, and only the copies are converted.
"""

import importlib
import sys
from itertools import chain
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tensact.tensors import dtypes, foreign
from tensact.tensors.conversion import convert
from tensact.tensors.dtypes import NAMES, DType, HostArray
from tensact.tensors.errors import InvalidArgument, ShapeMismatch, TensactError, as_tensact_error


class Csr(NamedTuple):
    data: HostArray
    indices: HostArray
    indptr: HostArray
    shape: tuple[int, int]


def scipy_sparse() -> Any:
    return importlib.import_module("scipy.sparse")


def scipy_dtype(dtype: DType) -> DType:
    """SciPy has no 16- or 8-bit floats, and float32 holds all their values."""
    return dtypes.FLOAT32 if NAMES[dtype] in (*dtypes.HALVES, *dtypes.FLOAT8S) else dtype


def is_scipy_sparse(value: object) -> bool:
    return "scipy.sparse" in sys.modules and bool(scipy_sparse().issparse(value))


def canonical_csr(matrix: Any) -> Csr:
    """New arrays, with each row's entries sorted and duplicates summed. Stored zeros stay."""
    if not is_scipy_sparse(matrix):
        raise InvalidArgument(
            f"sparse: expected a SciPy sparse matrix or array, not {foreign.type_name(matrix)}"
        )
    if len(matrix.shape) != 2:
        raise ShapeMismatch(f"sparse: shape {matrix.shape} must have rank 2")
    if matrix.format not in _READERS:
        raise InvalidArgument(f"sparse: the format {matrix.format!r} is unknown; pass its .tocsr()")
    dtype = dtypes.resolve_dtype("sparse", matrix.dtype)
    shape = int(matrix.shape[0]), int(matrix.shape[1])
    try:
        csr = _READERS[matrix.format](matrix, scipy_dtype(dtype)).tocsr()
        csr.sum_duplicates()
    except TensactError:
        raise
    except MemoryError as error:
        raise as_tensact_error("sparse", error) from error
    except (ValueError, TypeError, OverflowError) as error:
        _corrupt(str(error))
    # Narrow indices save a quarter of the memory that a product reads.
    index = np.int32 if max(*shape, csr.nnz) < 2**31 else np.int64
    indices, indptr = (x.astype(index, copy=False) for x in (csr.indices, csr.indptr))
    return Csr(csr.data if csr.dtype == dtype else convert(csr.data, dtype), indices, indptr, shape)


def _corrupt(cause: str) -> NoReturn:
    raise InvalidArgument(f"sparse: the matrix is corrupt: {cause}") from None


def _integers(name: str, given: Any) -> HostArray:
    array = np.array(given)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        _corrupt(f"{name} must be a vector of integers, not {array.dtype}{list(array.shape)}")
    return array if array.size else array.astype(np.int32)


def _within(name: str, given: Any, limit: int) -> HostArray:
    array = _integers(name, given)
    for extreme in (int(array.min()), int(array.max())) if array.size else ():
        if not 0 <= extreme < limit:
            _corrupt(f"{name} holds {extreme}, which is outside range({limit})")
    return array


def _from_compressed(matrix: Any, dtype: DType) -> Any:
    data = np.array(matrix.data, dtype, order="C")
    block = data.shape[1:] if matrix.format == "bsr" else (1, 1)
    if data.ndim != (3 if matrix.format == "bsr" else 1) or not all(block):
        _corrupt(f"data has shape {data.shape}")
    if any(length % side for length, side in zip(matrix.shape, block, strict=True)):
        _corrupt(f"blocks of shape {block} do not tile shape {matrix.shape}")
    counts = [length // side for length, side in zip(matrix.shape, block, strict=True)]
    major, minor = reversed(counts) if matrix.format == "csc" else counts
    if len(matrix.indices) != len(data):
        _corrupt(f"it has {len(matrix.indices)} indices for {len(data)} values")
    indptr = _within("indptr", matrix.indptr, len(data) + 1)
    if len(indptr) != major + 1:
        _corrupt(f"indptr has {len(indptr)} elements, not {major + 1}")
    if indptr[0] or (indptr[1:] < indptr[:-1]).any():
        _corrupt("indptr must start at 0 and never decrease")
    count = int(indptr[-1])  # SciPy allows spare room after the entries.
    arrays = data[:count], _within("indices", matrix.indices[:count], minor), indptr
    return getattr(scipy_sparse(), f"{matrix.format}_array")(arrays, shape=matrix.shape)


def _from_entries(values: Any, rows: Any, columns: Any, shape: Any, dtype: DType) -> Any:
    places = (
        _within("the row index", rows, shape[0]),
        _within("the column index", columns, shape[1]),
    )
    return scipy_sparse().coo_array((np.array(values, dtype), places), shape=shape)


def _from_coo(matrix: Any, dtype: DType) -> Any:
    return _from_entries(matrix.data, matrix.row, matrix.col, matrix.shape, dtype)


def _from_dok(matrix: Any, dtype: DType) -> Any:
    rows, columns = zip(*matrix.keys(), strict=True) if matrix.nnz else ((), ())
    return _from_entries(list(matrix.values()), rows, columns, matrix.shape, dtype)


def _from_lil(matrix: Any, dtype: DType) -> Any:
    lengths = list(map(len, matrix.rows))
    if len(lengths) != matrix.shape[0] or lengths != list(map(len, matrix.data)):
        _corrupt("rows and data must have lists of equal length, one for each row")
    values, columns = (list(chain.from_iterable(lists)) for lists in (matrix.data, matrix.rows))
    rows = np.repeat(np.arange(len(lengths)), lengths)
    return _from_entries(values, rows, columns, matrix.shape, dtype)


def _from_dia(matrix: Any, dtype: DType) -> Any:
    data, offsets = np.asarray(matrix.data, dtype), _integers("offsets", matrix.offsets)
    if data.ndim != 2 or len(data) != len(offsets):
        _corrupt(f"data has shape {data.shape} for {len(offsets)} offsets")
    inside = (offsets > -matrix.shape[0]) & (offsets < matrix.shape[1])
    return scipy_sparse().dia_array((data[inside], offsets[inside]), shape=matrix.shape)


_READERS = {
    **dict.fromkeys(("csr", "csc", "bsr"), _from_compressed),
    "coo": _from_coo,
    "dok": _from_dok,
    "lil": _from_lil,
    "dia": _from_dia,
}
