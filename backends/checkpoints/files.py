"""Reading a checkpoint's files, and refusing what is wrong in them."""

import contextlib
import mmap
import os
import stat
from pathlib import Path

import numpy as np

from tensact.backends.paths import naming_errors
from tensact.tensors.dtypes import HostArray
from tensact.tensors.errors import InvalidArgument

# Neighbouring tensors share a mapping of this size: its place in the file, and its pages.
_WINDOW_BYTES = 32 << 20
_NO_WINDOW: tuple[int, mmap.mmap | bytes] = (0, b"")


def refusal(where: object, cause: str) -> InvalidArgument:
    return InvalidArgument(f"load: {where}: {cause}")


def brief(value: object) -> str:
    """A value from a file, cut to a length that suits a message."""
    text = repr(value)
    return text if len(text) <= 200 else f"{text[:197]}..."


class SourceFile:
    """Stays open from the check to the read, so that both see one file even if it is replaced."""

    def __init__(self, path: Path, closing: contextlib.ExitStack) -> None:
        self.path = path
        self._window = _NO_WINDOW
        closing.callback(setattr, self, "_window", _NO_WINDOW)
        with naming_errors("load", path):
            if not stat.S_ISREG(path.stat().st_mode):  # Opening a pipe could wait for ever.
                raise refusal(path, "it is not a regular file")
            self.stream = closing.enter_context(path.open("rb"))
            self.size = os.fstat(self.stream.fileno()).st_size

    def read(self, offset: int, nbytes: int) -> bytes:
        """Up to `nbytes` bytes."""
        with naming_errors("load", self.path):
            self.stream.seek(offset)
            return self.stream.read(nbytes)

    def map(self, offset: int, nbytes: int) -> HostArray:
        """Read-only bytes, which stay mapped for as long as the array or a view of it lives."""
        if not nbytes:
            return np.empty(0, np.uint8)
        with naming_errors("load", self.path):
            # Touching a mapped page that the file no longer has would kill the process.
            if os.fstat(self.stream.fileno()).st_size != self.size:
                raise refusal(self.path, "its size changed while it was being loaded")
            start, pages = self._window
            if not start <= offset <= start + len(pages) - nbytes:
                start = offset - offset % mmap.ALLOCATIONGRANULARITY
                length = min(offset + max(nbytes, _WINDOW_BYTES), self.size) - start
                pages = mmap.mmap(
                    self.stream.fileno(), length, access=mmap.ACCESS_READ, offset=start
                )
        self._window = _NO_WINDOW if offset + nbytes == self.size else (start, pages)
        return np.frombuffer(pages, np.uint8, nbytes, offset - start)
