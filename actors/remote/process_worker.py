"""A worker process: its end of a link, and a private worker's life, which ends with the app's."""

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
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from tensact.actors.remote.channel import (
    LINE,
    Channel,
    Progress,
)
from tensact.actors.remote.lending import Borrowed, Lending
from tensact.actors.remote.line_inbox import LineInbox
from tensact.actors.remote.segments import SegmentPool, Trim
from tensact.actors.remote.shared_device import SharedDevice
from tensact.actors.remote.worker import Worker
from tensact.tensors.dtypes import HostArray

_PR_SET_PDEATHSIG = 1


class WorkerEnd:
    """One app's link. `on_fault` gets the error of a line that has a thread of its own."""

    def __init__(
        self,
        connection: socket.socket,
        new_channel: Callable[[socket.socket, str], Channel] = Channel,
        on_fault: Callable[[BaseException], None] = traceback.print_exception,
        shared: SharedDevice | None = None,
        about: dict[str, Any] | None = None,
    ) -> None:
        self._new_channel, self._on_fault = new_channel, on_fault
        self._channel = channel = new_channel(connection, "tensact-link")
        self._pool = SegmentPool(channel.jobs.put)  # For hosted actors' results.
        self._trimmer: threading.Timer | None = None
        self._lending = Lending(self._pool, channel, "the worker")
        self._handled = Progress()
        channel.on_job = self._do
        channel.start_writer()
        memory = self._lending.keep, self._pool.lease
        self._worker = Worker(self.send, channel.write_reentrantly, *memory, shared, about)

    def read_packets(self) -> None:
        """Until the app closes the link. A bad packet raises."""
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                self._read_packet()
                self._handled.advance()

    def close_worker(self) -> None:
        self._handled.advance(math.inf)
        self._worker.close()

    def give_back_segments(self, timeout: float) -> None:
        """Wait until the app has been told that it can use its segments again."""
        until = time.monotonic() + timeout
        while (self._lending.is_borrowing or self._channel.unsent) and time.monotonic() < until:
            time.sleep(0.001)

    def shut_down(self) -> None:
        self._channel.shut_down()

    def close(self) -> None:
        """Free the link, for a process that goes on."""
        self._channel.close()
        if self._trimmer is not None:
            self._trimmer.cancel()
        self._lending.end()
        self._pool.close()

    def _read_packet(self) -> None:
        channel = self._channel
        body, table, _ = channel.read()
        attachments: list[Any] = []
        try:
            for entry in table:
                if entry[0] == LINE:
                    attachments.append(self._take_line())
                else:
                    self._lending.take(channel, entry, attachments)
            if body:
                self._worker.receive(body, attachments)
        finally:
            for each in attachments:
                if type(each) is LineInbox and not each.is_taken:
                    each.close()

    def _take_line(self) -> LineInbox:
        end = socket.socket(fileno=self._channel.next_descriptor("the worker", "a line"))
        end.set_inheritable(False)
        line = self._new_channel(end, "tensact-line")
        return LineInbox(line, self._channel, self._handled, self._lending, self._on_fault)

    def send(self, body: bytes, attachments: Sequence[HostArray]) -> None:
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
    os.set_inheritable(descriptor, False)

    def serve() -> None:
        end = WorkerEnd(socket.socket(fileno=descriptor))
        end.read_packets()
        end.close_worker()

    run_as_worker(serve)


def run_as_worker(serve: Callable[[], None]) -> NoReturn:
    _outlast_sigterm()
    del sys.argv[1:]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    code = 0
    try:
        serve()
    except BaseException:
        traceback.print_exc()
        code = 1
    with contextlib.suppress(Exception):
        sys.stdout.flush()
    os._exit(code)  # Sessions may be stuck in users' code, and nothing of theirs is wanted now.
