"""The scheduler: each thread of a simulation is a greenlet, and a seed decides who runs when."""

import hashlib
import sys
import threading
from collections.abc import Callable
from functools import partial
from random import Random
from types import FrameType
from typing import Any

from tensact.actors.core.replies import thread_role
from tensact.backends.interface.backend import caller
from tensact.tensors import tracebacks
from tensact.tensors.errors import Unsupported
from tensact.testing.simulation.strategies import choose_strategy

MAX_TURNS = 2_000_000
# A timeout this near may run out while others could still run. A longer one waits until none can.
_RACING_SECONDS = 0.01

# Where a task may also lose its turn at any call, as a thread may lose the GIL. These modules
# hold no real lock, and keep no cache that would make their calls differ from run to run.
_PREEMPTED = frozenset(
    f"tensact.{package}{name}"
    for package, names in {
        "": "batcher closable copies device pending_copies sender session tensor",
        "actors.core.": "actor address futures replies stopping",
        "actors.session.": "batcher_actor batches device_actor mailbox messages runs session_actor",
        "actors.hosting.": "calls hosted_actor proxy routes turns waits",
        "actors.": "session.transfer supervision.supervisor",
        "backends.": "execution.cpu_executor execution.executor fusion.fuser",
    }.items()
    for name in names.split()
)
_MAX_CALLS_TO_PREEMPTION = 24


class _Unwinding(BaseException):
    """Raised in each task that is left when its simulation ends."""


def digest_of(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()


class Task:
    """Stands in for a `threading.Thread`."""

    def __init__(
        self,
        scheduler: "Scheduler",
        target: Callable[..., object],
        name: str,
        args: tuple[Any, ...] = (),
        daemon: bool = True,
    ) -> None:
        self.name = name
        self.number = -1
        # The last line that it waited in, unless that wait timed out.
        self.line: list[Task] = []
        self.greenlet = type(scheduler.hub)(self._run, scheduler.hub)
        self._scheduler = scheduler
        self._target: Callable[[], object] | None = partial(target, *args)
        self._joiners: list[Task] = []

    def start(self) -> None:
        self._scheduler.add(self)

    def is_alive(self) -> bool:
        return self.number in self._scheduler.tasks

    def join(self, timeout: float | None = None) -> None:
        if self.is_alive():
            self._scheduler.block(self._joiners, self._scheduler.deadline(timeout))

    def _run(self) -> None:
        thread_role.is_actor, caller.ident = False, self.number
        try:
            assert self._target is not None
            self._target()
        except _Unwinding:
            pass
        except BaseException as error:
            self._scheduler.escaped.append(error)
        finally:
            self._target = None
            self._scheduler.remove(self, self._joiners)


class Scheduler:
    """Made and run on one thread. Time is virtual, and passes only to end a timed wait."""

    current: Task

    def __init__(self, seed: str) -> None:
        import greenlet

        rng = Random(seed)
        self.strategy = choose_strategy(rng)
        self._hurry = rng.choice([0.0, 0.02, 0.3])
        self._preemption = rng.choice([0.0, 0.05, 0.3, 0.7])
        self.preempts = True
        self._random = rng.random
        self.hub = greenlet.getcurrent()
        self.now = 0.0
        self.turns = 0
        self.tasks: dict[int, Task] = {}
        # What tasks raised and nobody caught.
        self.escaped: list[BaseException] = []
        # The name of a real thread that has used a simulated object.
        self.intruder: str | None = None
        self.is_over = False
        # Any thread may set it, and no more turns are given.
        self.is_abandoned = False
        self.events: list[int | str] = []
        self._thread = threading.get_ident()
        self._started = 0
        self._ready: list[int] = []
        self._deadlines: dict[int, float] = {}
        self._paused: list[tuple[int, int]] = []
        self._calls_left = 0

    @property
    def is_spent(self) -> bool:
        return self.turns > MAX_TURNS

    def digest(self) -> str:
        """Of every turn given and every message delivered, in order."""
        return digest_of(self.events)

    def run(self, main: Callable[[], object]) -> None:
        """Until no task can run, or MAX_TURNS. Those left in `tasks` have not ended."""
        self.current = Task(self, main, "main")
        self._enlist(self.current)
        chosen: Task | None = self.current
        while chosen is not None:
            self.current = chosen
            chosen = chosen.greenlet.switch()
            if self.current.greenlet.dead:
                chosen = self._pick()
        self.is_over = True

    def unwind(self) -> None:
        """End the tasks that are left. From here on, nothing waits."""
        self.is_over = True
        while self.tasks:
            self.current = self.tasks.pop(next(iter(self.tasks)))
            if self.current.greenlet:  # It has started.
                self.current.greenlet.throw(_Unwinding)

    def add(self, task: Task) -> None:
        self._enlist(task)
        self.offer_turn()

    def remove(self, task: Task, joiners: list[Task]) -> None:
        self._disarm()
        if not self.is_over:
            del self.tasks[task.number]
            self._ready.remove(task.number)
            self.wake(joiners)

    def deadline(self, timeout: float | None) -> float | None:
        return None if timeout is None or timeout < 0 else self.now + timeout

    def offer_turn(self) -> None:
        """A point where a real thread could lose the GIL."""
        if self._is_inside() and not self.is_over:
            self._switch()

    def block(self, line: list[Task], deadline: float | None) -> bool:
        """Wait in `line` until it is woken, and give False if the deadline came first."""
        if not self._is_inside():
            raise Unsupported("a real thread cannot wait for a simulated actor; use scene.start")
        if self.is_over:
            raise _Unwinding
        task = self.current
        line.append(task)
        self._ready.remove(task.number)
        if deadline is not None:
            self._deadlines[task.number] = deadline
        task.line = line
        self._switch()
        return task.line is line

    def pause(self, turns: int) -> None:
        """Wait until the others have had that many turns, or have nothing more to do."""
        self._paused.append((self.turns + turns, self.current.number))
        self._paused.sort(reverse=True)
        self.block([], None)

    def wake(self, line: list[Task]) -> None:
        if self._is_inside():
            for task in line:
                self._make_ready(task.number)
            line.clear()

    def _is_inside(self) -> bool:
        if threading.get_ident() == self._thread:
            return True
        self.intruder = self.intruder or threading.current_thread().name
        return False

    def _enlist(self, task: Task) -> None:
        task.number, self._started = self._started, self._started + 1
        self.tasks[task.number] = task
        self._ready.append(task.number)

    def _make_ready(self, number: int) -> None:
        self._deadlines.pop(number, None)
        if number not in self._ready:
            self._ready.append(number)

    def _time_out(self, task: Task) -> None:
        task.line.remove(task)
        task.line = []
        self._make_ready(task.number)

    def _pick(self) -> Task | None:
        ready, deadlines = self._ready, self._deadlines
        if self._paused and (not ready or self._paused[-1][0] <= self.turns):
            self._make_ready(self._paused.pop()[1])
        if deadlines:
            first = min(deadlines, key=deadlines.__getitem__)
            left = deadlines[first] - self.now
            if not ready or left <= 0 or (left <= _RACING_SECONDS and self._random() < self._hurry):
                self.now = max(self.now, deadlines[first])
                self._time_out(self.tasks[first])
        self.turns += 1
        if not ready or self.turns > MAX_TURNS or self.is_abandoned:
            return None
        number = ready[0] if len(ready) == 1 else self.strategy.pick(ready, self.current.number)
        self.events.append(number)
        return self.tasks[number]

    def _switch(self) -> None:
        self._disarm()
        task, chosen = self.current, self._pick()
        if chosen is not task:
            is_actor = thread_role.is_actor
            try:
                # The hub starts each task, which would otherwise inherit this one's stack.
                if chosen is not None and chosen.greenlet:
                    self.current = chosen
                    chosen.greenlet.switch()
                else:
                    self.hub.switch(chosen)
            finally:
                thread_role.is_actor, caller.ident = is_actor, task.number
        if self.preempts and self._random() < self._preemption:
            # The hook slows every call, so it is set for a short stretch only.
            self._calls_left = 1 + int(self._random() * _MAX_CALLS_TO_PREEMPTION)
            sys.setprofile(self._on_call)

    def _disarm(self) -> None:
        if self._calls_left:
            self._calls_left = 0
            sys.setprofile(None)

    def _on_call(self, frame: FrameType, event: str, _: Any) -> None:
        if event in ("call", "c_return") and frame.f_globals.get("__name__") in _PREEMPTED:
            if frame.f_back is not None and frame.f_back.f_globals is vars(tracebacks):
                return  # A stand-in for a traceback's frame, which is made only the first time.
            if self._calls_left > 1:
                self._calls_left -= 1
            else:
                # Inside a hook Python calls no other, which would leave the other tasks without.
                sys.call_tracing(self._switch, ())
