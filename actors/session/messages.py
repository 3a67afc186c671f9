"""What a session actor can be asked. `Work` needs room in the mailbox; the rest need none."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tensact.actors.core.address import Message
from tensact.actors.core.caller_context import CallerContext
from tensact.actors.core.replies import Reply
from tensact.actors.session.transfer import Transfer
from tensact.tensors.dtypes import HostArray
from tensact.tensors.failure import Failure
from tensact.tensors.plan import Plan
from tensact.tensors.storage import Ref, Storage

if TYPE_CHECKING:
    from tensact.backends.kernels.invocation import KernelCall


@dataclass(slots=True)
class Compute(Message):
    """Work: run one op. `target` is its new storage, or the one that it writes in place."""

    plan: Plan
    operands: Sequence[Any]
    target: Storage


@dataclass(slots=True)
class ComputeSeveral(Message):
    """Work: run an op that has several results, each with a new storage."""

    plan: Plan
    operands: Sequence[Any]
    targets: Sequence[Storage]


@dataclass(slots=True)
class Call(Message):
    """Work: run a kernel."""

    call: "KernelCall"


@dataclass(slots=True)
class LoadBlob(Message):
    """Work: write a blob's elements, which are on loan, into a tensor piece by piece."""

    source: HostArray
    destination: Ref


@dataclass(slots=True)
class Revive(Message):
    """The ops that follow overwrite all of this storage between them, so its failure ends."""

    storage: Storage


@dataclass(slots=True)
class Send(Message):
    """Work: put a tensor into a transfer."""

    source: Ref
    transfer: Transfer

    def refuse(self, failure: Failure) -> None:
        self.transfer.deliver(failure)


@dataclass(slots=True)
class Receive(Message):
    """Work: fill a storage from a transfer. The session parks until that has arrived."""

    transfer: Transfer
    target: Storage


@dataclass(slots=True)
class Request(Message):
    reply: Reply

    def refuse(self, failure: Failure) -> None:
        self.reply.fail(failure)


@dataclass(slots=True)
class Submit(Request):
    """Work: call a user's function on lent tensors."""

    fn: Callable[..., Any]
    tensors: Sequence[Ref]
    writable: Sequence[bool]
    context: CallerContext = field(default_factory=CallerContext)


@dataclass(slots=True)
class Fetch(Request):
    """Reply with a snapshot, which may be `into` itself."""

    source: Ref
    into: HostArray | None = None
    # In a worker, the number of the transfer that this is the send of.
    transfer: int | None = None


@dataclass(slots=True)
class Spool(Fetch):
    """One of many reads in a row, whose replies let go of each snapshot as they get it."""

    # Whether later messages wait for its reply, so that the snapshots cannot pile up.
    is_barrier: bool = False


class FetchOnDevice(Fetch):
    """Reply with a snapshot in GPU memory. Only for a native CUDA session."""

    __slots__ = ()


@dataclass(slots=True)
class Inspect(Request):
    """Reply with how a storage is held."""

    storage: Storage


class Sync(Request):
    """Reply once all that came before is complete."""

    __slots__ = ()


@dataclass(slots=True)
class Freeze(Message):
    storage: Storage


@dataclass(slots=True)
class Convert(Message):
    storage: Storage
    strided: bool
