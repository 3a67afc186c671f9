"""Says what each of a stuck scenario's threads and tasks waits for, and names any cycle."""

import asyncio
import concurrent.futures
from collections.abc import Iterator
from itertools import count
from string import ascii_uppercase
from types import FrameType
from typing import Any, NamedTuple

from tensact.actors.hosting.calls import CallFuture
from tensact.testing.simulation.accesses import Statements, name_for
from tensact.testing.simulation.runtime_waits import IDLE
from tensact.testing.simulation.scheduler import Task
from tensact.testing.simulation.user_code import place_of, source_of, stack_of
from tensact.testing.simulation.wait_kinds import Wait, wait_in
from tensact.testing.simulation.world import World

_MAX_LINES = 20
_ALWAYS_THERE = ("runtime", "selector")


class _Stuck(NamedTuple):
    name: str
    frames: list[FrameType]
    wait: Wait


def _awaiting_frames(coroutine: Any) -> list[FrameType]:
    frames = []
    while frame := getattr(coroutine, "cr_frame", None) or getattr(coroutine, "gi_frame", None):
        frames.append(frame)
        coroutine = getattr(coroutine, "cr_await", None) or getattr(coroutine, "gi_yieldfrom", None)
    return frames[::-1]


class Standstill:
    def __init__(self, world: World) -> None:
        self._world, self._statements = world, Statements()
        self._stuck: dict[Any, _Stuck] = {}
        self._lock_names: dict[int, str] = {}
        for task in world.scheduler.tasks.values():
            frames = stack_of(task.greenlet.gr_frame)
            wait = wait_in(frames, world) if task in task.line else Wait("is still running")
            if wait is not None:
                self._stuck[task] = _Stuck(task.name.removeprefix("tensact-"), frames, wait)
        for loop in world.loops:
            for each in loop.pending_tasks():
                if not getattr(each.get_coro(), "cr_running", False):
                    self._add_coroutine(each)
        self._hosted = {
            each.name: who
            for who, each in self._stuck.items()
            if any(frame.f_code.co_qualname == "HostedActor.run" for frame in each.frames)
        }
        self.cycle = self._find_cycle()

    def _add_coroutine(self, task: Any) -> None:
        frames, awaited = _awaiting_frames(task.get_coro()), task._fut_waiter
        wait = wait_in(frames, self._world) or Wait("waits")
        if isinstance(awaited, asyncio.Task):
            wait = Wait(f"waits for {getattr(awaited, 'label', 'a task')} to end", awaited)
        self._stuck[task] = _Stuck(task.label, frames, wait)

    def _blocker(self, wait: Wait) -> Any:
        if wait.is_lock:
            holding = self._world.held.get(id(wait.wanted))
            return holding and holding.holder
        if isinstance(wait.wanted, CallFuture):
            return self._hosted.get(wait.wanted.actor_name)
        if isinstance(wait.wanted, Task):  # A hosted actor's proxy has its name, and ends after it.
            return self._hosted.get(wait.wanted.name.removeprefix("tensact-"), wait.wanted)
        if wait.wanted is None or isinstance(wait.wanted, asyncio.Task):
            return wait.wanted
        owing = (who for who, x in self._stuck.items() if self._owes(x.frames, wait.wanted))
        return next(owing, None)

    def _owes(self, frames: list[FrameType], future: object) -> bool:
        """Whether these are the frames of the Pykka actor or executor that has to settle it."""
        for frame in frames:
            name = frame.f_code.co_qualname
            if name == "Actor._actor_loop_running":
                own = frame.f_locals
                inbox = getattr(own["self"].actor_inbox, "queue", ())
                if any(x and x.reply_to is future for x in (own.get("envelope"), *inbox)):
                    return True
            elif (
                name == "_WorkItem.run"
                and getattr(frame.f_locals.get("self"), "future", 0) is future
            ):
                return True
        return False

    def _is_queued(self, future: object) -> bool:
        pending = isinstance(future, concurrent.futures.Future) and not future.running()
        return pending and any(future is x() for x in self._world.submitted)

    def _find_cycle(self) -> list[Any]:
        for who in self._stuck:
            path = []
            while who in self._stuck and who not in path:
                path.append(who)
                who = self._blocker(self._stuck[who].wait)
            if who in path:
                return path[path.index(who) :]
        return []

    def _lock_name(self, lock: object) -> str:
        letters = (letter * n for n in count(1) for letter in ascii_uppercase)
        unused = next(x for x in letters if x not in self._lock_names.values())
        return f"lock {self._lock_names.setdefault(id(lock), unused)}"

    def _line(self, who: Any) -> str:
        name, frames, wait = self._stuck[who]
        frame, text = self._world.user_code.first_of(frames), wait.text
        wanted = {id(x.wait.wanted) for x in self._stuck.values() if x.wait.is_lock}
        holds = [
            self._lock_name(x.lock) + f" (taken at {x.place})" * bool(x.place)
            for key, x in self._world.held.items()
            if x.holder is who and key in wanted
        ]
        blocker = self._blocker(wait)
        other = self._stuck[blocker].name if blocker in self._stuck else None
        if wait.is_lock:
            alias = frame and name_for(wait.wanted, self._statements.at(frame), frame)
            text = f"wants {self._lock_name(wait.wanted)}" + f" ({alias})" * bool(alias)
            holder = getattr(blocker, "label", None) or getattr(blocker, "name", "another thread")
            text += f", which {other} holds" if other else f", which {holder} never released"
        elif self._is_queued(wait.wanted):
            text += " whose job has no thread yet"
        elif other and not text.endswith("to end"):
            text += f" from {other}"
        text = f"holds {' and '.join(holds)}, and {text}" if holds else text
        return f"{name} {text}" + (f", at {place_of(frame)}: {source_of(frame)}" if frame else "")

    def lines(self) -> Iterator[str]:
        others = [who for who in self._stuck if who not in self.cycle]
        idle = [self._stuck[who].name for who in others if self._stuck[who].wait.text == IDLE]
        idle = [name for name in idle if name not in _ALWAYS_THERE]
        busy = [who for who in others if self._stuck[who].wait.text != IDLE]
        if self.cycle:
            names = [self._stuck[who].name for who in (*self.cycle, self.cycle[0])]
            yield f"the cycle is {' -> '.join(names)}"
        yield from map(self._line, [*self.cycle, *busy[:_MAX_LINES]])
        if len(busy) > _MAX_LINES:
            yield f"... and {len(busy) - _MAX_LINES:,} more"
        if idle and not self.cycle:
            yield f"idle: {', '.join(idle)}"
