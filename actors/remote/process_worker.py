"""A worker process: its end of the link, and its life, which ends with the app's."""

import contextlib
import ctypes
import io
import math
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from typing import Any, NoReturn

from tensact.actors.remote.channel import (
    LINE,
    Channel,
    Progress,
)
from tensact.actors.remote.lending import Borrowed, Lending
from tensact.actors.remote.line_inbox import LineInbox
from tensact.actors.remote.segments import SegmentPool, Trim
from tensact.actors.remote.worker import Worker
from tensact.tensors.dtypes import HostArray

_PR_SET_PDEATHSIG = 1


class _WorkerEnd:
    def __init__(self, connection: socket.socket) -> None:
        self._channel = channel = Channel(connection, "tensact-link")
        self._pool = SegmentPool(channel.jobs.put)  # For hosted actors' results.
        self._trimmer: threading.Timer | None = None
        self._lending = Lending(self._pool, channel, "the worker")
        self._handled = Progress()
        channel.on_job = self._do
        channel.start_writer()
        self._worker = Worker(
            self._send, channel.write_reentrantly, self._lending.keep, self._pool.lease
        )

    def serve(self) -> None:
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                self._read_packet()
                self._handled.advance()
        self._handled.advance(math.inf)
        self._worker.close()

    def _read_packet(self) -> None:
        channel = self._channel
        body, table, _ = channel.read()
        attachments: list[Any] = []
        for entry in table:
            if entry[0] != LINE:
                self._lending.take(channel, entry, attachments)
                continue
            end = socket.socket(fileno=channel.next_descriptor("the worker", "a line"))
            end.set_inheritable(False)
            line = Channel(end, "tensact-line")
            attachments.append(
                LineInbox(line, channel, self._handled, self._lending, traceback.print_exception)
            )
        if body:
            self._worker.receive(body, attachments)

    def _send(self, body: bytes, attachments: Sequence[HostArray]) -> None:
        self._channel.write_placed(body, attachments, self._lending.place, None)

    def _do(self, job: Borrowed | Trim) -> None:
        """Runs on the channel's writer thread."""
        if isinstance(job, Borrowed):
            self._lending.release(job)
            return
        if type(job) is Trim:
            self._trimmer = None
        if (due := self._pool.trim()) is not None and self._trimmer is None:
            self._trimmer = threading.Timer(
                due - time.monotonic(), self._channel.jobs.put, [Trim()]
            )
            self._trimmer.daemon = True
            with contextlib.suppress(RuntimeError):  # The system has no thread to give.
                self._trimmer.start()


def _outlast_sigterm() -> None:
    """A service manager signals every process, and the app may need its workers to drain.

    The processes that a user's function starts must still end on SIGTERM. So this is a handler,
    which `exec` resets where it would keep SIG_IGN, and a forked child drops it.
    """

    def carry_on(*_: object) -> None:
        pass

    forking = threading.local()

    def before_fork() -> None:  # A signal that came before the child was ready would be lost.
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def after_fork() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def in_child() -> None:
        if signal.getsignal(signal.SIGTERM) is carry_on:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        after_fork()

    signal.signal(signal.SIGTERM, carry_on)
    signal.siginterrupt(signal.SIGTERM, False)
    os.register_at_fork(before=before_fork, after_in_parent=after_fork, after_in_child=in_child)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # The app had blocked it.


def main(descriptor: int) -> NoReturn:
    # The end of the socket says that the app has gone, but only to a thread that can get the GIL.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    _outlast_sigterm()
    os.set_inheritable(descriptor, False)
    del sys.argv[1:]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    code = 0
    try:
        _WorkerEnd(socket.socket(fileno=descriptor)).serve()
    except BaseException:
        traceback.print_exc()
        code = 1
    with contextlib.suppress(Exception):
        sys.stdout.flush()
    os._exit(code)  # Sessions may be stuck in users' code, and nothing of theirs is wanted now.
