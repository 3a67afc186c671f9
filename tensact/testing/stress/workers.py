"""Threads and coroutines that send programs or play a scenario, and check the results."""

import asyncio
import contextlib
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tensact.tensors.errors import DeviceLost, RuntimeStateError
from tensact.testing.stress.actions import (
    FAULT_ACTIONS,
    WAITING_ACTIONS,
    action_seeds,
    send_actions,
)
from tensact.testing.stress.program import Program
from tensact.testing.stress.report import Report
from tensact.testing.stress.rig import Rig
from tensact.testing.stress.scenario import Scenario, Scene, play


class Activity:
    """What a job is doing. Jobs wait without timeouts, and one activity that lasts is a hang."""

    def __init__(self, what: str, **context: Any) -> None:
        self.what = what
        self.context = context
        self.began = time.monotonic()
        self.thread = threading.current_thread()


@dataclass(eq=False)
class Job:
    """Puts load on the rig, or strikes it, until `stop` is set."""

    rig: Rig
    report: Report
    stop: threading.Event
    current: Activity | None = field(default=None, init=False)


@dataclass(eq=False)
class Worker(Job):
    """Sends random programs, from a thread or from a coroutine.

    The rig's last session and last host are kept for the workers that `wait`, because a caller
    uses a line itself only when that is idle.
    """

    number: int
    faults: bool
    waits: bool = False
    _programs: int = 0

    def run(self) -> None:
        tables = (WAITING_ACTIONS, FAULT_ACTIONS) if self.waits else ()
        while not self.stop.is_set():
            with self._program() as (p, seeds):
                for _ in send_actions(p, seeds, tables):
                    pass
                for check in p.checks:
                    check.future.exception()

    async def arun(self) -> None:
        while not self.stop.is_set():
            with self._program() as (p, seeds):
                for session in send_actions(p, seeds):
                    with contextlib.suppress(RuntimeStateError):  # The action meets it too.
                        await session.ready()
                pending: Any
                for pending in (check.future for check in p.checks if not check.future.done()):
                    with contextlib.suppress(Exception):  # The verdict looks at errors.
                        await pending
            await asyncio.sleep(0)  # Awaiting finished futures gives the others no turn.

    @contextlib.contextmanager
    def _program(self) -> Iterator[tuple[Program, list[int]]]:
        self._programs += 1
        seed = [self.report.seed, self.number, self._programs]
        rig, ours = self.rig, slice(-1, None) if self.waits else slice(-1)
        p = Program(rig.sessions[ours], rig.damage, hosts=rig.hosts[ours])
        self.current = activity = Activity("a program", seed=seed, program=p.lines)
        try:
            yield p, action_seeds(seed, self.faults)
            latency = time.monotonic() - activity.began
            message = p.verdict()
            self.report.add_program(len(p.checks), latency, p.faults)
            self.report.count(errors=sum(c.future.exception() is not None for c in p.checks))
        except Exception as error:
            message = f"{type(error).__name__}: {error}"
            activity.context["traceback"] = _traceback(error)
        finally:
            self.current = None
        if message is not None:
            self.report.add_fault("wrong_results", message, **activity.context)


def run_coroutines(workers: Sequence[Worker]) -> None:
    async def run_all() -> None:
        await asyncio.gather(*(worker.arun() for worker in workers))

    asyncio.run(run_all())


@dataclass(eq=False)
class Player(Job):
    """Plays a user's scenario round after round, and ends the run when one fails."""

    scenario: Scenario
    error: BaseException | None = None
    _rounds: int = 0
    _losses_before: int = 0
    _was_cut_short: bool = False

    def run(self) -> None:
        """It goes on past the end of the run, if faults have let no round finish."""
        threading.current_thread().name = "scenario"  # For the report of a hang.
        rig, finished = self.rig, False
        while self.error is None and not (self.stop.is_set() and finished):
            seed = self.report.seed + self._rounds
            self._rounds += 1
            self._losses_before, self._was_cut_short = rig.losses_over(), False
            self.current = Activity("the scenario", seed=seed)
            try:
                play(self.scenario, Scene(rig.rt, rig.devices, seed, self._note))
            except BaseException as error:
                self._note(error)
            self.current = None
            if not self._was_cut_short:
                self.report.count(rounds=1)
                finished = True

    def _note(self, error: BaseException) -> None:
        if isinstance(error, DeviceLost) and self.rig.losses > self._losses_before:
            self._was_cut_short = True
        elif self.error is None:
            self.error = error
            context = {"seed": self.report.seed + self._rounds - 1, "traceback": _traceback(error)}
            message = f"round {self._rounds} of the scenario raised {type(error).__name__}: {error}"
            self.report.add_fault("wrong_results", message, **context)
            self.stop.set()


def _traceback(error: BaseException) -> list[str]:
    return "".join(traceback.format_tb(error.__traceback__)).splitlines()
