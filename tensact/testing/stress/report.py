"""What a stress run has counted and found, in bounded memory."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tensact.testing.counts import counted
from tensact.testing.stress.timeline import Latencies, Timeline

MAX_DETAILS = 20
COUNTS = ("ops", "fused_ops", "programs", "checks", "errors", "rounds")
FAULTS = ("wrong_results", "hangs", "leaks")
KILLS = ("kill_shared_device", "kill_app")


class Report:
    """Any thread may add to it. "Injected" faults are ours; the others are what we found."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.seconds = 0.0
        self.interrupted = False
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._injected: Counter[str] = Counter()
        self._latencies = Latencies()
        self._timeline = Timeline()
        self._growth: dict[str, int] = {}
        self._details: list[dict[str, Any]] = []

    def add_program(self, checks: int, latency: float, planted: Mapping[str, int]) -> None:
        with self._lock:
            self._counts.update(programs=1, checks=checks)
            self._injected.update(planted)
            self._latencies.add(latency)
            self._timeline.open.latencies.add(latency)

    def count(self, **counts: int) -> None:
        with self._lock:
            self._counts.update(counts)
            self._timeline.open.ops += counts.get("ops", 0)

    def add_injected(self, kind: str) -> None:
        with self._lock:
            self._injected[kind] += 1
            self._timeline.open.injected[kind] += 1

    def add_fault(self, kind: str, message: str, **context: Any) -> None:
        with self._lock:
            self._counts[kind] += 1
            if self._counts[kind] <= MAX_DETAILS:
                found = {"kind": kind, "message": message, "at": round(self.seconds, 3)}
                self._details.append({**found, **context})

    def advance(self, seconds: float, measure: Callable[[], dict[str, int]]) -> None:
        """Only one thread may call this."""
        self.seconds = seconds
        if self._timeline.is_due(seconds):
            memory = measure()
            with self._lock:
                self._timeline.close_sample(seconds, memory)

    def judge_memory(self, processes: Iterable[str]) -> None:
        for process in processes:
            if (growth := self._timeline.growth(process)) is not None:
                self._growth[process], is_steady = growth
                if is_steady:
                    gain = f"{growth[0] / 2**20:.0f} MiB"
                    self.add_fault("leaks", f"the memory of {process} grew steadily, by {gain}")

    def summary(self, *, timeline: bool = False) -> dict[str, Any]:
        with self._lock:
            counts = self._counts
            samples = self._timeline.samples if timeline else ()
            return {
                "ok": not self._details,
                "interrupted": self.interrupted,
                "seed": self.seed,
                "seconds": round(self.seconds, 3),
                "ops_per_second": round(counts["ops"] / self.seconds) if self.seconds else 0,
                "latency_ms": self._latencies.percentiles_ms(50, 90, 99, 100),
                **{name: counts[name] for name in (*COUNTS, *FAULTS)},
                "injected": dict(sorted((+self._injected).items())),
                "memory_growth_bytes": dict(self._growth),
                "faults": list(self._details),
                "timeline": [sample.described() for sample in samples],
            }


def verdict(summary: Mapping[str, Any]) -> str:
    return "FAILED" if not summary["ok"] else "interrupted" if summary["interrupted"] else "clean"


def tally(summary: Mapping[str, Any]) -> str:
    counts = [count_of(summary, name) for name in ("ops", *FAULTS)]
    if kills := sum(summary["injected"].get(kind, 0) for kind in KILLS):
        counts.insert(1, counted(kills, "kill"))
    return ", ".join(counts)


def count_of(summary: Mapping[str, Any], name: str) -> str:
    return counted(summary[name], _singular(name))


def _singular(name: str) -> str:
    return name.removesuffix("s").replace("_", " ")


def headline(fault: Mapping[str, Any]) -> str:
    return f"{_singular(fault['kind'])}: {fault['message']}"


def describe_fault(fault: Mapping[str, Any]) -> list[str]:
    lines = [headline(fault)]
    lines += [f"  {line}" for line in fault.get("waits", ())]
    if "seed" in fault:
        lines.append(f"  seed {fault['seed']}")
    return lines + [
        f"    {line}" for key in ("program", "traceback") for line in fault.get(key, ())
    ]


def describe_memory(summary: Mapping[str, Any]) -> str:
    growth = summary["memory_growth_bytes"]
    gains = ", ".join(f"{name} {nbytes / 2**20:+.1f} MiB" for name, nbytes in growth.items())
    return f"memory since warm-up: {gains}" if gains else "too short a run to judge memory"


def describe(summary: Mapping[str, Any]) -> str:
    lines = [line for fault in summary["faults"] for line in describe_fault(fault)]
    latencies = [f"{name} {ms} ms" for name, ms in summary["latency_ms"].items() if ms is not None]
    programs, checks = count_of(summary, "programs"), count_of(summary, "checks")
    rate, fused = counted(summary["ops_per_second"], "op"), counted(summary["fused_ops"], "op")
    lines += [
        f"seed {summary['seed']}: {programs} and {checks} in {summary['seconds']} s",
        f"{rate} a second; {fused} ran fused",
        f"program latency: {', '.join(latencies) or 'no program finished'}",
    ]
    if summary["injected"]:
        lines.append(f"{count_of(summary, 'errors')} among those results, from these faults:")
        lines += [f"  {count:>9,} {kind}" for kind, count in summary["injected"].items()]
    return "\n".join([*lines, describe_memory(summary), f"{verdict(summary)}: {tally(summary)}"])
