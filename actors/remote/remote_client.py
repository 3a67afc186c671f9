"""A worker's end of a hosted actor's line: an app's proxy, as the actor sees it."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from tensact.actors.core.address import Address
from tensact.actors.hosting.members import ATTRIBUTE, SETTER, Members
from tensact.actors.hosting.messages import (
    STREAM_WINDOW,
    Attach,
    Call,
    Consumed,
    Detach,
    Hurry,
    Withdraw,
    Workplace,
)
from tensact.actors.hosting.values import Packed, Stage
from tensact.actors.remote import actor_records as records
from tensact.actors.remote import pickling, wire
from tensact.actors.remote.answers import SendPacket
from tensact.actors.remote.hosted_session import Keep
from tensact.actors.remote.link import Attachment, opened
from tensact.actors.remote.named_actors import NamedActors
from tensact.actors.session.device_actor import DeviceAddress
from tensact.backends.execution.ledger import DeviceMemory
from tensact.tensors.dtypes import HostArray
from tensact.tensors.errors import RuntimeStateError
from tensact.tensors.failure import Failure

# A shared actor's line is not read while so much from its app is waiting for the actor.
_MAX_WAITING_CALLS = 4096
_MAX_WAITING_BYTES = 512 << 20
_PAUSE_SECONDS = 0.005


class Site(NamedTuple):
    """The device in the worker on which an actor opens its session."""

    device: DeviceAddress
    memory: DeviceMemory


class RemoteClient:
    """The only client of its actor."""

    is_shared = False

    def __init__(
        self,
        number: int,
        actor: Address,
        site: Site,
        send: SendPacket,
        stage: Stage,
        keep: Keep,
    ) -> None:
        self._number, self.actor, self._site = number, actor, site
        self._send, self._stage, self._keep = send, stage, keep

    def receive(self, record: Sequence[Any], attachments: Sequence[Attachment]) -> None:
        kind, post = record[0], self.actor.post
        if kind == records.CALL:
            _, number, name, member, has_keywords, form, nbytes = record
            parts = [self._keep(opened(each)) for each in attachments] if attachments else []
            post(Call(self, number, name, member, has_keywords, Packed(form, parts, nbytes)))
        elif kind == records.CONSUMED:
            post(Consumed(self, record[1], record[2]))
        elif kind == records.WITHDRAW:
            post(Withdraw(self, record[1]))
        elif kind == records.ATTACH:
            pickling.extend_search_path(record[1])
            post(Attach(self, partial(self._open_workplace, [attachments[0]])))
        elif kind == records.HURRY:
            post(Hurry(self))
        elif kind == records.LEAVE:
            self.leave(is_listening=True)
        else:
            raise ValueError(f"a hosted actor was sent a record of the unknown kind {kind!r}")

    def leave(self, is_listening: bool) -> None:
        """Have the actor finish with this client."""
        self.actor.drain()

    def _open_workplace(self, pickled: list[Attachment]) -> Workplace:
        """The pickle is in a list, so that this can let go of it."""
        workplace: Workplace = pickling.loads("host: the factory", pickled.pop())(self._site)
        return workplace

    def _tell(self, record: tuple[Any, ...], attachments: Sequence[HostArray] = ()) -> None:
        self._send(wire.pack((self._number, record)), attachments)

    def stage(self, nbytes: int) -> HostArray | None:
        return self._stage(nbytes)

    def describe(self, members: Members) -> None:
        self._tell((records.DESCRIBE, members))

    def answer(self, number: int, result: Packed | None, seconds: float) -> None:
        if result is None:
            self._tell((records.END, number))
        else:
            self._tell((records.ANSWER, number, result.form, result.nbytes, seconds), result.parts)

    def stream(self, number: int, item: Packed) -> None:
        self._tell((records.ITEM, number, item.form, item.nbytes), item.parts)

    def fail(self, number: int, failure: Failure, raised: BaseException | None) -> None:
        attachments: list[HostArray] = []
        described = pickling.describe_failure(failure, attachments)
        carried = None if raised is None else pickling.describe_exception(raised, attachments)
        self._tell((records.FAIL, number, described, carried), attachments)

    def dismiss(self, failure: Failure) -> None:
        attachments: list[HostArray] = []
        described = pickling.describe_failure(failure, attachments)
        self._tell((records.DISMISS, described), attachments)


class SharedClient(RemoteClient):
    """One app's client of a named actor. Nothing that it is sent may crash or swamp the actor."""

    is_shared = True

    def __init__(
        self,
        number: int,
        actor: Address,
        site: Site,
        send: SendPacket,
        stage: Stage,
        keep: Keep,
        actors: NamedActors,
        shared_as: str,
    ) -> None:
        super().__init__(number, actor, site, send, stage, keep)
        self._actors, self._shared_as = actors, shared_as
        self._has_left = False
        # The bytes of each call that the actor has yet to run, and at least their sum.
        self._waiting: dict[int, int] = {}
        self._waiting_bytes = self._records = 0

    def receive(self, record: Sequence[Any], attachments: Sequence[Attachment]) -> None:
        if not _is_well_formed(record):
            raise ValueError(f"{self.actor.name} was sent a malformed record")
        if self._has_left:
            return
        self._records += 1
        if record[0] == records.CALL:
            self._waiting[record[1]] = record[6]
            self._waiting_bytes += record[6]
        elif record[0] == records.WITHDRAW:
            self._waiting.pop(record[1], None)
        super().receive(record, attachments)
        if record[0] == records.ATTACH and self._has_left:  # Its Detach may have come first.
            self.actor.post(Detach(self))

    def wait_for_room(self) -> None:
        """Runs on the line's thread, between packets."""
        while self._is_swamping() and not self._has_left and self.actor.dead is None:
            time.sleep(_PAUSE_SECONDS)

    def _is_swamping(self) -> bool:
        if self._records >= _MAX_WAITING_CALLS:  # Of any kind, since the last look at the inbox.
            if self.actor.inbox.qsize() >= _MAX_WAITING_CALLS:
                return True
            self._records = 0
        if self._waiting_bytes > _MAX_WAITING_BYTES:
            self._waiting_bytes = sum(self._waiting.values())
        return len(self._waiting) >= _MAX_WAITING_CALLS or self._waiting_bytes > _MAX_WAITING_BYTES

    def leave(self, is_listening: bool) -> None:
        self._has_left = True
        self._actors.leave(self._shared_as, self, is_listening)

    def _open_workplace(self, pickled: list[Attachment]) -> Workplace:
        self._actors.wait_for_predecessor(self.actor)
        if self._has_left:
            raise RuntimeStateError(f"{self.actor.name} is no longer wanted")
        return super()._open_workplace(pickled)

    def answer(self, number: int, result: Packed | None, seconds: float) -> None:
        self._waiting.pop(number, None)
        super().answer(number, result, seconds)

    def stream(self, number: int, item: Packed) -> None:
        self._waiting.pop(number, None)
        super().stream(number, item)

    def fail(self, number: int, failure: Failure, raised: BaseException | None) -> None:
        self._waiting.pop(number, None)
        super().fail(number, failure, raised)


def _is_well_formed(record: Sequence[Any]) -> bool:
    """A call's form may be anything, because unpacking it can fail only that call."""
    match record:
        case (records.CALL, int(), str(), int(member), bool(), _, int(nbytes)):
            return ATTRIBUTE <= member <= SETTER and nbytes >= 0
        case (records.CONSUMED, int(), int(weight)):
            return 0 < weight <= 2 * STREAM_WINDOW
        case (records.ATTACH, tuple(path)):
            return all(type(folder) is str for folder in path)
        case (records.WITHDRAW, int()) | (records.HURRY,) | (records.LEAVE,):
            return True
    return False
