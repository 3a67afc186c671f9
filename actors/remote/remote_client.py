"""A worker's end of a hosted actor's line: an app's proxy, as the actor sees it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from tensact.actors.core.address import Address
from tensact.actors.hosting.members import Members
from tensact.actors.hosting.messages import Attach, Call, Consumed, Hurry, Withdraw, Workplace
from tensact.actors.hosting.values import Packed, Stage
from tensact.actors.remote import actor_records as records
from tensact.actors.remote import pickling, wire
from tensact.actors.remote.answers import SendPacket
from tensact.actors.remote.hosted_session import Keep
from tensact.actors.remote.link import Attachment, opened
from tensact.actors.session.device_actor import DeviceAddress
from tensact.backends.execution.ledger import DeviceMemory
from tensact.tensors.dtypes import HostArray
from tensact.tensors.failure import Failure


class Site(NamedTuple):
    """The device in the worker on which an actor opens its session."""

    device: DeviceAddress
    memory: DeviceMemory


class RemoteClient:
    """`leave` has the actor finish with this client."""

    def __init__(
        self,
        number: int,
        actor: Address,
        site: Site,
        send: SendPacket,
        stage: Stage,
        keep: Keep,
        leave: Callable[["RemoteClient"], None],
    ) -> None:
        self._number, self.actor, self._site = number, actor, site
        self._send, self._stage, self._keep, self._leave = send, stage, keep, leave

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
            post(Attach(self, partial(_open_workplace, [attachments[0]], self._site)))
        elif kind == records.HURRY:
            post(Hurry(self))
        elif kind == records.LEAVE:
            self._leave(self)
        else:
            raise ValueError(f"a hosted actor was sent a record of the unknown kind {kind!r}")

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


def _open_workplace(pickled: list[Attachment], site: Site) -> Workplace:
    """The pickle is in a list, so that this can let go of it."""
    workplace: Workplace = pickling.loads("host: the factory", pickled.pop())(site)
    return workplace
