"""The ways to pick who runs next."""

from collections.abc import Sequence
from random import Random
from typing import Protocol

# A task that has had this many turns in a row is polling, and must let the others run.
_MAX_STREAK = 500


class Strategy(Protocol):
    """Tasks are numbered in the order that they start."""

    name: str

    def pick(self, ready: Sequence[int], current: int) -> int: ...


class AtRandom:
    """Stays with the running task by a chance that the seed decides, or else takes any."""

    name = "random"

    def __init__(self, rng: Random) -> None:
        self._random = rng.random
        self._stay = rng.choice([0.0, 0.5, 0.9])

    def pick(self, ready: Sequence[int], current: int) -> int:
        if self._random() < self._stay and current in ready:
            return current
        return ready[int(self._random() * len(ready))]


class ByPriority:
    """PCT: the task of highest priority runs, and at a few random turns drops to the lowest.

    That starves an actor for a long stretch, which independent random picks almost never do.
    """

    name = "priority"

    def __init__(self, rng: Random) -> None:
        self._random = rng.random
        self._priorities: dict[int, float] = {}
        # A run's length is not known beforehand, so the turns are spread over several scales.
        length = rng.choice([100, 200, 400, 1600])
        self._changes = {rng.randrange(length) for _ in range(rng.randint(1, 6))}
        self._turn = self._streak = 0

    def pick(self, ready: Sequence[int], current: int) -> int:
        priorities = self._priorities
        self._turn += 1
        if self._turn in self._changes or self._streak > _MAX_STREAK:
            priorities[current] = -self._turn
        for task in ready:
            if task not in priorities:
                priorities[task] = self._random()
        chosen = max(ready, key=priorities.__getitem__)
        self._streak = self._streak + 1 if chosen == current else 0
        return chosen


def choose_strategy(rng: Random) -> Strategy:
    return AtRandom(rng) if rng.random() < 0.5 else ByPriority(rng)
