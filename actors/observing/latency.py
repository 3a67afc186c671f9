"""Times a sample of a session's ops, from their entry into its queue to their completion.

An op's place in the order alone decides whether it is timed. So the sample does not favour slow
ops, and no clock steers what a simulation does.
"""

import bisect
import itertools
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from time import perf_counter

ALL_TIMED_OPS = 128
STRIDE = 64
WINDOW = 512


@dataclass(frozen=True)
class Latency:
    """Seconds, over the newest timed ops."""

    p50: float
    p90: float
    p99: float
    max: float
    samples: int


def _timed_after(ticket: int) -> int:
    """One op of each stride, at a scattered place, so that no loop keeps step with the sample."""
    if ticket < ALL_TIMED_OPS:
        return ticket + 1
    stride = (ticket - 1) // STRIDE + 1
    return stride * STRIDE + 1 + (stride * stride * 0x9E3779B1 >> 20) % STRIDE


class Stopwatch:
    """Senders call `start` and whoever retires ops calls `stop`, each only when it is due."""

    __slots__ = ("_sent_at", "_started", "_stopped", "_window")

    def __init__(self) -> None:
        # The next timed ticket on each side.
        self._started = self._stopped = 1
        self._sent_at: dict[int, float] = {}
        # Seconds, and how many ops the sample stands for.
        self._window: deque[tuple[float, int]] = deque(maxlen=WINDOW)

    def start(self, ticket: int) -> int:
        """Give the count of sent ops at which to call again.

        It comes before the look for room, so a sender that is turned away is simply timed again.
        """
        timed = self._started
        while timed < ticket:
            self._started = timed = _timed_after(timed)
        if timed == ticket:
            now = perf_counter()
            if ticket >= self._stopped:  # Or else another sender's op has been and gone.
                self._sent_at[ticket] = now
        return timed - 1

    def stop(self, done_ops: int) -> int:
        """Give the count of complete ops at which to call again."""
        now = perf_counter()
        while (ticket := self._stopped) <= done_ops:
            self._stopped = _timed_after(ticket)
            if (sent_at := self._sent_at.pop(ticket, None)) is not None:
                self._window.append((now - sent_at, 1 if ticket <= ALL_TIMED_OPS else STRIDE))
        return ticket

    def samples(self) -> list[tuple[float, int]]:
        return list(self._window.copy())


def percentiles(samples: Iterable[tuple[float, int]]) -> Latency | None:
    """By nearest rank, with each sample counted for the ops that it stands for."""
    ordered = sorted(samples)
    if not ordered:
        return None
    ranks = list(itertools.accumulate(ops for _, ops in ordered))
    p50, p90, p99, slowest = (
        ordered[bisect.bisect_left(ranks, ranks[-1] * percent / 100)][0]
        for percent in (50, 90, 99, 100)
    )
    return Latency(p50, p90, p99, slowest, len(ordered))
