"""An app's end of a link to a worker that other apps may be using."""

import fcntl
import io
import socket
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

from tensact.actors.core.scheduling import Deadline
from tensact.actors.remote.channel import Channel
from tensact.actors.remote.link import Attachment, OnLost, OnPacket
from tensact.actors.remote.process_link import SocketLink
from tensact.actors.remote.segments import SegmentPool
from tensact.actors.sharing.folder import Folder, try_flock
from tensact.actors.sharing.greeting import FAREWELL, STOPS
from tensact.actors.sharing.launch import Child
from tensact.actors.sharing.peer import Peer
from tensact.tensors.errors import RuntimeStateError

# A worker that does not notice a close in the first of these is frozen. The second bounds it all.
_FROZEN_SECONDS = 0.6
_CLOSE_SECONDS = 0.9
_REAP_SECONDS = 0.1


class Attached(NamedTuple):
    folder: str
    name: str
    connection: socket.socket
    worker: Peer
    # This app's share of it says that the worker is in use.
    lock: io.FileIO
    # If this app started the worker.
    child: Child | None


def kill_if_unused(worker: Peer, lock: io.FileIO) -> bool:
    """This gives up the caller's own share of the lock."""
    if is_unused := try_flock(lock, fcntl.LOCK_EX):
        worker.kill()
    return is_unused


class _LeavingChannel(Channel):
    """Once the app has stopped writing, no failed write or line may cut off the farewell."""

    is_leaving = False

    def stop_writing(self) -> None:
        self.is_leaving = True
        super().stop_writing()

    def shut_down(self) -> None:
        if not self.is_leaving:
            super().shut_down()


class SharedLink(SocketLink):
    _channel_type = _LeavingChannel
    _channel: _LeavingChannel

    def __init__(
        self, attached: Attached, pool: SegmentPool, on_packet: OnPacket, on_lost: OnLost
    ) -> None:
        self._attached, self._worker = attached, attached.worker
        # Set once the worker has said farewell, or can no longer.
        self._is_over = threading.Event()
        self._farewell = b""
        super().__init__(pool, partial(self._take, on_packet), on_lost)

    def _connect(self, undo: ExitStack) -> tuple[socket.socket, int]:
        undo.callback(self._let_go)
        return undo.enter_context(self._attached.connection), self._worker.pid

    def _take(self, on_packet: OnPacket, body: bytes, attachments: Sequence[Attachment]) -> None:
        if body.startswith(FAREWELL):
            self._farewell = body
            self._is_over.set()
        else:
            on_packet(body, attachments)

    def _watch(self) -> None:
        self._worker.wait_for_exit_or_hang_up(self._channel.fileno(), 0)
        self._channel.shut_down()

    def _fate(self, patience: float) -> str:
        self._is_over.set()
        if self._farewell:
            return f"dropped its link: {self._farewell[2:].decode(errors='replace')}"
        if not self._worker.has_exited(patience):
            return "closed its link"
        child = self._attached.child
        return "ended" if child is None else child.fate(patience)

    def _end_worker(self) -> bool:
        """Only an app that is the last kills a frozen worker."""
        attached, worker, deadline = self._attached, self._worker, Deadline(_CLOSE_SECONDS)
        if self._is_over.wait(_FROZEN_SECONDS):
            self._reader.join(deadline.left())  # It gives back our segments, and then hangs up.
            is_ending = self._farewell[1:2] == STOPS
        else:
            is_ending = kill_if_unused(worker, attached.lock)
        has_exited = worker.has_exited((deadline.left() or 0.0) if is_ending else 0.0)
        self._farewell = self._farewell or FAREWELL  # So that the reader does not wait for a fate.
        self._channel.is_leaving = False
        self._channel.shut_down()
        if has_exited:
            if attached.child is not None:
                attached.child.fate(_REAP_SECONDS)
            with suppress(OSError, RuntimeStateError), Folder.at(attached.folder) as folder:
                folder.remove_if_stale(attached.name)
        return has_exited

    def close(self) -> None:
        try:
            super().close()
        finally:
            fcntl.flock(self._attached.lock, fcntl.LOCK_UN)  # A forked child may have a copy.
            self._let_go()

    def disown(self) -> None:
        super().disown()
        self._let_go()

    def _let_go(self) -> None:
        self._attached.lock.close()
        self._worker.close()
