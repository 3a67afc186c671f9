"""Blob: a tensor's raw bytes, and the pieces that they are loaded in."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tensact.tensors import arguments, dtypes, indexing, ops
from tensact.tensors.conversion import as_bytes
from tensact.tensors.dtypes import DType, HostArray
from tensact.tensors.errors import InvalidArgument
from tensact.tensors.plan import Plan, plan_for
from tensact.tensors.spec import Role, Shape, check_limits, spec_of
from tensact.tensors.storage import Ref, layout_of, new_view, storage_of

# No piece is larger, in the blob's dtype or in the destination's.
PIECE_BYTES = 4 << 20


class Blob:
    """A dtype, a shape and little-endian, row-major bytes.

    `data` is any contiguous buffer. The blob owns a copy of it, or with `borrowed=True` reads it
    where it lies, as suits a mapped file.
    """

    __slots__ = ("_borrowed", "_data", "_dtype", "_shape")

    def __init__(self, dtype: DTypeLike, shape: Any, data: Any, *, borrowed: bool = False) -> None:
        self._dtype = dtypes.resolve_dtype("Blob", dtype)
        if np.dtype(dtype).byteorder == ">":
            raise InvalidArgument(f"Blob: the bytes are little-endian, but {dtype!r} is not")
        self._shape = arguments.shape_argument("Blob", shape)
        check_limits("Blob", self._shape, self._dtype.itemsize)
        self._borrowed = arguments.flag("Blob", "borrowed", borrowed)
        raw = _bytes_of("Blob", data)
        # No view of borrowed data is kept, because that would stop a mapped file from closing.
        self._data = data if borrowed or type(data) is bytes else raw.copy()

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def borrowed(self) -> bool:
        return self._borrowed

    @property
    def data(self) -> memoryview:
        """The bytes, read-only and uncopied."""
        return _bytes_of("Blob.data", self._data).data.toreadonly()

    def __repr__(self) -> str:
        return f"Blob(dtype={self._dtype}, shape={self._shape}, borrowed={self._borrowed})"

    def _elements(self, what: str) -> HostArray:
        raw = _bytes_of(what, self._data)
        needed = math.prod(self._shape) * self._dtype.itemsize
        if raw.size != needed:
            raise InvalidArgument(
                f"{what}: the blob has {raw.size} bytes, but {self._dtype}{list(self._shape)} "
                f"takes {needed}"
            )
        return raw.view(self._dtype).reshape(self._shape)


def elements_of(what: str, blob: Blob) -> HostArray:
    """The blob's bytes as an array of its dtype and shape. It is no copy, so may be unaligned."""
    return blob._elements(what)


def _bytes_of(what: str, data: Any) -> HostArray:
    try:
        if not isinstance(data, np.ndarray):
            return np.frombuffer(data, np.uint8)
        if not data.flags.c_contiguous:
            raise ValueError("it is not C-contiguous")
        return as_bytes(np.asarray(data))
    except (TypeError, ValueError, BufferError) as error:
        reason = str(error)
    raise InvalidArgument(f"{what}: cannot read the bytes of the {type(data).__name__}: {reason}")


def pieces(source: HostArray, target: DType) -> Iterator[tuple[Any, HostArray]]:
    """Compact parts that cover a blob's elements once, in order, each with its index."""
    limit = PIECE_BYTES // max(source.itemsize, target.itemsize)
    for index in indexing.blocks(source.shape, limit):
        piece = source[index]
        # A bool may be stored as any byte but 0. The ops expect 1.
        yield index, np.asarray(piece.view(np.uint8) != 0) if piece.dtype == dtypes.BOOL else piece


def assignments(source: HostArray, destination: Ref) -> Iterator[tuple[Plan, Ref, HostArray]]:
    """The ops, each with its two operands, that load a blob's elements into a tensor."""
    storage, layout = storage_of(destination), layout_of(destination)
    for index, piece in pieces(source, storage.spec.dtype):
        part = destination if index is ... else new_view(storage, indexing.sliced(layout, index))
        yield assign_plan(part, piece), part, piece


def assign_plan(destination: Ref, array: HostArray) -> Plan:
    travelling = spec_of(array.shape, array.dtype, Role.HOST)
    return plan_for(ops.ASSIGN, (), False, destination.spec, travelling)
