"""Threads and coroutines that send programs and check their results."""

import asyncio
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tensact.actors.session import Session
from tensact.testing.program import Program
from tensact.testing.report import Report
from tensact.testing.steps import send_steps, step_seeds


class Worker:
    """Waits without timeouts: the watchdog reads `current` to tell when it is stuck."""

    def __init__(
        self, number: int, sessions: Sequence[Session], report: Report, stop: threading.Event
    ) -> None:
        self._number = number
        self._sessions = sessions
        self._report = report
        self._stop = stop
        self._programs = 0
        self.current: tuple[float, Program] | None = None

    def run(self) -> None:
        while not self._stop.is_set():
            with self._program() as p:
                for _ in send_steps(p, step_seeds(p.seed)):
                    pass
                self._judge(p, [check.future.result() for check in p.checks])

    async def arun(self) -> None:
        while not self._stop.is_set():
            with self._program() as p:
                for session in send_steps(p, step_seeds(p.seed)):
                    await session.ready()
                self._judge(p, [await asyncio.wrap_future(check.future) for check in p.checks])
            await asyncio.sleep(0)  # Awaiting finished futures gives the others no turn.

    @contextmanager
    def _program(self) -> Iterator[Program]:
        self._programs += 1
        p = Program(self._sessions)
        p.seed = [self._report.seed, self._number, self._programs]
        self.current = time.monotonic(), p
        try:
            yield p
        except Exception as error:  # Every program is valid, so an error is a wrong result.
            self._wrong(p, f"{type(error).__name__}: {error}")
        finally:
            self.current = None

    def _judge(self, p: Program, results: Sequence[object]) -> None:
        assert self.current is not None
        self._report.add_program(len(results), time.monotonic() - self.current[0])
        if (message := p.verdict()) is not None:
            self._wrong(p, message)

    def _wrong(self, p: Program, message: str) -> None:
        self._report.add_fault("wrong_results", message, seed=p.seed, program=p.lines)


def run_coroutines(workers: Sequence[Worker]) -> None:
    async def run_all() -> None:
        await asyncio.gather(*(worker.arun() for worker in workers))

    asyncio.run(run_all())
