"""The hosted actors that the apps of a worker share. Each lives while any app uses it."""

import threading
from typing import NamedTuple

from tensact.actors.core.actor import Adopt
from tensact.actors.core.address import Address
from tensact.actors.hosting.hosted_actor import HostedActor, HostedAddress
from tensact.actors.hosting.messages import Client, Detach

# How long a factory waits for the last object of its name to close.
_SUCCESSION_SECONDS = 10.0


class NamedActor(NamedTuple):
    address: HostedAddress
    # Each user, with its app's process id.
    users: dict[Client, int | None]


class NamedActors:
    """Any thread may use it."""

    def __init__(self, device: Address) -> None:
        self._device = device
        self._by_name: dict[str, NamedActor] = {}
        self._closing: list[HostedAddress] = []
        # Held from `find` until the new user is in `users`, so that the actor cannot end between.
        self.lock = threading.Lock()

    def find(self, shared_as: str, name: str) -> NamedActor:
        """Start the actor if there is none. Its first client builds its object."""
        actor = self._by_name.get(shared_as)
        if actor is None or actor.address.dead is not None:
            self._by_name[shared_as] = actor = NamedActor(HostedAddress(name), {})
            self._device.post(Adopt(actor.address, HostedActor))
        return actor

    def leave(self, shared_as: str, client: Client, is_listening: bool) -> None:
        """The last user to leave ends the actor, and hears how that went if it `is_listening`."""
        with self.lock:
            actor = self._by_name.get(shared_as)
            if actor is None or client not in actor.users:
                return
            del actor.users[client]
            if actor.users or not is_listening:
                actor.address.post(Detach(client))
            if not actor.users:
                del self._by_name[shared_as]
                self._closing = [*self.closing(), actor.address]
                actor.address.drain()

    def closing(self) -> list[HostedAddress]:
        """Those that every app has left, and that have not ended yet."""
        return [each for each in self._closing if each.dead is None]

    def wait_for_predecessor(self, actor: Address) -> None:
        """Two objects of one name would hold a model twice, or fight over a file."""
        for each in self.closing():
            if each is actor:
                return
            if each.name == actor.name and each.thread is not None:
                each.thread.join(_SUCCESSION_SECONDS)

    def in_use(self) -> list[NamedActor]:
        return list(self._by_name.values())
