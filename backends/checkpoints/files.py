"""Reading one file of a checkpoint, and noticing if it changes meanwhile.

The file is read and never mapped, because touching a page that has been truncated away is fatal.
"""

import io
import os
import threading
import time
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from tensact.backends.checkpoints import writers
from tensact.backends.system.paths import naming_errors
from tensact.tensors.dtypes import HostArray
from tensact.tensors.errors import InvalidArgument

# How long a load waits for a writer, and for how long after its last write a writer counts as busy.
_WRITER_PATIENCE_SECONDS = 1.0
_WRITER_ACTIVE_SECONDS = 60.0
# One call of write() sets the timestamps as it begins, and may go on for this long.
_LONGEST_WRITE_SECONDS = 5.0
# Two writes this close together may get one timestamp. FAT counts in steps of two seconds.
_TICK_SECONDS = 0.02
_COARSE_TICK_SECONDS = 2.02
_CHECKED_BYTES_A_SECOND = 1e9
_POLL_SECONDS = 0.005


def refusal(where: object, cause: str) -> InvalidArgument:
    return InvalidArgument(f"load: {where}: {cause}")


def brief(value: object) -> str:
    """A value from a file, cut to a length that suits a message."""
    text = repr(value)
    return text if len(text) <= 200 else f"{text[:197]}..."


def touched_ns(status: os.stat_result) -> int:
    """When the file last changed in any way. No program can set this back, except on Windows."""
    return status.st_mtime_ns if os.name == "nt" else status.st_ctime_ns


class SourceFile:
    """`watch` comes before the first read, and `confirm` after the last."""

    def __init__(self, path: Path, stream: io.FileIO) -> None:
        self.path, self.stream = path, stream
        self.as_opened = self._watched = self._status()
        self._seeking = threading.Lock()
        # Each read's offset, length and CRC, kept only where timestamps could miss a write.
        self._checksums: list[tuple[int, int, int]] | None = None

    @property
    def size(self) -> int:
        return self._watched.st_size

    def watch(self, pause: Callable[[], None]) -> None:
        """Make the file's present contents the version to load. `pause` is called while waiting."""
        has_writer = self._await_writer(pause)
        self._watched = self._status()
        touched = touched_ns(self._watched)
        # For this long after that change, a further write might not show in the timestamps.
        blind_for = _TICK_SECONDS if touched % 10**9 else _COARSE_TICK_SECONDS
        if has_writer is None:
            blind_for = _LONGEST_WRITE_SECONDS
        # For a large file, waiting until the timestamps can be trusted beats reading it twice.
        while 0 < blind_for - _age(touched) < self.size / _CHECKED_BYTES_A_SECOND:
            pause()
            time.sleep(_POLL_SECONDS)
        is_blind = _age(touched) < blind_for
        # The tick that has just passed may have hidden the start of a write.
        self._checksums = [] if is_blind or has_writer or self._await_writer(pause) else None

    def confirm(self, pause: Callable[[], None]) -> bool:
        """Raise if the file was written to. Give False if it may have been, and must be read again.

        The timestamps cannot tell a rename or a chmod from a rewrite that restores the mtime.
        """
        if self._checksums is not None:
            self._await_writer(pause)
            for offset, nbytes, checksum in self._checksums:
                pause()
                again = np.empty(nbytes, np.uint8)
                self._fill(offset, again)
                if zlib.crc32(again.data) != checksum:
                    raise self.changed()
        return touched_ns(self.require_unwritten()) == touched_ns(self._watched)

    def require_unwritten(self) -> os.stat_result:
        status = self._status()
        if (status.st_size, status.st_mtime_ns) != (self.size, self._watched.st_mtime_ns):
            raise self.changed()
        return status

    def changed(self) -> InvalidArgument:
        return refusal(
            self.path, "it changed while it was being loaded; load it again once it is written"
        )

    def read(self, offset: int, nbytes: int) -> bytes:
        """Up to `nbytes` bytes."""
        data = np.empty(max(0, min(nbytes, self.size - offset)), np.uint8)
        self.read_into(offset, data)
        self.require_unwritten()  # Otherwise a half-rewritten header would be reported as damaged.
        return data.tobytes()

    def read_into(self, offset: int, buffer: HostArray) -> None:
        """Fill a compact array of bytes. Several threads may do so at once."""
        self._fill(offset, buffer)
        if self._checksums is not None:
            self._checksums.append((offset, buffer.size, zlib.crc32(buffer.data)))

    def _fill(self, offset: int, buffer: HostArray) -> None:
        rest = buffer.data
        try:
            while rest:
                count = self._read_some(offset, rest)
                if not count:
                    raise self.changed()
                offset, rest = offset + count, rest[count:]
        except OSError:
            with naming_errors("load", self.path):  # Too slow to enter for every piece.
                raise

    def _read_some(self, offset: int, buffer: memoryview) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self.stream.fileno(), [buffer], offset)
        with self._seeking:
            self.stream.seek(offset)
            return self.stream.readinto(buffer)

    def _status(self) -> os.stat_result:
        with naming_errors("load", self.path):
            return os.fstat(self.stream.fileno())

    def _await_writer(self, pause: Callable[[], None]) -> bool | None:
        """Refuse a file that is being written. Otherwise give `has_writer`'s last answer."""
        deadline = time.monotonic() + _WRITER_PATIENCE_SECONDS
        while has_writer := writers.has_writer(self.stream.fileno()):
            status = self._status()
            written = min(status.st_mtime_ns, touched_ns(status))  # An mtime may lie in the future.
            if _age(written) > _WRITER_ACTIVE_SECONDS or writers.is_held_idle(status):
                break
            if time.monotonic() > deadline:
                raise refusal(
                    self.path, "it is still being written; load it once its writer has closed it"
                )
            pause()
            time.sleep(_POLL_SECONDS)
        return has_writer


def _age(timestamp_ns: int) -> float:
    return (time.time_ns() - timestamp_ns) / 1e9
