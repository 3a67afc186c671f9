"""The ways to decide who runs next, by chance."""

from collections import defaultdict
from collections.abc import Sequence
from random import Random
from typing import Protocol

# A task that has had this many turns in a row is polling, and must let the others run.
MAX_STREAK = 500
_MAX_CALLS_TO_PREEMPTION = 24
# A run's length is not known beforehand, so its special turns are spread over several scales.
RUNTIME_SCALES = (100, 200, 400, 1600)
APP_SCALES = (10, 30, 100, 300, 1600)


class Strategy(Protocol):
    """Tasks are numbered in the order that they start."""

    name: str

    def pick(self, ready: Sequence[int], current: int) -> int:
        """One of two or more."""

    def hurries(self) -> bool:
        """Whether a timeout that is near runs out now."""

    def calls_to_preemption(self) -> int:
        """After how many calls inside the runtime the task loses the turn that it begins, or 0."""


class _ByChance:
    def __init__(self, rng: Random) -> None:
        self._random = rng.random
        self._hurry = rng.choice([0.0, 0.02, 0.3])
        self._preemption = rng.choice([0.0, 0.05, 0.3, 0.7])

    def hurries(self) -> bool:
        return self._random() < self._hurry

    def calls_to_preemption(self) -> int:
        if self._random() < self._preemption:
            return 1 + int(self._random() * _MAX_CALLS_TO_PREEMPTION)
        return 0


class AtRandom(_ByChance):
    """Stays with the running task by a chance that the seed decides, or else takes any."""

    name = "random"

    def __init__(self, rng: Random) -> None:
        super().__init__(rng)
        self._stay = rng.choice([0.0, 0.5, 0.9])

    def pick(self, ready: Sequence[int], current: int) -> int:
        if self._random() < self._stay and current in ready:
            return current
        return ready[int(self._random() * len(ready))]


class ByPriority(_ByChance):
    """PCT: the task of highest priority runs, and at a few random turns drops to the lowest.

    That starves an actor for a long stretch, which independent random picks almost never do.
    """

    name = "priority"

    def __init__(self, rng: Random, scales: Sequence[int]) -> None:
        super().__init__(rng)
        self._priorities = defaultdict[int, float](rng.random)
        length = rng.choice(scales)
        self._changes = {rng.randrange(length) for _ in range(rng.randint(1, 6))}
        self._turn = self._streak = 0

    def pick(self, ready: Sequence[int], current: int) -> int:
        priorities = self._priorities
        self._turn += 1
        if self._turn in self._changes or self._streak > MAX_STREAK:
            priorities[current] = -self._turn
        chosen = max(ready, key=priorities.__getitem__)
        self._streak = self._streak + 1 if chosen == current else 0
        return chosen


def choose_strategy(seed: str, scales: Sequence[int] = RUNTIME_SCALES) -> Strategy:
    rng = Random(seed)
    return AtRandom(rng) if rng.random() < 0.5 else ByPriority(rng, scales)
