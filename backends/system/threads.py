"""A CPU session's thread policy: how its large loops are split."""

import math
import os
import sys
import threading
import weakref
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from queue import SimpleQueue
from typing import Any, TypeVar

from tensact.backends.system.interrupts import Task, uninterrupted

R = TypeVar("R")

# With fewer elements than this for each thread, waking one costs more than it saves.
_MIN_ELEMENTS_A_THREAD = 1 << 18
# How Ray, PBS and torchrun, then Slurm, then Grid Engine tell a job its share of the cores.
_LIMIT_VARIABLES = ("OMP_NUM_THREADS", "SLURM_CPUS_PER_TASK", "NSLOTS")


def available_cores() -> int:
    """The cores that this process may run on, whatever its share of their time."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def default_threads() -> int:
    """The available cores, within the container's CPU quota and the scheduler's limit."""
    # OpenMP allows a list, with a count for each level of nesting.
    settings = (os.environ.get(name, "").partition(",")[0].strip() for name in _LIMIT_VARIABLES)
    limits = [available_cores(), *(int(text) for text in settings if text.isdecimal())]
    threads = min(limit for limit in limits if limit > 0)
    return math.ceil(min(threads, uninterrupted(_cpu_quota))) if threads > 1 else 1


@cache
def _cpu_quota() -> float:
    import proclimits

    return proclimits.get_cpu_limit() or math.inf


class _Pool:
    """Daemon threads that take tasks from one queue, until it is closed or dropped.

    ThreadPoolExecutor takes locks on its caller's thread, and refuses work while Python exits.
    """

    def __init__(self) -> None:
        self.process = os.getpid()
        self.threads: list[threading.Thread] = []
        self.tasks: SimpleQueue[object] = SimpleQueue()

    def grow(self, count: int) -> None:
        while len(self.threads) < count:
            thread = threading.Thread(
                target=_serve,
                args=(self.tasks, weakref.ref(self, self.tasks.put)),
                name=f"tensact-loop_{len(self.threads)}",
                daemon=True,
            )
            try:
                thread.start()
            except RuntimeError:  # The system has no thread to give.
                return
            self.threads.append(thread)


def _serve(tasks: SimpleQueue[object], queued_when_dropped: object) -> None:
    """Runs tasks until it gets anything else, such as the weak reference to a dropped pool."""
    while isinstance(task := tasks.get(), Task):
        task.run()
        del task
    tasks.put(None)  # For the pool's next thread.


class ThreadPolicy:
    """`threads` bounds the threads that a session's native kernels use, the session's included."""

    def __init__(self, threads: int | None = None) -> None:
        self._threads = threads
        self._pool = _Pool()
        self._crew: list[Any] = []
        self._is_closed = False

    def __repr__(self) -> str:
        return f"ThreadPolicy(threads={self.threads})"

    @property
    def threads(self) -> int:
        if self._threads is None:  # Counting imports a library, which small work never waits for.
            self._threads = default_threads()
        return self._threads

    def split(self, size: int, work: Callable[[int, int], R]) -> list[R]:
        """Run `work(start, stop)` over consecutive parts of range(size); results in order."""
        most = size // _MIN_ELEMENTS_A_THREAD
        if most < 2 or (parts := min(self.threads, most)) == 1:
            return [work(0, size)]
        first, *rest = pairwise(size * part // parts for part in range(parts + 1))
        if not self._has_helpers(len(rest)):
            return [work(*bounds) for bounds in (first, *rest)]
        tasks = [Task(work, *bounds) for bounds in rest]
        for task in tasks:
            self._start(task)
        try:
            own = work(*first)
        finally:
            for task in tasks:
                task.wait()
        return [own, *(task.take_result() for task in tasks)]

    def _has_helpers(self, wanted: int) -> bool:
        """Start the threads that are missing, and say whether any can take a part."""
        if self._pool.process != os.getpid():  # A forked child has none of its parent's.
            self._pool = _Pool()
        pool, current = self._pool, threading.get_ident()
        if self._is_closed or sys.is_finalizing():  # After atexit, daemon threads never run again.
            return False
        if any(thread.ident == current for thread in pool.threads):
            return False  # It would wait for its own turn in the pool.
        if len(pool.threads) < wanted:
            uninterrupted(pool.grow, wanted)
        return bool(pool.threads)

    def _start(self, task: Task[Any]) -> None:
        self._pool.tasks.put(task)
        if self._is_closed:  # By another thread, just now, so the pool may never reach it.
            task.run()

    def _close(self) -> None:
        """Returns once the parts that Ctrl-C left running have ended. It may be repeated."""
        self._is_closed = True
        self._pool.tasks.put(None)
        for crew in self._crew:
            crew.close()
        if not sys.is_finalizing():
            for thread in self._pool.threads:
                thread.join()


def crew_slot(policy: ThreadPolicy) -> list[Any] | None:
    """Where the policy's native threads are kept, to be closed with it. None once it is closed."""
    return None if policy._is_closed else policy._crew


def end_threads(policy: ThreadPolicy) -> None:
    """Stop the policy's threads. This is not a method, because users' code is lent the policy."""
    policy._close()
