"""Threads and coroutines that send programs or play a scenario, and check the results."""

import asyncio
import contextlib
import itertools
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

from tensact.tensors.errors import DeviceLost, RuntimeStateError
from tensact.testing.stress.program import Program
from tensact.testing.stress.report import Report
from tensact.testing.stress.rig import Rig
from tensact.testing.stress.scenario import Scenario, Scene, play
from tensact.testing.stress.steps import send_steps, step_seeds


class Activity:
    """What a thread is at. It waits without timeouts: the watchdog tells when it is stuck."""

    def __init__(self, what: str, **context: Any) -> None:
        self.what = what
        self.context = context
        self.began = time.monotonic()


class Worker:
    def __init__(
        self, number: int, rig: Rig, faults: bool, report: Report, stop: threading.Event
    ) -> None:
        self._rig = rig
        self._faults = faults
        self._report = report
        self._stop = stop
        self._seeds = ([report.seed, number, count] for count in itertools.count(1))
        self.current: Activity | None = None

    def run(self) -> None:
        while not self._stop.is_set():
            with self._program() as (p, seeds):
                for _ in send_steps(p, seeds):
                    pass
                for check in p.checks:
                    check.future.exception()

    async def arun(self) -> None:
        while not self._stop.is_set():
            with self._program() as (p, seeds):
                for session in send_steps(p, seeds):
                    with contextlib.suppress(RuntimeStateError):  # The step meets it too.
                        await session.ready()
                pending: Any
                for pending in (check.future for check in p.checks if not check.future.done()):
                    with contextlib.suppress(Exception):  # The verdict looks at errors.
                        await pending
            await asyncio.sleep(0)  # Awaiting finished futures gives the others no turn.

    @contextlib.contextmanager
    def _program(self) -> Iterator[tuple[Program, list[int]]]:
        seed, p = next(self._seeds), Program(self._rig.sessions, self._rig.damage)
        self.current = activity = Activity("a program", seed=seed, program=p.lines)
        try:
            yield p, step_seeds(seed, self._faults)
            latency = time.monotonic() - activity.began
            message = p.verdict()
            self._report.add_program(len(p.checks), latency, p.faults)
            self._report.count(errors=sum(c.future.exception() is not None for c in p.checks))
        except Exception as error:
            message = f"{type(error).__name__}: {error}"
            activity.context["traceback"] = _traceback(error)
        finally:
            self.current = None
        if message is not None:
            self._report.add_fault("wrong_results", message, **activity.context)


def run_coroutines(workers: Sequence[Worker]) -> None:
    async def run_all() -> None:
        await asyncio.gather(*(worker.arun() for worker in workers))

    asyncio.run(run_all())


class Player:
    """Plays a user's scenario round after round, and ends the run when one fails."""

    def __init__(self, scenario: Scenario, rig: Rig, report: Report, stop: threading.Event) -> None:
        self._scenario = scenario
        self._rig = rig
        self._report = report
        self._stop = stop
        self._rounds = 0
        self._losses_before = 0
        self._was_cut_short = False
        self.current: Activity | None = None
        self.error: BaseException | None = None

    def run(self) -> None:
        """It goes on past the end of the run, if faults have let no round finish."""
        rig, finished = self._rig, False
        while self.error is None and not (self._stop.is_set() and finished):
            seed = self._report.seed + self._rounds
            self._rounds += 1
            self._losses_before, self._was_cut_short = rig.losses_over(), False
            self.current = Activity("the scenario", seed=seed)
            try:
                play(self._scenario, Scene(rig.rt, rig.devices, seed, self._note))
            except BaseException as error:
                self._note(error)
            self.current = None
            if not self._was_cut_short:
                self._report.count(rounds=1)
                finished = True

    def _note(self, error: BaseException) -> None:
        if isinstance(error, DeviceLost) and self._rig.losses > self._losses_before:
            self._was_cut_short = True
        elif self.error is None:
            self.error = error
            context = {"seed": self._report.seed + self._rounds - 1, "traceback": _traceback(error)}
            message = f"round {self._rounds} of the scenario raised {type(error).__name__}: {error}"
            self._report.add_fault("wrong_results", message, **context)
            self._stop.set()


def _traceback(error: BaseException) -> list[str]:
    return "".join(traceback.format_tb(error.__traceback__)).splitlines()
