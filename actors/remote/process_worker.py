"""A worker process: its end of the link, and its life, which ends with the app's."""

import contextlib
import ctypes
import io
import math
import mmap
import os
import signal
import socket
import sys
import threading
import traceback
import weakref
from typing import Any, NoReturn

import numpy as np

from tensact.actors.remote.channel import (
    IN_SEGMENT,
    INLINE,
    LINE,
    MAP,
    RELEASE,
    TO_KEEP,
    UNMAP,
    Channel,
    Entry,
    Progress,
)
from tensact.actors.remote.line_inbox import LineInbox
from tensact.actors.remote.worker import Worker
from tensact.tensors.dtypes import HostArray

_PR_SET_PDEATHSIG = 1


class _Borrowed(weakref.ref[Any]):
    """Queues itself once nothing refers to an attachment in a segment."""

    segment: int


class _WorkerEnd:
    def __init__(self, connection: socket.socket) -> None:
        self._channel = Channel(connection, "tensact-link")
        self._channel.on_job = self._release
        self._channel.start_writer()
        self._handled = Progress()
        self._mapped: dict[int, mmap.mmap] = {}
        self._borrowed: dict[int, _Borrowed] = {}
        # The attachments that a tensor may stay in, by id.
        self._keepable: weakref.WeakValueDictionary[int, HostArray] = weakref.WeakValueDictionary()
        channel = self._channel
        self._worker = Worker(channel.write_inline, channel.write_reentrantly, self._keep)

    def serve(self) -> None:
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                self._read_packet()
                self._handled.advance()
        self._handled.advance(math.inf)
        self._worker.close()

    def _read_packet(self) -> None:
        body, table, _ = self._channel.read()
        attachments = self._attachments(self._channel, table)
        if body:
            self._worker.receive(body, attachments)

    def _attachments(self, channel: Channel, table: list[Entry]) -> list[Any]:
        attachments: list[Any] = []
        for kind, segment, nbytes in table:
            if kind == INLINE:
                attachments.append(channel.read_inline(nbytes))
            elif kind == IN_SEGMENT:
                attachments.append(self._borrow(segment, nbytes))
            elif kind == TO_KEEP:
                attachments.append(data := self._borrow(segment, nbytes))
                self._keepable[id(data)] = data
            elif kind == MAP:
                descriptor = _next_descriptor(channel, "a shared segment")
                self._mapped[segment] = mmap.mmap(descriptor, nbytes)
                os.close(descriptor)
            elif kind == UNMAP:
                self._mapped.pop(segment, None)
            elif kind == LINE:
                end = socket.socket(fileno=_next_descriptor(channel, "a line"))
                end.set_inheritable(False)
                line = Channel(end, "tensact-line")
                attachments.append(LineInbox(line, self._channel, self._handled, self._attachments))
        return attachments

    def _borrow(self, segment: int, nbytes: int) -> HostArray:
        data = np.frombuffer(self._mapped[segment], np.uint8, nbytes)
        borrowed = _Borrowed(data, self._channel.jobs.put)
        borrowed.segment = segment
        self._borrowed[id(borrowed)] = borrowed
        return data

    def _release(self, borrowed: _Borrowed) -> None:
        del self._borrowed[id(borrowed)]
        self._channel.write(b"", [(RELEASE, borrowed.segment, 0)])

    def _keep(self, data: HostArray) -> HostArray:
        return data if data.flags.owndata or id(data) in self._keepable else data.copy()


def _next_descriptor(channel: Channel, purpose: str) -> int:
    if not channel.descriptors:  # The system drops one that finds no room.
        raise OSError(f"the worker has no descriptor left for {purpose}")
    return channel.descriptors.popleft()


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
