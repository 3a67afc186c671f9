"""SparseMatrix: the handle to a matrix in compressed sparse rows, which three Tensors hold."""

from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np
from numpy.typing import DTypeLike

from tensact.tensor import Tensor
from tensact.tensors import arguments, dtypes, foreign
from tensact.tensors.conversion import convert
from tensact.tensors.dtypes import DType, HostArray
from tensact.tensors.errors import InvalidArgument, ShapeMismatch, Unsupported
from tensact.tensors.host import shaped
from tensact.tensors.ops.definition import Scalar
from tensact.tensors.scipy_sparse import canonical_csr, is_scipy_sparse, scipy_dtype, scipy_sparse

if TYPE_CHECKING:
    from tensact.session import Session


def upload_sparse(session: "Session", matrix: Any, dtype: DTypeLike | None) -> "SparseMatrix":
    if isinstance(matrix, SparseMatrix):
        raise InvalidArgument(f"sparse: {matrix!r} is one already; copy it with .to(session)")
    csr = canonical_csr(matrix)
    wanted = arguments.dtype_argument("sparse", dtype, csr.data.dtype)
    dtypes.require_convertible("sparse", csr.data.dtype, wanted)
    data = session.tensor(csr.data, wanted)
    indices, indptr = (session.tensor(array).freeze() for array in (csr.indices, csr.indptr))
    return SparseMatrix(data, indices, indptr, csr.shape[1], False)


class SparseMatrix:
    """Made by `Session.sparse`. Its pattern is fixed, and its methods queue ops."""

    __slots__ = ("__weakref__", "_columns", "_data", "_indices", "_indptr", "_is_transposed")
    __array_ufunc__ = None  # The operators of arrays and Tensors then defer to ours.

    def __init__(
        self, data: Tensor, indices: Tensor, indptr: Tensor, columns: int, is_transposed: bool
    ) -> None:
        """`columns` is that of the CSR matrix in the tensors, before any transposing."""
        self._data, self._indices, self._indptr = data, indices, indptr
        self._columns, self._is_transposed = columns, is_transposed

    @property
    def shape(self) -> tuple[int, int]:
        rows = self._indptr.size - 1
        return (self._columns, rows) if self._is_transposed else (rows, self._columns)

    @property
    def ndim(self) -> int:
        return 2

    @property
    def dtype(self) -> DType:
        return self._data.dtype

    @property
    def nnz(self) -> int:
        """How many entries are stored, whether or not they are zero."""
        return self._data.size

    @property
    def session(self) -> "Session":
        return self._data.session

    @property
    def T(self) -> "SparseMatrix":  # noqa: N802
        """The transpose, over the same tensors."""
        return SparseMatrix(
            self._data, self._indices, self._indptr, self._columns, not self._is_transposed
        )

    def __repr__(self) -> str:
        return (
            f"SparseMatrix(shape={self.shape}, dtype={self.dtype}, nnz={self.nnz}, "
            f"session={self.session.name!r})"
        )

    def __reduce__(self) -> NoReturn:
        raise InvalidArgument(f"{self!r} is a handle; to copy its values use get() or to()")

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NoReturn:
        raise InvalidArgument(f"asarray: {self!r} is sparse; use its get() or its toarray()")

    def get(self, timeout: float | None = None) -> Any:
        """Wait for a snapshot: a SciPy `csr_array`, or a `csc_array` for a transpose.

        SciPy has no 16- or 8-bit floats, so those come as float32.
        """
        indices, indptr = self._indices.fetch(), self._indptr.fetch()
        data = self._data.get(timeout)  # It is queued last, so the others are ready with it.
        if (dtype := scipy_dtype(data.dtype)) != data.dtype:
            data = convert(data, dtype)
        kind = scipy_sparse().csc_array if self._is_transposed else scipy_sparse().csr_array
        return kind((data, indices.result(), indptr.result()), shape=self.shape)

    def to(self, session: "Session", dtype: DTypeLike | None = None) -> "SparseMatrix":
        """A copy on another session. Within a device, a frozen matrix is shared instead."""
        data = self._data.to(session, dtype)
        indices, indptr = self._indices.to(session), self._indptr.to(session)
        return SparseMatrix(data, indices, indptr, self._columns, self._is_transposed)

    def freeze(self) -> Self:
        """Make its values read-only for good, as its indices always are."""
        self._data.freeze()
        return self

    def astype(self, dtype: DTypeLike) -> "SparseMatrix":
        """A copy in `dtype`, which shares the indices."""
        return self._with_data(self._data.astype(dtype))

    def dot(self, x: Tensor | HostArray, /) -> Tensor:
        """`self @ x`."""
        return self @ x

    def diagonal(self, k: int = 0) -> Tensor:
        """The elements at [i, i + k], as a dense vector."""
        k = arguments.integer("diagonal", "k", k)
        return self._to_dense(-k if self._is_transposed else k)

    def toarray(self) -> Tensor:
        """The dense matrix, on the session."""
        dense = self._to_dense(None)
        return dense.T if self._is_transposed else dense

    def __matmul__(self, x: Tensor | HostArray) -> Tensor:
        return self._product(x if type(x) is Tensor else _dense(x), self._is_transposed)

    def __rmatmul__(self, x: Tensor | HostArray) -> Tensor:  # type: ignore[misc]
        x = _dense(x)
        if x.ndim not in (1, 2) or x.shape[-1] != self.shape[0]:
            raise ShapeMismatch(
                f"matmul: a sparse matrix of shape {self.shape} must follow a vector or a matrix "
                f"of {self.shape[0]} columns, not shape {x.shape}"
            )
        if x.ndim == 1:
            return self._product(x, not self._is_transposed)
        return self._product(x.T, not self._is_transposed).T

    def __mul__(self, factor: Tensor | Scalar) -> "SparseMatrix":
        return self._with_data(self._data * _number("multiply", factor))

    __rmul__ = __mul__

    def __truediv__(self, divisor: Tensor | Scalar) -> "SparseMatrix":
        return self._with_data(self._data / _number("divide", divisor))

    def __imul__(self, factor: Tensor | Scalar) -> Self:
        self._data *= _number("multiply", factor)
        return self

    def __itruediv__(self, divisor: Tensor | Scalar) -> Self:
        self._data /= _number("divide", divisor)
        return self

    def __neg__(self) -> "SparseMatrix":
        return self._with_data(-self._data)

    def _with_data(self, data: Tensor) -> "SparseMatrix":
        return SparseMatrix(data, self._indices, self._indptr, self._columns, self._is_transposed)

    def _product(self, x: Tensor | HostArray, transposed: bool) -> Tensor:
        return self._data.session.csr_matmul(
            self._data, self._indices, self._indptr, x, columns=self._columns, transposed=transposed
        )

    def _to_dense(self, diagonal: int | None) -> Tensor:
        if dtypes.NAMES[self.dtype] in dtypes.FLOAT8S:  # They cannot be added, even to zero.
            return self.astype(np.float32)._to_dense(diagonal).astype(self.dtype)
        return self.session.csr_to_dense(
            self._data, self._indices, self._indptr, columns=self._columns, diagonal=diagonal
        )


def _is_sparse(value: object) -> bool:
    return isinstance(value, SparseMatrix) or is_scipy_sparse(value)


def _dense(x: Any) -> Any:
    if _is_sparse(x):
        raise Unsupported("matmul: one operand must be dense; multiply sparse matrices in SciPy")
    return shaped("matmul", x)


def _number(what: str, value: Any) -> Any:
    if arguments.as_scalar(what, value) is None and getattr(value, "shape", None) != ():
        raise InvalidArgument(
            f"{what}: a sparse matrix is scaled by one number, not by {foreign.type_name(value)}; "
            "the matrix product is @"
        )
    return value


def parts_of(matrix: SparseMatrix) -> tuple[tuple[int, bool], tuple[Tensor, ...]]:
    """The constructor's arguments: those that are no tensors, and those that are."""
    return (matrix._columns, matrix._is_transposed), (matrix._data, matrix._indices, matrix._indptr)
