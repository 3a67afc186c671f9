"""A tensor as a file holds it, and how its elements get into memory."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tensact.backends.checkpoints.files import SourceFile, brief, refusal
from tensact.backends.cpu.conversion import convert_into
from tensact.backends.threads import ThreadPolicy
from tensact.tensors import dtypes
from tensact.tensors.dtypes import DType, HostArray
from tensact.tensors.errors import InvalidArgument
from tensact.tensors.indexing import blocks
from tensact.tensors.spec import Shape, check_limits

# Gives the next so many bytes of a tensor.
Read: TypeAlias = Callable[[int], HostArray]

# Between pieces, progress is reported and Ctrl-C is heard. A copied piece is private memory.
MAPPED_PIECE_BYTES = 64 << 20
COPIED_PIECE_BYTES = 4 << 20


@dataclass(frozen=True)
class Stored:
    name: str
    where: str  # How errors refer to it.
    shape: Shape
    dtype: DType  # In native order, whatever the file's is.
    open: Callable[[], AbstractContextManager[Read]]
    is_mapped: bool = True
    is_fortran: bool = False
    is_swapped: bool = False
    # The part of the check that has to read all of its bytes.
    verify: Callable[[Callable[[], None]], None] | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read_into(
        self, destination: HostArray, threads: ThreadPolicy, advance: Callable[[int], None]
    ) -> None:
        """Convert it into `destination`, and tell `advance` the file's bytes of each piece."""
        target = destination.T if self.is_fortran else destination
        # Any byte but 0 is True, and only 1 may stand for that in memory.
        dtype = dtypes.UINT8 if self.dtype == dtypes.BOOL else self.dtype
        in_place = self.is_mapped and not self.is_swapped
        limit = (MAPPED_PIECE_BYTES if in_place else COPIED_PIECE_BYTES) // dtype.itemsize
        with self.open() as read:
            for key in blocks(target.shape, limit):
                piece = target[key]
                source = read(piece.size * dtype.itemsize).view(dtype).reshape(piece.shape)
                convert_into(source.byteswap() if self.is_swapped else source, piece, threads)
                advance(source.nbytes)

    def whole(self, threads: ThreadPolicy) -> HostArray:
        """All of it, compact: the mapping itself where that will do, or else a copy."""
        if self.is_mapped and not (self.is_fortran or self.is_swapped):
            with self.open() as read:
                return read(self.nbytes).view(self.dtype).reshape(self.shape)
        copy = np.empty(self.shape, self.dtype)
        self.read_into(copy, threads, lambda _: None)
        return copy


@contextmanager
def mapped(file: SourceFile, offset: int) -> Iterator[Read]:
    def read(nbytes: int) -> HostArray:
        nonlocal offset
        offset += nbytes
        return file.map(offset - nbytes, nbytes)

    yield read


def checked_shape(where: str, shape: Any, dtype: DType) -> Shape:
    if not isinstance(shape, list | tuple) or any(type(n) is not int or n < 0 for n in shape):
        raise refusal(where, f"its shape {brief(shape)} is not a list of sizes")
    try:
        check_limits("its shape", tuple(shape), dtype.itemsize)
    except InvalidArgument as error:
        raise refusal(where, str(error)[:400]) from None
    return tuple(shape)
