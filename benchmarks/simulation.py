"""How many schedules the simulator runs in a second: of random programs, and of a scenario."""

import json
import os
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from functools import partial

from harness import Figure, duration, require

from tensact.testing import Scene, simulate

SCHEDULES = 3000
ROUNDS = 3


def _search(what: str, target: float | None, *flags: str, **environment: str) -> Figure:
    arguments = ["stress", "--simulate", *flags, "--schedules", str(SCHEDULES), "--json"]
    run = partial(subprocess.check_output, env=os.environ | environment)
    runs = [json.loads(run([sys.executable, "-m", "tensact", *arguments])) for _ in range(ROUNDS)]
    require(all(each["schedules"] == SCHEDULES for each in runs), "a run ended early")
    require(len({each["digest"] for each in runs}) == 1, "the runs' digests differ")
    seconds = statistics.median(each["seconds"] for each in runs)
    detail = f"{duration(seconds)}, {runs[0]['turns'] / SCHEDULES:.0f} turns a schedule"
    return Figure(f"{what}: schedules a second", detail, SCHEDULES / seconds, "≥", target, "")


def _three_writers(scene: Scene) -> None:
    total, lock = [0], threading.Lock()

    def add_one() -> None:
        with lock:
            total[0] += 1

    for finished in [scene.start(add_one) for _ in range(3)]:
        finished.result()
    require(total == [3], "an update was lost")


def _scenario(devices: int) -> Figure:
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        simulate(_three_writers, schedules=500, devices=devices)
        times.append((time.perf_counter() - start) / 500)
    work = f"`simulate`, three threads and a lock, {devices} devices: schedules a second"
    return Figure(work, duration(each := statistics.median(times)), 1 / each, "≥", 200, "")


def figures() -> Iterator[Figure]:
    yield _search("Random programs, every core", 200)
    yield _search("Random programs, one core", None, OMP_NUM_THREADS="1")
    yield from map(_scenario, (2, 0))
