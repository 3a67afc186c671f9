"""An address is the part of an actor that other threads may touch."""

import contextlib
import queue
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from pykka import ActorDeadError

from tensact.actors.scheduling import scheduling
from tensact.tensors.failure import Failure

_MAX_UNSEEN = 1024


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


class UnseenFailures:
    """Failures that no caller has been told of, oldest first."""

    def __init__(self) -> None:
        self._failures: dict[Failure, None] = {}
        self._lock = scheduling.Lock()

    def add(self, *failures: Failure) -> None:
        with self._lock:
            if len(self._failures) >= _MAX_UNSEEN:
                for failure in list(self._failures)[_MAX_UNSEEN // 2 :]:
                    self.forget(failure)
            for failure in failures:
                if not failure.seen and failure not in self._failures:
                    # Each restart hands it to a new list, so those that are gone are dropped.
                    for gone in [each for each in failure.keepers if each() is None]:
                        with contextlib.suppress(ValueError):
                            failure.keepers.remove(gone)
                    self._failures[failure] = None
                    failure.keepers.append(weakref.ref(self))
                    if failure.seen:  # Looked at last, so that `hand_over` cannot slip between.
                        self.forget(failure)

    def forget(self, failure: Failure) -> None:
        """Takes no lock, because a signal handler or a forked child may be the one to see it."""
        self._failures.pop(failure, None)

    def peek(self) -> list[Failure]:
        with self._lock:
            return [failure for failure in list(self._failures) if not failure.seen]

    def take(self) -> list[Failure]:
        if not self._failures:
            return []
        with self._lock:
            failures, self._failures = self._failures, {}
        return [failure for failure in list(failures) if not failure.seen]


def raise_first(failures: list[Failure]) -> None:
    if failures:
        try:
            raise failures[0].copy()
        finally:
            while failures:
                failures.pop().hand_over()


class Watcher(Protocol):
    """Hears of actors' lives, while a trace records."""

    def adopted(self, parent: "Address", child: "Address") -> None: ...

    def ended(self, address: "Address", failure: Failure) -> None: ...


class Address:
    """Posting never loses a message: each is either handled or refused, exactly once."""

    watcher: Watcher | None = None

    def __init__(self, name: str) -> None:
        self.name = name
        # Unlike queue.Queue, this is safe to put to from a finalizer.
        self.inbox: queue.SimpleQueue[Any] = scheduling.SimpleQueue()
        # Why the actor has stopped, or must.
        self.dead: Failure | None = None
        self.unseen = UnseenFailures()
        # Set by the actor, and replaced whole, so that any thread may read them.
        self.thread: threading.Thread | None = None
        self.children: tuple[Address, ...] = ()
        self.inherited = False
        self.on_fork: Callable[[], None] = lambda: None
        self._watch: HandleDropped | None = None

    def post(self, message: Message) -> None:
        if self.dead is not None:
            # No sweep: a refused future's callback may post, and would recurse once a message.
            refuse(message, self.dead)
            return
        try:
            self.inbox.put(message)
        finally:
            # Checked after the put: either the actor's last sweep sees the message, or we do.
            if self.dead is not None:
                self.sweep()

    def drain_when_dropped(self, handle: object) -> None:
        self._watch = HandleDropped(handle, self.inbox.put)

    def is_busy(self) -> bool:
        """Whether killing the actor now would lose work."""
        return False

    def tree(self) -> Iterator["Address"]:
        yield self
        for child in self.children:
            yield from child.tree()

    def kill(self, failure: Failure) -> None:
        """Stop this actor and those under it, from any thread, without waiting for any."""
        if self.inherited:
            return
        doomed = []
        # The first cause stands, also for those that its killer has not reached yet.
        failure = self.dead or failure
        # All are marked before any caller is told, so that nobody sees a half-dead tree.
        for address in self.tree():
            address.mark_dead(failure)
            doomed.append(address)
        for address in doomed:
            address.sweep()

    def disown(self, failure: Failure) -> None:
        """In a forked child, where another thread's lock may stay held for ever."""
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


def refuse(message: Any, failure: Failure) -> None:
    if isinstance(message, Message):
        message.refuse(failure)
    elif getattr(message, "reply_to", None) is not None:  # An ask through Pykka's own ActorRef.
        message.reply_to.set_exception((ActorDeadError, ActorDeadError(str(failure.error)), None))
