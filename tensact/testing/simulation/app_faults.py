"""The faults that strike a user's scenario, and the errors that they excuse."""

import asyncio
import concurrent.futures
import queue
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from random import Random
from threading import BrokenBarrierError
from typing import Any

import pykka

from tensact.device import Device, slot_of
from tensact.runtime import Runtime, supervisor_of
from tensact.tensors.errors import DeviceLost, InvalidArgument, RuntimeStateError
from tensact.tensors.failure import Failure
from tensact.testing.simulation.scheduler import Task
from tensact.testing.simulation.scripts import Scripted
from tensact.testing.simulation.world import World
from tensact.testing.stress.faults import CONFIGS
from tensact.testing.stress.rig import expect_losses

WEIGHTS = {"device": 3, "selector": 1, "cancel": 3, "timeout": 3}
_PLANTED = "the simulation planted this fault"
# A scenario's length is not known, so the moments are spread over several scales, in turns.
_SCALES = (10, 30, 100, 300, 1000, 3000)
_EXCUSED: dict[str, tuple[type[BaseException], ...]] = {
    "cancel": (asyncio.CancelledError, concurrent.futures.CancelledError),
    "timeout": (TimeoutError, queue.Empty, queue.Full, BrokenBarrierError, pykka.Timeout),
}


def kinds_of(faults: object) -> tuple[str, ...]:
    if isinstance(faults, str):
        faults = [faults]
    if not isinstance(faults, Collection):
        return tuple(WEIGHTS) if faults else ()
    if unknown := [kind for kind in faults if kind not in tuple(WEIGHTS)]:
        raise InvalidArgument(f"simulate: faults are among {tuple(WEIGHTS)}, not {unknown[0]!r}")
    return tuple(kind for kind in WEIGHTS if kind in faults)


class Injector:
    """Strikes by chance if it has a seed, and otherwise as the script says."""

    def __init__(
        self,
        world: World,
        strategy: Scripted,
        kinds: tuple[str, ...],
        seed: str | None,
        report: Callable[[str], None],
    ) -> None:
        self._world, self._strategy, self._kinds, self._report = world, strategy, kinds, report
        self._rng = None if seed is None or not kinds else Random(f"faults {seed}")
        self._left = self._rng.randint(1, 3) if self._rng else 0
        self._wait = self._next_wait()
        self._struck: list[str] = []
        self.runtime: Runtime | None = None
        self.devices: list[Device] = []

    def excuses(self, error: BaseException) -> bool:
        if isinstance(error, BaseExceptionGroup):
            return all(map(self.excuses, error.exceptions))
        if isinstance(error, DeviceLost):
            return _PLANTED in str(error)
        return any(isinstance(error, _EXCUSED.get(kind, ())) for kind in self._struck)

    def strike_if_due(self) -> Task | None:
        """Gives the task that has to run, for a fault that takes one."""
        if self.runtime is None or not self._kinds:
            return None
        fault = self._strategy.depart("fault", self._draw())
        if fault is None or not (targets := self._targets(fault[0])):
            return None
        self._struck.append(fault[0])
        task: Task | None = getattr(self, f"_strike_{fault[0]}")(targets[fault[1] % len(targets)])
        return task

    def _next_wait(self) -> int:
        return self._rng.randrange(self._rng.choice(_SCALES)) if self._rng else 0

    def _draw(self) -> tuple[str, int] | None:
        self._wait -= 1
        if self._rng is None or not self._left or self._wait >= 0:
            return None
        kind = self._rng.choices(self._kinds, [WEIGHTS[kind] for kind in self._kinds])[0]
        if not (targets := self._targets(kind)):
            self._wait = self._rng.randrange(4)
            return None
        self._left, self._wait = self._left - 1, self._next_wait()
        return kind, self._rng.randrange(len(targets))

    def _targets(self, kind: str) -> list[Any]:
        world, scheduler = self._world, self._world.scheduler
        loops = [loop for loop in world.loops if loop.is_running()]
        if kind == "cancel":
            return [task for loop in loops for task in loop.pending_tasks() if task.is_users]
        if kind == "timeout":
            waits = [(scheduler.tasks[number], at) for number, at in scheduler.deadlines.items()]
            due = [at for task, at in waits if self._is_users(task) and not task.is_sleeping]
            due += [at for loop in loops for at in loop.timeouts()]
            return [at for at in due if at > scheduler.now]
        assert self.runtime is not None
        if supervisor_of(self.runtime).dead is not None or not self.devices:
            return []
        return list(self.devices if kind == "device" else CONFIGS)

    def _is_users(self, task: Task) -> bool:
        return not task.name.startswith("tensact-")

    def _strike_cancel(self, task: Any) -> None:
        def cancel() -> None:
            if task.cancel():
                self._report(f"{task.label} was cancelled")

        task.get_loop().call_soon_threadsafe(cancel)

    def _strike_timeout(self, due: float) -> None:
        """The clock moves, or a wait that checks it would only begin again."""
        scheduler = self._world.scheduler
        self._report(f"{due - scheduler.now:.3g} s passed at once, so that a timeout ran out")
        scheduler.now = due

    def _strike_device(self, device: Device) -> Task:
        self._report(f"{device.name} was lost, and will restart")
        expect_losses(device)
        lost = DeviceLost(f"{device.name} was lost: {_PLANTED}")
        return self._task(partial(slot_of(device).address.kill, Failure(lost)))

    def _strike_selector(self, config: Any) -> Task:
        runtime = self.runtime
        assert runtime is not None
        self._report(f"the selector took {config}")

        def configure() -> None:
            with suppress(RuntimeStateError):  # The scenario has closed the runtime.
                runtime.selector.configure(config)

        return self._task(configure)

    def _task(self, work: Callable[[], object]) -> Task:
        scheduler = self._world.scheduler
        task = Task(scheduler, work, "tensact-fault")
        scheduler.enlist(task, key=(-len(self._struck),))
        return task
