"""One schedule: a new Runtime from start to close, and what went wrong in it."""

import gc
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from tensact.actors.core.scheduling import scheduling
from tensact.backends.devices import device_kind
from tensact.backends.interface.backend import ProvidesSessions
from tensact.device import Device
from tensact.process_hooks import open_supervisors
from tensact.runtime import Runtime
from tensact.tensors.errors import RuntimeStateError, Unsupported
from tensact.tensors.failure import Failure
from tensact.testing.simulation import primitives
from tensact.testing.simulation.primitives import scheduler_of
from tensact.testing.simulation.registry import begin_registry
from tensact.testing.simulation.runtime_waits import IDLE, runtime_wait
from tensact.testing.simulation.scheduler import Scheduler, Task
from tensact.testing.simulation.strategies import choose_strategy
from tensact.testing.simulation.user_code import stack_of
from tensact.testing.simulation.watchdog import Abandoned, Watchdog
from tensact.testing.stress import leaks
from tensact.testing.stress.rig import MAX_RESTARTS

# Virtual seconds that are enough for every actor to run out of work.
_SETTLE_SECONDS = 1.0
_REAL_ANSWER_SECONDS = 0.5
_LOGGERS = [logging.getLogger(name) for name in ("tensact", "pykka", "concurrent.futures")]
_OnError = Callable[[BaseException], None]


class Finding(NamedTuple):
    """`kind` is one of the report's FAULTS."""

    kind: str
    message: str
    error: BaseException | None = None

    @classmethod
    def of(cls, error: BaseException) -> "Finding":
        return cls("wrong_results", f"{type(error).__name__}: {error}", error)


@dataclass(frozen=True)
class Outcome:
    findings: list[Finding]
    digest: str
    turns: int
    strategy: str


def run_schedule(
    seed: str, main: Callable[[Scheduler, list[Finding]], None], watchdog: Watchdog
) -> Outcome:
    """`main` starts a Runtime and closes it, and adds what it finds to the list."""
    scheduler = Scheduler(choose_strategy(seed))
    findings: list[Finding] = []
    with simulating(scheduler, watchdog):
        scheduler.run(lambda: main(scheduler, findings))
        if scheduler.is_abandoned:
            raise Abandoned
        found = [*findings, *map(Finding.of, scheduler.escaped), *_unfinished(scheduler)]
        return Outcome(found, scheduler.digest(), scheduler.turns, scheduler.strategy.name)


@contextmanager
def simulating(
    scheduler: Scheduler, watchdog: Watchdog, on_callback_error: _OnError | None = None
) -> Iterator[None]:
    """The actors made on this thread are the scheduler's. Those left at the end are unwound."""
    watchdog.begin(scheduler)
    begin_registry(scheduler)
    with primitives.installed(scheduler), _own_crashes_unlogged(scheduler, on_callback_error):
        try:
            yield
        finally:
            _unwind(scheduler)
            if scheduler.observer is not None:
                scheduler.observer.on_over()
            watchdog.end()


@contextmanager
def _own_crashes_unlogged(scheduler: Scheduler, on_error: _OnError | None) -> Iterator[None]:
    """Those that a fault plants or a failure reports, and those of threads being unwound."""
    thread = threading.get_ident()

    def is_news(record: logging.LogRecord) -> bool:
        if threading.get_ident() != thread:
            return True
        error = record.exc_info[1] if record.exc_info else None
        if on_error and error is not None and "callback" in record.getMessage():
            on_error(error)  # A future or a watch would only log it.
            return False
        is_ending = scheduler.is_over or scheduler.is_abandoned or scheduler.current.is_doomed
        return not (is_ending or scheduler.is_halted or "planted crash" in str(record.exc_info))

    for logger in _LOGGERS:
        logger.addFilter(is_news)
    try:
        yield
    finally:
        for logger in _LOGGERS:
            logger.removeFilter(is_news)


def require_isolated(scheduler: Scheduler, may_wait: bool) -> None:
    # What looks like a hang may be a wait for a real actor, whose answer then gives it away.
    if may_wait and scheduler.tasks and not all(map(scheduler_of, open_supervisors())):
        time.sleep(_REAL_ANSWER_SECONDS)
    if scheduler.intruder is not None:
        raise Unsupported(
            f"simulate: the real thread {scheduler.intruder!r} took part. Start threads inside "
            "the scenario, and use no Runtime that was made outside the scenario"
        )


def require_device(device: str | ProvidesSessions) -> None:
    if device_kind(device) != "cpu" and isinstance(device, str):
        raise Unsupported(f"a simulation cannot run on {device!r}, only on 'cpu' or a back end")


def spawn_devices(rt: Runtime, device: str | ProvidesSessions, count: int) -> list[Device]:
    return [rt.spawn(device, threads=1, max_restarts=MAX_RESTARTS) for _ in range(count)]


def settle() -> None:
    """Let every other task run until it has nothing left to do."""
    scheduling.sleep(_SETTLE_SECONDS)


def held_memory(rt: Runtime) -> list[Finding]:
    """What the sessions still hold."""
    settle()
    return still_held(lambda: leaks.held_memory(rt))


def still_held(find: Callable[[], list[str]]) -> list[Finding]:
    """The collector is paused, so cycles are collected here: only if need be, youngest first."""
    for generation in (0, 2):
        if not find():
            return []
        gc.collect(generation)
        settle()
    return [Finding("leaks", message) for message in find()]


def _unwind(scheduler: Scheduler) -> None:
    scheduler.is_over = True
    if scheduler.tasks:
        ended = Failure(RuntimeStateError("the simulation has ended"), seen=True)
        for supervisor in open_supervisors():
            if scheduler_of(supervisor) is scheduler:
                for failure in [x for node in supervisor.tree() for x in node.unseen.take()]:
                    failure.hand_over()  # Nobody got the chance to see it, so it is no news.
                supervisor.kill(ended)
        scheduler.unwind()


def _unfinished(scheduler: Scheduler) -> list[Finding]:
    if not scheduler.tasks:
        return []
    states = [(_name(task), _describe(task)) for task in scheduler.tasks.values()]
    waits = "".join(f"\n  {name} {state}" for name, state in states if state != IDLE)
    if idle := [name for name, state in states if state == IDLE]:
        waits += f"\n  idle: {', '.join(idle)}"
    if scheduler.is_spent:
        return [Finding("hangs", f"no end after {scheduler.turns - 1:,} turns:{waits}")]
    if 0 in scheduler.tasks:
        return [Finding("hangs", f"nothing can run:{waits}")]
    return [Finding("leaks", f"threads outlive the runtime:{waits}")]


def _name(task: Task) -> str:
    return task.name.removeprefix("tensact-")


def _describe(task: Task) -> str:
    frames = stack_of(task.greenlet.gr_frame)
    return next(filter(None, map(runtime_wait, frames)), "has not finished")
