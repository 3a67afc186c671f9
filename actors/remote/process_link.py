"""The app's end of a link to a worker process on this machine."""

import abc
import math
import os
import signal
import socket
import threading
import traceback
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from tensact.actors.core.replies import thread_role
from tensact.actors.remote.channel import (
    LINE,
    Channel,
    Progress,
)
from tensact.actors.remote.descriptors import (
    Descriptor,
    descriptors_are_scarce,
    fill_standard_descriptors,
)
from tensact.actors.remote.lending import Lending
from tensact.actors.remote.link import Attachment, Line, Link, OnAnswer, OnLost, OnPacket
from tensact.actors.remote.process_line import ProcessLine
from tensact.actors.remote.process_start import describe_fate, start_worker
from tensact.actors.remote.segments import SegmentPool
from tensact.tensors.dtypes import HostArray

# How long a worker whose socket has closed gets to exit by itself.
_EXIT_SECONDS = 0.25
# How long callers are kept waiting for a dying worker's signal or exit code.
_FATE_SECONDS = 0.75
# Each takes a thread and a descriptor. Further sessions and actors share the link's connection.
MAX_LINES = 32


class SocketLink(Link):
    """A subclass says how the worker is reached, and how its life is followed and ended."""

    _channel_type = Channel

    def __init__(self, pool: SegmentPool, on_packet: OnPacket, on_lost: OnLost) -> None:
        self._pool = pool
        self._handled = Progress()
        self._lines: set[ProcessLine] = set()
        self._fault: str | None = None
        with ExitStack() as undo:  # The system may refuse a process, or any of the threads.
            fill_standard_descriptors()
            ours, self._pid = self._connect(undo)
            name = f"tensact-link-{self._pid}"
            self._channel = self._channel_type(ours, name)
            undo.callback(self._channel.close)
            self._lending = Lending(pool, self._channel, "the app")
            self._channel.on_job = self._lending.release
            self._channel.start_writer()
            read = partial(self._read, on_packet, on_lost)
            self._watcher = threading.Thread(target=self._watch, name=f"{name}-reaper", daemon=True)
            self._reader = threading.Thread(target=read, name=name, daemon=True)
            self._watcher.start()
            self._reader.start()
            undo.pop_all()

    @abc.abstractmethod
    def _connect(self, undo: ExitStack) -> tuple[socket.socket, int]:
        """The socket and the worker's process id. `undo` runs if the link cannot be made."""

    @abc.abstractmethod
    def _watch(self) -> None:
        """Shut the channel down when the worker dies. A process that it forked may keep it open."""

    @abc.abstractmethod
    def _fate(self, patience: float) -> str:
        """What has become of the worker, now that the channel has ended."""

    @abc.abstractmethod
    def _end_worker(self) -> bool:
        """Have the channel end, and give whether the worker has too."""

    def stage(self, nbytes: int) -> HostArray | None:
        return self._pool.lease(nbytes)

    def send(self, body: bytes, attachments: Sequence[Attachment] = ()) -> None:
        self._channel.write_placed(body, attachments, self._lending.place, None)

    def post(self, body: bytes) -> None:
        self._channel.post(body)

    def open_line(self, name: str, body: bytes, on_answer: OnAnswer) -> Line:
        if len(self._lines) >= MAX_LINES or not hasattr(os, "eventfd") or descriptors_are_scarce():
            return super().open_line(name, body, on_answer)
        try:
            with ExitStack() as undo:
                fill_standard_descriptors()
                ours, theirs = socket.socketpair()
                far_end = Descriptor(theirs.detach())
                channel = Channel(undo.enter_context(ours), f"tensact-line-{name}", polls=True)
                links = self._channel, self._handled, self._lending
                line = ProcessLine(channel, *links, on_answer, self._on_line_ended)
                undo.pop_all()
        except (OSError, RuntimeError):  # The system has no descriptor or no thread to give.
            return super().open_line(name, body, on_answer)
        self._lines.add(line)
        self._channel.write(body, [(LINE, 0, 0)], (), far_end)
        return line

    def _on_line_ended(self, line: ProcessLine, error: BaseException | None) -> None:
        """A line that breaks takes the link with it, whose reader then says why."""
        if error is None:
            self._lines.discard(line)
            return
        if not isinstance(error, EOFError | OSError):
            self._fault = f"its link failed: {error!r}\n{traceback.format_exc()}"
        self._channel.shut_down()

    def _read(self, on_packet: OnPacket, on_lost: OnLost) -> None:
        thread_role.is_actor = True
        try:
            while True:
                self._read_packet(on_packet)
                self._handled.advance()
        except (EOFError, OSError):
            pass
        except BaseException as error:  # The supervisor logs the reason.
            self._fault = f"its link failed: {error!r}\n{traceback.format_exc()}"
        fate = self._fate(0 if self._fault else _FATE_SECONDS)
        on_lost(self._fault or f"process {self._pid} {fate}")
        self._handled.advance(math.inf)

    def _read_packet(self, on_packet: OnPacket) -> None:
        body, table, _ = self._channel.read()
        attachments: list[Attachment] = []
        for entry in table:
            self._lending.take(self._channel, entry, attachments)
        if body:
            on_packet(body, attachments)

    def close(self) -> None:
        self._channel.stop_writing()  # What the worker logs as it ends is still read.
        has_exited = self._end_worker()
        self._watcher.join()
        self._reader.join()
        for line in list(self._lines):
            line.close()
        self._channel.close()
        self._lending.end(is_borrower_alive=not has_exited)

    def disown(self) -> None:
        self._channel.disown()
        for line in self._lines:
            line.disown()
        self._lending.disown()


class ProcessLink(SocketLink):
    """To a worker of its own. On Linux that dies with the thread that makes this."""

    def _connect(self, undo: ExitStack) -> tuple[socket.socket, int]:
        self._exited = threading.Event()
        ours, theirs = socket.socketpair()
        undo.enter_context(ours)
        with theirs:
            self._process = start_worker(theirs.fileno())
        undo.callback(self._process.wait)
        undo.callback(self._process.kill)
        return ours, self._process.pid

    def _watch(self) -> None:
        self._process.wait()
        self._exited.set()
        self._channel.shut_down()

    def _fate(self, patience: float) -> str:
        self._exited.wait(patience)
        return describe_fate(self._process.returncode)

    def _end_worker(self) -> bool:
        if not self._exited.wait(_EXIT_SECONDS):
            self._process.send_signal(signal.SIGKILL)
        return True

    def disown(self) -> None:
        super().disown()
        self._process.returncode = 0  # Or Popen would warn that it is still running.
