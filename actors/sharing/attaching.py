"""An app attaches to the worker of a named device, and starts one if there is none."""

import fcntl
import io
import os
import shlex
import socket
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial

from tensact.actors.remote.descriptors import fill_standard_descriptors
from tensact.actors.remote.link import Connect
from tensact.actors.remote.segments import SegmentPool
from tensact.actors.sharing import greeting
from tensact.actors.sharing.folder import Folder, has_worker, try_flock
from tensact.actors.sharing.launch import Child
from tensact.actors.sharing.peer import Peer, pid_of_peer
from tensact.actors.sharing.shared_link import Attached, SharedLink, kill_if_unused
from tensact.tensors.errors import DeviceLost, InvalidArgument, RuntimeStateError

_RETRY_SECONDS = 0.01
_EXIT_SECONDS = 1.0
# A worker that has no app and does not answer for so long is stuck, and would block its name.
_STUCK_SECONDS = 15.0
_MAX_COMMAND = 500


def attach(path: str, name: str, pool: SegmentPool, is_wanted: Callable[[], bool]) -> Connect:
    fill_standard_descriptors()
    while is_wanted():
        with Folder.at(path) as folder, ExitStack() as undo:
            attached = _Attempt(path, folder, name, is_wanted, undo).run()
            if attached is not None:
                undo.pop_all()
                return partial(SharedLink, attached, pool)
        time.sleep(_RETRY_SECONDS)
    raise RuntimeStateError(f"{name} is closed")


class _Attempt:
    """It comes to nothing while a worker is starting or stopping. `undo` closes what it opens."""

    def __init__(
        self, path: str, folder: Folder, name: str, is_wanted: Callable[[], bool], undo: ExitStack
    ) -> None:
        self._path, self._folder, self._name = path, folder, name
        self._is_wanted, self._undo = is_wanted, undo

    def run(self) -> Attached | None:
        folder, name, undo = self._folder, self._name, self._undo
        if (connection := folder.connect(name)) is not None:
            undo.enter_context(connection)
            peer = undo.enter_context(closing(Peer(pid_of_peer(connection))))
            if peer.pid == os.getpid():  # It would never stop, being its own user.
                raise InvalidArgument(
                    f"spawn: code that runs on {name!r} cannot attach to it. The worker imports "
                    "your factory's module, so that must not call spawn as it is imported"
                )
            if not peer.has_exited():  # A process that it forked may have kept the socket.
                return self._greet(connection, peer, undo.enter_context(folder.open_lock(name)))
        lock = undo.enter_context(folder.open_lock(name))
        if has_worker(lock):
            return None
        ours, theirs = socket.socketpair()
        undo.enter_context(ours)
        with theirs:
            child = Child(folder, name, lock, theirs)
        return self._greet(ours, undo.enter_context(closing(Peer(child.pid))), lock, child)

    def _greet(
        self, connection: socket.socket, peer: Peer, lock: io.FileIO, child: Child | None = None
    ) -> Attached | None:
        stuck_at = time.monotonic() + _STUCK_SECONDS

        def keep_waiting() -> bool:
            if child is None and time.monotonic() > stuck_at:
                kill_if_unused(peer, lock)
            return self._is_wanted() and not peer.has_exited()

        command = shlex.join(sys.orig_argv)[:_MAX_COMMAND]
        ours = {"wants": greeting.ATTACH, "command": command, **greeting.versions()}
        with suppress(OSError):  # It may have answered and gone.
            greeting.send(connection, ours, _EXIT_SECONDS)
        try:
            theirs = greeting.receive(connection, keep_waiting)
        except OSError:
            if child is not None and self._is_wanted():
                raise self._failed_start(child) from None
            return None
        if not theirs:
            return None
        if not greeting.has_our_versions(theirs):
            raise RuntimeStateError(
                f"spawn: the device {self._name!r}, in process {peer.pid}, runs {_shown(theirs)}, "
                f"but this app runs {_shown(ours)}. Stop its apps first, or use another name"
            )
        if not try_flock(lock, fcntl.LOCK_SH):  # Another app is killing it.
            return None
        return Attached(self._path, self._name, connection, peer, lock, child)

    def _failed_start(self, child: Child) -> DeviceLost:
        fate = child.fate(_EXIT_SECONDS)
        with self._folder.open_log(self._name) as log:
            output = child.last_output(log)
        self._folder.remove_if_stale(self._name)
        printed = f". It printed:\n{output}" if output else ""
        return DeviceLost(
            f"{self._name} was lost: process {child.pid} {fate} as it started{printed}"
        )


def _shown(versions: greeting.Greeting) -> str:
    return f"Tensact {versions.get('release')} on Python {versions.get('python')}"
