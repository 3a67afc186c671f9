"""Linear algebra beyond the products: factorizations of a matrix, or of a stack of them."""

from typing import Any, Generic, Literal, NamedTuple

from tensact.tensors import dtypes
from tensact.tensors.dtypes import KINDS
from tensact.tensors.errors import InvalidArgument, ShapeMismatch
from tensact.tensors.ops.checks import Outcome, Specs, require_arithmetic
from tensact.tensors.ops.contraction import Contraction
from tensact.tensors.ops.definition import OPS, Op, OperationType, T


class QRResult(NamedTuple, Generic[T]):
    Q: T
    R: T


def _qr(op: str, specs: Specs, mode: str) -> list[Outcome]:
    (x,) = specs
    if len(x.shape) < 2:
        raise ShapeMismatch(f"{op}: shape {x.shape} must have rank 2 or more")
    if mode not in ("reduced", "complete"):
        raise InvalidArgument(f"{op}: mode is 'reduced' or 'complete', not {mode!r}")
    require_arithmetic(op, x.dtype)
    dtype = x.dtype if KINDS[x.dtype] in "fc" else dtypes.FLOAT64
    *batch, rows, columns = x.shape
    inner = rows if mode == "complete" else min(rows, columns)
    return [Outcome((*batch, rows, inner), dtype), Outcome((*batch, inner, columns), dtype)]


def _numpy_qr(s: Any, a: Any, mode: str = "reduced") -> Any:
    return s.qr(a).R if mode == "r" else s.qr(a, mode=mode)


class _Itself:
    """Unlike a property, it lets a user's back end keep an attribute of the same name."""

    def __get__(self, session: T, owner: type) -> T:
        return session


class LinearAlgebra(Contraction[T]):
    linalg = _Itself()
    """The session itself, so that `s.linalg.qr(x)` reads as it does in NumPy."""

    @Op(
        _qr,
        attributes=("mode",),
        library="linalg.qr",
        numpy={"linalg.qr": _numpy_qr},
        category=OperationType.MATRIX_OP,
    )
    def qr(self, x: T, /, *, mode: Literal["reduced", "complete"] = "reduced") -> QRResult[T]:
        """Q with orthonormal columns and an upper triangular R, whose product is x.

        Q is square if `mode` is "complete". Integers give float64.
        """
        return QRResult(*self._apply_several(OPS["qr"], (x,), (str(mode),)))
