"""The process at the other end of a socket, which need not be a child of this one."""

import ctypes
import errno
import io
import os
import select
import signal
import socket
import struct

from tensact.tensors.errors import RuntimeStateError

_CREDENTIALS = struct.Struct("iII")
# By number, because conda's Python is built without `os.pidfd_open`.
_PIDFD_OPEN, _PIDFD_SEND_SIGNAL = 434, 424


def _system_call(*words: int) -> int:
    return int(ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, words)))


def pid_of_peer(connection: socket.socket) -> int:
    """Refuses another user's process. Gives 0 for one in a container that this cannot see into."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, user, _ = _CREDENTIALS.unpack(credentials)
    if user != os.geteuid():
        raise RuntimeStateError(
            f"process {pid} belongs to user {user}, and not to user {os.geteuid()}"
        )
    return int(pid)


class Peer:
    """Its socket alone would not show its death, since a process that it forked may hold that.

    Where the system gives no handle to the process, the socket is all there is to go by.
    """

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._handle: io.FileIO | None = None
        self._was_gone = False
        if (descriptor := _system_call(_PIDFD_OPEN, pid, 0)) >= 0:
            self._handle = io.FileIO(descriptor)
        else:
            self._was_gone = ctypes.get_errno() == errno.ESRCH

    def has_exited(self, timeout: float = 0.0) -> bool:
        if self._handle is None:
            return self._was_gone
        exits = select.poll()
        exits.register(self._handle, select.POLLIN)
        return bool(exits.poll(1000 * max(0.0, timeout)))

    def wait_for_exit_or_hang_up(self, connection: int, events: int) -> None:
        """`events` are those of `poll` that count as hanging up, beside a complete shutdown."""
        either = select.poll()
        either.register(connection, events)
        if self._handle is not None:
            either.register(self._handle, select.POLLIN)
        if not self._was_gone:
            either.poll()

    def kill(self) -> None:
        if self._handle is not None:
            _system_call(_PIDFD_SEND_SIGNAL, self._handle.fileno(), signal.SIGKILL, 0, 0)

    def close(self) -> None:
        if self._handle is not None:
            self._handle.close()
