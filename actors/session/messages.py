"""The messages that a session takes, wherever it runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tensact.actors.core.address import Message
from tensact.actors.core.caller_context import CallerContext
from tensact.actors.core.replies import Reply
from tensact.actors.session.transfer import Transfer, TransferMessage
from tensact.tensors.dtypes import HostArray
from tensact.tensors.failure import Failure, cancellation
from tensact.tensors.plan import Plan
from tensact.tensors.program import Program
from tensact.tensors.storage import Ref, Storage, claim_all, storage_of

if TYPE_CHECKING:
    from tensact.backends.kernels.invocation import KernelCall


class Work(Message):
    """A message that needs room in the mailbox, and that writes storages.

    A session, or the proxy of one in a worker, calls `begin` when the work's turn comes.
    """

    __slots__ = ()

    def begin(self) -> Failure | None:
        """None if the work is to run; it cannot be cancelled from then on.

        Otherwise the work is skipped, and the storages that it writes get this failure.
        """
        return None

    def written(self) -> Sequence[Storage]:
        raise NotImplementedError


@dataclass(slots=True)
class Compute(Work):
    """Run one op. `target` is its new storage, or the one that it writes in place."""

    plan: Plan
    operands: Sequence[Any]
    target: Storage

    def begin(self) -> Failure | None:
        if self.plan.destination is not None or self.target.claim():
            return None
        return cancellation(self.plan.op.name)

    def written(self) -> Sequence[Storage]:
        return [self.target]


@dataclass(slots=True)
class ComputeSeveral(Work):
    """Run an op that has several results, each with a new storage."""

    plan: Plan
    operands: Sequence[Any]
    targets: Sequence[Storage]

    def begin(self) -> Failure | None:
        return None if claim_all(self.targets) else cancellation(self.plan.op.name)

    def written(self) -> Sequence[Storage]:
        return self.targets


@dataclass(slots=True)
class Call(Work):
    """Run a kernel."""

    call: "KernelCall"
    origin: str = ""  # As a plan's.
    # Only for a recorder: the scalars that are inputs of its recording.
    varying: Mapping[str, Any] = field(default_factory=dict)

    def begin(self) -> Failure | None:
        return None if self.call.claim() else cancellation(f"kernel {self.call.kernel.name!r}")

    def written(self) -> Sequence[Storage]:
        return self.call.written()


@dataclass(slots=True)
class RunProgram(Work):
    """Call a recording. An input may be a NumPy array, which travels with it."""

    name: str
    program: Program
    inputs: Sequence[Any]
    numbers: Sequence[Any]
    targets: Sequence[Storage]
    cost: int
    origin: str = ""

    def begin(self) -> Failure | None:
        """One that holds a loop can be cancelled until it has ended, and is claimed only then."""
        if self.program.has_loop:
            return self.cancellation() if self.is_cancelled else None
        return None if claim_all(self.targets) else self.cancellation()

    @property
    def is_cancelled(self) -> bool:
        return any(target.cancelled for target in self.targets)

    def cancellation(self) -> Failure:
        return cancellation(f"recording {self.name!r}")

    def written(self) -> Sequence[Storage]:
        return [*self.targets, *(storage_of(self.inputs[at]) for at in self.program.written)]


@dataclass(slots=True)
class LoadBlob(Work):
    """Write a blob's elements into a tensor, piece by piece. `source` is the blob's own memory."""

    source: HostArray
    destination: Ref

    @property
    def overwrites_storage(self) -> bool:
        return self.destination.spec.size == storage_of(self.destination).spec.size

    def written(self) -> Sequence[Storage]:
        return [storage_of(self.destination)]


@dataclass(slots=True)
class Skipped(Work):
    """In a worker, takes the place of work that the app's proxy could not begin."""

    storages: Sequence[Storage]
    failure: Failure
    # For a trace: the transfer's number, if the work was a Receive.
    transfer: int | None

    def written(self) -> Sequence[Storage]:
        return self.storages


@dataclass(slots=True)
class Spoil(Message):
    """In a worker, fail the results of a loop that the app has cancelled."""

    storages: Sequence[Storage]
    failure: Failure


@dataclass(slots=True)
class Revive(Message):
    """Clear a storage's failure, because the ops that follow overwrite every element of it."""

    storage: Storage


@dataclass(slots=True)
class Send(Message):
    """Put a tensor into a transfer. It needs room in the mailbox, but cannot be cancelled."""

    source: Ref
    transfer: Transfer

    def refuse(self, failure: Failure) -> None:
        self.transfer.deliver(failure)


@dataclass(slots=True)
class Receive(Work):
    """Fill a storage from a transfer. It begins only once `Mailbox.parks_on` is false for it."""

    transfer: Transfer
    target: Storage

    def begin(self) -> Failure | None:
        if not self.target.claim():
            return cancellation("to")
        if isinstance(outcome := self.transfer.arrived[0], Failure):
            self.transfer.target.unseen.add(outcome)
            return outcome
        return None

    def take(self) -> TransferMessage:
        """What has arrived, for a Receive that has begun. The transfer lets go of it."""
        outcome = self.transfer.arrived[0]
        self.transfer.arrived.clear()
        assert isinstance(outcome, TransferMessage)
        return outcome

    def written(self) -> Sequence[Storage]:
        return [self.target]


@dataclass(slots=True)
class Request(Message):
    reply: Reply

    def refuse(self, failure: Failure) -> None:
        self.reply.fail(failure)


@dataclass(slots=True)
class Submit(Request, Work):
    """Call a user's function on tensors that are lent to it."""

    fn: Callable[..., Any]
    tensors: Sequence[Ref]
    writable: Sequence[bool]
    context: CallerContext = field(default_factory=CallerContext)

    @property
    def name(self) -> str:
        return str(getattr(self.fn, "__name__", type(self.fn).__name__))

    def begin(self) -> Failure | None:
        return None if self.reply.begin() else cancellation(f"submit({self.name})")

    def written(self) -> Sequence[Storage]:
        pairs = zip(self.tensors, self.writable, strict=True)
        return [storage_of(ref) for ref, is_writable in pairs if is_writable]


class Produce(Submit):
    """Run a routine whose results' shapes depend on data. `fn` is an `Unshaped`.

    The reply is what the routine returned, with a Slot for each array, and their new storages.
    """

    __slots__ = ()

    @property
    def name(self) -> str:
        return str(getattr(self.fn, "name", None) or super().name)


@dataclass(slots=True)
class Fetch(Request):
    """Reply with a snapshot: a private copy on the host, which may be written into `into`."""

    source: Ref
    into: HostArray | None = None
    # For a trace: the transfer's number, if this is a worker's side of a Send.
    transfer: int | None = None


@dataclass(slots=True)
class Spool(Fetch):
    """One of the many fetches that save a checkpoint. Its reply drops the snapshot once used."""

    # Whether later messages wait for its reply, so that the snapshots cannot pile up.
    is_barrier: bool = False


class FetchOnDevice(Fetch):
    """Reply with a snapshot in GPU memory. Only for a session that has its arrays there."""

    __slots__ = ()


@dataclass(slots=True)
class Inspect(Request):
    """Reply with a storage's representation."""

    storage: Storage


class Sync(Request):
    """Reply once all that came before is complete."""

    __slots__ = ()


@dataclass(slots=True)
class Freeze(Message):
    """Make a storage read-only for good."""

    storage: Storage


@dataclass(slots=True)
class Convert(Message):
    """Change a storage's representation, to strided or to a list."""

    storage: Storage
    strided: bool
