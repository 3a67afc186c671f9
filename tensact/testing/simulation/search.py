"""`tensact stress --simulate`: runs cases until one fails, then shrinks it."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from tensact.backends.interface.backend import ProvidesSessions
from tensact.testing.simulation.cases import Case, Trial
from tensact.testing.simulation.partners import Partner, Record
from tensact.testing.simulation.schedule import Outcome, require_device
from tensact.testing.simulation.scheduler import digest_of
from tensact.testing.simulation.watchdog import Watchdog
from tensact.testing.stress.report import FAULTS

# How many schedules a smaller case gets to fail in, and how many all of the shrinking may take.
_ORDERS_A_CANDIDATE = 20
_MAX_SHRINKING_RUNS = 1500
# About as many as the searcher runs while a partner starts.
_HEAD_START = 40
# A process has to import and compile for itself, which fewer schedules would not repay.
_SMALLEST_SHARE = 200


@dataclass(frozen=True)
class Search:
    schedules: int = 1000
    # The first case's. Each that follows takes the next.
    seed: int = 0
    faults: bool = False
    device: str | ProvidesSessions = "cpu"
    # The token of one shrunk case of `seed`, to run in place of the search.
    replay: str | None = None
    # The most processes to run on. The summary does not depend on it. Only "cpu" uses several.
    processes: int = 1


def search(
    options: Search, on_progress: Callable[[dict[str, Any]], None] | None = None
) -> dict[str, Any]:
    """Run the search and return its summary."""
    require_device(options.device)
    return _Searcher(options, on_progress).run()


class _Searcher:
    def __init__(
        self, options: Search, on_progress: Callable[[dict[str, Any]], None] | None
    ) -> None:
        self._options = options
        self._on_progress = on_progress
        self._watchdog = Watchdog()
        self._partners: list[Partner] = []
        self._digest = ""
        self._counts: Counter[str] = Counter()
        self._strategies: Counter[str] = Counter()
        self._struck: Counter[str] = Counter()
        self._faults: list[dict[str, Any]] = []
        self._start = time.monotonic()
        self._seconds = 0.0

    def run(self) -> dict[str, Any]:
        try:
            self._watchdog.run(self._search)
        except KeyboardInterrupt:
            return self._summary(interrupted=True)
        finally:
            for partner in self._partners:
                partner.stop()
        return self._summary()

    def _cases(self) -> Iterator[Case]:
        options = self._options
        if options.replay is not None:
            yield Case.draw(options.seed, options.faults).narrowed(options.replay)
            return
        for seed in range(options.seed, options.seed + options.schedules):
            yield Case.draw(seed, options.faults)

    def _search(self) -> None:
        if self._options.replay is None:
            self._start_partners(self._options.seed + _HEAD_START)
        for case in self._cases():
            partner = next((each for each in self._partners if case.seed in each.seeds), None)
            if partner is not None and (record := partner.next_record()) is not None:
                self._add(record)
            elif not self._passes(case):
                return
            if self._on_progress is not None and self._counts["schedules"] % 32 == 0:
                self._on_progress(self._summary())

    def _start_partners(self, first: int) -> None:
        options = self._options
        end = options.seed + options.schedules
        count = min(options.processes, (end - first) // _SMALLEST_SHARE)
        for share in range(1, count if options.device == "cpu" else 0):
            self._partners.append(Partner(range(first + share, end, count), options.faults))

    def _passes(self, case: Case) -> bool:
        trial, outcome = self._try(case)
        self._add(Record.of(trial, outcome))
        if outcome.findings:
            self._counts[outcome.findings[0].kind] += 1
            self._faults = [self._describe(trial, outcome)]  # In case of Ctrl-C.
            if self._options.replay is None:
                self._faults = [self._describe(*self._shrink(trial, outcome))]
        return not outcome.findings

    def _add(self, record: Record) -> None:
        self._digest = digest_of((self._digest, record.digest))
        self._counts.update(record.counts)
        self._strategies[record.strategy] += 1
        self._struck.update(record.struck)
        self._seconds = time.monotonic() - self._start

    def _try(self, case: Case) -> tuple[Trial, Outcome]:
        trial = Trial(case, self._options.device)
        return trial, trial.run(self._watchdog)

    def _shrink(self, trial: Trial, outcome: Outcome) -> tuple[Trial, Outcome]:
        """Drop ever fewer items at a time, for as long as some schedule fails in the same way."""
        kind, runs = outcome.findings[0].kind, 0
        length, start, dropped = max(1, len(trial.case.items) // 2), 0, False
        while runs < _MAX_SHRINKING_RUNS:
            case = trial.case
            if start >= len(case.items):
                if length == 1 and not dropped:
                    break
                length, start, dropped = max(1, length // 2), 0, False
                continue
            items = case.items[:start] + case.items[start + length :]
            for order in range(case.order, case.order + _ORDERS_A_CANDIDATE):
                runs += 1
                smaller, result = self._try(replace(case, items=items, order=order))
                if result.findings and result.findings[0].kind == kind:
                    trial, outcome, dropped = smaller, result, True
                    break
            else:
                start += length
        return trial, outcome

    def _describe(self, trial: Trial, outcome: Outcome) -> dict[str, Any]:
        case, finding = trial.case, outcome.findings[0]
        flags = " --faults" if self._options.faults else ""
        return {
            "kind": finding.kind,
            "message": finding.message,
            "seed": case.seed,
            "steps": len(case.items),
            "program": trial.listing(),
            "digest": outcome.digest,
            "replay": f"tensact stress --simulate{flags} --seed {case.seed} --replay {case.token}",
        }

    def _summary(self, interrupted: bool = False) -> dict[str, Any]:
        counts, seconds = self._counts, self._seconds
        return {
            "ok": not self._faults,
            "interrupted": interrupted,
            "seed": self._options.seed,
            "seconds": round(seconds, 3),
            "schedules_per_second": round(counts["schedules"] / seconds) if seconds else 0,
            **{name: counts[name] for name in ("schedules", "turns", "ops", "fused_ops", "checks")},
            **{name: counts[name] for name in FAULTS},
            "strategies": dict(sorted(self._strategies.items())),
            "injected": dict(sorted(self._struck.items())),
            "digest": self._digest,
            "faults": self._faults,
        }
