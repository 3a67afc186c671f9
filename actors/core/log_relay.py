"""Calls the app's log handlers on a thread of their own.

A handler may be slow, or wait for a lock that a caller holds, so an actor must not call one.
"""

import logging
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

from tensact.actors.core.scheduling import scheduling

# How long an answer, and a close, wait for the records that came before them.
_CATCH_UP_SECONDS = 0.5
_CLOSE_SECONDS = 2.0

_log = logging.getLogger("tensact")


def log_error(text: str, error: BaseException) -> None:
    """Log from any thread. Off the main thread, a helper thread calls the handlers."""
    log = partial(_log.error, "%s", text, exc_info=error)
    if scheduling.is_simulated or threading.get_ident() == threading.main_thread().ident:
        log()
        return
    thread = threading.Thread(target=log, name="tensact-log", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # The system has no thread to give.
        log()
    else:
        thread.join(_CATCH_UP_SECONDS)


class LogRelay:
    """Belongs to one thread at a time. Its own thread starts with the first record."""

    def __init__(self, name: str) -> None:
        self._name = f"tensact-{name}/log"
        self._jobs: SimpleQueue[Callable[[], object] | None] = scheduling.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._queued = self._done = 0
        self._is_lagging = False

    def put(self, log: Callable[[], object]) -> None:
        if self._done == self._queued:
            self._is_lagging = False
        self._queued += 1
        self._jobs.put(partial(self._call, log))
        self._start()

    @property
    def is_caught_up(self) -> bool:
        return self._done == self._queued

    def catch_up(self) -> None:
        """Wait briefly for all records so far. Handlers that lag are not waited for again."""
        if self._done != self._queued and not self._is_lagging:
            reached = scheduling.Lock()
            reached.acquire()
            self._jobs.put(reached.release)
            self._is_lagging = not reached.acquire(True, _CATCH_UP_SECONDS)

    def close(self) -> None:
        if self._queued:
            self._jobs.put(None)
            self._start()
            if self._thread is not None:
                self._thread.join(_CLOSE_SECONDS)

    def _start(self) -> None:
        if self._thread is None:
            thread = scheduling.Thread(target=self._work, name=self._name, daemon=True)
            with suppress(RuntimeError):  # No thread is to be had; the records wait for a new try.
                thread.start()
                self._thread = thread

    def _work(self) -> None:
        while (job := self._jobs.get()) is not None:
            job()
            del job

    def _call(self, log: Callable[[], object]) -> None:
        try:
            log()
        except BaseException:
            with suppress(Exception):  # Where `logging` itself reports a handler's errors.
                sys.stderr.write(f"--- Logging error ---\n{traceback.format_exc()}")
        self._done += 1
