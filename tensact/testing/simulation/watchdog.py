"""Gives a simulation a thread of its own, and notices when it waits for something real."""

import ctypes
import sys
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from tensact.process_hooks import open_supervisors, supervisors
from tensact.tensors.errors import Unsupported
from tensact.testing.simulation.collector import pause_collector, resume_collector
from tensact.testing.simulation.primitives import scheduler_of
from tensact.testing.simulation.registry import registries_apart
from tensact.testing.simulation.scheduler import Scheduler
from tensact.testing.simulation.user_code import UserCode, place_of, source_of, stack_of

R = TypeVar("R")

# How long one turn may last, if its thread is asleep and if it computes (or compiles).
ASLEEP_SECONDS = 5.0
BUSY_SECONDS = 120.0
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 0.25


class Abandoned(KeyboardInterrupt):
    """Raised in a simulation's thread, once nobody waits for its result."""


class Watchdog:
    """Also keeps the garbage collector out of each schedule."""

    def __init__(self, user_code: UserCode | None = None) -> None:
        # Tidies up after a schedule whose thread cannot, because it is asleep.
        self.on_stuck: Callable[[], None] = lambda: None
        self._user_code = user_code
        self._scheduler: Scheduler | None = None
        self._abandoned = False
        self._clock: int | None = None

    def begin(self, scheduler: Scheduler) -> None:
        pause_collector(self)
        if self._abandoned:
            self.end()
            raise Abandoned
        self._scheduler = scheduler

    def end(self) -> None:
        """Until the next schedule, its thread may wait for whatever it likes."""
        self._scheduler = None
        resume_collector(self)

    def run(self, work: Callable[[], R]) -> R:
        results: list[R] = []
        errors: list[BaseException] = []
        finished = threading.Event()

        def run_work() -> None:
            try:
                if hasattr(time, "pthread_getcpuclockid"):
                    self._clock = time.pthread_getcpuclockid(threading.get_ident())
                results.append(work())
            except BaseException as error:
                errors.append(error)
            finally:
                finished.set()

        thread = threading.Thread(target=run_work, name="simulation", daemon=True)
        with registries_apart():
            thread.start()
            try:
                self._watch(thread, finished)
            except BaseException:
                self._abandon(thread)
                raise
            finally:
                self.end()
            thread.join()
        if errors:
            raise errors.pop()
        return results[0]

    def _watch(self, thread: threading.Thread, finished: threading.Event) -> None:
        # Polls are counted, not timed, so that a process that was suspended is not blamed.
        turn, polls, asleep, used = None, 0, 0, 0.0
        while not finished.wait(_POLL_SECONDS):
            scheduler, before, used = self._scheduler, used, self._processor_time()
            if scheduler is None or turn != (scheduler, scheduler.turns):
                turn, polls, asleep = scheduler and (scheduler, scheduler.turns), 0, 0
                continue
            polls += 1
            asleep = asleep + 1 if used - before < _POLL_SECONDS / 100 else 0
            if asleep * _POLL_SECONDS > ASLEEP_SECONDS:
                raise self._stuck(scheduler, thread, "waits for something outside the simulation")
            if polls * _POLL_SECONDS > BUSY_SECONDS:
                what = f"has let nobody else run for {BUSY_SECONDS:g} s"
                raise self._stuck(scheduler, thread, what)

    def _processor_time(self) -> float:
        """Where the system does not say, the thread always seems busy."""
        try:
            return time.monotonic() if self._clock is None else time.clock_gettime(self._clock)
        except OSError:  # It has just ended.
            return 0.0

    def _abandon(self, thread: threading.Thread) -> None:
        self._abandoned, scheduler = True, self._scheduler
        if scheduler is not None:
            scheduler.is_abandoned = True
        thread.join(_GRACE_SECONDS)
        if thread.is_alive() and thread.ident is not None:
            # Ends a loop that never gives up its turn. A thread that is asleep stays, as a daemon.
            interrupt = ctypes.pythonapi.PyThreadState_SetAsyncExc
            interrupt(ctypes.c_ulong(thread.ident), ctypes.py_object(Abandoned))
            thread.join(_GRACE_SECONDS)
        if thread.is_alive() and scheduler is not None:
            self.on_stuck()
            # Otherwise the process would wait for their work as it exits.
            supervisors.difference_update(
                [each for each in open_supervisors() if scheduler_of(each) is scheduler]
            )

    def _stuck(self, scheduler: Scheduler, thread: threading.Thread, what: str) -> Unsupported:
        frames = stack_of(sys._current_frames().get(thread.ident or 0))
        shown = (self._user_code and self._user_code.first_of(frames)) or next(iter(frames), None)
        where = f", at {place_of(shown)}: {source_of(shown)}" if shown else ""
        return Unsupported(
            f"simulate: {scheduler.current.name} {what}{where}\n"
            "All threads take turns on one, so this stops them all. Use a fake for it, or use soak"
        )
