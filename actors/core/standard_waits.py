"""Lets `concurrent.futures.wait` and `as_completed` work on a future that has no lock.

Those functions lock each future, read its `_state` and add a waiter to its `_waiters`. They expect
whoever settles the future to call that waiter, which takes locks that Ctrl-C can leave held. Here
the settling thread only puts to a queue, and the waiting thread calls its own waiter.
"""

import queue
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from tensact.actors.core.scheduling import Deadline, scheduling
from tensact.backends.interface.backend import caller

ENDED_STATES = ("FINISHED", "CANCELLED_AND_NOTIFIED")


class LockFreeFuture(Protocol):
    # By thread: the state as it was when that thread "locked" the future.
    snapshots: dict[int, str]

    def live_state(self) -> str: ...

    def call_when_done(self, key: object, callback: Callable[[Any], object]) -> None: ...

    def forget_callback(self, key: object) -> bool: ...


def state_seen(future: LockFreeFuture) -> str:
    return future.snapshots.get(caller.ident) or future.live_state()


class StateSnapshot:
    """Takes the place of a future's lock: a thread that holds it sees the state stand still."""

    def __init__(self, future: LockFreeFuture) -> None:
        self._future = future

    def acquire(self) -> None:
        self._future.snapshots[caller.ident] = self._future.live_state()

    def release(self, *_: object) -> None:
        self._future.snapshots.pop(caller.ident, None)

    __enter__, __exit__ = acquire, release


class WaiterList:
    """Takes the place of a future's list of waiters."""

    def __init__(self, future: LockFreeFuture) -> None:
        self._future = future

    def append(self, waiter: Any) -> None:
        if not isinstance(waiter.event, _RelayingEvent):
            waiter.event = _RelayingEvent(waiter)
        if state_seen(self._future) not in ENDED_STATES:  # The caller has counted those already.
            self._future.call_when_done(waiter, waiter.event.ended.put)

    def remove(self, waiter: Any) -> None:
        self._future.forget_callback(waiter)


class _RelayingEvent:
    """Takes the place of a waiter's event. Waiting on it tells the waiter which futures ended."""

    def __init__(self, waiter: Any) -> None:
        self._waiter = weakref.proxy(waiter)
        self._is_set = False
        self.ended: queue.SimpleQueue[Any] = scheduling.SimpleQueue()

    def set(self) -> None:
        self._is_set = True
        self.ended.put(None)  # An executor's thread may call this, for a future of its own.

    def clear(self) -> None:
        self._is_set = False

    def wait(self, timeout: float | None = None) -> bool:
        deadline = Deadline(timeout)
        while True:
            try:
                future = self.ended.get(not self._is_set, deadline.left())
            except queue.Empty:
                return self._is_set
            if future is None:
                continue
            if future.cancelled():
                self._waiter.add_cancelled(future)
            elif future.has_failed():
                self._waiter.add_exception(future)
            else:
                self._waiter.add_result(future)
