"""One schedule of a user's scenario."""

import sys
import traceback
from dataclasses import dataclass
from types import FrameType
from typing import Any

from tensact.actors.core.scheduling import scheduling
from tensact.actors.core.unseen_errors import NEVER_SEEN
from tensact.backends.fusion.settings import FusionSettings
from tensact.backends.interface.backend import ProvidesSessions
from tensact.runtime import Runtime, set_fusion
from tensact.tensors.errors import DeviceLost, RuntimeStateError, TensactError, Unsupported
from tensact.testing.simulation.app_faults import Injector
from tensact.testing.simulation.deadlocks import Standstill
from tensact.testing.simulation.line_turns import LineTurns
from tensact.testing.simulation.schedule import (
    Finding,
    held_memory,
    require_isolated,
    settle,
    simulating,
    spawn_devices,
)
from tensact.testing.simulation.scheduler import Scheduler, Task, Unwinding
from tensact.testing.simulation.scripts import Script, Scripted
from tensact.testing.simulation.stand_ins import locks, threads
from tensact.testing.simulation.strategies import APP_SCALES, choose_strategy
from tensact.testing.simulation.thread_state import KnownLocals, ThreadState
from tensact.testing.simulation.timeline import Timeline
from tensact.testing.simulation.user_code import UserCode, place_of
from tensact.testing.simulation.watchdog import Abandoned, Watchdog
from tensact.testing.simulation.world import World, here
from tensact.testing.stress.scenario import Scenario, Scene, play

_TURNS_TO_A_LOOK = 2000


@dataclass(frozen=True)
class Setup:
    """What all the schedules of one call of `simulate` share."""

    scenario: Scenario
    faults: tuple[str, ...]
    device: str | ProvidesSessions
    devices: int
    lines: bool
    user_code: UserCode
    known_locals: KnownLocals
    watchdog: Watchdog


class ScenarioRun:
    """With no script, the seed decides. Each `variant` is another schedule with the same `rng`.

    It is also the scheduler's `Observer`.
    """

    def __init__(
        self,
        setup: Setup,
        seed: int,
        script: Script | None = None,
        explains: bool = False,
        variant: int = 0,
    ) -> None:
        self._setup, self._seed, self._is_scripted = setup, seed, script is not None
        self.strategy = Scripted(script, notes_options=self._is_scripted and not explains)
        self.scheduler = self.strategy.scheduler = Scheduler(self.strategy)
        state = ThreadState(setup.known_locals)
        self._world = World(self.scheduler, setup.user_code, state, self._note)
        self._world.notes_places = explains
        self.timeline = Timeline(self._world) if explains else None
        self._turns = LineTurns(self._world, setup.lines, self.timeline)
        self._variant, self._chance = variant, f"{seed} {variant}"
        chance = None if self._is_scripted else self._chance
        self._injector = Injector(self._world, self.strategy, setup.faults, chance, self._on_fault)
        self.findings: list[Finding] = []
        # Equal for two runs that fail in the same way.
        self.signature: object = None
        self.struck: list[str] = []
        self._reminders: list[Any] = []
        self._last_cycle: list[tuple[Task, int]] = []
        self._is_playing = self._has_returned = self._was_cut_short = False

    def run(self) -> "ScenarioRun":
        scheduler, world, tracer = self.scheduler, self._world, sys.gettrace()
        scheduler.observer, here.world = self, world
        self._setup.watchdog.on_stuck = self._clean_up
        try:
            with simulating(scheduler, self._setup.watchdog, self._note):
                scheduler.run(self._conduct)
                self._is_playing = False
                sys.settrace(tracer)
                if scheduler.is_abandoned:
                    raise Abandoned
                if world.refusal is not None:
                    raise world.refusal
                is_rerun = self._is_scripted or self._variant
                require_isolated(scheduler, may_wait=not (is_rerun or self.findings))
                self._conclude()
            for loop in world.loops:
                loop.abandon()
        finally:
            here.world = None
            self._clean_up()
        return self

    def before_pick(self) -> Task | None:
        if self._is_playing and self.scheduler.turns % _TURNS_TO_A_LOOK == _TURNS_TO_A_LOOK - 1:
            self._halt_if_deadlocked()
        return self._injector.strike_if_due()

    def on_leave(self, task: Task) -> None:
        if self.timeline is not None and self._is_playing and self._is_interrupted(task):
            self.timeline.note_interruption()
        with self._world.really():  # A user's `threading.local` may run its `__init__`.
            self._world.thread_state.leave(task)

    def on_enter(self, task: Task) -> None:
        with self._world.really():
            self._world.thread_state.enter(task)
        if self._is_playing:
            sys.settrace(self._turns.on_call)  # Each greenlet keeps whether it is being traced.

    def on_block(self, task: Task) -> None:
        if self.timeline is not None and self._is_playing:
            self.timeline.note_wait()

    def on_end(self, task: Task) -> None:
        self._world.thread_state.forget()

    def on_over(self) -> None:
        self._world.thread_state.release()
        while self._reminders:
            self._reminders.pop().cancel()

    def _is_interrupted(self, task: Task) -> bool:
        return task not in task.line and self.strategy.moment("interrupt") in self.strategy.taken

    def _conduct(self) -> None:
        setup, injector, scheduler = self._setup, self._injector, self.scheduler
        scheduler.interrupts = False  # The turns are for the user's code.
        scheduling.reminders = self._reminders
        rt = Runtime()
        set_fusion(rt, FusionSettings(eager=True))  # Otherwise measured times would decide.
        injector.devices = spawn_devices(rt, setup.device, setup.devices)
        if not self._is_scripted:
            self.strategy.chance = choose_strategy(f"scenario {self._chance}", APP_SCALES)
        runtimes_own = set(scheduler.tasks)
        injector.runtime, self._is_playing, scheduler.interrupts = rt, True, True
        sys.settrace(self._turns.on_call)
        play(setup.scenario, Scene(rt, injector.devices, self._seed, self._note))
        self._has_returned = True
        self._end_threads()
        injector.runtime, self._is_playing = None, False
        sys.settrace(None)
        self._world.thread_state.forget()
        for finding in held_memory(rt):
            self._fail(finding, "memory")
        # Closing still runs the user's code, if that has left a hosted actor, a batcher or a watch.
        scheduler.interrupts = not scheduler.tasks.keys() <= runtimes_own
        try:
            rt.close(None)
        except TensactError as error:
            self._note(error)
        settle()
        if not self.struck:  # A fault may have ended the wait of whoever would have seen an error.
            self._note_unseen()

    def _note_unseen(self) -> None:
        """Work that a loss or a close has ended may be done again, as by `on_restart`."""
        for error in [error for reminder in self._reminders for error in reminder.errors]:
            if not isinstance(error, RuntimeStateError):
                self._fail(Finding("wrong_results", f"{NEVER_SEEN}: {error}", error), NEVER_SEEN)

    def _end_threads(self) -> None:
        """As Python does at exit: it waits for all but the daemons, and those just stop."""
        world, done = self._world, set()
        while waited := [
            x for x in world.threads if x not in done and threads.is_waited_for(world, x)
        ]:
            done.update(waited)
            for task in waited:
                task.join()
        for pool in world.pools:
            threads.finish_work(world, pool)
        for task in list(world.threads):
            self.scheduler.doom(task)
        for task in list(world.threads):
            task.join()

    def _note(self, error: BaseException) -> None:
        if isinstance(error, Unwinding) or self._world.is_ending:
            return
        frames = [(x, n) for x, n in traceback.walk_tb(error.__traceback__) if self._is_users(x)]
        where = f", at {place_of(*frames[-1])}" if frames else ""
        if isinstance(error, Unsupported) and "a simulation" in str(error):
            self._world.refusal = Unsupported(f"{error}{where}")
        if self._injector.excuses(error):
            self._was_cut_short |= not isinstance(error, DeviceLost)
        else:
            heading = type(error).__name__ + where
            message = f"{type(error).__name__}: {error}" if str(error) else heading
            self._fail(Finding("wrong_results", message, error), heading)

    def _fail(self, finding: Finding, *signature: object) -> None:
        """The first failure ends the schedule, since the rest would only follow from it."""
        if not self.findings:
            self.signature, self.scheduler.is_halted = signature, True
            self.findings.append(finding)

    def _is_users(self, frame: FrameType) -> bool:
        return self._setup.user_code.has_frame(frame)

    def _on_fault(self, text: str) -> None:
        self.struck.append(text)
        if self.timeline is not None:
            self.timeline.note_fault(text)

    def _halt_if_deadlocked(self) -> None:
        """A heartbeat elsewhere would keep the schedule going for as long as it may last."""
        cycle = Standstill(self._world).cycle
        is_timed = any(getattr(x, "number", None) in self.scheduler.deadlines for x in cycle)
        state = [(x, x.steps) for x in cycle if isinstance(x, Task)]
        self.scheduler.is_halted |= len(state) > 1 and not is_timed and state == self._last_cycle
        self._last_cycle = state

    def _conclude(self) -> None:
        scheduler = self.scheduler
        for error in scheduler.escaped:
            self._fail(Finding.of(error), type(error))
        # Others may be waiting for whoever let an early timeout or a cancellation through.
        if self.findings or not scheduler.tasks or self._was_cut_short:
            return
        standstill = Standstill(self._world)
        if scheduler.is_spent:
            kind, title = "hangs", f"no end after {scheduler.turns - 1:,} turns"
        elif 0 not in scheduler.tasks:
            kind, title = "leaks", "threads outlive the runtime"
        elif standstill.cycle:
            kind, title = "hangs", "deadlock"
        elif self._has_returned:
            kind, title = "leaks", "threads outlive the scenario, so its program could not exit"
        else:
            kind, title = "hangs", "nothing can run"
        message = "\n  ".join([f"{title}:", *standstill.lines()])
        self._fail(Finding(kind, message), title.partition(" after")[0], scheduler.is_spent)

    def _clean_up(self) -> None:
        locks.release_all(self._world)
        threads.forget_all(self._world)
