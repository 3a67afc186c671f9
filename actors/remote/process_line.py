"""The app's end of a line: the socket that one session or hosted actor has to its worker."""

import threading
from collections.abc import Callable, Sequence

from tensact.actors.core.naps import Nap
from tensact.actors.core.replies import thread_role
from tensact.actors.remote.channel import INLINE, Channel, Progress, framed
from tensact.actors.remote.lending import Lending
from tensact.actors.remote.link import Attachment, Line, OnAnswer
from tensact.tensors.dtypes import HostArray

# The reader goes back to reading after a tick in which no caller has read.
_TICK_SECONDS = 0.01


class ProcessLine(Line):
    is_direct = True

    def __init__(
        self,
        channel: Channel,
        control: Channel,
        handled: Progress,
        lending: Lending,
        on_answer: OnAnswer,
        on_end: Callable[["ProcessLine", BaseException | None], None],
    ) -> None:
        self._channel, self._control, self._handled = channel, control, handled
        self._lending, self._on_end = lending, on_end
        self._nap = Nap(_TICK_SECONDS)
        self._is_closed = False
        self.unfinished = []
        self._reader = threading.Thread(
            target=self._read, args=(on_answer,), name=channel.name, daemon=True
        )
        self._reader.start()

    def send(self, body: bytes, attachments: Sequence[Attachment] = ()) -> None:
        self.finish()
        self._channel.write_placed(body, attachments, self._lending.place, self._control)

    def finish(self) -> None:
        if self.unfinished:
            packet, *sent = self.unfinished
            self.unfinished.clear()
            self._channel.write_framed(packet[sum(sent) :])
        self._nap.end()

    def packet(self, body: bytes, attachments: Sequence[HostArray]) -> bytes | None:
        if self.unfinished or self._channel.unsent:
            return None
        table = [(INLINE, 0, each.nbytes) for each in attachments] if attachments else ()
        return framed(body, table, attachments, self._control.count)

    def write_directly(self) -> bool:
        unfinished = self.unfinished
        self._channel.send_directly(unfinished)
        if len(unfinished) < 2 or unfinished[1] != len(unfinished[0]):
            return False
        unfinished.clear()
        return True

    def read_directly(self, take: OnAnswer) -> None:
        self._nap.borrow(self._read_one, take)

    def expect_answer(self) -> None:
        self._nap.end()

    def _read_one(self, take: OnAnswer) -> bool:
        packet = self._channel.peek_directly()
        if packet is None or packet[2] > self._handled.count or not take(packet[0], packet[1]):
            return False
        self._channel.peeked = []
        return True

    def _read(self, on_answer: OnAnswer) -> None:
        thread_role.is_actor = True
        try:
            while True:
                if self._read_packet(on_answer) and self._channel.is_drained:
                    self._nap.take(lambda: False, 1)
        except BaseException as error:
            if not self._is_closed:
                self._on_end(self, error)

    def _read_packet(self, on_answer: OnAnswer) -> bool:
        body, table, after = self._channel.read()
        self._handled.wait_for(after)
        attachments: list[Attachment] = []
        for entry in table:
            self._lending.take(self._channel, entry, attachments)
        self._nap.forget_calls()
        return on_answer(body, attachments)

    def close(self) -> None:
        self._is_closed = True
        self._channel.shut_down()
        self._nap.end()
        self._reader.join()
        self._channel.close()
        self._on_end(self, None)

    def disown(self) -> None:
        self._channel.disown()
