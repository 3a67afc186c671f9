"""A schedule written down as its departures from the plainest one, so that it can be shrunk.

In the plainest schedule a task runs until it waits, and then the oldest that can run goes on. No
timeout races, and no fault strikes.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from tensact.testing.simulation.scheduler import Scheduler
from tensact.testing.simulation.strategies import MAX_STREAK, Strategy

Choice: TypeAlias = Literal["interrupt", "next", "hurry", "preempt", "fault"]


class Moment(NamedTuple):
    """Counted along one task, so it stays the same when the others run at other times."""

    task: tuple[int, ...]
    steps: int
    substeps: int
    choice: Choice


Script: TypeAlias = dict[Moment, Any]


class Scripted:
    """Follows a script, or else `chance` once that is set. It notes the departures taken."""

    scheduler: Scheduler

    def __init__(self, script: Script | None, notes_options: bool = False) -> None:
        self.name = "script"
        self.script = script or {}
        self.chance: Strategy | None = None
        self.taken: Script = {}
        # With `notes_options`: the switches that it could have made, and when faults could strike.
        self.switches: list[tuple[Moment, Any]] = []
        self.moments: list[Moment] = []
        self._notes_options = notes_options
        self._streak = 0

    def moment(self, choice: Choice) -> Moment:
        task = self.scheduler.current
        return Moment(task.key, task.steps, task.substeps, choice)

    def pick(self, ready: Sequence[int], current: int) -> int:
        tasks, can_go_on = self.scheduler.tasks, current in ready
        plain = current if can_go_on else ready[0]
        if can_go_on and self._streak > MAX_STREAK:
            plain = ready[(ready.index(current) + 1) % len(ready)]
        choice: Choice = "interrupt" if can_go_on else "next"
        chosen = plain
        if self.chance is not None:
            chosen = self.chance.pick(ready, current)
        elif wanted := self.script and self.script.get(self.moment(choice)):
            chosen = next((number for number in ready if tasks[number].key == wanted), plain)
        if chosen != plain:
            self.taken[self.moment(choice)] = tasks[chosen].key
        if self._notes_options:
            moment = self.moment(choice)
            self.switches += [(moment, tasks[number].key) for number in ready if number != chosen]
        self._streak = self._streak + 1 if chosen == current else 0
        return chosen

    def hurries(self) -> bool:
        return bool(self.depart("hurry", self.chance and self.chance.hurries()))

    def calls_to_preemption(self) -> int:
        return self.depart("preempt", self.chance and self.chance.calls_to_preemption()) or 0

    def depart(self, choice: Choice, drawn: Any) -> Any:
        """What chance has drawn, or else what the script has for now."""
        if self._notes_options and choice == "fault":
            self.moments.append(self.moment(choice))
        value = drawn or (self.script and self.script.get(self.moment(choice)))
        if value:
            self.taken[self.moment(choice)] = value
        return value or None


def switches_in(script: Script) -> int:
    return sum(moment.choice in ("interrupt", "next") for moment in script)
