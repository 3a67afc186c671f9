"""`time.sleep`, the clocks of `time` and asyncio's event loop follow the scheduler's clock."""

import asyncio
import time
from functools import partial
from typing import Any

from tensact.testing.simulation.event_loop import MONOTONIC_START, SimulatedLoop
from tensact.testing.simulation.primitives import sleep
from tensact.testing.simulation.stand_ins.patches import Patch, functions
from tensact.testing.simulation.world import World

_STARTS = {"monotonic": MONOTONIC_START, "perf_counter": MONOTONIC_START, "time": 2e9}
# Two readings never agree, as with a real clock.
_READING_SECONDS = 1e-6
_ACQUIRE = asyncio.Lock.acquire
_RELEASE = asyncio.Lock.release


def _read(start: float, world: World) -> float:
    world.scheduler.now += _READING_SECONDS
    world.scheduler.count_polling()
    return start + world.scheduler.now


def _read_nanoseconds(start: float, world: World) -> int:
    return round(start * 1e9) + round(_read(0, world) * 1e9)


async def _acquire(world: World, lock: asyncio.Lock) -> bool:
    """asyncio's lock does not know who holds it."""
    await _ACQUIRE(lock)
    world.hold(lock, asyncio.current_task())
    return True


def _release(world: World, lock: asyncio.Lock) -> None:
    world.held.pop(id(lock), None)
    _RELEASE(lock)


def patches() -> list[Patch]:
    clocks: dict[str, Any] = {name: partial(_read, start) for name, start in _STARTS.items()}
    clocks |= {f"{name}_ns": partial(_read_nanoseconds, start) for name, start in _STARTS.items()}
    return [
        *functions(time, sleep=lambda world, seconds: sleep(world.scheduler, seconds), **clocks),
        *functions(asyncio.events, new_event_loop=SimulatedLoop),
        *functions(asyncio, new_event_loop=SimulatedLoop),
        *functions(asyncio.Lock, acquire=_acquire, release=_release),
    ]
