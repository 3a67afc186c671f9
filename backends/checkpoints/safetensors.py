"""The safetensors format: a header's length, the JSON header, then the tensors with no gaps.

The safetensors package is not used: it neither says where a tensor lies, nor gives float8 to NumPy,
nor writes one tensor at a time.
"""

import json
import math
import sys
from collections.abc import Mapping
from typing import Any

from tensact.backends.checkpoints.files import SourceFile, brief, refusal
from tensact.backends.checkpoints.stored import Stored, checked_shape
from tensact.tensors import dtypes
from tensact.tensors.errors import DTypeMismatch, InvalidArgument
from tensact.tensors.spec import Spec

MAX_JSON_BYTES = 64 << 20
METADATA = "__metadata__"
_LENGTH_BYTES = 8

_NAMES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "C64": "complex64",
}
_CODES = {name: code for code, name in _NAMES.items()}


def looks_like(head: bytes) -> bool:
    """No text has four zero bytes, and no other format that we know has a brace after them."""
    return head[4:_LENGTH_BYTES] == bytes(4) and head[_LENGTH_BYTES:].lstrip().startswith(b"{")


def parse_json(file: SourceFile, what: str, offset: int, nbytes: int) -> dict[str, Any]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                raise ValueError(f"{brief(key)} appears twice")
            found[key] = value
        return found

    if nbytes > MAX_JSON_BYTES:
        raise refusal(file.path, f"its {what} of {nbytes} bytes is over the limit of 64 MiB")
    text = file.read(offset, nbytes)
    try:
        parsed = json.loads(text, object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise refusal(file.path, f"its {what} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise refusal(file.path, f"its {what} is not a JSON object")
    return parsed


def scan(file: SourceFile) -> list[Stored]:
    """The file's tensors in the header's order, once the header is known to fit the file."""
    length = int.from_bytes(file.read(0, _LENGTH_BYTES), "little")
    start = _LENGTH_BYTES + length
    if start > file.size:
        raise _truncated(file, start)
    header = parse_json(file, "header", _LENGTH_BYTES, length)
    header.pop(METADATA, None)
    placed = [_described(file, start, name, entry) for name, entry in header.items()]
    end = 0
    for begin, stored in sorted(placed, key=lambda pair: (pair[0], pair[1].nbytes)):
        if begin != end:
            fault = "overlaps the tensor before it" if begin < end else "follows a gap"
            raise refusal(stored.where, f"it {fault}: it starts at byte {begin}, not {end}")
        end += stored.nbytes
    if start + end > file.size:
        raise _truncated(file, start + end)
    if start + end < file.size:
        raise refusal(file.path, f"{file.size - start - end} stray bytes follow its last tensor")
    return [stored for _, stored in placed]


def _truncated(file: SourceFile, needed: int) -> InvalidArgument:
    return refusal(file.path, f"it is truncated: it has {file.size} bytes, and needs {needed}")


def _described(file: SourceFile, start: int, name: str, entry: Any) -> tuple[int, Stored]:
    where = f"{file.path}, tensor {brief(name)}"
    if not isinstance(entry, dict) or not {"dtype", "shape", "data_offsets"} <= entry.keys():
        raise refusal(where, "its entry needs a dtype, a shape and data_offsets")
    code, offsets = entry["dtype"], entry["data_offsets"]
    if not isinstance(code, str) or code not in _NAMES:
        raise refusal(where, f"its dtype {brief(code)} is not one of {', '.join(_NAMES)}")
    dtype = dtypes.by_name(_NAMES[code])
    shape = checked_shape(where, entry["shape"], dtype)
    if not isinstance(offsets, list) or list(map(type, offsets)) != [int, int]:
        raise refusal(where, f"its data_offsets {brief(offsets)} are not two integers")
    (begin, end), nbytes = offsets, math.prod(shape) * dtype.itemsize
    if begin < 0 or end - begin != nbytes:
        raise refusal(
            where,
            f"{code}{list(shape)} takes {nbytes} bytes, but its data_offsets are {brief(offsets)}",
        )
    is_swapped = sys.byteorder == "big"
    return begin, Stored(name, where, shape, dtype, file, start + begin, is_swapped=is_swapped)


def pack_header(specs: Mapping[str, Spec]) -> tuple[bytes, list[str]]:
    """All that precedes the data, and the order in which the tensors must follow it."""
    # PyTorch's libraries look for this mark before they take a file as their own.
    header: dict[str, Any] = {METADATA: {"format": "pt"}}
    for name, spec in specs.items():
        if dtypes.NAMES[spec.dtype] not in _CODES:
            raise DTypeMismatch(
                f"save: {name!r} is {spec.dtype}, which safetensors lacks; convert it to "
                "complex64, or save its real and imaginary parts"
            )
        header[name] = {"dtype": _CODES[dtypes.NAMES[spec.dtype]], "shape": spec.shape}
    # With the widest first, every tensor is aligned.
    order, end = sorted(specs, key=lambda name: -specs[name].dtype.itemsize), 0
    for name in order:
        header[name]["data_offsets"] = end, (end := end + specs[name].nbytes)
    try:
        text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    except UnicodeEncodeError as error:
        raise InvalidArgument(f"save: a name is not valid Unicode: {error}") from None
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_JSON_BYTES:
        raise InvalidArgument(f"save: a header of {len(text)} bytes is over the limit of 64 MiB")
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text, order
