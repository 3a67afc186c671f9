"""Looks for the shortest script under which a scenario fails in the same way."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from tensact.testing.simulation.scripts import Moment, Script

# They count runs and turns, and not seconds, so that a seed always gives the same outcome.
_MAX_RUNS = 600
_MAX_TURNS = 400_000


class Attempt(NamedTuple):
    fails_alike: bool
    # The departures that it took, and those that it could have.
    taken: Script
    options: list[tuple[Moment, Any]]
    turns: int


Rerun: TypeAlias = Callable[[Script], Attempt]


class _Shrinker:
    def __init__(self, script: Script, rerun: Rerun) -> None:
        self.best, self._rerun = script, rerun
        self._runs = self._turns = 0

    @property
    def _is_spent(self) -> bool:
        return self._runs >= _MAX_RUNS or self._turns >= _MAX_TURNS

    def attempt(self, script: Script) -> Attempt:
        attempt = self._rerun(script)
        self._runs, self._turns = self._runs + 1, self._turns + attempt.turns
        if attempt.fails_alike and len(attempt.taken) < len(self.best):
            self.best = attempt.taken
        return attempt

    def drop_departures(self) -> None:
        """Ever fewer at a time."""
        length, start, before = max(1, len(self.best) // 2), 0, len(self.best)
        while self.best and not self._is_spent:
            items = list(self.best.items())
            if start < len(items):
                self.attempt(dict(items[:start] + items[start + length :]))
                start += length * (len(self.best) == len(items))
            elif length == 1 and before == len(items):
                return
            else:
                length, start, before = max(1, length // 2), 0, len(items)

    def try_shorter_scripts(self) -> None:
        """Dropping ends at a script that needs all its parts, and yet another may be shorter."""
        faults = {moment: x for moment, x in self.best.items() if moment.choice == "fault"}
        scripts = [faults]
        for script in scripts:
            if self._is_spent or len(script) >= len(self.best):
                return
            attempt = self.attempt(script)
            if len(script) + 1 < len(self.best) and len(scripts) < _MAX_RUNS:
                scripts += [script | {moment: x} for moment, x in attempt.options[:_MAX_RUNS]]


def shrink(script: Script, rerun: Rerun) -> Script:
    shrinker = _Shrinker(script, rerun)
    for kept in (("fault",), ("fault", "interrupt", "next")):
        shrinker.attempt({at: x for at, x in shrinker.best.items() if at.choice in kept})
    shrinker.drop_departures()
    shrinker.try_shorter_scripts()
    return shrinker.best
