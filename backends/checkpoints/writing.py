"""Writes a safetensors file, which takes the old one's place only once it is whole."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tensact.backends.checkpoints import safetensors
from tensact.backends.checkpoints.stored import COPIED_PIECE_BYTES
from tensact.backends.paths import naming_errors
from tensact.backends.replacing import replacing
from tensact.tensors.conversion import as_bytes
from tensact.tensors.dtypes import HostArray
from tensact.tensors.indexing import blocks
from tensact.tensors.spec import Spec


def write(
    path: Path,
    specs: Mapping[str, Spec],
    values: Callable[[str], HostArray],
    pause: Callable[[], None],
) -> None:
    """Asks `values` for one tensor at a time. `pause` runs between writes, and may raise."""
    header, order = safetensors.pack_header(specs)
    with naming_errors("save", path), replacing("save", path, pause) as stream:
        stream.write(header)
        for name in order:
            _write_array(stream, values(name), pause)


def _write_array(stream: BinaryIO, array: HostArray, pause: Callable[[], None]) -> None:
    for key in blocks(array.shape, COPIED_PIECE_BYTES // array.itemsize):
        compact = np.ascontiguousarray(array[key])
        is_big = array.dtype.str.startswith(">")
        stream.write(as_bytes(compact.byteswap() if is_big else compact).data)
        pause()
