"""Every op's definition, one file for each family. `ops.TANH` is the definition of `tanh`."""

from typing import TYPE_CHECKING

from tensact.tensors.ops.attention import Attention
from tensact.tensors.ops.bitwise import Bitwise
from tensact.tensors.ops.convolution import Convolution
from tensact.tensors.ops.creation import Creation
from tensact.tensors.ops.definition import (
    OPS,
    VIEW_OPS,
    Kind,
    Op,
    OperationType,
    T,
    ViewOp,
)
from tensact.tensors.ops.elementwise import Elementwise
from tensact.tensors.ops.float_parts import FloatParts
from tensact.tensors.ops.gather import Gather
from tensact.tensors.ops.linalg import LinearAlgebra
from tensact.tensors.ops.linear import Linear
from tensact.tensors.ops.lookup import SLICE, Lookup
from tensact.tensors.ops.neural import Neural
from tensact.tensors.ops.pooling import Pooling
from tensact.tensors.ops.ranking import Ranking
from tensact.tensors.ops.reduction import Reduction
from tensact.tensors.ops.sparse import Sparse
from tensact.tensors.ops.structure import Structure

__all__ = ["OPS", "SLICE", "VIEW_OPS", "Kind", "Op", "OperationType", "Operations", "ViewOp"]


class Operations(
    Creation[T],
    Elementwise[T],
    Bitwise[T],
    FloatParts[T],
    Structure[T],
    Reduction[T],
    Lookup[T],
    Gather[T],
    LinearAlgebra[T],
    Neural[T],
    Linear[T],
    Attention[T],
    Convolution[T],
    Pooling[T],
    Ranking[T],
    Sparse[T],
):
    """The ops' methods, which sessions and back-end sessions share.

    Broadcasting and promotion follow NumPy 2. `out` must match the result's shape and dtype.
    """


globals().update({name.upper(): op for name, op in OPS.items()})
if TYPE_CHECKING:

    def __getattr__(name: str) -> Op: ...
