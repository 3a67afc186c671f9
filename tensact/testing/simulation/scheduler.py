"""The scheduler: each thread of a simulation is a greenlet, and a strategy says who runs when."""

import hashlib
import sys
import threading
from bisect import insort
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any, Protocol

from tensact.actors.core.replies import thread_role
from tensact.backends.interface.backend import caller
from tensact.tensors import tracebacks
from tensact.tensors.errors import Unsupported
from tensact.testing.simulation.strategies import Strategy

MAX_TURNS = 2_000_000
# A timeout this near may run out while others could still run. A longer one waits until none can.
_RACING_SECONDS = 0.01
# After so many turns at one instant, somebody is polling, and from then on each turn takes time.
_TURNS_AN_INSTANT = 20_000
_POLLING_TURN_SECONDS = 50e-6
# A task that goes on after so many `Unwinding`s catches everything, in a loop.
_MAX_UNWINDINGS = 200

# Where a task may also lose its turn at any call, as a thread may lose the GIL. These modules
# hold no real lock, and keep no cache that would make their calls differ from run to run.
_PREEMPTED = frozenset(
    f"tensact.{package}{name}"
    for package, names in {
        "": "batcher closable copies device pending_copies sender session tensor",
        "actors.core.": "actor address futures replies stopping",
        "actors.session.": "batcher_actor batches device_actor mailbox messages runs session_actor",
        "actors.hosting.": "calls hosted_actor proxy routes turns waits",
        "actors.": "session.joint_sends session.transfer supervision.supervisor",
        "backends.": "execution.cpu_executor execution.executor fusion.fuser",
    }.items()
    for name in names.split()
)
_PREEMPTED_EVENTS = frozenset({"call", "c_return"})


class Unwinding(BaseException):
    """Raised in a task that is ended from outside, and again at each of its later waits."""


def digest_of(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()


class Observer(Protocol):
    """What a user's scenario adds to the scheduler."""

    def before_pick(self) -> "Task | None":
        """It may give a task, which then runs at once."""

    def on_leave(self, task: "Task") -> None: ...

    def on_enter(self, task: "Task") -> None: ...

    def on_block(self, task: "Task") -> None: ...

    def on_end(self, task: "Task") -> None: ...

    def on_over(self) -> None:
        """No task is left, and the collector is about to resume."""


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
        # Its place in the tree of who started whom, which no other task's timing changes.
        self.key: tuple[int, ...] = ()
        self.children = 0
        # The turns that it has given up, and the preemptions in the runtime since the last one.
        self.steps = self.substeps = 0
        # The last line that it waited in, unless that wait timed out.
        self.line: list[Task] = []
        self.is_sleeping = self.is_doomed = False
        self.unwindings = 0
        self.greenlet = type(scheduler.hub)(self._run, scheduler.hub)
        self._scheduler = scheduler
        self._target: Callable[[], object] | None = partial(target, *args)
        self._joiners: list[Task] = []

    def start(self) -> None:
        self._scheduler.enlist(self)
        self._scheduler.offer_turn()

    def is_alive(self) -> bool:
        return self.number in self._scheduler.tasks

    def join(self, timeout: float | None = None) -> None:
        if self.is_alive():
            self._scheduler.block(self._joiners, self._scheduler.deadline(timeout))

    def strand(self) -> None:
        """Counts as ended, and is never run again, as a daemon thread when its program exits."""
        self._scheduler.remove(self, self._joiners)
        self._scheduler.hub.switch()

    def _run(self) -> None:
        scheduler = self._scheduler
        thread_role.is_actor, caller.ident = False, self.number
        try:
            if scheduler.observer is not None:
                scheduler.observer.on_enter(self)
            assert self._target is not None
            self._target()
        except Unwinding:
            pass
        except BaseException as error:
            scheduler.escaped.append(error)
        finally:
            self._target = None
            scheduler.remove(self, self._joiners)


class Scheduler:
    """Made and run on one thread. Time is virtual, and passes only for timed waits and polling."""

    current: Task

    def __init__(self, strategy: Strategy) -> None:
        import greenlet

        self.strategy = strategy
        self.observer: Observer | None = None
        # Whether a task may lose its turn before it waits, and whether also at any call.
        self.interrupts = self.preempts = True
        self.hub = greenlet.getcurrent()
        self.now = 0.0
        self.turns, self.max_turns = 0, MAX_TURNS
        self.tasks: dict[int, Task] = {}
        self.deadlines: dict[int, float] = {}
        # What tasks raised and nobody caught.
        self.escaped: list[BaseException] = []
        # The name of a real thread that has used a simulated object.
        self.intruder: str | None = None
        self.is_over = False
        # After either, no more turns are given. Any thread may abandon it.
        self.is_halted = self.is_abandoned = False
        self.events: list[int | str] = []
        self._thread = threading.get_ident()
        self._started = 0
        self._ready: list[int] = []
        self._polled: dict[int, Callable[[], object]] = {}
        self._paused: list[tuple[int, int]] = []
        self._calls_left = self._still_turns = 0

    @property
    def is_spent(self) -> bool:
        return self.turns > self.max_turns

    def digest(self) -> str:
        """Of every turn given and every message delivered, in order."""
        return digest_of(self.events)

    def run(self, main: Callable[[], object]) -> None:
        """Until no task can run, or `max_turns`. Those left in `tasks` have not ended."""
        self.current = Task(self, main, "main")
        self.enlist(self.current, key=(0,))
        chosen: Task | None = self.current
        while chosen is not None:
            self.current = chosen
            chosen = chosen.greenlet.switch()
            if not self.current.is_alive():
                self.current.steps += 1
                chosen = self._pick()
        self.is_over = True

    def unwind(self) -> None:
        """End the tasks that are left. From here on, nothing waits."""
        self.is_over = True
        while self.tasks:
            self.current = self.tasks.pop(next(iter(self.tasks)))
            if self.current.greenlet:  # It has started.
                self.current.greenlet.throw(Unwinding)

    def doom(self, task: Task) -> None:
        """Have it unwind at its next turn, while the others go on."""
        task.is_doomed = True
        if task in task.line:
            self._time_out(task)

    def enlist(self, task: Task, key: tuple[int, ...] | None = None) -> None:
        if key is None:
            parent = self.current
            key, parent.children = (*parent.key, parent.children), parent.children + 1
        task.key, task.number, self._started = key, self._started, self._started + 1
        self.tasks[task.number] = task
        self._ready.append(task.number)

    def remove(self, task: Task, joiners: list[Task]) -> None:
        if self.observer is not None:
            self.observer.on_end(task)
        self.disarm()
        if not self.is_over:
            del self.tasks[task.number]
            self._ready.remove(task.number)
            self.wake(joiners)

    def deadline(self, timeout: float | None) -> float | None:
        return None if timeout is None or timeout < 0 else self.now + timeout

    def offer_turn(self) -> None:
        """A point where a real thread could lose the GIL."""
        if _get_ident() != self._thread:
            self._note_intruder()
        elif self.interrupts and not self.is_over:
            self._switch()

    def offer_turn_if_wanted(self) -> None:
        """Where nothing else could happen, it is no turn, so a long computation uses none up."""
        self._poll()
        if len(self._ready) > 1 or self.deadlines or self.is_halted:
            self.offer_turn()
        else:
            self.current.steps += 1

    def block(self, line: list[Task], deadline: float | None) -> bool:
        """Wait in `line` until it is woken, and give False if the deadline came first."""
        if _get_ident() != self._thread:
            self._note_intruder()
            raise Unsupported(
                "a real thread cannot wait for a simulated actor; start it inside the scenario"
            )
        task = self.current
        if self.is_over or task.is_doomed:
            task.unwindings += 1
            if task.unwindings > _MAX_UNWINDINGS:
                task.strand()
            raise Unwinding
        line.append(task)
        self._ready.remove(task.number)
        if deadline is not None:
            self.deadlines[task.number] = deadline
        task.line = line
        if self.observer is not None:
            self.observer.on_block(task)
        self._switch()
        return task.line is line

    def block_until(self, condition: Callable[[], object], deadline: float | None) -> bool:
        """`block`, until a condition has held between two turns. It may no longer hold by then."""
        number = self.current.number
        self._polled[number] = condition
        try:
            return self.block([], deadline)
        finally:
            self._polled.pop(number, None)

    def sleep(self, seconds: float | None, until: Callable[[], object] | None = None) -> None:
        """A wait whose end is no timeout."""
        task, deadline = self.current, self.deadline(seconds)
        task.is_sleeping = True
        try:
            self.block([], deadline) if until is None else self.block_until(until, deadline)
        finally:
            task.is_sleeping = False

    def pause(self, turns: int) -> None:
        """Wait until the others have had that many turns, or have nothing more to do."""
        self._paused.append((self.turns + turns, self.current.number))
        self._paused.sort(reverse=True)
        self.block([], None)

    def wake(self, line: list[Task]) -> None:
        if _get_ident() != self._thread:
            self._note_intruder()
        elif line:
            for task in line:
                self._make_ready(task.number)
            line.clear()

    def disarm(self) -> None:
        """The running task will not be preempted in this turn."""
        if self._calls_left:
            self._calls_left = 0
            sys.setprofile(None)

    def count_polling(self) -> None:
        self._still_turns += 1
        if self._still_turns > _TURNS_AN_INSTANT:
            self.now += _POLLING_TURN_SECONDS

    def _note_intruder(self) -> None:
        self.intruder = self.intruder or threading.current_thread().name

    def _make_ready(self, number: int) -> None:
        self.deadlines.pop(number, None)
        if number not in self._ready:
            insort(self._ready, number)  # So the order in which a set wakes them does not count.

    def _time_out(self, task: Task) -> None:
        task.line.remove(task)
        task.line = []
        self._polled.pop(task.number, None)
        self._make_ready(task.number)

    def _poll(self) -> None:
        if not self._polled:
            return
        for number in [number for number, holds in self._polled.items() if holds()]:
            del self._polled[number]
            self.wake(self.tasks[number].line)

    def _pick(self) -> Task | None:
        ready, deadlines, urgent = self._ready, self.deadlines, None
        if self.observer is not None:
            self.count_polling()
            urgent = self.observer.before_pick()
            self._poll()
        if self._paused and (not ready or self._paused[-1][0] <= self.turns):
            self._make_ready(self._paused.pop()[1])
        if deadlines:
            first = min(deadlines, key=deadlines.__getitem__)
            left = deadlines[first] - self.now
            if not ready or left <= 0 or (left <= _RACING_SECONDS and self.strategy.hurries()):
                if left > 0:
                    self.now, self._still_turns = deadlines[first], 0
                self._time_out(self.tasks[first])
        self.turns += 1
        if not ready or self.turns > self.max_turns or self.is_halted or self.is_abandoned:
            return None
        if urgent is not None:
            number = urgent.number
        else:
            number = ready[0] if len(ready) == 1 else self.strategy.pick(ready, self.current.number)
        self.events.append(number)
        return self.tasks[number]

    def _switch(self, is_preempted: bool = False) -> None:
        if self._calls_left:
            self.disarm()
        task = self.current
        if is_preempted:
            task.substeps += 1
        else:
            task.steps, task.substeps = task.steps + 1, 0
        chosen = self._pick()
        if chosen is not task:
            is_actor, observer = thread_role.is_actor, self.observer
            if observer is not None:
                observer.on_leave(task)
            try:
                # The hub starts each task, which would otherwise inherit this one's stack.
                if chosen is not None and chosen.greenlet:
                    self.current = chosen
                    chosen.greenlet.switch()
                else:
                    self.hub.switch(chosen)
            finally:
                thread_role.is_actor, caller.ident = is_actor, task.number
                if observer is not None:
                    observer.on_enter(task)
            if task.is_doomed:
                raise Unwinding
        if self.preempts and self.interrupts and (calls := self.strategy.calls_to_preemption()):
            self._calls_left = calls  # The hook slows every call, so it is set only briefly.
            sys.setprofile(self._on_call)

    def _on_call(self, frame: FrameType, event: str, _: Any) -> None:
        if event in _PREEMPTED_EVENTS and frame.f_globals.get("__name__") in _PREEMPTED:
            if frame.f_back is not None and frame.f_back.f_globals is vars(tracebacks):
                return  # A stand-in for a traceback's frame, which is made only the first time.
            if self._calls_left > 1:
                self._calls_left -= 1
            else:
                # Inside a hook Python calls no other, which would leave the other tasks without.
                sys.call_tracing(self._switch, (True,))


_get_ident = threading.get_ident
