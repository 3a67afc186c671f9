"""Writes a file that takes the old one's place only once it is whole."""

import contextlib
import errno
import itertools
import os
import stat
import threading
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

from tensact.backends.system.interrupts import uninterrupted
from tensact.tensors.errors import InvalidArgument


class _Rehearsed(Exception):
    pass


class _Commits:
    """Orders the writes to one path that overlap: the one that began last stands."""

    def __init__(self) -> None:
        self.numbers = itertools.count()
        self._newest = -1
        self._lock = threading.Lock()

    def commit(self, number: int, draft: Path, target: Path) -> None:
        with self._lock:
            if number < self._newest:
                draft.unlink()
                return
            draft.replace(target)
            self._newest = number
        _sync_folder(target.parent)


_commits: weakref.WeakValueDictionary[Path, _Commits] = weakref.WeakValueDictionary()


def require_replaceable(what: str, path: Path) -> None:
    """Raise the error that `replacing` would raise on entry, if any, and change nothing."""
    with contextlib.suppress(_Rehearsed), replacing(what, path):
        raise _Rehearsed


@contextlib.contextmanager
def replacing(
    what: str, path: Path, pause: Callable[[], None] = lambda: None, *, follow_link: bool = True
) -> Iterator[BinaryIO]:
    """A stream to a draft, which replaces `path` if the block ends without an error.

    Without `follow_link`, the file takes the place of a symbolic link at `path`.
    """
    is_link = not follow_link and _is_ordinary_link(path)
    target = path.parent.resolve() / path.name if is_link else Path(os.path.realpath(path))
    try:
        old = target.stat()
    except OSError as error:
        if not (is_link or isinstance(error, FileNotFoundError)):
            raise
        old = None
    if old is not None and not stat.S_ISREG(old.st_mode):
        raise InvalidArgument(f"{what}: {path} is not a regular file")
    if old is not None and not is_link and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, "it is read-only")  # A rename would not mind.
    # The draft never has wider permissions than the file that it replaces.
    mode = 0o666 if old is None else stat.S_IMODE(old.st_mode)
    if is_link:  # A file that replaces a link belongs to its writer, who may overwrite it.
        mode = mode & 0o777 | stat.S_IWUSR
    draft = target.with_name(f".{target.name[:48]}.{os.urandom(8).hex()}.tmp")
    commits = _commits.setdefault(target, _Commits())
    number = next(commits.numbers)
    try:
        with open(draft, "xb", opener=partial(os.open, mode=mode)) as stream:
            yield stream
            stream.flush()
            if old is not None:
                _inherit(draft, mode, -1 if is_link else old.st_uid, old.st_gid)
            os.fsync(stream.fileno())
        pause()
        uninterrupted(commits.commit, number, draft, target)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def _is_ordinary_link(path: Path) -> bool:
    """The system's names for open files, such as /dev/stdout, are links too, and must stay."""
    if not os.path.islink(path):
        return False
    folder = path.parent.resolve()
    return folder != Path("/dev") and not folder.is_relative_to("/proc")


def _inherit(draft: Path, mode: int, owner: int, group: int) -> None:
    """Only root may give a file away, and some file systems have neither owners nor modes."""
    with contextlib.suppress(OSError, AttributeError):
        os.chown(draft, -1, group)
        os.chown(draft, owner, -1)
    with contextlib.suppress(OSError):
        draft.chmod(mode)


def _sync_folder(folder: Path) -> None:
    """Makes the rename durable where the system can. The write has succeeded either way."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
