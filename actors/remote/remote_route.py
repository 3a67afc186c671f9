"""The app's end of a hosted actor's line."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tensact.actors.core.actor import ChildEnded
from tensact.actors.core.address import Address, Message
from tensact.actors.hosting.messages import Call, Hurry, Sent, Withdraw
from tensact.actors.hosting.proxy import Attachment, Job
from tensact.actors.hosting.values import Packed
from tensact.actors.remote import actor_records as records
from tensact.actors.remote import link, pickling, wire
from tensact.actors.remote.connection import Connection
from tensact.tensors.dtypes import HostArray
from tensact.tensors.errors import DeviceLost, RuntimeStateError, as_tensact_error
from tensact.tensors.failure import Failure


@dataclass(slots=True)
class OpenRoute(Message):
    route: "RemoteRoute"

    def refuse(self, failure: Failure) -> None:
        self.route.address.kill(failure)


class _FarActor(Address):
    """Stands for the actor among its device's children, so that it ends with the device."""

    def __init__(self, name: str, client: Attachment) -> None:
        super().__init__(name)
        self._client = client

    def mark_dead(self, failure: Failure) -> None:
        super().mark_dead(failure)
        assert self.dead is not None
        self._client.dismiss(self.dead)

    def drain(self) -> None:
        self.kill(Failure(RuntimeStateError(f"{self.name} is closed")))


class RemoteRoute:
    """`blueprint` is a pickled function that takes the worker's `Site`, and opens a workplace.

    Apps that share a device share the actors to which they give the same `shared_as`.
    """

    _connection: Connection
    _line: link.Line
    _device: Address

    def __init__(
        self, name: str, shared_as: str | None, blueprint: bytes, client: Attachment
    ) -> None:
        self.address: Address = _FarActor(name, client)
        self.opening: Message = OpenRoute(self)
        self._shared_as, self._blueprint, self._client = shared_as, blueprint, client
        self._number = 0
        # The device's thread opens it, and the proxy's closes it. The second of them cleans up.
        self._steps = iter(range(2))

    def open(self, device: Address, connection: Connection, number: int) -> None:
        """Runs on the device's thread."""
        del self.opening  # It refers back to this.
        self._device, self._connection, self._number = device, connection, number
        device.add_child(self.address)
        connection.proxies[number] = self
        connection.send_policy()
        name = f"{getattr(device, 'pid', '')}-{number}"
        opening = wire.HOST, number, self.address.name, self._shared_as
        self._line = connection.open_line(name, *opening)
        attachments: list[Any] = []
        wire.attach(attachments, self._blueprint)
        self._line.send(wire.pack((number, (records.ATTACH, pickling.search_path()))), attachments)
        if device.dead is not None:
            self.address.kill(device.dead)
        if next(self._steps):
            self.on_exit()

    def close(self, failure: Failure) -> None:
        self.address.kill(failure)
        if next(self._steps):
            self.on_exit()

    def on_exit(self) -> None:
        assert self.address.dead is not None
        self._line.close()
        del self._connection.proxies[self._number]
        self._connection.tell_device(wire.CLOSE, self._number, str(self.address.dead.error))
        self._device.post(ChildEnded(self.address))

    def _body(self, call: Call) -> bytes:
        form, _, nbytes = call.arguments
        fields = call.number, call.name, call.kind, call.has_keywords, form, nbytes
        return wire.pack((self._number, (records.CALL, *fields)))

    def send(self, message: Sent) -> None:
        if isinstance(message, Call):
            self._connection.send_policy()
            self._line.send(self._body(message), message.arguments.parts)
        elif isinstance(message, Withdraw):
            self._tell(records.WITHDRAW, message.number)
        elif isinstance(message, Hurry):
            self._tell(records.HURRY)
        else:
            self._tell(records.CONSUMED, message.number, message.weight)

    def _tell(self, *record: Any) -> None:
        self._line.send(wire.pack((self._number, record)))

    def leave(self) -> None:
        self._tell(records.LEAVE)

    def prepare(self, call: Call) -> tuple[Callable[[Any], object], bytes] | None:
        line = self._line
        if not line.is_direct or not self._connection.is_up_to_date():
            return None
        packet = line.packet(self._body(call), ())
        return None if packet is None else (line.unfinished.append, packet)

    def push(self) -> bool:
        return self._line.write_directly()

    def finish(self) -> None:
        self._line.finish()

    def expect_answer(self) -> None:
        self._line.expect_answer()

    def read_answer(self, number: int) -> None:
        self._line.read_directly(partial(self._take_own_answer, number))

    def _take_own_answer(self, number: int, body: bytes, attachments: Sequence[Any]) -> bool:
        record = wire.unpack(body)[1]
        if record[0] != records.ANSWER or record[1] != number or attachments:
            return False
        if not self._connection.logs.relay.is_caught_up:
            return False
        self._client.answer(number, Packed(record[2], [], record[3]), record[4])
        return not self._client.address.unanswered

    def on_answer(self, fields: Sequence[Any], attachments: Sequence[link.Attachment]) -> bool:
        """Unpickling may be slow, so on a connection that others share it is left to the proxy."""
        record, proxy = fields[0], self._client.address
        if not self._line.is_direct:
            proxy.post(Job(partial(self._take, record, attachments)))
            return False
        pending = proxy.unanswered.get(record[1]) if record[0] == records.ANSWER else None
        was_blocked = pending is not None and pending.future.has_sleeper
        self._take(record, attachments)
        return was_blocked and not proxy.unanswered

    def _take(self, record: Sequence[Any], attachments: Sequence[link.Attachment]) -> None:
        kind, client = record[0], self._client
        if kind in (records.ANSWER, records.ITEM):
            try:
                packed = Packed(record[2], list(map(self._private, attachments)), record[3])
            except Exception as error:  # It has no room here, or Ray has lost it.
                client.abandon(record[1], Failure(as_tensact_error(self.address.name, error)))
                return
            if kind == records.ANSWER:
                client.answer(record[1], packed, record[4])
            else:
                client.stream(record[1], packed)
        elif kind == records.END:
            client.answer(record[1], None, 0.0)
        elif kind == records.DESCRIBE:
            client.describe(record[1])
        elif kind == records.FAIL:
            raised = record[3] and pickling.rebuild_exception(record[3], attachments)
            raised = None if isinstance(raised, pickling.RemoteTraceback) else raised
            client.fail(record[1], pickling.rebuild_failure(record[2], attachments), raised)
        else:
            failure = pickling.rebuild_failure(record[1], attachments)
            (self._device if isinstance(failure.error, DeviceLost) else self.address).kill(failure)

    def _private(self, attachment: link.Attachment) -> HostArray:
        data = link.opened(attachment)
        is_private = data.flags.owndata or self._connection.link.give_to_user(data)
        return data if is_private else self._connection.snapshots.copy(data)
