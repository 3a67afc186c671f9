"""The files of one load, which must all belong to one version of the checkpoint."""

import io
import os
import stat
from collections.abc import Callable
from pathlib import Path

from tensact.backends.checkpoints.files import SourceFile, refusal, touched_ns
from tensact.backends.system.paths import naming_errors

_REPLACED = "it was replaced during the load, whose shards may be of two versions; load again"


class FileSet:
    """Each file stays open until `close`, so a load keeps reading one that a rename replaces."""

    def __init__(self, pause: Callable[[], None]) -> None:
        self.pause = pause
        self._streams: list[io.FileIO] = []
        self._files: dict[Path, SourceFile] = {}
        self._shards: list[SourceFile] = []

    def open(self, path: Path) -> SourceFile:
        if path not in self._files:
            with naming_errors("load", path):
                if not stat.S_ISREG(path.stat().st_mode):  # Opening a pipe could wait for ever.
                    raise refusal(path, "it is not a regular file")
                # One C call opens the file and records it, so Ctrl-C cannot come between the two.
                self._streams.extend(map(io.FileIO, [str(path)]))
            self._files[path] = SourceFile(path, self._streams[-1])
        return self._files[path]

    def require_one_version(self, shards: list[SourceFile]) -> None:
        """Raise if the index or a shard has been replaced while the shards were being opened."""
        shards = sorted(shards, key=lambda shard: shard.path)
        if shards != self._shards:  # Otherwise this is a second reading of the same files.
            self._shards = shards
            for file in self._files.values():
                if _replacement(file) is not None:
                    raise refusal(file.path, _REPLACED)

    def confirm(self) -> SourceFile | None:
        """Raise if what was read is not one version. If a file may have changed, give that file."""
        self._refuse_half_replaced_shards()
        in_doubt = [file for file in self._files.values() if not file.confirm(self.pause)]
        return in_doubt[0] if in_doubt else None

    def _refuse_half_replaced_shards(self) -> None:
        """Catch a save that replaced the first shards before the load, and others during it.

        The load has then read new early shards and old late ones. It shows in the timestamps: an
        early shard is closer to the file that replaced a late one than to the one that was read.
        """
        newest = 0
        for shard in self._shards:
            old, replacement = touched_ns(shard.as_opened), _replacement(shard)
            if replacement is None:
                newest = max(newest, old)
            elif newest - old > abs(touched_ns(replacement) - newest):
                raise refusal(shard.path, _REPLACED)

    def close(self) -> None:
        """Safe to call again after an interruption."""
        for stream in self._streams:
            stream.close()


def _replacement(file: SourceFile) -> os.stat_result | None:
    """The status of the file that now has this file's name, if that is another one."""
    try:
        status = file.path.stat()
    except OSError:
        return None
    return None if os.path.samestat(status, file.as_opened) else status
