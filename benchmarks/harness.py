"""Times contenders side by side, and holds the ratios of their medians against targets."""

import gc
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal


@dataclass(frozen=True)
class Figure:
    work: str
    detail: str
    # None where the peer is not installed.
    value: float | None
    bound: Literal["≤", "≥"]
    # None for a figure that is shown but not judged.
    target: float | None
    unit: str = "×"
    # A contender did not run to the end; `detail` has its error.
    failed: bool = False

    @property
    def verdict(self) -> str:
        if self.failed:
            return "FAILED"
        if self.target is None:
            return ""
        if self.value is None:
            return "skipped"
        met = self.value <= self.target if self.bound == "≤" else self.value >= self.target
        return "met" if met else "MISSED"

    def __str__(self) -> str:
        value = "-" if self.value is None else f"{_three_digits(self.value)}{self.unit}"
        target = "-" if self.target is None else f"{self.bound} {self.target:g}{self.unit}"
        detail = " ".join(self.detail.split()).replace("|", r"\|")  # An error stays in its cell.
        return f"| {self.work} | {detail} | {value} | {target} | {self.verdict} |"


def medians(
    contenders: Mapping[str, Callable[[], Any]], check: Callable[[Any], bool], rounds: int
) -> dict[str, float]:
    """Median seconds of each contender, with every result checked."""

    def sample(name: str) -> float:
        gc.collect(0)
        start = time.perf_counter()
        result = contenders[name]()
        seconds = time.perf_counter() - start
        require(check(result), f"{name} gave a wrong value: {result!r}")
        return seconds

    return take_turns({name: partial(sample, name) for name in contenders}, rounds)


def take_turns(
    samplers: Mapping[str, Callable[[], float]], rounds: int, warm_ups: int = 1
) -> dict[str, float]:
    """The median of each sampler's seconds. They take turns, so that drift hits all alike."""
    samples: dict[str, list[float]] = {name: [] for name in samplers}
    for _ in range(warm_ups + rounds):
        for name, sample in samplers.items():
            samples[name].append(sample())
    return {name: statistics.median(times[warm_ups:]) for name, times in samples.items()}


def require(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def duration(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{_three_digits(seconds * scale)} {unit}"


def _three_digits(value: float) -> str:
    """The format `.3g` alone would give 1,234 as 1.23e+03."""
    return f"{float(f'{value:.3g}'):g}"


def listing(times: Mapping[str, float], each: int = 1) -> str:
    return ", ".join(f"{name} {duration(seconds / each)}" for name, seconds in times.items())


def report(figures: Iterable[Figure]) -> int:
    """Print a Markdown table as the figures come, and give an exit status."""
    print("| Work | Medians | Result | Target | |\n| --- | --- | --- | --- | --- |", flush=True)
    missed = False
    for figure in figures:
        print(figure, flush=True)
        missed |= figure.verdict in ("MISSED", "FAILED")
    return int(missed)
