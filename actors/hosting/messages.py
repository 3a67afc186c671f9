"""What passes between a hosted actor and the proxies that call it, wherever it runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from tensact.actors.core.address import Message
from tensact.actors.hosting.members import Members
from tensact.actors.hosting.values import Packed
from tensact.actors.session.mailbox import Mailbox
from tensact.tensors.dtypes import HostArray
from tensact.tensors.failure import Failure

# The items that a stream may be ahead of its consumer. A large item counts as several.
STREAM_WINDOW = 8
_BYTES_AN_ITEM = 4 << 20
# In a call's number's place, on an error that belongs to no call.
NO_CALL = 0


def weight_of(item: Packed) -> int:
    return min(STREAM_WINDOW, 1 + item.nbytes // _BYTES_AN_ITEM)


class Client(Protocol):
    """One app's proxy, as the actor sees it. None of these waits or raises."""

    def stage(self, nbytes: int) -> HostArray | None: ...

    def describe(self, members: Members) -> None:
        """The object is built, or has gained or lost attributes."""

    def answer(self, number: int, result: Packed | None, seconds: float) -> None:
        """None ends a stream. `seconds` is how long the method took."""

    def stream(self, number: int, item: Packed) -> None: ...

    def fail(self, number: int, failure: Failure, raised: BaseException | None) -> None: ...

    def dismiss(self, failure: Failure) -> None:
        """The actor has ended, or will take no more of this client's calls. For any thread."""


class Workplace(NamedTuple):
    """The actor's own Session, and the factory that is to be given it."""

    session: Any
    mailbox: Mailbox
    factory: Callable[[Any], Any]


@dataclass(slots=True)
class Attach(Message):
    """Serve this client. If there is no object yet, build it in the workplace that `open` gives."""

    client: Client
    open: Callable[[], Workplace]

    def refuse(self, failure: Failure) -> None:
        self.client.dismiss(failure)


@dataclass(slots=True)
class Detach(Message):
    """Drop the calls and streams of one client of several."""

    client: Client


@dataclass(slots=True, eq=False)
class Call(Message):
    """With keywords, the last of the arguments is their dict."""

    client: Client
    number: int
    name: str
    kind: int
    has_keywords: bool
    arguments: Packed
    arrival: float = 0.0


@dataclass(slots=True)
class Withdraw(Message):
    """Skip a call if it has not begun, or stop its stream."""

    client: Client
    number: int


@dataclass(slots=True)
class Hurry(Message):
    """This client is closing, so its requests no longer wait for their batches to fill."""

    client: Client


@dataclass(slots=True)
class Consumed(Message):
    """A stream's consumer has taken items of this weight."""

    client: Client
    number: int
    weight: int


# What a proxy sends once it is attached.
Sent: TypeAlias = Call | Withdraw | Consumed | Hurry
