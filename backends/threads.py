"""A CPU session's thread policy: how its large loops are split."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import pairwise
from typing import TypeVar

import numpy as np

from tensact.tensors.dtypes import HostArray

R = TypeVar("R")

# Below this many elements a thread, waking it costs more than it saves.
_MIN_ELEMENTS_A_THREAD = 1 << 18


def available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _run_once(
    unclaimed: list[Callable[[int, int], R]], start: int, stop: int, outcome: Future[R]
) -> None:
    try:
        work = unclaimed.pop()
    except IndexError:
        return
    try:
        outcome.set_result(work(start, stop))
    except BaseException as error:
        outcome.set_exception(error)
        del outcome  # The error's traceback holds this frame, which would close a cycle.


class ThreadPolicy:
    """`threads` bounds the threads that a session's own kernels run on, its own included."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._pool: ThreadPoolExecutor | None = None
        self._pooled: set[int] = set()  # The idents of the pool's threads.

    def __repr__(self) -> str:
        return f"ThreadPolicy(threads={self._threads})"

    @property
    def threads(self) -> int:
        return self._threads

    def split(self, size: int, work: Callable[[int, int], R]) -> list[R]:
        """Run `work(start, stop)` over consecutive parts of range(size); results in order."""
        parts = max(1, min(self._threads, size // _MIN_ELEMENTS_A_THREAD))
        if parts == 1:
            return [work(0, size)]
        first, *rest = pairwise(size * part // parts for part in range(parts + 1))
        if threading.get_ident() in self._pooled:  # It would wait for its own turn in the pool.
            return [work(*bounds) for bounds in (first, *rest)]
        futures = [self._start(work, *bounds) for bounds in rest]
        try:
            own = work(*first)
        finally:
            wait(futures)
        return [own, *(future.result() for future in futures)]

    def _copy(self, source: HostArray, destination: HostArray) -> None:
        """Between compact arrays of one size and dtype. One core cannot saturate memory."""
        left, right = source.reshape(-1), destination.reshape(-1)
        self.split(left.size, lambda start, stop: np.copyto(right[start:stop], left[start:stop]))

    def _start(self, work: Callable[[int, int], R], start: int, stop: int) -> Future[R]:
        if self._pool is None:
            pooled = self._pooled
            self._pool = ThreadPoolExecutor(
                self._threads - 1, "tensact-loop", lambda: pooled.add(threading.get_ident())
            )
        outcome: Future[R] = Future()
        unclaimed = [work]
        try:
            self._pool.submit(_run_once, unclaimed, start, stop, outcome)
        except RuntimeError:
            # The interpreter is exiting, while a session may still drain, or the system has no
            # thread to give. In that case the pool has queued the part all the same.
            _run_once(unclaimed, start, stop, outcome)
        return outcome

    def _close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown()
