"""One method an op. Sessions and back-end sessions share these spellings."""

from tensact.tensors.operations.base import Scalar, ShapeLike, T, Value
from tensact.tensors.operations.contraction import Contraction
from tensact.tensors.operations.creation import Creation
from tensact.tensors.operations.elementwise import Elementwise
from tensact.tensors.operations.lookup import Lookup
from tensact.tensors.operations.neural import Neural
from tensact.tensors.operations.reduction import Reduction
from tensact.tensors.operations.structure import Structure

__all__ = ["Operations", "Scalar", "ShapeLike", "Value"]


class Operations(
    Creation[T], Elementwise[T], Structure[T], Reduction[T], Lookup[T], Contraction[T], Neural[T]
):
    """Broadcasting and promotion follow NumPy 2. `out` must match the result's shape and dtype."""
