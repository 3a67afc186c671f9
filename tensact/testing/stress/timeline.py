"""A run's figures over time, in bounded memory, and the judgement of whether memory is flat."""

import math
import statistics
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

BUCKETS_PER_DOUBLING = 16
MAX_SAMPLES = 240
FIRST_SAMPLE_SECONDS = 0.25
# Allocators and caches move by this much, or by this share, with no leak.
MEMORY_SLACK_BYTES = 16 << 20
MEMORY_SLACK_SHARE = 0.05


class Latencies(Counter[int]):
    def add(self, seconds: float) -> None:
        self[math.ceil(math.log2(max(seconds, 1e-9)) * BUCKETS_PER_DOUBLING)] += 1

    def percentiles_ms(self, *percents: int) -> dict[str, float | None]:
        return {f"p{percent}": self._percentile(percent) for percent in percents}

    def _percentile(self, percent: int) -> float | None:
        left = self.total() * percent / 100
        for bucket, count in sorted(self.items()):
            left -= count
            if left <= 0:
                return round(1000 * math.pow(2, bucket / BUCKETS_PER_DOUBLING), 3)
        return None


@dataclass
class Sample:
    """What happened from `start` to `end`, in seconds since the load began."""

    start: float
    end: float = 0.0
    ops: int = 0
    latencies: Latencies = field(default_factory=Latencies)
    injected: Counter[str] = field(default_factory=Counter)
    # Each process's bytes at the end.
    memory: dict[str, int] = field(default_factory=dict)

    def absorb(self, later: "Sample") -> "Sample":
        self.end, self.ops, self.memory = later.end, self.ops + later.ops, later.memory
        self.latencies.update(later.latencies)
        self.injected.update(later.injected)
        return self

    def described(self) -> dict[str, Any]:
        return {
            "start": round(self.start, 3),
            "end": round(self.end, 3),
            "ops_per_second": round(self.ops / (self.end - self.start)),
            "latency_ms": self.latencies.percentiles_ms(50, 90, 99),
            "memory_bytes": dict(self.memory),
            "injected": dict(self.injected),
        }


class Timeline:
    """When it is full, neighbours merge and samples become twice as long."""

    def __init__(self) -> None:
        self.samples: list[Sample] = []
        self.open = Sample(0.0)
        self._length = FIRST_SAMPLE_SECONDS

    def is_due(self, now: float) -> bool:
        return now - self.open.start >= self._length

    def close_sample(self, now: float, memory: dict[str, int]) -> None:
        self.open.end, self.open.memory = now, memory
        self.samples.append(self.open)
        self.open = Sample(now)
        if len(self.samples) >= MAX_SAMPLES:
            pairs = zip(self.samples[::2], self.samples[1::2], strict=True)
            self.samples = [first.absorb(second) for first, second in pairs]
            self._length *= 2

    def growth(self, process: str) -> tuple[int, bool] | None:
        """The bytes that a process gained late in the run, and whether that looks like a leak.

        The first third is left to warm up. A leak raises each quarter of the rest above the one
        before, whereas a cache that fills, or a library that loads, is a single jump.
        """
        sizes = [sample.memory[process] for sample in self.samples if process in sample.memory]
        sizes = sizes[len(sizes) // 3 :]
        if len(sizes) < 4:
            return None
        parts = [sizes[len(sizes) * i // 4 : len(sizes) * (i + 1) // 4] for i in range(4)]
        levels = [statistics.median_low(part) for part in parts]
        slack = max(MEMORY_SLACK_BYTES, MEMORY_SLACK_SHARE * levels[0])
        steady = all(levels[i + 1] - levels[i] > slack / 3 for i in range(3))
        return levels[-1] - levels[0], steady
