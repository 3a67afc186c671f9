"""Linear algebra beyond the products."""

from typing import Self

from tensact.tensors.ops.contraction import Contraction
from tensact.tensors.ops.definition import T


class LinearAlgebra(Contraction[T]):
    @property
    def linalg(self) -> Self:
        """The session itself, so that `s.linalg.matmul` reads as it does in NumPy."""
        return self
