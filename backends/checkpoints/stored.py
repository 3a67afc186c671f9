"""A tensor as a file holds it."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeAlias

from tensact.backends.checkpoints.files import SourceFile, brief, refusal
from tensact.tensors.dtypes import DType, HostArray
from tensact.tensors.errors import InvalidArgument
from tensact.tensors.spec import Shape, check_limits

# Fills an array of bytes with a tensor's next ones.
Read: TypeAlias = Callable[[HostArray], None]

# How much is inflated, reordered or written at a time.
COPIED_PIECE_BYTES = 4 << 20


@dataclass(frozen=True)
class Stored:
    name: str
    where: str  # What error messages call the tensor.
    shape: Shape
    dtype: DType  # In native order, whatever the file's is.
    file: SourceFile
    offset: int  # Of its first element, unless it is compressed.
    is_fortran: bool = False
    is_swapped: bool = False
    # Checks all its bytes, if the format has a checksum. It calls its argument between pieces.
    verify: Callable[[Callable[[], None]], None] | None = None
    # Opens the tensor for reading from its start, if it is compressed.
    inflate: Callable[[], AbstractContextManager[Read]] | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_flat(self) -> bool:
        """Whether the file holds its elements uncompressed and in row-major order."""
        return self.inflate is None and not self.is_fortran


def checked_shape(where: str, shape: Any, dtype: DType) -> Shape:
    if not isinstance(shape, list | tuple) or any(type(n) is not int or n < 0 for n in shape):
        raise refusal(where, f"its shape {brief(shape)} is not a list of sizes")
    try:
        check_limits("its shape", tuple(shape), dtype.itemsize)
    except InvalidArgument as error:
        raise refusal(where, str(error)[:400]) from None
    return tuple(shape)
