"""Reads from a task's stack what it waits for, and who would have to end that wait."""

import asyncio
import concurrent.futures
import queue
import threading
from collections.abc import Iterable
from types import FrameType
from typing import Any, NamedTuple

import pykka

from tensact.testing.simulation.runtime_waits import runtime_wait
from tensact.testing.simulation.scheduler import Task
from tensact.testing.simulation.world import World

# An outer kind comes first, since an Event, say, waits on a Condition and that on a lock.
_KINDS: list[tuple[Any, str]] = [
    (pykka.ThreadingFuture, "waits for an actor's answer"),
    (concurrent.futures.Future, "waits for a future"),
    (threading.Barrier, "waits at a barrier"),
    (queue.Queue | asyncio.Queue, "waits on a queue"),
    (threading.Event | asyncio.Event, "waits for an event"),
    (threading.Semaphore | asyncio.Semaphore, "waits for a semaphore"),
    (threading.Condition | asyncio.Condition, "waits to be notified"),
]
_STAND_INS = "tensact.testing.simulation."


class Wait(NamedTuple):
    text: str
    # The lock, future or task that it waits for.
    wanted: Any = None
    is_lock: bool = False


def _is_library(frame: FrameType, world: World) -> bool:
    return not world.user_code.has_frame(frame)


def _wanted_lock(frames: list[FrameType], world: World) -> Any:
    """None for the lock on which a Condition puts its own waiters to sleep."""
    for frame, caller in zip(frames, [*frames[2:], None, None], strict=False):
        is_ours = str(frame.f_globals.get("__name__")).startswith(_STAND_INS)
        if is_ours and frame.f_code.co_name in ("_acquire", "_acquire_again"):
            lock = frame.f_locals["lock"]
            is_waiter = caller is not None and caller.f_code.co_qualname == "Condition.wait"
            return None if is_waiter and caller.f_locals.get("waiter") is lock else lock  # type: ignore[union-attr]
    return None


def wait_in(stack: Iterable[FrameType], world: World) -> Wait | None:
    """`stack` is innermost first. None for an event loop with nothing to run."""
    frames = []
    for frame in stack:
        if not _is_library(frame, world):
            break
        frames.append(frame)
    if (lock := _wanted_lock(frames, world)) is not None:
        return Wait("waits for a lock", lock, is_lock=True)
    names = [frame.f_code.co_qualname for frame in frames]
    if "SimulatedLoop.select" in names:
        return None
    if "sleep" in names:
        return Wait("sleeps")
    owners = [frame.f_locals.get("self") for frame in frames]
    if "Task.join" in names:
        joined: Task = owners[names.index("Task.join")]  # type: ignore[assignment]
        return Wait(f"waits for {joined.name.removeprefix('tensact-')} to end", joined)
    if "Actor._actor_loop_running" in names and "Actor._handle_receive" not in names:
        return Wait("waits for a message")
    for kind, text in _KINDS:
        for owner in owners:
            if isinstance(owner, kind):
                return Wait(text, owner)
    if "_get" in names:
        return Wait("waits on a queue")
    return Wait(next(filter(None, map(runtime_wait, frames)), "waits"))
