"""What a stress run has counted and found, in bounded memory."""

import math
import threading
from collections import Counter
from typing import Any

MAX_DETAILS = 20
BUCKETS_PER_DOUBLING = 16
FAULTS = ("wrong_results", "hangs", "leaks")


class Report:
    """Any thread may add to it."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.ops = 0
        self.seconds = 0.0
        self.interrupted = False
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._latencies: Counter[int] = Counter()
        self._details: list[dict[str, Any]] = []

    def add_program(self, checks: int, latency: float) -> None:
        bucket = math.ceil(math.log2(max(latency, 1e-9)) * BUCKETS_PER_DOUBLING)
        with self._lock:
            self._counts.update(programs=1, checks=checks)
            self._latencies[bucket] += 1

    def add_fault(self, kind: str, message: str, **context: Any) -> None:
        with self._lock:
            self._counts[kind] += 1
            if self._counts[kind] <= MAX_DETAILS:
                self._details.append({"kind": kind, "message": message, **context})

    def summary(self) -> dict[str, Any]:
        with self._lock:
            return {
                "ok": not self._details,
                "interrupted": self.interrupted,
                "seed": self.seed,
                "seconds": round(self.seconds, 3),
                "ops": self.ops,
                "ops_per_second": round(self.ops / self.seconds) if self.seconds else 0,
                "latency_ms": {f"p{p}": self._percentile(p) for p in (50, 90, 99, 100)},
                **{name: self._counts[name] for name in ("programs", "checks", *FAULTS)},
                "faults": list(self._details),
            }

    def _percentile(self, percent: int) -> float | None:
        left = self._latencies.total() * percent / 100
        for bucket, count in sorted(self._latencies.items()):
            left -= count
            if left <= 0:
                return round(1000 * math.pow(2, bucket / BUCKETS_PER_DOUBLING), 3)
        return None
