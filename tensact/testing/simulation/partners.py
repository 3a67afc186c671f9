"""Processes that run a share of a long search, and report the cases that pass."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple

from tensact.testing.simulation.cases import Case, Trial
from tensact.testing.simulation.schedule import Outcome
from tensact.testing.simulation.watchdog import Watchdog
from tensact.testing.stress.planted_logs import planted_errors_unlogged


class Record(NamedTuple):
    """What one case adds to the summary."""

    digest: str
    strategy: str
    struck: list[str]
    counts: dict[str, int]

    @classmethod
    def of(cls, trial: Trial, outcome: Outcome) -> "Record":
        counts = {"ops": trial.ops, "fused_ops": trial.fused_ops, "checks": trial.checks}
        counts |= {"schedules": 1, "turns": outcome.turns}
        return cls(outcome.digest, outcome.strategy, trial.struck, counts)


class Partner:
    """It ends at a case that fails, and the searcher then runs that case itself."""

    def __init__(self, seeds: range, faults: bool) -> None:
        self.seeds = seeds
        arguments = map(str, (seeds.start, seeds.stop, seeds.step, int(faults)))
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl-C is for the searcher.
        )

    def next_record(self) -> Record | None:
        """None once the process has ended."""
        assert self._process.stdout is not None
        line = self._process.stdout.readline()
        return Record(*json.loads(line)) if line.endswith(b"\n") else None

    def stop(self) -> None:
        with self._process:
            self._process.kill()


def _passing(seeds: range, faults: bool, watchdog: Watchdog) -> Iterator[Record]:
    for seed in seeds:
        trial = Trial(Case.draw(seed, faults), "cpu")
        if (outcome := trial.run(watchdog)).findings:
            # Said here too, so that it is not lost if it should not repeat for the searcher.
            print(f"seed {seed} failed, and is being run again", file=sys.stderr)
            return
        yield Record.of(trial, outcome)


def _serve(start: int, stop: int, step: int, faults: int) -> None:
    watchdog = Watchdog()

    def report() -> None:
        pipe = sys.stdout.fileno()
        # A broken pipe means that the searcher has gone.
        with contextlib.suppress(BrokenPipeError), open(pipe, "w", 1, closefd=False) as lines:
            for record in _passing(range(start, stop, step), bool(faults), watchdog):
                print(json.dumps(record), file=lines)

    with planted_errors_unlogged() if faults else contextlib.nullcontext():
        watchdog.run(report)


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:]))
