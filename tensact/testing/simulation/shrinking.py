"""Looks for the shortest script under which a scenario fails in the same way."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from tensact.testing.simulation.scripts import Moment, Script

# They count runs and turns, and not seconds, so that a seed always gives the same outcome.
_MAX_RUNS = 600
_MAX_TURNS = 100_000
# Each stage but the dropping of departures gets so many runs.
_RUNS_A_STAGE = 150
# A script that is still longer than this is worth comparing with other failing schedules.
_SHORT = 2


class Attempt(NamedTuple):
    fails_alike: bool
    taken: Script
    # The switches that it could have made, and the moments at which a fault could have struck.
    switches: list[tuple[Moment, Any]]
    moments: list[Moment]
    turns: int


# Runs a script, or else the other schedule by chance that has this number.
Rerun: TypeAlias = Callable[[Script | int], Attempt]


class _Shrinker:
    def __init__(self, script: Script, rerun: Rerun) -> None:
        self.best, self._rerun = script, rerun
        self._runs = self._turns = 0

    @property
    def _is_spent(self) -> bool:
        return self._runs >= _MAX_RUNS or self._turns >= _MAX_TURNS

    def _attempt(self, script: Script | int) -> Attempt:
        attempt = self._rerun(script)
        self._runs, self._turns = self._runs + 1, self._turns + attempt.turns
        if attempt.fails_alike and len(attempt.taken) < len(self.best):
            self.best = attempt.taken
        return attempt

    def drop_departures(self, script: Script) -> None:
        """Whole kinds first, and then ever fewer at a time."""
        for kept in (("fault",), ("fault", "interrupt", "next")):
            attempt = self._attempt({at: x for at, x in script.items() if at.choice in kept})
            script = min(script, attempt.taken, key=len) if attempt.fails_alike else script
        length, start, before = max(1, len(script) // 2), 0, len(script)
        while script and not self._is_spent:
            items = list(script.items())
            if start < len(items):
                attempt = self._attempt(dict(items[:start] + items[start + length :]))
                if attempt.fails_alike and len(attempt.taken) < len(items):
                    script = attempt.taken
                else:
                    start += length
            elif length == 1 and before == len(items):
                return
            else:
                length, start, before = max(1, length // 2), 0, len(items)

    def move_faults(self) -> None:
        """A fault's moment may exist only after many switches that the bug does not need."""
        faults = dict.fromkeys(x for moment, x in self.best.items() if moment.choice == "fault")
        moments = self._attempt({}).moments if faults else []
        scripts = [{moment: fault} for moment in moments for fault in faults]
        stride = len(scripts) // _RUNS_A_STAGE + 1
        for script in scripts[::stride]:
            if len(self.best) > 1 and not self._is_spent:
                self._attempt(script)

    def try_other_failures(self) -> None:
        """Dropping ends at a script that needs all its parts, and yet another may be shorter."""
        for number in range(_RUNS_A_STAGE):
            if len(self.best) <= _SHORT or self._is_spent:
                return
            if (attempt := self._attempt(number)).fails_alike:
                self.drop_departures(attempt.taken)

    def try_every_shorter_script(self) -> None:
        scripts = [{moment: x for moment, x in self.best.items() if moment.choice == "fault"}]
        for script in scripts:
            if self._is_spent or len(script) >= len(self.best):
                return
            attempt, room = self._attempt(script), _RUNS_A_STAGE - len(scripts)
            if len(script) + 1 < len(self.best):
                scripts += [script | {moment: x} for moment, x in attempt.switches[:room]]


def shrink(script: Script, rerun: Rerun) -> Script:
    shrinker = _Shrinker(script, rerun)
    shrinker.move_faults()
    shrinker.drop_departures(shrinker.best)
    shrinker.try_every_shorter_script()
    shrinker.try_other_failures()
    return shrinker.best
