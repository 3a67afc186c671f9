"""A route takes a proxy's messages to one life of its hosted actor."""

from collections.abc import Callable
from typing import Any, Protocol

from tensact.actors.core.actor import Adopt
from tensact.actors.core.address import Address, Message
from tensact.actors.hosting.hosted_actor import HostedActor, HostedAddress
from tensact.actors.hosting.messages import Attach, Call, Client, Sent, Workplace
from tensact.tensors.failure import Failure


class Route(Protocol):
    """Only its proxy sends on it, or else a caller to whom the idle proxy has lent it."""

    # The child of the device that it ends at, and the message that has the device open it.
    address: Address
    opening: Message

    def send(self, message: Sent) -> None: ...

    def prepare(self, call: Call) -> tuple[Callable[[Any], object], Any] | None:
        """For a caller: a built-in function, and the argument with which it commits the call."""

    def push(self) -> bool:
        """Follows that commit. Unless it gives True, the proxy must call `finish`."""

    def finish(self) -> None: ...

    def read_answer(self, number: int) -> None:
        """The caller that sent this call is about to wait for it, and may read it itself."""

    def expect_answer(self) -> None:
        """That caller will not."""

    def leave(self) -> None:
        """Have the actor finish with this client, and dismiss it."""

    def close(self, failure: Failure) -> None:
        """The proxy has finished with it."""


class LocalRoute:
    """To an actor in this process."""

    def __init__(self, name: str, open_workplace: Callable[[], Workplace], client: Client) -> None:
        self.address: Address = HostedAddress(name)
        self.address.post(Attach(client, open_workplace))
        self.opening: Message = Adopt(self.address, HostedActor)

    def send(self, message: Sent) -> None:
        self.address.post(message)

    def prepare(self, call: Call) -> tuple[Callable[[Any], object], Any]:
        return self.address.inbox.put, call

    def push(self) -> bool:
        return True

    def finish(self) -> None:
        pass

    def read_answer(self, number: int) -> None:
        pass

    def expect_answer(self) -> None:
        pass

    def leave(self) -> None:
        self.address.drain()

    def close(self, failure: Failure) -> None:
        self.address.kill(failure)
