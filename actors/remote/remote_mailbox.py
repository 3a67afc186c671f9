"""The mailbox of a session that runs in a worker. Callers use it as they do any other."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tensact.actors.core.address import WAKE, Message, refuse
from tensact.actors.core.naps import DIRECT_FROM_SECONDS, Nap
from tensact.actors.core.replies import Waiter
from tensact.actors.remote import wire
from tensact.actors.remote.link import Line, Link
from tensact.actors.remote.segments import MIN_BYTES
from tensact.actors.session.mailbox import Limits, Mailbox
from tensact.actors.session.messages import Compute, Fetch, RunProgram, Sync
from tensact.backends.execution.ledger import SessionMemory
from tensact.backends.fusion.settings import FUSION_ON, FusionSettings
from tensact.tensors.dtypes import HostArray
from tensact.tensors.spec import Spec

_BRIEF_ELEMENTS = 1 << 13
# So many brief ops may wait for a request to go along with, for one or two ticks.
_MAX_DEFERRED = 32
_TICK_SECONDS = 0.002
_DIRECT = (Fetch, Sync)


@dataclass(slots=True)
class Awaited:
    """A request that is in the worker. Its answer also says that all earlier work is complete."""

    message: Message | None
    # Running totals of what was handed over, up to and including this request.
    ops: int
    nbytes: int
    work: int
    # For a snapshot: its spec, and any shared memory that the worker is to write it into.
    spec: Spec | None = None
    staged: HostArray | None = None
    # For a transfer that stays in the worker: what stands for its payload.
    in_worker: object = None


def is_brief(message: Any) -> bool:
    """Whether it is an op that takes less time than waking the proxy would."""
    if type(message) is Compute:
        plan = message.plan
        return bool(plan.size <= _BRIEF_ELEMENTS and plan.cost < MIN_BYTES)
    if type(message) is not RunProgram or message.program.has_loop:
        return False
    return message.program.work <= _BRIEF_ELEMENTS and message.cost < MIN_BYTES


class RemoteMailbox(Mailbox):
    """After a caller has waited for an answer, the proxy naps, since that caller may ask again.

    A few brief ops then stay in the inbox, for that caller to send along with its next request.
    """

    # Set by the device, before the session opens.
    link: Link
    line: Line
    number: int

    def __init__(
        self, name: str, limits: Limits, memory: SessionMemory, fusion: FusionSettings = FUSION_ON
    ) -> None:
        super().__init__(name, limits, memory, fusion)
        self.awaited: dict[int, Awaited] = {}
        self.nap = Nap(_TICK_SECONDS)
        # Messages that a caller has taken from the inbox. They come before those still in it.
        self.taken: list[Any] = []
        # Set by the proxy: sends a request on the caller's thread, or else gives False.
        self.request_directly: Callable[[Any], bool] = lambda _: False

    def send(self, message: Message, cost: int, in_turn: bool = False) -> int:
        ticket = Mailbox.send(self, message, cost, in_turn)
        if self.nap.is_on and (ticket - self.done_ops > _MAX_DEFERRED or not is_brief(message)):
            self.nap.end()
        return ticket

    def post(self, message: Any) -> None:
        if self.nap.is_on and type(message) in _DIRECT and self.dead is None:
            reply = message.reply
            can_wait = type(reply) is Waiter and reply.waits_at_least(DIRECT_FROM_SECONDS)
            if can_wait and self.request_directly(message):
                return
        super().post(message)
        self.nap.end()

    def rouse(self) -> None:
        self.nap.end()

    def stage(self, spec: Spec) -> HostArray:
        staged = self.link.stage(spec.nbytes) if self.dead is None else None
        return super().stage(spec) if staged is None else wire.as_array(staged, spec)

    def wind_down(self) -> None:
        super().wind_down()
        self.post(WAKE)  # The proxy tells the worker.

    def sweep(self) -> None:
        assert self.dead is not None
        for request in list(self.awaited):
            awaited: Any = self.awaited.pop(request, None)
            refuse(awaited and awaited.message, self.dead)
        for message in self.taken.copy():
            refuse(message, self.dead)
        super().sweep()
        self.nap.end()
