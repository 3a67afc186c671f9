"""A caller who waits on an idle session writes its packet and reads the answer itself."""

import itertools
import queue
from collections.abc import Callable
from functools import partial
from typing import Any

from tensact.actors.remote import wire
from tensact.actors.remote.connection import Connection
from tensact.actors.remote.encoder import ENCODERS, Checkpoint, Encoder, Freed
from tensact.actors.remote.remote_mailbox import RemoteMailbox, is_brief
from tensact.actors.session.messages import Fetch, RunProgram, Sync


class DirectExchange:
    """It borrows the napping proxy's encoder.

    Ctrl-C may strike at any call, so nothing counts until the one line that hands the packet to
    the line. Until then the proxy can undo it all, and hand the same messages over itself.
    """

    def __init__(
        self,
        mailbox: RemoteMailbox,
        encoder: Encoder,
        connection: Connection,
        take: Callable[..., bool],
    ) -> None:
        self._mailbox, self._encoder, self._connection = mailbox, encoder, connection
        self._take = take
        self._checkpoint: Checkpoint | None = None
        self._sent: object = None

    def request(self, message: Fetch | Sync) -> bool:
        """False if the message has to be posted as usual."""
        if type(message) is Fetch and message.source.spec.nbytes > wire.MAX_IN_BODY:
            return False
        mailbox = self._mailbox
        if mailbox.nap.borrow(self._write, message):
            self._sent = None
            mailbox.line.read_directly(partial(self._take, message))
        elif self._sent is not message:
            return False
        if mailbox.dead is not None:
            mailbox.sweep()
        return True

    def _write(self, request: Fetch | Sync) -> bool:
        mailbox, encoder = self._mailbox, self._encoder
        taken, line = mailbox.taken, mailbox.line
        is_idle = not (mailbox.awaited or taken or mailbox.backlog or self._checkpoint)
        if not is_idle or not self._connection.is_up_to_date():
            return False
        try:  # One C call, so that no message can be lost between the two queues.
            taken.extend(itertools.starmap(mailbox.inbox.get_nowait, [()] * mailbox.inbox.qsize()))
        except queue.Empty:  # A kill has just emptied it.
            return False
        for message in taken:
            kind = type(message)
            if kind is not Freed and not is_brief(message):
                return False
            if kind is RunProgram and not encoder.has_defined(message.program):
                return False
        self._checkpoint = encoder.checkpoint(request)
        for message in taken:
            _ENCODERS[type(message)](encoder, message)
        _ENCODERS[type(request)](encoder, request)
        packet = line.packet(*encoder.contents())
        if packet is None or mailbox.dead is not None:
            self.undo()
            return False
        line.unfinished = [packet]; encoder.records = []; encoder.attachments = []; mailbox.taken = []; self._checkpoint = None; self._sent = request  # noqa: E501, E702  # fmt: skip
        return line.write_directly()

    def undo(self) -> None:
        """Take back what a caller had begun to encode. Only the encoder's holder may call this."""
        if self._checkpoint is not None:
            self._encoder.roll_back(self._checkpoint, self._mailbox.taken)
            self._checkpoint = None


_ENCODERS: dict[type, Callable[[Encoder, Any], Any]] = {**ENCODERS, Freed: Encoder.free}
