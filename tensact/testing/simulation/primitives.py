"""Simulated locks and queues, which replace those of `scheduling` during a simulation."""

import operator
import queue
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from tensact.actors.core.address import Address
from tensact.actors.core.scheduling import scheduling
from tensact.actors.session.messages import Send, Spool
from tensact.testing.simulation.scheduler import Scheduler, Task

# CPython does not switch in a weak reference's callback, between a Send and its Receive, or
# between the reads of one save.
_PUT_WITHOUT_SWITCH = (weakref.ref, Send, Spool)


class Lock:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._locked = False
        self._line: list[Task] = []

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        deadline = self._scheduler.deadline(timeout)
        while self._locked:
            if not blocking or not self._scheduler.block(self._line, deadline):
                return False
        self._locked = True
        return True

    def release(self) -> None:
        if not self._locked:
            raise RuntimeError("release unlocked lock")
        self._locked = False
        self._scheduler.wake(self._line)
        self._scheduler.offer_turn()

    __enter__ = acquire

    def __exit__(self, *_: object) -> None:
        self.release()


class RLock:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._owner: Task | None = None
        self._depth = 0
        self._entering: list[Task] = []

    def acquire(self) -> bool:
        scheduler = self._scheduler
        while self._depth and self._owner is not scheduler.current and not scheduler.is_over:
            scheduler.block(self._entering, None)
        self._owner = scheduler.current
        self._depth += 1
        return True

    def release(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth and self._entering:
            self._scheduler.wake(self._entering)

    __enter__, __exit__ = acquire, release


class SimpleQueue:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._items: deque[Any] = deque()
        self._line: list[Task] = []

    def put(self, item: Any) -> None:
        """Others run only after the put, as CPython never switches between a count and its put."""
        self._items.append(item)
        self.scheduler.wake(self._line)
        if not isinstance(item, _PUT_WITHOUT_SWITCH):
            self.scheduler.offer_turn()

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        scheduler = self.scheduler
        if self._items:
            item = self._items.popleft()
            scheduler.offer_turn()  # A kill may come while the message is in nobody's queue.
        else:
            deadline = scheduler.deadline(timeout)
            while not self._items:
                if not block or not scheduler.block(self._line, deadline):
                    raise queue.Empty
            item = self._items.popleft()
        scheduler.events.append(type(item).__name__)
        return item

    def get_nowait(self) -> Any:
        return self.get(False)

    def empty(self) -> bool:
        return not self._items

    def qsize(self) -> int:
        return len(self._items)


def scheduler_of(address: Address) -> Scheduler | None:
    return getattr(address.inbox, "scheduler", None)


def sleep(scheduler: Scheduler, seconds: float) -> None:
    if not seconds >= 0:
        raise ValueError("sleep length must be non-negative")
    scheduler.sleep(seconds)


@contextmanager
def installed(scheduler: Scheduler) -> Iterator[None]:
    """Whatever this thread makes meanwhile is simulated."""
    real = vars(scheduling).copy()
    vars(scheduling).update(
        is_simulated=True,
        rechecks=False,
        Lock=partial(Lock, scheduler),
        RLock=partial(RLock, scheduler),
        SimpleQueue=partial(SimpleQueue, scheduler),
        Thread=partial(Task, scheduler),
        current_thread=lambda: scheduler.current,
        monotonic=lambda: scheduler.now,
        sleep=partial(sleep, scheduler),
        uninterrupted=operator.call,
    )
    try:
        yield
    finally:
        vars(scheduling).update(real)
