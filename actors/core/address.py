"""An address is the part of an actor that other threads may touch."""

import queue
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Protocol

from pykka import ActorDeadError

from tensact.actors.core.scheduling import scheduling
from tensact.actors.core.unseen_errors import UnseenFailures
from tensact.tensors.errors import DeviceLost
from tensact.tensors.failure import Failure

if TYPE_CHECKING:
    from tensact.actors.core.futures import Future


class Message:
    __slots__ = ()

    def refuse(self, failure: Failure) -> None:
        """Answer whoever waits for this message, because it will not be handled."""


class Drain(Message):
    """Finish what came before, then stop."""


class HandleDropped(weakref.ref[Any]):
    """A Drain that posts itself, once the app has dropped its last handle to the actor."""


# Makes an actor look at its state again.
WAKE = Message()


class Watcher(Protocol):
    """Hears of actors' lives, while a trace records."""

    def adopted(self, parent: "Address", child: "Address") -> None: ...

    def ended(self, address: "Address", failure: Failure) -> None: ...


class Address:
    """Posting never loses a message: each is either handled or refused, exactly once."""

    watcher: Watcher | None = None
    # Whether it sends work to its parent, and so must finish before its parent stops taking any.
    feeds_parent = False

    def __init__(self, name: str) -> None:
        self.name = name
        # Unlike queue.Queue, this is safe to put to from a finalizer.
        self.inbox: queue.SimpleQueue[Any] = scheduling.SimpleQueue()
        # Why the actor has stopped, or must.
        self.dead: Failure | None = None
        self.unseen = UnseenFailures()
        self.thread: threading.Thread | None = None
        # In order of adoption. Any thread may add or remove one, so readers take a copy.
        self._children: dict[Address, None] = {}
        self.inherited = False
        self.on_fork: Callable[[], None] = lambda: None
        self._watch: HandleDropped | None = None

    @property
    def children(self) -> list["Address"]:
        return list(self._children)

    @property
    def has_children(self) -> bool:
        return bool(self._children)

    def add_child(self, child: "Address") -> None:
        self._children[child] = None

    def remove_child(self, child: "Address") -> None:
        self._children.pop(child, None)

    def post(self, message: Message) -> None:
        if self.dead is not None:
            # Not `sweep`: a refused future's callback may post, and recurse for each message.
            refuse(message, self.dead)
            return
        try:
            self.inbox.put(message)
        finally:
            # Checked after the put: either the actor's last sweep sees the message, or we do.
            if self.dead is not None:
                self.sweep()

    def stop_accepting(self) -> None:
        """Refuse new work from now on."""

    def drain(self) -> None:
        """Have the actor finish the work that it has accepted, take no more, and stop."""
        self.stop_accepting()
        self.post(Drain())

    def drain_when_dropped(self, handle: object) -> None:
        self._watch = HandleDropped(handle, self.inbox.put)

    @property
    def is_dropped(self) -> bool:
        """Whether the app had a handle to the actor, and has let go of it."""
        return self._watch is not None and self._watch() is None

    def is_busy(self) -> bool:
        """Whether killing the actor now would lose work."""
        return False

    def describe_work(self) -> str:
        """What keeps it busy."""
        return "nothing"

    def work_so_far(self) -> list["Future[Any]"]:
        """Futures that are all done once the work accepted so far is."""
        return []

    def tree(self) -> Iterator["Address"]:
        yield self
        for child in self.children:
            yield from child.tree()

    def kill(self, failure: Failure) -> None:
        """Stop this actor and those under it, from any thread, without waiting for any."""
        if self.inherited:
            return
        doomed = []
        # Children that an earlier killer has not reached yet get that killer's cause.
        failure = self.dead or failure
        # All are marked before any caller is told, so that nobody sees a half-dead tree.
        for address in self.tree():
            address.mark_dead(failure)
            doomed.append(address)
        for address in doomed:
            address.sweep()

    def disown(self, failure: Failure) -> None:
        """Mark it dead in a forked child process, which has none of the actor's threads."""
        self.dead, self.thread, self.inherited = failure, None, True
        self.unseen = UnseenFailures()
        self.on_fork()

    def mark_dead(self, failure: Failure) -> None:
        self.dead = self.dead or failure
        if (watcher := self.watcher) is not None:
            watcher.ended(self, self.dead)

    def sweep(self) -> None:
        """Refuse all that waits for a dead actor."""
        assert self.dead is not None
        try:
            while True:
                refuse(self.inbox.get_nowait(), self.dead)
        except queue.Empty:
            pass
        finally:
            self.inbox.put(WAKE)


def lose_device(device: Address, reason: str, cause: BaseException | None = None) -> None:
    """Kill a device and its sessions. Whoever waits for them gets `DeviceLost`."""
    lost = DeviceLost(f"{device.name} was lost: {reason}")
    lost.__cause__ = cause
    device.kill(Failure(lost))


def refuse(message: Any, failure: Failure) -> None:
    if isinstance(message, Message):
        message.refuse(failure)
    elif getattr(message, "reply_to", None) is not None:  # An ask through Pykka's own ActorRef.
        message.reply_to.set_exception((ActorDeadError, ActorDeadError(str(failure.error)), None))
