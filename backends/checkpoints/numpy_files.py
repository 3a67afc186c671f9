"""NumPy's .npy files, and the .npz archives of them. Nothing is ever unpickled."""

import io
import math
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from numpy.lib import format as npy

from tensact.backends.checkpoints.files import SourceFile, brief, refusal
from tensact.backends.checkpoints.stored import COPIED_PIECE_BYTES, Read, Stored, checked_shape
from tensact.tensors import dtypes
from tensact.tensors.dtypes import HostArray
from tensact.tensors.errors import DTypeMismatch, TensactError

NPY_MAGIC = b"\x93NUMPY"
ZIP_MAGICS = (b"PK\x03\x04", b"PK\x05\x06")
# NumPy refuses a header of over 10,000 bytes, but only after it has read it.
_HEAD_BYTES = 10_016
# Reads the lengths of the name and the extra field from the header before a member's data.
_LOCAL_HEADER = struct.Struct("<26xHH")


def scan_npy(file: SourceFile) -> list[Stored]:
    return [_array(file, file.path.stem, str(file.path), file.read(0, _HEAD_BYTES), file.size)]


def _array(file: SourceFile, name: str, where: str, head: bytes, size: int) -> Stored:
    """The array in `size` bytes of .npy data that start with `head`. Its offset is within those."""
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
    return Stored(name, where, shape, dtype, file, stream.tell(), is_fortran, not stored.isnative)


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

    def verify(pause: Callable[[], None]) -> None:
        """Reading to the end checks the CRC, and shows whether the stated size is true."""
        size = 0
        with _refusing_damage(file, where), archive.open(member) as stream:
            while block := stream.read(COPIED_PIECE_BYTES // 4):
                size += len(block)
                pause()
        if size != member.file_size:
            claim = member.file_size
            raise refusal(where, f"it is truncated: it has {size} bytes, and claims {claim}")

    @contextmanager
    def inflate() -> Iterator[Read]:
        def read(raw: HostArray) -> None:
            with _refusing_damage(file, where):
                raw[:] = np.frombuffer(stream.read(raw.size), np.uint8, raw.size)

        with _refusing_damage(file, where):
            stream = archive.open(member)
        with stream:
            read(np.empty(array.offset, np.uint8))
            yield read

    with _refusing_damage(file, where), archive.open(member) as stream:
        head = stream.read(_HEAD_BYTES)
    if not head.startswith(NPY_MAGIC):
        raise refusal(where, "it is not an .npy array")
    array = _array(file, member.filename.removesuffix(".npy"), where, head, member.file_size)
    if member.compress_type == zipfile.ZIP_DEFLATED:
        return replace(array, verify=verify, inflate=inflate)
    fields = _LOCAL_HEADER.unpack(file.read(member.header_offset, _LOCAL_HEADER.size))
    start = member.header_offset + _LOCAL_HEADER.size + sum(fields)
    return replace(array, verify=verify, offset=start + array.offset)
