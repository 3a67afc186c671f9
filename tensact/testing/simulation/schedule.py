"""One schedule: a new Runtime from start to close, and what went wrong in it."""

import gc
import logging
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from tensact.actors.core.address import Address
from tensact.actors.core.futures import Future
from tensact.actors.core.replies import Waiter
from tensact.actors.core.scheduling import scheduling
from tensact.actors.hosting.calls import ProxyAddress
from tensact.actors.session.mailbox import Mailbox
from tensact.backends.devices import device_kind
from tensact.backends.interface.backend import ProvidesSessions
from tensact.device import Device
from tensact.process_hooks import open_supervisors
from tensact.runtime import Runtime
from tensact.tensors.errors import RuntimeStateError, Unsupported
from tensact.tensors.failure import Failure
from tensact.testing.counts import counted
from tensact.testing.simulation import primitives
from tensact.testing.simulation.scheduler import Scheduler, Task
from tensact.testing.simulation.watchdog import Abandoned, Watchdog
from tensact.testing.stress import leaks
from tensact.testing.stress.hangs import call_facts
from tensact.testing.stress.rig import MAX_RESTARTS

# Virtual seconds that are enough for every actor to run out of work.
_SETTLE_SECONDS = 1.0
_REAL_ANSWER_SECONDS = 0.5
_IDLE = "is idle"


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
    seed: str,
    main: Callable[[Scheduler, list[Finding]], None],
    watchdog: Watchdog,
    *,
    is_users: bool = False,
) -> Outcome:
    """`main` starts a Runtime and closes it, and adds what it finds to the list."""
    scheduler = Scheduler(seed)
    findings: list[Finding] = []
    watchdog.begin(scheduler)
    with primitives.installed(scheduler), _own_crashes_unlogged(scheduler):
        try:
            scheduler.run(lambda: main(scheduler, findings))
            if scheduler.is_abandoned:
                raise Abandoned
            if is_users:
                _require_isolated(scheduler)
            found = [*findings, *map(Finding.of, scheduler.escaped), *_unfinished(scheduler)]
            return Outcome(found, scheduler.digest(), scheduler.turns, scheduler.strategy.name)
        finally:
            _unwind(scheduler)
            watchdog.end()


@contextmanager
def _own_crashes_unlogged(scheduler: Scheduler) -> Iterator[None]:
    """Those that a fault plants, and those of actors that are being unwound."""
    thread, logger = threading.get_ident(), logging.getLogger("tensact")

    def is_news(record: logging.LogRecord) -> bool:
        is_ending = scheduler.is_over or scheduler.is_abandoned
        return record.thread != thread or not (is_ending or "planted crash" in str(record.exc_info))

    logger.addFilter(is_news)
    try:
        yield
    finally:
        logger.removeFilter(is_news)


def _require_isolated(scheduler: Scheduler) -> None:
    # What looks like a hang may be a wait for a real actor, whose answer then gives it away.
    if scheduler.tasks and not all(map(_scheduler_of, open_supervisors())):
        time.sleep(_REAL_ANSWER_SECONDS)
    if scheduler.intruder is not None:
        raise Unsupported(
            f"simulate: the real thread {scheduler.intruder!r} took part. Start clients with "
            "scene.start, and use no Runtime that was made outside the scenario"
        )


def _scheduler_of(address: Address) -> Scheduler | None:
    return getattr(address.inbox, "scheduler", None)


def require_device(device: str | ProvidesSessions) -> None:
    if device_kind(device) != "cpu" and isinstance(device, str):
        raise Unsupported(f"a simulation cannot run on {device!r}, only on 'cpu' or a back end")


def spawn_devices(rt: Runtime, device: str | ProvidesSessions, count: int) -> list[Device]:
    return [rt.spawn(device, threads=1, max_restarts=MAX_RESTARTS) for _ in range(count)]


def settle() -> None:
    """Let every other task run until it has nothing left to do."""
    scheduling.sleep(_SETTLE_SECONDS)


def held_memory(rt: Runtime) -> list[Finding]:
    """What the sessions still hold. Cycles are collected only if need be, youngest first."""
    settle()
    for generation in (0, 2):
        if not leaks.held_memory(rt):
            return []
        gc.collect(generation)
        settle()
    return [Finding("leaks", message) for message in leaks.held_memory(rt)]


def _unwind(scheduler: Scheduler) -> None:
    scheduler.is_over = True
    if scheduler.tasks:
        ended = Failure(RuntimeStateError("the simulation has ended"), seen=True)
        for supervisor in open_supervisors():
            if _scheduler_of(supervisor) is scheduler:
                supervisor.kill(ended)
        scheduler.unwind()


def _unfinished(scheduler: Scheduler) -> list[Finding]:
    if not scheduler.tasks:
        return []
    states = [(_name(task), _describe(task)) for task in scheduler.tasks.values()]
    waits = "".join(f"\n  {name} {state}" for name, state in states if state != _IDLE)
    if idle := [name for name, state in states if state == _IDLE]:
        waits += f"\n  idle: {', '.join(idle)}"
    if scheduler.is_spent:
        return [Finding("hangs", f"no end after {scheduler.turns - 1:,} turns:{waits}")]
    if 0 in scheduler.tasks:
        return [Finding("hangs", f"nothing can run:{waits}")]
    return [Finding("leaks", f"threads outlive the runtime:{waits}")]


def _name(task: Task) -> str:
    return task.name.removeprefix("tensact-")


def _describe(task: Task) -> str:
    innermost = task.greenlet.gr_frame
    frames = [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else []
    text = next(filter(None, map(_wait, frames)), "has not finished")
    for frame in frames:
        if not frame.f_globals.get("__name__", "").startswith(("tensact.", "concurrent.")):
            return f"{text}, at {Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
    return text


def _wait(frame: FrameType) -> str | None:
    """What a frame shows of the wait that it is in."""
    name, owner = frame.f_code.co_name, frame.f_locals.get("self")
    if isinstance(owner, Task) and name == "join":
        return f"waits for {_name(owner)} to end"
    if isinstance(owner, Waiter):
        return f"waits for the answer to {owner.what}"
    if isinstance(owner, Mailbox) and name == "_wait_for_room":
        return f"waits for room in {owner.name}"
    if isinstance(owner, Future):
        return "waits for a future"
    if isinstance(address := getattr(owner, "address", None), Address):
        return _state(address)
    return None


def _state(address: Address) -> str:
    if isinstance(address, ProxyAddress):
        return "; ".join(call_facts(address)) or _IDLE
    if not isinstance(address, Mailbox):
        return _IDLE
    pending = address.sent_ops - address.done_ops
    if address.backlog:
        return (
            f"is parked on a transfer, with {pending} of {counted(address.max_ops, 'op')} pending"
        )
    return f"is idle, yet counts {counted(pending, 'op')} as pending" if pending else _IDLE
