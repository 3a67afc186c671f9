"""Decides when a loop is worth compiling, and then whether it beats running its ops one by one.

A loop is compiled once the time that it would have saved so far covers the price of compiling it.
"""

import math
from collections.abc import Hashable
from functools import lru_cache

_MAX_LOOPS = 1024
# Seconds to compile a loop, and for each of its steps.
_LOOP_PRICE = 0.02
_STEP_PRICE = 0.002
# Each way, fused and unfused, is timed this often before their best times are compared.
_TRIALS = 2
# A timing may have been disturbed, so the slower way is tried again when that would cost this share
# of the time since its last try. The share halves after each try.
_FIRST_RETRY_SHARE = 1 / 50


class Compilation:
    """What compiling one loop costs and has earned, on one kind of back end and at any size."""

    def __init__(self, steps: int) -> None:
        self.price = _LOOP_PRICE + _STEP_PRICE * steps
        self.has_run = self.is_declined = False
        # Seconds that the loop would have saved since it was last compiled.
        self.forgone = 0.0


class Payoff:
    """A loop's timings at similar sizes and layouts. Sessions that race only lose a sample."""

    def __init__(self, compilation: Compilation, runs_a_retry: int = 1) -> None:
        self.compilation, self._runs_a_retry = compilation, runs_a_retry
        # Unfused, then fused: the best seconds for an element, and the number of samples.
        self._best = [math.inf, math.inf]
        self._samples = [0, 0]
        self._retry_share = _FIRST_RETRY_SHARE
        self._runs_since_retry = self._retries_left = 0

    def should_fuse(self) -> bool:
        (unfused_samples, fused_samples), code = self._samples, self.compilation
        if not unfused_samples or not (code.has_run or code.forgone >= code.price):
            return False
        if min(self._samples) < _TRIALS:
            return fused_samples <= unfused_samples and fused_samples < _TRIALS
        faster, slower = sorted(self._best)
        is_fused_faster = self._best[1] < self._best[0]
        if self._retries_left:
            self._retries_left -= 1
            return not is_fused_faster
        self._runs_since_retry += 1
        if self._runs_since_retry * self._retry_share * faster < max(slower - faster, faster):
            return is_fused_faster
        self._runs_since_retry, self._retries_left = 0, self._runs_a_retry - 1
        self._retry_share /= 2
        return not is_fused_faster

    def record_unfused(self, seconds: float, size: int, avoidable: float) -> None:
        """`avoidable` is the part of the memory traffic that the loop would have spared."""
        self._record(0, seconds / size)
        if self._samples[0] > 1:  # A first run pays for imports and for compiling native kernels.
            self.compilation.forgone += self._best[0] * size * avoidable

    def record_fused(self, seconds: float, size: int, compiled: bool) -> None:
        self.compilation.has_run = True
        if compiled:  # The time was mostly the compiler's.
            # Saving starts again, since other strides or evicted code would need another compile.
            self.compilation.forgone = 0.0
        else:
            self._record(1, seconds / size)

    def _record(self, way: int, seconds: float) -> None:
        self._best[way] = min(self._best[way], seconds)
        self._samples[way] += 1


class Payoffs:
    """The records of the loops that were looked up most recently."""

    def __init__(self) -> None:
        cached = lru_cache(_MAX_LOOPS)
        self._compilation = cached(lambda _, steps, backend: Compilation(steps))
        self._payoff = cached(lambda compilation, _: Payoff(compilation))

    def of(self, code: Hashable, steps: int, backend: type, conditions: Hashable) -> Payoff:
        """`code` identifies the compiled loop, and `conditions` what else affects its speed."""
        return self._payoff(self._compilation(code, steps, backend), conditions)


# Compiled code belongs to the process, so its sessions pay for it together.
PROCESS_PAYOFFS = Payoffs()
