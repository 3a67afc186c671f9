"""The actor that stands for a session in a worker: it hands over ops, and brings back answers."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tensact.actors.core.actor import Actor
from tensact.actors.core.address import WAKE, Address, Drain, HandleDropped, Message, lose_device
from tensact.actors.core.replies import Waiter
from tensact.actors.remote import pickling, wire
from tensact.actors.remote.answers import Trouble
from tensact.actors.remote.connection import Connection
from tensact.actors.remote.direct_exchange import DirectExchange
from tensact.actors.remote.encoder import ENCODERS, WINDOW_ELEMENTS, Encoder, Freed
from tensact.actors.remote.link import Attachment, Parcel, opened
from tensact.actors.remote.remote_mailbox import Awaited, RemoteMailbox
from tensact.actors.session.messages import (
    Call,
    Compute,
    Fetch,
    Inspect,
    LoadBlob,
    Produce,
    Request,
    RunProgram,
    Send,
    Spool,
    Submit,
    Sync,
)
from tensact.actors.session.run_membership import opens_run, storages_read
from tensact.actors.session.runs import take_run
from tensact.actors.session.transfer import TransferMessage
from tensact.backends.cpu.conversion import convert_into
from tensact.tensors import frames
from tensact.tensors.dtypes import HostArray
from tensact.tensors.errors import as_tensact_error
from tensact.tensors.failure import Failure
from tensact.tensors.policy import Held
from tensact.tensors.storage import claim_all

# A long series of ops is cut into packets, so that the worker can start on the first.
_MAX_RECORDS = 1024
# The ticks for which it naps on, after the last request that a caller has sent itself.
_PATIENCE = 3
_READS = (Fetch, Spool, Sync, Inspect)


@dataclass(slots=True)
class Answered(Message):
    request: int
    value: Any
    trouble: Any
    attachments: Sequence[Attachment]


class SessionProxy(Actor):
    """Moves messages from the inbox to the backlog, and from there into packets for the worker.

    The backlog waits only behind a transfer, a submit, a save or a full window (`WINDOW_ELEMENTS`).
    """

    def __init__(self, mailbox: RemoteMailbox, device: Address, connection: Connection) -> None:
        super().__init__(mailbox, device)
        self.mailbox = mailbox
        self._device = device
        self._connection = connection
        self._encoder = Encoder(mailbox, connection)
        self._work_done = 0
        self._closing = self._has_blocked_caller = False
        self._direct = DirectExchange(mailbox, self._encoder, connection, self._take_own_answer)
        mailbox.request_directly = self._direct.request
        # How many answers the line's thread has left to this one, and how many are settled. While
        # any is waiting, later ones must be posted too, to keep their order.
        self._answers_posted = self._answers_settled = 0
        connection.proxies[mailbox.number] = self
        switch = partial(connection.feeds.switch, connection.tell_device, mailbox.number)
        mailbox.track_switch.listen(switch)

    def run(self) -> None:
        mailbox, encoder = self.mailbox, self._encoder
        inbox, backlog = mailbox.inbox, mailbox.backlog
        while mailbox.dead is None:
            if self._has_blocked_caller and not backlog:
                self._nap()
            else:
                self.deliver(inbox.get())
            while mailbox.dead is None:
                if not inbox.empty():
                    self._empty_inbox()
                if backlog and len(encoder.records) < _MAX_RECORDS and self._hand_over_next():
                    continue
                if not encoder.records:
                    break
                self._connection.send_policy()
                encoder.flush()

    def _nap(self) -> None:
        mailbox, self._has_blocked_caller = self.mailbox, False
        mailbox.nap.forget_calls()
        mailbox.nap.take(lambda: not mailbox.inbox.empty(), _PATIENCE)
        self._direct.undo()
        while mailbox.taken:
            self.deliver(mailbox.taken[0])
            del mailbox.taken[0]  # Only now, so that a kill finds it.
        if mailbox.awaited:
            mailbox.line.finish()

    def _empty_inbox(self) -> None:
        """Runs between ops, so that the worker frees a storage right after its last use."""
        mailbox = self.mailbox
        inbox = mailbox.inbox
        while not inbox.empty() and mailbox.dead is None:
            message = inbox.get()
            if type(message) is Compute:
                mailbox.backlog.append(message)
            elif type(message) is Freed:
                self._encoder.free(message)
            else:
                self.deliver(message)

    def _hand_over_computes(self) -> None:
        """The hot path: small ops in a row, without the checks that cannot change between them."""
        backlog: deque[Any] = self.mailbox.backlog
        encoder, inbox = self._encoder, self.mailbox.inbox
        records, window_end = encoder.records, self._work_done + WINDOW_ELEMENTS
        fuses_from = self.mailbox.fuses_from
        while True:
            encoder.compute(backlog.popleft())
            if not inbox.empty():
                self._empty_inbox()
            if not backlog or type(backlog[0]) is not Compute:
                return
            if encoder.work > window_end or len(records) >= _MAX_RECORDS:
                return
            if backlog[0].plan.fusible_bytes >= fuses_from:
                return

    def _hand_over_run(self) -> None:
        """Put a run of large ops in one packet, with the frees that show what it need not store.

        The run waits for more ops here, because the SYNC that ends a packet would end the run in
        the worker. An op that reads what the run wrote may pass a full window.
        """
        written: set[int] = set()

        def admits(op: Compute | Call) -> bool:
            return not self._is_window_full() or any(x.data in written for x in storages_read(op))

        for op in take_run(self.mailbox, self.deliver, admits):
            if isinstance(op, Call):
                self._connection.send_policy()  # Defining its kernel sends a packet.
            ENCODERS[type(op)](self._encoder, op)
            written.update([storage.data for storage in op.written()])
            del op  # It would keep its operands from being freed.
            self._empty_inbox()

    def _is_window_full(self) -> bool:
        return self._encoder.work - self._work_done > WINDOW_ELEMENTS

    def deliver(self, message: Any) -> None:
        kind = type(message)
        if kind is Freed:
            self._encoder.free(message)
        elif kind in ENCODERS:
            self.mailbox.backlog.append(message)
        elif kind is Answered:
            self._settle(message)
            self._answers_settled += 1
        elif message is WAKE:
            self._encoder.discard_abandoned()
            self._encoder.stop_loops()
        elif kind is HandleDropped:
            self.mailbox.backlog.append(Drain())
        else:
            super().deliver(message)

    def _hand_over_next(self) -> bool:
        """Encode what is first in the backlog. False if that has to wait."""
        mailbox, encoder = self.mailbox, self._encoder
        try:
            message: Any = mailbox.backlog[0]
        except IndexError:
            return False
        kind = type(message)
        if self._closing or encoder.barrier in mailbox.awaited:
            return False
        if kind not in _READS and (encoder.submit in mailbox.awaited or self._is_window_full()):
            return False
        is_run = kind in (Compute, Call) and opens_run(message, mailbox.fuses_from)
        if is_run or kind is Compute:
            del message  # It would keep its operands from being freed.
            (self._hand_over_run if is_run else self._hand_over_computes)()
            return True
        if mailbox.parks_on(message):
            return False
        self._closing = kind is Drain
        is_blocked = type(getattr(message, "reply", None)) is Waiter
        self._has_blocked_caller = is_blocked and mailbox.line.is_direct
        self._connection.send_policy()
        is_whole = ENCODERS[kind](encoder, message)
        if kind is LoadBlob and not is_whole:
            return True  # It stays first in line, for its next piece.
        # Taken out only now, so that a kill finds it whatever happened above.
        if mailbox.dead is None:
            mailbox.backlog.popleft()
        return True

    def on_crash(self, error: BaseException) -> None:
        if self.mailbox.dead is None:
            lose_device(self._device, f"{self.mailbox.name} crashed: {error!r}", error)

    def on_exit(self) -> None:
        assert self.mailbox.dead is not None
        self._encoder.close()
        self.mailbox.track_switch.listen(None)
        self.mailbox.line.close()  # First, or the worker's closing its end would be a loss.
        del self._connection.proxies[self.mailbox.number]
        self._connection.tell_device(wire.CLOSE, self.mailbox.number, str(self.mailbox.dead.error))
        self.mailbox.request_directly = lambda _: False
        del self._direct  # It refers back to this.

    def on_answer(self, fields: Sequence[Any], attachments: Sequence[Attachment]) -> bool:
        """Runs on the line's thread. An answer that is slow or may run user code is posted on."""
        request, value, state, trouble = fields
        mailbox, answer = self.mailbox, Answered(request, value, trouble, attachments)
        self._take_state(state)
        awaited = mailbox.awaited.get(request)
        if awaited is None and request != wire.UNASKED:
            return False
        if awaited is None or not self._is_plain(awaited, answer):
            self._answers_posted += 1
            mailbox.post(answer)
            return False
        self._settle(answer)
        if mailbox.backlog:
            mailbox.post(WAKE)
        return awaited.message is not None and not mailbox.awaited

    def _take_own_answer(self, message: Any, body: bytes, attachments: Sequence[Any]) -> bool:
        """`on_answer`, on a caller's thread. It does no harm for the line's reader to repeat it."""
        _, request, value, state, trouble = wire.unpack(body)
        mailbox = self.mailbox
        awaited: Any = mailbox.awaited.get(request)
        if awaited is None or awaited.message is not message or trouble is not None or attachments:
            return False
        if not self._connection.logs.relay.is_caught_up:
            return False
        reply, spec = message.reply, awaited.spec
        self._take_state(state)
        self._work_done = awaited.work
        mailbox.retire(awaited.nbytes - mailbox.done_bytes, awaited.ops - mailbox.done_ops)
        reply.settle(None if spec is None else wire.array_of(value, spec))
        mailbox.awaited.pop(request, None)
        if mailbox.backlog:
            mailbox.post(WAKE)
        return True

    def _take_state(self, state: Any) -> None:
        mailbox = self.mailbox
        mailbox.gpu = state[0]
        mailbox.tally.restore(state[1])
        mailbox.memory.own.unbacked = state[2] and frozenset(state[2])

    def _is_plain(self, awaited: Awaited, answer: Answered) -> bool:
        message, attachments = awaited.message, answer.attachments
        return (
            answer.trouble is None
            and self._answers_posted == self._answers_settled
            and awaited.staged is None
            and (
                message is None
                or type(getattr(message, "reply", None)) is Waiter
                or awaited.in_worker is not None
            )
            and (not attachments or isinstance(attachments[0], np.ndarray))
        )

    def _settle(self, answer: Answered) -> None:
        mailbox = self.mailbox
        awaited = mailbox.awaited.get(answer.request)
        failure = raised = None
        if answer.trouble is not None and mailbox.dead is None:
            failure, raised = self._take_trouble(Trouble(*answer.trouble), answer.attachments)
        if awaited is None or (answer.trouble is not None and mailbox.dead is not None):
            return  # A kill refuses all that is awaited.
        message, value = awaited.message, None
        if failure is None and message is not None:
            try:
                value = self._value(awaited, answer)
            except Exception as error:
                failure = Failure(as_tensact_error(type(message).__name__.lower(), error))
        if failure is not None and isinstance(message, Submit):
            mailbox.unseen.add(failure)
        if isinstance(message, RunProgram) and not claim_all(message.targets):
            self._encoder.cancel(message)  # It was cancelled just as it ended.
        self._work_done = awaited.work
        mailbox.retire(awaited.nbytes - mailbox.done_bytes, awaited.ops - mailbox.done_ops)
        if isinstance(message, Request):
            if failure is None:
                message.reply.settle(value)
            else:
                message.reply.fail(failure, raised)
        elif isinstance(message, Send):
            header = frames.pack_header(message.transfer.spec)
            message.transfer.deliver(failure or TransferMessage(header, value))
        elif isinstance(message, Drain):
            super().on_drain()
        mailbox.awaited.pop(answer.request, None)

    def _take_trouble(
        self, trouble: Trouble, attachments: Sequence[Attachment]
    ) -> tuple[Failure | None, BaseException | None]:
        def rebuilt(described: Any) -> Failure:
            return self._connection.failures.rebuild(described, attachments)

        self.mailbox.unseen.add(*map(rebuilt, trouble.news))
        if trouble.device_death is not None:
            self._device.kill(rebuilt(trouble.device_death))
        elif trouble.session_death is not None:
            self.mailbox.kill(rebuilt(trouble.session_death))
        raised = trouble.raised and pickling.rebuild_exception(trouble.raised, attachments)
        if isinstance(raised, pickling.RemoteTraceback):
            raised = None  # It could not be pickled, so the failure is raised in its place.
        return trouble.failure and rebuilt(trouble.failure), raised

    def _value(self, awaited: Awaited, answer: Answered) -> Any:
        message = awaited.message
        if isinstance(message, Fetch):
            if message.into is not None and awaited.staged is not None and message.reply.begin():
                assert awaited.spec is not None
                convert_into(wire.as_array(awaited.staged, awaited.spec), message.into)
                return message.into
            return self._snapshot(awaited, answer)
        if awaited.in_worker is not None:
            return awaited.in_worker
        if isinstance(message, Send):
            target = message.transfer.target
            if type(answer.value) is bytes:
                return self._snapshot(awaited, answer)
            payload = awaited.staged if answer.value is None else answer.attachments[answer.value]
            # Another worker takes the payload where it lies, so the app never copies it.
            if isinstance(target, RemoteMailbox) and (
                target.link.carries_parcels or not isinstance(payload, Parcel)
            ):
                return payload
            return self._snapshot(awaited, answer)
        if isinstance(message, Produce):
            place, made = answer.value
            storages = [self._encoder.adopt(*each) for each in made]
            return pickling.loads(
                f"{message.name}: the result", answer.attachments[place]
            ), storages
        if isinstance(message, Submit):
            return pickling.loads("submit: the result", answer.attachments[answer.value])
        if isinstance(message, Inspect):
            return Held(message.storage.spec, *answer.value)
        return None

    def _snapshot(self, awaited: Awaited, answer: Answered) -> HostArray:
        assert awaited.spec is not None
        if type(answer.value) is bytes:
            return wire.array_of(answer.value, awaited.spec)
        if awaited.staged is None:
            data = opened(answer.attachments[answer.value])
        else:
            data = self._connection.snapshots.copy(awaited.staged)
        return wire.as_array(data, awaited.spec)
