"""The process at the other end of a socket, which need not be a child of this one."""

import io
import os
import select
import signal
import socket
import struct
from contextlib import suppress

from tensact.tensors.errors import RuntimeStateError

_CREDENTIALS = struct.Struct("iII")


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
        try:
            self._handle = io.FileIO(os.pidfd_open(pid))
        except (OSError, AttributeError) as error:
            self._was_gone = isinstance(error, ProcessLookupError)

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
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._handle.fileno(), signal.SIGKILL)

    def close(self) -> None:
        if self._handle is not None:
            self._handle.close()
