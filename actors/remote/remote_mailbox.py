"""The mailbox of a session that runs in a worker. Callers use it as they do any other."""

from dataclasses import dataclass
from typing import Any

from tensact.actors.core.address import WAKE, Message, refuse
from tensact.actors.remote import wire
from tensact.actors.remote.link import Link
from tensact.actors.session.mailbox import Limits, Mailbox
from tensact.backends.execution.ledger import SessionMemory
from tensact.backends.fusion.settings import FUSION_ON, FusionSettings
from tensact.tensors.dtypes import HostArray
from tensact.tensors.spec import Spec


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


class RemoteMailbox(Mailbox):
    # Set by the device, before the session opens.
    link: Link
    number: int

    def __init__(
        self, name: str, limits: Limits, memory: SessionMemory, fusion: FusionSettings = FUSION_ON
    ) -> None:
        super().__init__(name, limits, memory, fusion)
        self.awaited: dict[int, Awaited] = {}

    def stage(self, spec: Spec) -> HostArray:
        staged = self.link.stage(spec.nbytes) if self.dead is None else None
        return super().stage(spec) if staged is None else wire.as_array(staged, spec)

    def wind_down(self) -> None:
        super().wind_down()
        self.put(WAKE)  # The proxy tells the worker.

    def sweep(self) -> None:
        assert self.dead is not None
        for request in list(self.awaited):
            awaited: Any = self.awaited.pop(request, None)
            refuse(awaited and awaited.message, self.dead)
        super().sweep()
