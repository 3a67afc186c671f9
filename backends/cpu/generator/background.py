"""The thread that compiles while sessions go on working. It lives only while it has jobs."""

import contextlib
import logging
import os
import threading
from collections import deque
from collections.abc import Callable

from tensact.backends.system.interrupts import uninterrupted

_jobs: deque[Callable[[], object]] = deque()
# Holds the process's id while its thread is at work. A forked child has no such thread.
_working: dict[int, object] = {}


def compile_later(job: Callable[[], object]) -> None:
    """If it cannot be run, as when Python is exiting, it is dropped."""
    if threading.main_thread().is_alive():
        _jobs.append(job)
        _start()


def _start() -> None:
    process = os.getpid()
    # Python must not exit in the middle of LLVM, so it has to wait for this thread.
    thread = threading.Thread(target=_work, name="tensact-compiler", daemon=False)
    if _working.setdefault(process, thread) is thread:
        try:
            uninterrupted(thread.start)
        except RuntimeError:  # The system has no thread to give. The next job tries again.
            del _working[process]


def _work() -> None:
    try:
        while _jobs and threading.main_thread().is_alive():
            try:
                _jobs.popleft()()
            except Exception:
                logging.getLogger("tensact").exception("compiling failed, so ops run one by one")
    finally:
        del _working[os.getpid()]
    if _jobs and threading.main_thread().is_alive():  # One came as this thread was leaving.
        _start()


def wait_for_compiler() -> None:
    """For tests and benchmarks: return once every job so far is done."""
    while isinstance(thread := _working.get(os.getpid()), threading.Thread):
        with contextlib.suppress(RuntimeError):  # It has not started yet.
            thread.join()
