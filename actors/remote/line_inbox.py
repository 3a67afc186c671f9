"""The inbox of an actor in a worker that reads its own line."""

import os
import queue
import select
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from tensact.actors.remote.channel import POLL_SECONDS, Channel, Progress, give_way
from tensact.actors.remote.lending import Lending
from tensact.tensors.dtypes import HostArray

Receive = Callable[[bytes, Sequence[HostArray]], None]


class LineInbox:
    """A `SimpleQueue` whose `get` reads packets when it is empty, and gives them to `receive`.

    `receive` puts their messages. Any thread may put, but only the actor may call `get`.
    """

    receive: Receive

    def __init__(
        self,
        channel: Channel,
        control: Channel,
        handled: Progress,
        lending: Lending,
        on_fault: Callable[[BaseException], None],
    ) -> None:
        self._channel, self._control, self._handled = channel, control, handled
        self._lending, self._on_fault = lending, on_fault
        self._messages: deque[Any] = deque()
        self._bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._poll = select.poll()
        self._poll.register(self._bell, select.POLLIN)
        self._poll.register(channel, select.POLLIN)
        # The descriptors are closed only while no thread is using them.
        self._lock = threading.RLock()
        self._is_waiting = self._is_reading = self._is_closed = self._has_ended = False
        self._was_brief = False

    def send(self, body: bytes, attachments: Sequence[HostArray]) -> None:
        self._channel.write_placed(body, attachments, self._lending.place, self._control)

    def put(self, message: Any) -> None:
        self._messages.append(message)
        if self._is_waiting:
            with self._lock:
                if self._bell >= 0:
                    os.eventfd_write(self._bell, 1)

    def empty(self) -> bool:
        return not self._messages

    def qsize(self) -> int:
        return len(self._messages)

    def get_nowait(self) -> Any:
        try:
            return self._messages.popleft()
        except IndexError:
            raise queue.Empty from None

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            if self._messages:
                try:
                    return self._messages.popleft()
                except IndexError:  # A kill has just taken it.
                    pass
            if not self._read_within(deadline) and not self._messages:
                raise queue.Empty

    def _read_within(self, deadline: float | None) -> bool:
        """False once the deadline has passed."""
        self._is_reading = is_open = not self._is_closed
        if not is_open:  # Its actor has been killed, and has only to notice.
            time.sleep(0.001)
            return deadline is None
        try:
            if self._has_ended or self._channel.is_drained:
                events = self._wait(deadline)
                if events is None:
                    return False
                if events and self._bell in (events[0][0], events[-1][0]):
                    os.eventfd_read(self._bell)
                    return True
            if not self._messages:
                self._read_packet()
            return True
        finally:
            self._is_reading = False
            if self._is_closed:
                self._release()

    def _wait(self, deadline: float | None) -> list[tuple[int, int]] | None:
        """In a quick exchange, keep the core awake: waking one can take longer than an op."""
        poll, start = self._poll.poll, time.monotonic()
        until = start + POLL_SECONDS * self._was_brief
        until = until if deadline is None else min(until, deadline)
        self._is_waiting = True  # Set before the look: either `put` sees it, or we see the message.
        try:
            while not self._messages:
                now = time.monotonic()
                left = 0 if now < until else None if deadline is None else max(0, deadline - now)
                if events := poll(left and 1000 * left):
                    self._was_brief = time.monotonic() - start < 2 * POLL_SECONDS
                    return events
                if now >= until:
                    return None
                give_way()
            return []
        finally:
            self._is_waiting = False

    def _read_packet(self) -> None:
        try:
            body, table, after = self._channel.read()
            if self._handled.count < after:
                self._handled.wait_for(after)
            attachments: list[HostArray] = []
            for entry in table:
                self._lending.take(self._channel, entry, attachments)
        except (EOFError, ConnectionError):  # The link says why, and ends the actor.
            if not self._has_ended:
                self._poll.unregister(self._channel)
            self._has_ended = True
        else:
            self.receive(body, attachments)

    def read_on_own_thread(self, wait_for_room: Callable[[], None]) -> None:
        """In place of `get`, for an actor that has several lines. `on_fault` gets any error."""

        def read() -> None:
            try:
                while not (self._has_ended or self._is_closed):
                    self._read_packet()
                    wait_for_room()
            except BaseException as error:
                self._on_fault(error)
            finally:
                self._is_reading = False
                if self._is_closed:
                    self._release()

        self._is_reading = True
        try:
            threading.Thread(target=read, name=self._channel.name, daemon=True).start()
        except RuntimeError:
            self._is_reading = False
            raise

    @property
    def is_taken(self) -> bool:
        """Whether it has been given to an actor, whose owner will close it."""
        return "receive" in vars(self)

    def shut_down(self) -> None:
        self._channel.shut_down()

    def close(self) -> None:
        """Call it once the actor has been killed."""
        self._channel.shut_down()
        self._is_closed = True
        self._release()

    def _release(self) -> None:
        with self._lock:
            if not self._is_reading and self._bell >= 0:
                os.close(self._bell)
                self._bell = -1
                self._channel.close()
                vars(self).pop("receive", None)  # It refers back to this.
