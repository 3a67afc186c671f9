"""The actor that stands for a session in a worker: it hands over ops, and brings back answers."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tensact.actors.core.actor import Actor
from tensact.actors.core.address import WAKE, Address, Drain, HandleDropped, Message
from tensact.actors.core.replies import Waiter
from tensact.actors.remote import pickling, wire
from tensact.actors.remote.answers import Trouble
from tensact.actors.remote.encoder import WINDOW_ELEMENTS, Encoder, Freed
from tensact.actors.remote.link import Attachment, Parcel, opened
from tensact.actors.remote.remote_mailbox import Awaited, RemoteMailbox
from tensact.actors.session.messages import (
    Call,
    Compute,
    ComputeSeveral,
    Convert,
    Fetch,
    Freeze,
    Inspect,
    LoadBlob,
    Receive,
    Request,
    Send,
    Spool,
    Submit,
    Sync,
)
from tensact.actors.session.run_membership import (
    joins_run,
    opens_run,
    shape_of,
    storages_read,
    storages_written,
)
from tensact.actors.session.runs import Hold
from tensact.actors.session.transfer import Transfer, TransferMessage
from tensact.backends.cpu.conversion import convert_into
from tensact.backends.fusion.settings import MAX_RUN_OPS
from tensact.tensors import frames
from tensact.tensors.dtypes import HostArray
from tensact.tensors.errors import DeviceLost, as_tensact_error
from tensact.tensors.failure import Failure
from tensact.tensors.policy import Held

if TYPE_CHECKING:
    from tensact.actors.remote.remote_device import Connection

# A long run is cut into packets, so that the worker can start on the first.
_MAX_RECORDS = 1024
_READS = (Fetch, Spool, Sync, Inspect)


@dataclass(slots=True)
class Answered(Message):
    request: int
    value: Any
    trouble: Any
    attachments: Sequence[Attachment]


class SessionProxy(Actor):
    """Ops wait in the backlog only behind a transfer, a submit, a save or a full window."""

    def __init__(self, mailbox: RemoteMailbox, device: Address, connection: "Connection") -> None:
        super().__init__(mailbox, device)
        self.mailbox = mailbox
        self._device = device
        self._connection = connection
        self._encoder = Encoder(mailbox, connection.failures)
        self._work_done = 0
        self._closing = False
        self._abandoned: list[Transfer] = []
        # Answers that the link's thread has left to this one, and how many of those are settled.
        self._answers_posted = self._answers_settled = 0
        connection.proxies[mailbox.number] = self
        switch = partial(connection.feeds.switch, connection.tell_device, mailbox.number)
        mailbox.track_switch.listen(switch)

    def run(self) -> None:
        mailbox, encoder = self.mailbox, self._encoder
        inbox, backlog = mailbox.inbox, mailbox.backlog
        while mailbox.dead is None:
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

    def _empty_inbox(self) -> None:
        """Done before each op is handed over, so that a storage is freed right after its last."""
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
        """The hot path: a run of ops, with the checks that cannot change within it left out."""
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

        The run waits for its successors here, because the SYNC that ends a packet flushes it in
        the worker. An op that reads what the run wrote passes a full window.
        """
        mailbox, hold = self.mailbox, Hold(self.mailbox)
        backlog: deque[Any] = mailbox.backlog
        written: set[int] = set()
        for _ in range(MAX_RUN_OPS):
            shape = shape_of(backlog[0])
            written.update(self._encode_fusible(backlog.popleft()))
            self._empty_inbox()
            while not backlog and mailbox.dead is None and self._deliver_next(hold):
                self._empty_inbox()
            if not backlog or not joins_run(backlog[0], mailbox.fuses_from, shape):
                return
            is_full = self._encoder.work - self._work_done > WINDOW_ELEMENTS
            if is_full and written.isdisjoint([x.data for x in storages_read(backlog[0])]):
                return

    def _encode_fusible(self, message: Compute | Call) -> list[int]:
        """Gives the numbers of the storages that it writes."""
        if isinstance(message, Call):
            self._connection.send_policy()  # Defining its kernel sends a packet.
            self._encoder.call(message)
        else:
            self._encoder.compute(message)
        return [storage.data for storage in storages_written(message)]

    def _deliver_next(self, hold: Hold) -> bool:
        message = hold.next_message()
        if message is not None:
            self.deliver(message)
        return message is not None

    def deliver(self, message: Any) -> None:
        kind = type(message)
        if kind is Freed:
            self._encoder.free(message)
        elif kind in _ENCODERS or kind is Compute:
            self.mailbox.backlog.append(message)
        elif kind is Answered:
            self._settle(message)
            self._answers_settled += 1
        elif message is WAKE:
            for transfer in [each for each in self._abandoned if each.arrived]:
                self._abandoned.remove(transfer)
                self._encoder.discard(transfer)
        elif kind is HandleDropped:
            self.mailbox.backlog.append(Drain())
        else:
            super().deliver(message)

    def _hand_over_next(self) -> bool:
        mailbox, encoder = self.mailbox, self._encoder
        try:
            message: Any = mailbox.backlog[0]
        except IndexError:
            return False
        kind = type(message)
        held_back = (
            encoder.submit in mailbox.awaited or encoder.work - self._work_done > WINDOW_ELEMENTS
        )
        if (
            self._closing
            or encoder.barrier in mailbox.awaited
            or (held_back and kind not in _READS)
        ):
            return False
        is_run = kind in (Compute, Call) and opens_run(message, mailbox.fuses_from)
        if is_run or kind is Compute:
            del message  # It would keep its operands from being freed.
            (self._hand_over_run if is_run else self._hand_over_computes)()
            return True
        if kind is Receive:
            if not message.transfer.arrived and not message.target.cancelled:
                mailbox.track_switch.parked(message.transfer.number)
                return False
            if not encoder.receive(message):
                self._abandoned.append(message.transfer)
                mailbox.put(WAKE)
        elif kind is LoadBlob:
            self._connection.send_policy()
            if not encoder.load_blob(message):
                return True  # It stays first in line.
        else:
            self._closing = kind is Drain
            self._connection.send_policy()
            _ENCODERS[kind](encoder, message)
        # Taken out only now, so that a kill finds it whatever happened above.
        if mailbox.dead is None:
            mailbox.backlog.popleft()
        return True

    def on_crash(self, error: BaseException) -> None:
        if self.mailbox.dead is None:
            lost = DeviceLost(
                f"{self._device.name} was lost: {self.mailbox.name} crashed: {error!r}"
            )
            lost.__cause__ = error
            self._device.kill(Failure(lost))

    def on_exit(self) -> None:
        assert self.mailbox.dead is not None
        for transfer, _ in self._encoder.unannounced:
            transfer.deliver(self.mailbox.dead)
        # These hold frozen buffers, which must not wait for this actor to be collected.
        self._encoder.unannounced.clear()
        self._abandoned.clear()
        self._encoder.write_off()
        self.mailbox.track_switch.listen(None)
        del self._connection.proxies[self.mailbox.number]
        self._connection.tell_device(wire.CLOSE, self.mailbox.number, str(self.mailbox.dead.error))

    def on_answer(
        self, request: int, value: Any, trouble: Any, attachments: Sequence[Attachment]
    ) -> None:
        """Runs on the link's thread, which settles only what is quick and runs no user's code."""
        mailbox, answer = self.mailbox, Answered(request, value, trouble, attachments)
        awaited = mailbox.awaited.get(request)
        if awaited is None:
            return
        message = awaited.message
        if (
            trouble is None
            and self._answers_posted == self._answers_settled
            and awaited.staged is None
            and (message is None or type(getattr(message, "reply", None)) is Waiter)
            and (not attachments or isinstance(attachments[0], np.ndarray))
        ):
            self._settle(answer)
            if mailbox.backlog:
                mailbox.put(WAKE)
        else:
            self._answers_posted += 1
            mailbox.post(answer)

    def _settle(self, answer: Answered) -> None:
        mailbox = self.mailbox
        awaited = mailbox.awaited.get(answer.request)
        if awaited is None:
            return
        failure = raised = None
        if answer.trouble is not None:
            failure, raised = self._take_trouble(Trouble(*answer.trouble), answer.attachments)
        message, value = awaited.message, None
        if failure is None and message is not None:
            try:
                value = self._value(awaited, answer)
            except Exception as error:
                failure = Failure(as_tensact_error(type(message).__name__.lower(), error))
        if failure is not None and isinstance(message, Submit):
            mailbox.unseen.add(failure)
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
            raised = None  # It could not cross, so the failure stands for it.
        return trouble.failure and rebuilt(trouble.failure), raised

    def _value(self, awaited: Awaited, answer: Answered) -> Any:
        message = awaited.message
        if isinstance(message, Fetch):
            if message.into is not None and awaited.staged is not None and message.reply.begin():
                assert awaited.spec is not None
                convert_into(wire.as_array(awaited.staged, awaited.spec), message.into)
                return message.into
            return self._snapshot(awaited, answer)
        if isinstance(message, Send):
            target = message.transfer.target
            payload = awaited.staged if answer.value is None else answer.attachments[answer.value]
            # Another worker takes the payload where it lies, so the app never copies it.
            if isinstance(target, RemoteMailbox) and (
                target.link.carries_parcels or not isinstance(payload, Parcel)
            ):
                return payload
            return self._snapshot(awaited, answer)
        if isinstance(message, Submit):
            return pickling.loads("submit: the result", answer.attachments[answer.value])
        if isinstance(message, Inspect):
            return Held(message.storage.spec, *answer.value)
        return None

    def _snapshot(self, awaited: Awaited, answer: Answered) -> HostArray:
        assert awaited.spec is not None
        if awaited.staged is None:
            data = opened(answer.attachments[answer.value])
        else:
            data = self._connection.snapshots.copy(awaited.staged)
        return wire.as_array(data, awaited.spec)


_ENCODERS: dict[type, Callable[[Encoder, Any], Any]] = {
    ComputeSeveral: Encoder.compute_several,
    Call: Encoder.call,
    Fetch: Encoder.fetch,
    Spool: Encoder.spool,
    LoadBlob: Encoder.load_blob,
    Send: Encoder.send,
    Receive: Encoder.receive,
    Submit: Encoder.submit_call,
    Sync: Encoder.sync,
    Drain: Encoder.sync,
    Inspect: Encoder.inspect,
    Freeze: Encoder.freeze,
    Convert: Encoder.convert,
}
