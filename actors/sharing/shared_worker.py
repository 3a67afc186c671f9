"""A named device's worker process: it admits apps, and stops when the last has left."""

import faulthandler
import fcntl
import os
import resource
import socket
import threading
import time
import traceback
from contextlib import closing, suppress
from typing import NoReturn

from tensact.actors.remote.process_worker import run_as_worker
from tensact.actors.remote.shared_device import CLOSE_SECONDS, SharedDevice
from tensact.actors.sharing import greeting
from tensact.actors.sharing.folder import Folder
from tensact.actors.sharing.peer import Peer, pid_of_peer
from tensact.actors.sharing.served_app import ServedApp
from tensact.tensors.errors import RuntimeStateError

_GREETING_SECONDS = 10.0
_RETRY_SECONDS = 0.1
# What stopping may take beyond the named objects' own time, before the process is ended by force.
_SPARE_SECONDS = 5.0
# The log is looked at this often, and cut to its last part once it has passed the bound.
_LOG_SECONDS = 1.0
MAX_LOG_BYTES = 1 << 20
_KEPT_LOG_BYTES = 256 << 10
_DESCRIPTORS = 1 << 16


class _SharedWorker:
    def __init__(self, folder: Folder, name: str, lock: int) -> None:
        self._folder, self._name, self._lock_file = folder, name, lock
        self._stopping = threading.Event()
        self._shared = SharedDevice(lambda reason: self._stopping.set())
        self._lock = threading.Lock()
        # The connections that keep it alive, and the apps that it has not finished with.
        self._users: set[socket.socket] = set()
        self._apps: set[ServedApp] = set()

    def run(self, starter: socket.socket) -> None:
        log = os.dup(1)  # Users' code may redirect its output.
        try:
            listener = self._folder.listen(self._name)
            os.register_at_fork(after_in_child=listener.close)
            self._users.add(starter)  # Even if it has died, so that its leaving stops the worker.
            self._start_serving(starter)
            accept = threading.Thread(
                target=self._accept, args=[listener], name="tensact-listener", daemon=True
            )
            accept.start()
            while not self._stopping.wait(_LOG_SECONDS):
                _trim(log)
            # This needs no GIL, which an object's `close` could keep.
            faulthandler.dump_traceback_later(CLOSE_SECONDS + _SPARE_SECONDS, file=log, exit=True)
            self._stop()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        if os.fstat(self._lock_file).st_nlink:  # Or else the files may be another worker's by now.
            self._folder.remove(self._name, keeps_output=self._shared.death is not None)

    def _stop(self) -> None:
        if (death := self._shared.death) is not None:
            for app in list(self._apps):
                app.say_farewell(True, death)
            return
        while self._apps:
            time.sleep(0.001)
        self._shared.close()

    def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                self._start_serving(listener.accept()[0])
            except (OSError, RuntimeError):  # The system has no descriptor or no thread to give.
                time.sleep(_RETRY_SECONDS)

    def _start_serving(self, connection: socket.socket) -> None:
        serve = threading.Thread(
            target=self._serve, args=[connection], name="tensact-app", daemon=True
        )
        serve.start()

    def _serve(self, connection: socket.socket) -> None:
        try:
            with (
                suppress(OSError, ValueError, RuntimeStateError),  # It is no app, or has gone.
                closing(Peer(pid_of_peer(connection))) as peer,
            ):
                if (command := self._greet(connection, peer)) is not None:
                    self._serve_app(connection, peer, command)
        finally:
            self._leave(connection)
            connection.close()

    def _greet(self, connection: socket.socket, peer: Peer) -> str | None:
        """Gives the command of an app that it has admitted."""
        until = time.monotonic() + _GREETING_SECONDS
        is_starter = connection in self._users
        theirs = greeting.receive(
            connection, lambda: (is_starter or time.monotonic() < until) and not peer.has_exited()
        )
        answer, is_admitted = greeting.versions(), False
        if theirs.get("wants") == greeting.STATUS:
            answer = self._shared.status()
        elif self._stopping.is_set():
            answer = {}
        elif theirs.get("wants") == greeting.ATTACH and greeting.has_our_versions(theirs):
            is_admitted = self._admit(connection)
            answer = answer if is_admitted else {}
        greeting.send(connection, answer, _GREETING_SECONDS)
        return str(theirs.get("command", "")) if is_admitted else None

    def _admit(self, connection: socket.socket) -> bool:
        with self._lock:
            if not self._stopping.is_set():
                self._users.add(connection)
            return not self._stopping.is_set()

    def _leave(self, connection: socket.socket) -> bool:
        """Gives whether the worker is stopping."""
        with self._lock:
            self._users.discard(connection)
            if not self._users:
                self._stopping.set()
            return self._stopping.is_set()

    def _serve_app(self, connection: socket.socket, peer: Peer, command: str) -> None:
        app = ServedApp(connection, peer, self._shared, {"pid": peer.pid, "command": command})
        self._apps.add(app)
        try:
            app.serve()
        finally:
            try:
                is_stopping = self._leave(connection)
                app.say_farewell(is_stopping, self._shared.death or "")
                app.close(is_stopping)
            finally:
                self._apps.discard(app)


def _trim(log: int) -> None:
    with suppress(OSError):
        if (size := os.fstat(log).st_size) > MAX_LOG_BYTES:
            tail = os.pread(log, _KEPT_LOG_BYTES, size - _KEPT_LOG_BYTES)
            os.ftruncate(log, 0)
            os.write(log, tail)


def _raise_descriptor_limit() -> None:
    """It holds as many as all its apps together."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _DESCRIPTORS)), hard))


def main(link: int, lock: int, folder: int, name: str) -> NoReturn:
    for descriptor in (link, lock, folder):
        os.set_inheritable(descriptor, False)
    _raise_descriptor_limit()
    with suppress(OSError):  # systemd-tmpfiles spares a folder that is locked, however old.
        fcntl.flock(folder, fcntl.LOCK_SH | fcntl.LOCK_NB)
    run_as_worker(lambda: _SharedWorker(Folder(folder), name, lock).run(socket.socket(fileno=link)))
