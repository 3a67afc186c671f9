"""Writes a safetensors file, which takes the old one's place only once it is whole."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tensact.backends.checkpoints import safetensors
from tensact.backends.checkpoints.stored import COPIED_PIECE_BYTES
from tensact.backends.system.atomic_write import replacing
from tensact.backends.system.paths import naming_errors
from tensact.tensors.conversion import as_bytes
from tensact.tensors.dtypes import HostArray
from tensact.tensors.indexing import blocks
from tensact.tensors.spec import Spec


@dataclass(frozen=True)
class Draft:
    """A temporary file with its header written. Any thread may fill in any of its tensors."""

    target: Path
    temporary: str
    offsets: Mapping[str, int]

    def write(self, offset: int, array: HostArray) -> None:
        # Each write opens the file anew, so a late one cannot reach a descriptor that was reused.
        with naming_errors("save", self.target), open(self.temporary, "r+b") as stream:
            stream.seek(offset)
            is_big_endian = array.dtype.str.startswith(">")
            for key in blocks(array.shape, COPIED_PIECE_BYTES // array.itemsize):
                compact = np.ascontiguousarray(array[key])
                stream.write(as_bytes(compact.byteswap() if is_big_endian else compact).data)


@contextmanager
def drafting(path: Path, specs: Mapping[str, Spec], pause: Callable[[], None]) -> Iterator[Draft]:
    """`pause` runs just before the new file replaces the old one, and may raise to prevent that."""
    header, order = safetensors.pack_header(specs)
    starts = itertools.accumulate((specs[name].nbytes for name in order), initial=len(header))
    # A link is replaced, not followed: it often leads to a cached file that other models share.
    with naming_errors("save", path), replacing("save", path, pause, follow_link=False) as stream:
        stream.write(header)
        stream.flush()
        yield Draft(path, stream.name, dict(zip(order, starts, strict=False)))
