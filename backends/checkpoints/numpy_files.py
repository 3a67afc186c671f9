"""NumPy's .npy files, and the .npz archives of them. Nothing is ever unpickled."""

import io
import math
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.lib import format as npy

from tensact.backends.checkpoints.files import SourceFile, brief, refusal
from tensact.backends.checkpoints.stored import COPIED_PIECE_BYTES, Read, Stored, checked_shape
from tensact.tensors import dtypes
from tensact.tensors.dtypes import DType, HostArray
from tensact.tensors.errors import DTypeMismatch, TensactError
from tensact.tensors.spec import Shape

NPY_MAGIC = b"\x93NUMPY"
ZIP_MAGICS = (b"PK\x03\x04", b"PK\x05\x06")
# NumPy refuses a header of over 10,000 bytes, but only after it has read it.
_HEAD_BYTES = 10_016
# Where a member's own header gives the lengths of its two variable fields.
_LOCAL_HEADER = struct.Struct("<26xHH")


class _Header(NamedTuple):
    length: int
    shape: Shape
    dtype: DType
    is_fortran: bool
    is_swapped: bool


def scan_npy(file: SourceFile) -> list[Stored]:
    where = str(file.path)
    length, shape, dtype, is_fortran, is_swapped = _header(
        where, file.read(0, _HEAD_BYTES), file.size
    )
    return [Stored(file.path.stem, where, shape, dtype, file, length, is_fortran, is_swapped)]


def _header(where: str, head: bytes, size: int) -> _Header:
    """Parses the start of an .npy file of `size` bytes, and checks it against that size."""
    stream = io.BytesIO(head)
    try:
        major, minor = npy.read_magic(stream)
        if major not in (1, 2, 3):
            raise ValueError(f"version {major}.{minor} is unknown")
        # Version 3 differs from 2 only in the names of fields, which are refused anyway.
        parse = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        shape, is_fortran, stored = parse(stream)
    except Exception as error:  # NumPy passes on whatever Python's own parser raises.
        raise refusal(where, f"its .npy header is truncated or damaged: {brief(error)}") from None
    if stored.hasobject:
        raise refusal(where, "it holds a pickled array of Python objects, which is never loaded")
    if stored.kind == "V" and not stored.names:
        raise refusal(
            where, f"its dtype {stored} is untyped, as NumPy saves bfloat16 and float8; use ta.save"
        )
    try:
        dtype = dtypes.resolve_dtype("its dtype", stored)
    except DTypeMismatch as error:
        raise refusal(where, str(error)) from None
    shape = checked_shape(where, shape, dtype)
    needed = stream.tell() + math.prod(shape) * dtype.itemsize
    if needed > size:
        raise refusal(
            where, f"it is truncated: it has {size} bytes, and {dtype}{list(shape)} needs {needed}"
        )
    if needed < size:
        raise refusal(where, f"{size - needed} stray bytes follow its array")
    return _Header(stream.tell(), shape, dtype, is_fortran, not stored.isnative)


@contextmanager
def _refusing_damage(file: SourceFile, where: object) -> Iterator[None]:
    try:
        yield
    except TensactError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError) as error:
        file.require_unwritten()
        raise refusal(where, f"the archive is truncated or damaged: {brief(error)}") from None


def scan_npz(file: SourceFile) -> list[Stored]:
    with _refusing_damage(file, file.path):
        archive = zipfile.ZipFile(file.stream)
    members = [
        member
        for member in archive.infolist()
        if not member.filename.endswith("/") and not member.filename.startswith("__MACOSX/")
    ]
    if any(member.filename.endswith(".pkl") for member in members):
        raise refusal(file.path, "it is a pickled PyTorch file; convert it to safetensors")
    if sum(member.compress_size for member in members) > file.size:
        raise refusal(file.path, f"its members claim more than its {file.size} bytes")
    found: dict[str, Stored] = {}
    for member in members:
        stored = _member(file, archive, member)
        if found.setdefault(stored.name, stored) is not stored:
            raise refusal(file.path, f"{brief(stored.name)} appears twice")
    return list(found.values())


def _member(file: SourceFile, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Stored:
    where = f"{file.path}, member {brief(member.filename)}"
    # Python inflates the other methods without a bound, and NumPy writes none of them.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise refusal(where, f"it is compressed by method {member.compress_type}, not by deflate")
    with _refusing_damage(file, where), archive.open(member) as stream:
        head = stream.read(_HEAD_BYTES)
    if not head.startswith(NPY_MAGIC):
        raise refusal(where, "it is not an .npy array")
    length, shape, dtype, is_fortran, is_swapped = _header(where, head, member.file_size)
    name = member.filename.removesuffix(".npy")
    verify = partial(_verify, file, where, archive, member)
    stored = Stored(name, where, shape, dtype, file, 0, is_fortran, is_swapped, verify)
    if member.compress_type == zipfile.ZIP_DEFLATED:
        return replace(stored, inflate=partial(_inflated, file, where, archive, member, length))
    fields = _LOCAL_HEADER.unpack(file.read(member.header_offset, _LOCAL_HEADER.size))
    start = member.header_offset + _LOCAL_HEADER.size + sum(fields) + length
    return replace(stored, offset=start)


def _verify(
    file: SourceFile,
    where: str,
    archive: zipfile.ZipFile,
    member: zipfile.ZipInfo,
    pause: Callable[[], None],
) -> None:
    """Reading to the end checks the CRC. Only that shows whether the stated size is true."""
    size = 0
    with _refusing_damage(file, where), archive.open(member) as stream:
        while block := stream.read(COPIED_PIECE_BYTES // 4):
            size += len(block)
            pause()
    if size != member.file_size:
        raise refusal(where, f"it is truncated: it has {size} bytes, and claims {member.file_size}")


@contextmanager
def _inflated(
    file: SourceFile, where: str, archive: zipfile.ZipFile, member: zipfile.ZipInfo, skipped: int
) -> Iterator[Read]:
    def read(nbytes: int) -> HostArray:
        with _refusing_damage(file, where):
            return np.frombuffer(stream.read(nbytes), np.uint8, nbytes)

    with _refusing_damage(file, where):
        stream = archive.open(member)
    with stream:
        read(skipped)
        yield read
