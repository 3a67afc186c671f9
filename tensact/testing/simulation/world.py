"""What the stand-ins for threads, locks, clocks and event loops share during one schedule."""

import itertools
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

from tensact.tensors.errors import Unsupported
from tensact.testing.simulation.scheduler import Scheduler, Task
from tensact.testing.simulation.thread_state import ThreadState
from tensact.testing.simulation.user_code import UserCode, place_of, source_of, stack_of

if TYPE_CHECKING:
    from tensact.testing.simulation.event_loop import SimulatedLoop


@dataclass
class Holding:
    """A lock that a task, or one of asyncio's, has taken."""

    lock: Any
    holder: Any
    # The frame and line of the user's code that took it, in the run that explains a failure.
    place: str = ""
    depth: int = 1


class World:
    def __init__(
        self,
        scheduler: Scheduler,
        user_code: UserCode,
        thread_state: ThreadState,
        on_error: Callable[[BaseException], None],
    ) -> None:
        self.scheduler, self.user_code, self.thread_state = scheduler, user_code, thread_state
        self.fail = on_error
        self.held: dict[int, Holding] = {}
        # The user's threads, and the objects that `current_thread` has made up for other tasks.
        self.threads: dict[Task, threading.Thread] = {}
        self.stubs: dict[Task, threading.Thread] = {}
        self.tasks: dict[int, Task] = {}
        self.pools: list[Any] = []
        self.submitted: list[weakref.ref[Any]] = []
        self.loops: list[SimulatedLoop] = []
        self.serials = itertools.count()
        self.real_calls = 0
        self.refusal: Unsupported | None = None
        self.notes_places = False
        self._labels: Counter[str] = Counter()

    @property
    def is_ending(self) -> bool:
        """For the running task."""
        scheduler = self.scheduler
        return scheduler.is_over or scheduler.current.is_doomed

    def really(self) -> "World":
        """Within a `with` block of this, nothing is simulated."""
        return self

    def __enter__(self) -> None:
        self.real_calls += 1

    def __exit__(self, *_: object) -> None:
        self.real_calls -= 1

    def label(self, name: str) -> str:
        """Python's own names have numbers that depend on all that the process has done before."""
        self._labels[name] += 1
        return f"{name}-{self._labels[name]}"

    def users_frame(self) -> FrameType | None:
        return self.user_code.first_of(stack_of(sys._getframe()))

    def hold(self, lock: Any, holder: Any) -> None:
        frame = self.users_frame() if self.notes_places else None
        self.held[id(lock)] = Holding(lock, holder, place_of(frame) if frame else "")

    def refuse(self, what: str, instead: str = "Use a fake in its place, or use soak") -> NoReturn:
        """The schedule ends even if the error is caught."""
        frame = self.users_frame()
        where = f", at {place_of(frame)}: {source_of(frame)}" if frame else ""
        error = Unsupported(f"simulate: {what} cannot be simulated{where}\n{instead}")
        if not self.is_ending:
            self.refusal, self.scheduler.is_halted = self.refusal or error, True
        raise error


class _Here(threading.local):
    world: World | None = None


here = _Here()
