"""Packets over a Unix socket. Both ends of a process link use this.

A packet is a prefix, a table, a body, and then the bytes of each INLINE entry. The prefix has the
lengths of the body and the table. On a line it also says how many of the link's own packets must
be handled first.
"""

import array
import contextlib
import ctypes
import queue
import select
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from itertools import starmap
from typing import Any, Protocol, TypeAlias

import numpy as np

from tensact.backends.system.threads import available_cores
from tensact.tensors.dtypes import HostArray

# The kinds of table entry. Three are attachments: INLINE follows the body, IN_SEGMENT lies in a
# shared segment, and TO_KEEP in a segment that a value may stay in. MAP and UNMAP tell the other
# end to map or unmap a segment. RELEASE gives an attachment back, and RETIRE does so for good.
# LINE comes with the worker's end of a new line.
INLINE, IN_SEGMENT, TO_KEEP, MAP, UNMAP, RELEASE, LINE, RETIRE = range(8)

_PREFIX = struct.Struct("<QIQ")
_PREFIX_BYTES = _PREFIX.size
_ENTRY = struct.Struct("<BQQ")
_BYTE = np.dtype(np.uint8)
_READ_BYTES = 1 << 16
_ANCILLARY_BYTES = socket.CMSG_SPACE(64 * 4)
# Plain integers, because the socket module's flags are combined by Python code.
_NO_SIGNAL = int(getattr(socket, "MSG_NOSIGNAL", 0))
_NO_WAIT = int(socket.MSG_DONTWAIT)
_SEND_FLAGS, _RECEIVE_FLAGS, _READ_SIZE = (_NO_WAIT | _NO_SIGNAL,), (_NO_WAIT,), (_READ_BYTES,)
# How long a reader polls before it sleeps, if its last wait was about as short. On one core
# that would only delay the thread that it waits for.
POLL_SECONDS = 300e-6 if available_cores() > 1 else 0.0
# Before Python 3.12, os.sched_yield keeps the GIL from the very threads that it gives way to.
give_way = ctypes.CDLL(None).sched_yield

_TRIES_A_TURN = 4
# How long a caller waits for an answer itself, before it leaves that to the line's reader.
DIRECT_MILLISECONDS = 5

# A table entry: its kind, its segment's number and its length in bytes.
Entry: TypeAlias = tuple[int, int, int]
# Gives an attachment's entry, and adds it to the list if it goes inline.
Place: TypeAlias = Callable[[Any, list[HostArray]], Entry]

# The job of writing what was posted.
_WRITE_POSTED = object()


class HasDescriptor(Protocol):
    def fileno(self) -> int: ...


def framed(body: bytes, table: Sequence[Entry], inline: Sequence[Any], after: int) -> bytes:
    prefix = _PREFIX.pack(len(body), len(table), after)
    if not table:
        return prefix + body
    return b"".join([prefix, *starmap(_ENTRY.pack, table), body, *inline])


class Progress:
    """Counts the packets of a link that have been handled, for its lines' readers to wait on."""

    def __init__(self) -> None:
        self.count: float = 0
        self._changed = threading.Condition()

    def advance(self, packets: float = 1) -> None:
        """Infinity says that the link has ended."""
        with self._changed:
            self.count += packets
            self._changed.notify_all()

    def wait_for(self, count: int) -> None:
        if self.count < count:
            with self._changed:
                self._changed.wait_for(lambda: self.count >= count)


class Channel:
    """No writer waits: what the socket will not take yet is left to a thread. One thread reads.

    `write` takes a lock, so a thread that Ctrl-C can reach must `post` instead. Posting needs
    `start_writer` first. Otherwise that thread starts only when it has work.
    """

    def __init__(self, connection: socket.socket, name: str, *, polls: bool = False) -> None:
        connection.setblocking(True)  # Whatever the app gave socket.setdefaulttimeout.
        self.name = name
        self._socket = connection
        self.descriptors: deque[int] = deque()
        # The packets that have been written or posted.
        self.count = 0
        # Bytes that a caller has received. Unless it clears them, the reader takes them next.
        self.peeked: list[bytes] = []
        self._unread = b""
        self._poll_seconds = POLL_SECONDS if polls else 0.0
        self._is_polling = False
        self._readable = select.poll()
        self._readable.register(connection, select.POLLIN)
        self._at = 0
        self._lock = threading.Lock()
        self.unsent = 0  # The packets that are left to the writer thread.
        self._posted: deque[bytes] = deque()
        # For the writer thread: unsent pieces, and other jobs, which go to `on_job`. A weak
        # reference's callback may safely put one.
        self.jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.on_job: Callable[[Any], None] = lambda job: None
        self._writer: threading.Thread | None = None

    def fileno(self) -> int:
        return self._socket.fileno()

    def start_writer(self) -> None:
        writer = threading.Thread(target=self._work, name=f"{self.name}-writer", daemon=True)
        writer.start()
        self._writer = writer

    @property
    def is_drained(self) -> bool:
        """Whether all that has come from the socket has been read."""
        return self._at == len(self._unread) and not self.peeked

    def write(
        self,
        body: bytes,
        table: Sequence[Entry] = (),
        inline: Sequence[HostArray] = (),
        file: HasDescriptor | None = None,
        after: int = 0,
    ) -> None:
        pieces: list[Any]
        if inline and sum(map(len, inline)) > _READ_BYTES:
            pieces = [framed(body, table, (), after), *(piece.data for piece in inline)]
        else:
            pieces = [framed(body, table, inline, after)]
        with self._lock:
            self.count += 1
            if self._posted:
                self._write_posted()
            self._write(pieces, file)

    def write_placed(
        self, body: bytes, attachments: Sequence[Any], place: Place, after: "Channel | None"
    ) -> None:
        """`after` is the link's own channel, if this is one of its lines."""
        inline: list[HostArray] = []
        table = [place(each, inline) for each in attachments] if attachments else ()
        self.write(body, table, inline, None, 0 if after is None else after.count)

    def write_framed(self, data: bytes) -> None:
        with self._lock:
            self._write([data], None)

    def post(self, body: bytes) -> None:
        """Leave a packet to the next writer, who sends it before its own. Takes no lock."""
        packet = framed(body, (), (), 0)
        self.count += 1; self._posted.append(packet)  # noqa: E702  # fmt: skip
        self.jobs.put(_WRITE_POSTED)

    def send_directly(self, unfinished: list[Any]) -> None:
        """Offer the socket the list's first item, and append how many bytes it took."""
        try:  # noqa: SIM105 (suppress() is slow)
            # One C call, so that Ctrl-C cannot lose the count.
            unfinished.extend(map(self._socket.send, unfinished[:1], _SEND_FLAGS))
        except OSError:
            pass

    def _spin(self, until: float) -> bool:
        """Try to receive into `peeked`: once, and then until that time.

        That keeps the core awake, since waking one can take longer than an op.
        """
        receive, tries = self._socket.recv, 0
        while True:
            try:  # One C call, so that Ctrl-C cannot lose the bytes.
                self.peeked.extend(map(receive, _READ_SIZE, _RECEIVE_FLAGS))
                return True
            except BlockingIOError:
                if time.perf_counter() >= until:
                    return False
            except OSError:  # Whoever reads next will find the same.
                return False
            if not (tries := tries + 1) % _TRIES_A_TURN:
                give_way()

    def peek_directly(self) -> tuple[bytes, list[HostArray], int] | None:
        """Wait briefly for bytes. If they are one whole packet, its body, attachments and count."""
        if self.peeked:
            return None
        has_come = self._spin(time.perf_counter() + self._poll_seconds)
        try:
            if not has_come and not (self._readable.poll(DIRECT_MILLISECONDS) and self._spin(0)):
                return None
        except OSError:  # `poll` is refused under a limit of no descriptors.
            return None
        data = self.peeked[0]
        if len(data) < _PREFIX_BYTES:
            return None
        length, entries, after = _PREFIX.unpack_from(data)
        if not entries:
            is_whole = _PREFIX_BYTES + length == len(data)
            return (data[_PREFIX_BYTES:], [], after) if is_whole else None
        start = _PREFIX_BYTES + entries * _ENTRY.size
        end, attachments = start + length, []
        body = data[start:end]
        for kind, _, nbytes in _ENTRY.iter_unpack(data[_PREFIX_BYTES:start]):
            if kind != INLINE:
                return None
            if end + nbytes <= len(data):
                attachments.append(np.frombuffer(data, _BYTE, nbytes, end).copy())
            end += nbytes
        return (body, attachments, after) if end == len(data) else None

    def write_reentrantly(self, body: bytes) -> None:
        """For code that a finalizer may run while this thread is in `write`."""
        (self.post if self._lock.locked() else self.write)(body)

    def _write_posted(self) -> None:
        while self._posted:
            self._write([self._posted.popleft()], None)

    def _write(self, pieces: list[Any], file: HasDescriptor | None) -> None:
        if not self.unsent:
            try:
                sent = self._send(pieces[0], file, _NO_WAIT)
            except BlockingIOError:
                sent = 0
            except OSError:  # The reader reports the loss.
                self.shut_down()
                return
            if sent == len(pieces[0]) and len(pieces) == 1:
                return
            if sent:
                pieces[0], file = pieces[0][sent:], None
        if self._writer is None:
            try:
                self.start_writer()
            except RuntimeError:  # The system has no thread to give. The reader reports the loss.
                self.shut_down()
                return
        self.unsent += 1
        self.jobs.put((pieces, file))

    def _send(self, data: Any, file: HasDescriptor | None, flags: int) -> int:
        if file is None:
            return self._socket.send(data, flags | _NO_SIGNAL)
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [file.fileno()]))
        return self._socket.sendmsg([data], [rights], flags | _NO_SIGNAL)

    def _work(self) -> None:
        while self._do(self.jobs.get()):
            pass

    def _do(self, job: Any) -> bool:
        if type(job) is tuple:
            pieces, file = job
            try:
                if file is not None:
                    pieces[0] = pieces[0][self._send(pieces[0], file, 0) :]
                for piece in pieces:
                    self._socket.sendall(piece, _NO_SIGNAL)
            except OSError:
                self.shut_down()
            with self._lock:
                self.unsent -= 1
        elif job is _WRITE_POSTED:
            with self._lock:
                self._write_posted()
        elif job is not None:
            self.on_job(job)
        return job is not None

    def read(self) -> tuple[bytes, list[Entry], int]:
        """The next packet's body, table and count, without its inline bytes.

        Raises EOFError once the socket has ended.
        """
        if self._at == len(self._unread):
            data = self._refill()
            if len(data) > _PREFIX_BYTES:  # Most often it is one whole packet, with no table.
                length, entries, after = _PREFIX.unpack_from(data)
                if not entries and _PREFIX_BYTES + length == len(data):
                    self._at = len(data)
                    return data[_PREFIX_BYTES:], [], after
        length, entries, after = _PREFIX.unpack(self._take(_PREFIX_BYTES))
        table = list(_ENTRY.iter_unpack(self._take(entries * _ENTRY.size))) if entries else []
        return self._take(length), table, after

    def next_descriptor(self, who: str, purpose: str) -> int:
        if not self.descriptors:  # The system drops one that finds no room.
            raise OSError(f"{who} has no descriptor left for {purpose}")
        return self.descriptors.popleft()

    def read_inline(self, nbytes: int) -> HostArray:
        start = self._at
        if start + nbytes <= len(self._unread):
            self._at = start + nbytes
            return np.frombuffer(self._unread, _BYTE, nbytes, start).copy()
        data = np.empty(nbytes, _BYTE)
        self._fill(data.data)
        return data

    def _refill(self) -> bytes:
        self._unread, ancillary, _, _ = self._next_bytes()
        self._at = 0
        if ancillary or not self._unread:
            self._received(len(self._unread), ancillary)
        return self._unread

    def _take(self, nbytes: int) -> bytes:
        if self._at == len(self._unread) and nbytes:
            self._refill()
        start, end = self._at, self._at + nbytes
        if end <= len(self._unread):
            self._at = end
            return self._unread[start:end]
        data = bytearray(nbytes)
        self._fill(memoryview(data))
        return bytes(data)

    def _next_bytes(self) -> tuple[bytes, list[tuple[int, int, bytes]], int, Any]:
        """In a quick exchange, keep the core awake: waking one can take longer than an op."""
        if self.peeked:
            return self.peeked.pop(), [], 0, None
        if not self._poll_seconds:
            return self._socket.recvmsg(_READ_BYTES, _ANCILLARY_BYTES)
        receive, start = self._socket.recvmsg, time.perf_counter()
        while self._is_polling:
            try:
                return receive(_READ_BYTES, _ANCILLARY_BYTES, _NO_WAIT)
            except BlockingIOError:
                give_way()
                self._is_polling = time.perf_counter() - start < self._poll_seconds
        received = receive(_READ_BYTES, _ANCILLARY_BYTES)
        self._is_polling = time.perf_counter() - start < 2 * self._poll_seconds
        return received

    def _fill(self, space: memoryview) -> None:
        held = self._unread[self._at : self._at + len(space)]
        self._at += len(held)
        space[: len(held)] = held
        space = space[len(held) :]
        while space:
            count, ancillary, _, _ = self._socket.recvmsg_into([space], _ANCILLARY_BYTES)
            self._received(count, ancillary)
            space = space[count:]

    def _received(self, count: int, ancillary: list[tuple[int, int, bytes]]) -> None:
        for _, _, rights in ancillary:
            self.descriptors.extend(array.array("i", rights))
        if not count:
            raise EOFError

    def stop_writing(self) -> None:
        """The other end reads to the end, and can still answer."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def shut_down(self) -> None:
        """Ends reading and writing at both ends, whoever else holds a descriptor for them."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Call this only after the reader has stopped."""
        self.shut_down()
        if self._writer is not None:
            self.jobs.put(None)
            self._writer.join()
        with self._lock:
            self.unsent = 0
            self.jobs = queue.SimpleQueue()  # A late write must not pin its payload.
            self._socket.close()

    def disown(self) -> None:
        self._socket.close()
