"""What actors and their callers block on. A simulation replaces it, for its own thread only."""

import concurrent.futures
import queue
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any


def _wait_for_all(futures: Iterable[concurrent.futures.Future[Any]], timeout: float | None) -> bool:
    return not concurrent.futures.wait(futures, timeout).not_done


class _Scheduling(threading.local):
    """Only making an object looks here, so using one costs what it always did."""

    def __init__(self) -> None:
        self.is_simulated = False
        self.Lock: Callable[[], threading.Lock] = threading.Lock
        self.RLock: Callable[[], threading.RLock] = threading.RLock
        self.Condition: Callable[[], threading.Condition] = threading.Condition
        self.SimpleQueue: Callable[[], queue.SimpleQueue[Any]] = queue.SimpleQueue
        self.Thread: Callable[..., threading.Thread] = threading.Thread
        self.current_thread: Callable[[], threading.Thread] = threading.current_thread
        self.monotonic: Callable[[], float] = time.monotonic
        self.sleep: Callable[[float], None] = time.sleep
        self.wait_for_all = _wait_for_all
        # Whether a wait that needs no timeout looks again now and then, which hides a lost wake-up.
        self.rechecks = True


scheduling = _Scheduling()
