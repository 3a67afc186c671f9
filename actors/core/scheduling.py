"""What actors and their callers block on. A simulation replaces it, for its own thread only."""

import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from tensact.backends.system.interrupts import uninterrupted


class _Scheduling(threading.local):
    """This is read when a lock or queue is created, so simulation adds no cost to using one."""

    def __init__(self) -> None:
        self.is_simulated = False
        self.Lock: Callable[[], threading.Lock] = threading.Lock
        self.RLock: Callable[[], threading.RLock] = threading.RLock
        self.SimpleQueue: Callable[[], queue.SimpleQueue[Any]] = queue.SimpleQueue
        self.Thread: Callable[..., threading.Thread] = threading.Thread
        self.current_thread: Callable[[], threading.Thread] = threading.current_thread
        self.monotonic: Callable[[], float] = time.monotonic
        self.sleep: Callable[[float], None] = time.sleep
        self.uninterrupted = uninterrupted
        # Whether an unlimited wait wakes now and then to check. A simulation turns this off,
        # because it would hide a lost wake-up.
        self.rechecks = True
        # A simulated scenario collects here the reminders of errors that nobody has seen yet.
        self.reminders: list[Any] | None = None


scheduling = _Scheduling()


class Deadline:
    """A timeout that several waits share. None means no limit."""

    def __init__(self, timeout: float | None) -> None:
        self._at = None if timeout is None else scheduling.monotonic() + timeout

    def left(self) -> float | None:
        return None if self._at is None else max(0.0, self._at - scheduling.monotonic())
