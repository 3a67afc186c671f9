"""The folder in which one user's named devices are found.

Each has a socket, a log and a lock file there. Its worker holds a POSIX lock on that file for life,
which no forked child inherits. Each attached app holds a shared `flock` on it, which is a separate
lock, and which shows whether a worker that does not answer still has users.
"""

import fcntl
import io
import os
import socket
import stat
import struct
import tempfile
from contextlib import suppress
from functools import partial
from typing import Self

from tensact.tensors.errors import RuntimeStateError

VARIABLE = "TENSACT_RUNTIME_DIR"
_WHOLE_FILE = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)


def folder_path() -> str:
    if chosen := os.environ.get(VARIABLE):
        return os.path.abspath(chosen)
    runtime = os.environ.get("XDG_RUNTIME_DIR", "")
    with suppress(OSError):  # After `su`, it may be another user's.
        if os.path.isabs(runtime) and os.stat(runtime).st_uid == os.geteuid():
            return os.path.join(runtime, "tensact")
    return os.path.join(tempfile.gettempdir(), f"tensact-{os.geteuid()}")


class Folder:
    """All goes through its descriptor, so the folder that was checked is the one that is used."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    @classmethod
    def at(cls, path: str) -> Self:
        """Make it if need be, and refuse one that another user could enter."""
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with suppress(FileExistsError):
                os.mkdir(path, 0o700)
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        except OSError as error:
            is_link = os.path.islink(path)
            fault = "is a symbolic link" if is_link else f"cannot be opened ({error.strerror})"
        else:
            found = os.fstat(descriptor)
            if found.st_uid != os.geteuid():
                fault = f"belongs to user {found.st_uid}, and not to user {os.geteuid()}"
            elif (mode := stat.S_IMODE(found.st_mode)) & 0o077:
                fault = f"has mode {mode:o}, so other users can use it; it needs mode 700"
            else:
                return cls(descriptor)
            os.close(descriptor)
        raise RuntimeStateError(
            f"the folder for named devices, {path}, {fault}. Mend it, or set {VARIABLE} to another"
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.descriptor)

    def names(self) -> list[str]:
        files = map(os.path.splitext, os.listdir(self.descriptor))
        return sorted({name for name, kind in files if kind in (".sock", ".lock")})

    def _open(self, file: str, mode: str) -> io.FileIO:
        return io.FileIO(file, mode, opener=partial(os.open, mode=0o600, dir_fd=self.descriptor))

    def open_lock(self, name: str) -> io.FileIO:
        return self._open(f"{name}.lock", "a+")

    def open_log(self, name: str) -> io.FileIO:
        return self._open(f"{name}.log", "a+")

    def _address(self, name: str) -> str:
        """A socket's address has at most 107 bytes, which the folder's own path may exceed."""
        return f"/proc/self/fd/{self.descriptor}/{name}.sock"

    def connect(self, name: str) -> socket.socket | None:
        """None if nobody is listening."""
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.setblocking(False)
            connection.connect(self._address(name))
        except BaseException as error:
            connection.close()
            if isinstance(error, FileNotFoundError | ConnectionRefusedError | BlockingIOError):
                return None
            raise
        return connection

    def listen(self, name: str) -> socket.socket:
        """For the holder of the lock."""
        self._unlink(f"{name}.sock")
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(self._address(name))
        listener.listen(socket.SOMAXCONN)
        return listener

    def remove(self, name: str, keeps_output: bool) -> None:
        """For the holder of the lock. That goes last, because a new worker can then start."""
        self._unlink(f"{name}.sock")
        with suppress(FileNotFoundError):
            if not keeps_output or not os.stat(f"{name}.log", dir_fd=self.descriptor).st_size:
                self._unlink(f"{name}.log")
        self._unlink(f"{name}.lock")

    def remove_if_stale(self, name: str) -> bool:
        """Clear up after a worker that has died, but keep what it printed. False if one lives."""
        with self.open_lock(name) as lock:
            try:  # Unlike the worker's kind of lock, this outlasts another thread's `close`.
                fcntl.fcntl(lock, fcntl.F_OFD_SETLK, _WHOLE_FILE)
            except (BlockingIOError, PermissionError):
                return False
            if os.fstat(lock.fileno()).st_nlink:
                self.remove(name, keeps_output=True)
            return True

    def _unlink(self, file: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(file, dir_fd=self.descriptor)


def has_worker(lock: io.FileIO) -> bool:
    holder = fcntl.fcntl(lock, fcntl.F_OFD_GETLK, _WHOLE_FILE)
    return bool(struct.unpack_from("h", holder)[0] != fcntl.F_UNLCK)


def try_flock(lock: io.FileIO, kind: int) -> bool:
    try:
        fcntl.flock(lock, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
