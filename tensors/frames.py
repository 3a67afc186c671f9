"""The frame codec. docs/frames.md gives the format. Nothing here does I/O."""

import math
import reprlib
import struct
import sys
import zlib
from typing import Any, TypeAlias

import msgpack
import numpy as np

from tensact.tensors import dtypes
from tensact.tensors.conversion import as_bytes
from tensact.tensors.dtypes import HostArray
from tensact.tensors.errors import FrameError
from tensact.tensors.host import host_array
from tensact.tensors.spec import MAX_RANK, Spec, spec_of

Bytes: TypeAlias = bytes | bytearray | memoryview

MAGIC = b"TNSF"
VERSION = 1
ALIGNMENT = 64
MAX_HEADER_BYTES = 4096
MAX_PAYLOAD_BYTES = 1 << 40

# Magic, version, flags, header length, CRC-32 of all that follows.
_PREFIX = struct.Struct("<4sHHII")
_HAS_CHECKSUM = 1


def pack_header(spec: Spec) -> bytes:
    fields = {"dtype": dtypes.NAMES[spec.dtype], "shape": spec.shape, "nbytes": spec.nbytes}
    header: bytes = msgpack.packb(fields)
    return header


def unpack_header(header: Bytes, max_payload_bytes: int = MAX_PAYLOAD_BYTES) -> Spec:
    try:
        fields = msgpack.unpackb(
            header, max_array_len=MAX_RANK, max_map_len=16, max_bin_len=0, max_ext_len=0
        )
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise FrameError(
            f"frame: the header is not valid msgpack within limits: {error!r}"
        ) from None
    if not isinstance(fields, dict) or fields.keys() != {"dtype", "shape", "nbytes"}:
        raise FrameError("frame: the header must be a map of dtype, shape and nbytes")
    name, shape, nbytes = fields["dtype"], fields["shape"], fields["nbytes"]
    if not isinstance(name, str) or name not in dtypes.ALL_NAMES:
        raise FrameError(f"frame: unknown dtype {reprlib.repr(name)}")
    if not isinstance(shape, list) or not all(type(n) is int and n >= 0 for n in shape):
        raise FrameError(f"frame: {reprlib.repr(shape)} is not a shape")
    dtype = dtypes.by_name(name)
    expected = math.prod(shape) * dtype.itemsize
    if expected > max_payload_bytes:
        raise FrameError(
            f"frame: a payload of {expected} bytes is over the limit of {max_payload_bytes}"
        )
    if type(nbytes) is not int or nbytes != expected:
        raise FrameError(f"frame: {name}{shape} takes {expected} bytes, not {reprlib.repr(nbytes)}")
    try:
        return spec_of(tuple(shape), dtype)
    except ValueError as error:
        raise FrameError(f"frame: {error}") from None


def encode_frame(array: Any) -> bytes:
    """An array as one self-describing, checksummed frame."""
    source = host_array("encode_frame", array)
    spec = spec_of(source.shape, source.dtype)
    if spec.nbytes > MAX_PAYLOAD_BYTES:
        raise FrameError(
            f"encode_frame: {spec.nbytes} bytes are over the limit of {MAX_PAYLOAD_BYTES}"
        )
    if source.dtype == dtypes.BOOL:
        source = source.view(np.uint8) != 0
    payload = as_bytes(_little_endian(np.asarray(source, order="C"))).data
    header = pack_header(spec)
    padded = header.ljust(_payload_start(len(header)) - _PREFIX.size, b"\0")
    checksum = zlib.crc32(payload, zlib.crc32(padded))
    prefix = _PREFIX.pack(MAGIC, VERSION, _HAS_CHECKSUM, len(header), checksum)
    return b"".join((prefix, padded, payload))


def decode_frame(data: Bytes) -> HostArray:
    """The array in exactly one frame, as a private, writable copy."""
    try:
        frame = memoryview(data).cast("B")
    except (TypeError, ValueError, BufferError):
        raise FrameError(f"frame: expected contiguous bytes, not {type(data).__name__}") from None
    with frame:  # An error's traceback must not keep the caller's bytearray from growing.
        return _read_frame(frame)


def _read_frame(frame: memoryview) -> HostArray:
    header_length, checksum = _read_prefix(frame)
    header_end, payload_start = _PREFIX.size + header_length, _payload_start(header_length)
    _require_header(frame, payload_start)
    if any(frame[header_end:payload_start]):
        raise FrameError("frame: the padding after the header is not zero")
    spec = unpack_header(bytes(frame[_PREFIX.size : header_end]))
    if len(frame) != (length := payload_start + spec.nbytes):
        fault = "truncated" if len(frame) < length else "followed by other data"
        raise FrameError(f"frame: {fault}: expected {length} bytes, got {len(frame)}")
    if checksum is not None and zlib.crc32(frame[_PREFIX.size :]) != checksum:
        raise FrameError("frame: the checksum does not match, so the data is corrupt")
    array = np.empty(spec.shape, spec.dtype)
    np.copyto(as_bytes(array), np.frombuffer(frame[payload_start:], np.uint8))
    if array.dtype == dtypes.BOOL and as_bytes(array).max(initial=0) > 1:
        raise FrameError("frame: a bool payload holds a byte other than 0 or 1")
    return _little_endian(array)


def _payload_start(header_length: int) -> int:
    return -(-(_PREFIX.size + header_length) // ALIGNMENT) * ALIGNMENT


def _read_prefix(frame: memoryview) -> tuple[int, int | None]:
    """The header's length, and the checksum if the frame has one."""
    start = bytes(frame[: len(MAGIC)])
    if not MAGIC.startswith(start):
        raise FrameError(f"frame: starts with {start!r}, not the magic number {MAGIC!r}")
    _require_header(frame, _PREFIX.size)
    _, version, flags, header_length, checksum = _PREFIX.unpack_from(frame)
    if version != VERSION:
        raise FrameError(f"frame: format version {version} is unknown; this reads {VERSION}")
    if flags & ~_HAS_CHECKSUM or (checksum and not flags):
        raise FrameError(f"frame: flags {flags:#06x} are unknown or disown the checksum")
    if header_length > MAX_HEADER_BYTES:
        raise FrameError(
            f"frame: a header of {header_length} bytes is over the limit of {MAX_HEADER_BYTES}"
        )
    return header_length, checksum if flags else None


def _require_header(frame: memoryview, length: int) -> None:
    if len(frame) < length:
        raise FrameError(f"frame: truncated within its header, after {len(frame)} bytes")


def _little_endian(array: HostArray) -> HostArray:
    return array if sys.byteorder == "little" else array.byteswap()
