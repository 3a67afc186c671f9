"""How soon `simulate` finds each bug of examples/gallery, beside frontrun."""

import importlib
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from subprocess import PIPE
from typing import Any

import bug_gallery_frontrun as ports
from harness import Figure, duration, require

from tensact.testing import Scene, simulate
from tensact.testing.counts import counted

sys.path.append(str(Path(__file__).parents[1] / "examples"))

from gallery import NAMES, check

SCHEDULES = 1000
FIRST_SEEDS = range(0, 5 * SCHEDULES, SCHEDULES)
VERDICTS = {True: "passes", False: "fails", None: "has no verdict on"}
# What frontrun's form of an app changes, beyond turning its threads or tasks into workers.
CHANGES = {
    "cancellation_leak": "with a worker written to cancel",
    "double_retry": "with stand-ins for the pool and a slow gateway",
    "pool_starvation": "with a stand-in for the pool",
    "shared_buffer": "with NumPy for the session",
    "torn_swap": "with NumPy for the session, and no Batcher",
}


@dataclass(frozen=True)
class Find:
    schedules: int
    seconds: float
    seconds_with_shrinking: float


def now() -> float:
    """Real seconds. Inside a scenario, `time.perf_counter` reads the virtual clock."""
    return time.clock_gettime(time.CLOCK_MONOTONIC)


def find(name: str, first_seed: int) -> Find | None:
    app = importlib.import_module(f"gallery.{name}")
    starts = []

    def scenario(scene: Scene) -> Any:
        starts.append(now())
        return app.scenario(scene, app.BUGGY)

    began = now()
    try:
        simulate(scenario, schedules=SCHEDULES, seed=first_seed, **app.OPTIONS)
    except AssertionError as failure:
        ended = now()
        schedules = int(re.findall(r"seed=(\d+)", str(failure))[-1]) - first_seed + 1
        # The run that follows the failing schedule is the first of the shrinking.
        return Find(schedules, [*starts, ended][schedules] - began, ended - began)
    return None


def explore(name: str, version: str, strategy: str, seed: int = 0) -> dict[str, Any]:
    """One search by frontrun. `holds` is None if it came to no verdict."""
    script = [sys.executable, ports.__file__, name, version, strategy, str(seed)]
    command = [sys.executable, "-m", "frontrun.cli", *script]
    # frontrun's command starts a child, so a timeout has to end the whole group.
    with subprocess.Popen(command, stdout=PIPE, stderr=PIPE, text=True, process_group=0) as search:
        try:
            output, errors = search.communicate(timeout=20)
        except subprocess.TimeoutExpired:
            os.killpg(search.pid, signal.SIGKILL)
            return {"holds": None}
    require(search.returncode == 0, f"frontrun failed on {name}: {errors}")
    return json.loads(output)


def frontrun_on(name: str) -> str:
    if not find_spec("frontrun"):
        return "is not installed"
    if name not in ports.PORTS:
        return "cannot express it: it has no way to lose and restart a device"
    words = []
    # DPOR is frontrun's default, and takes no seed.
    for label, strategy, seeds in ("DPOR", "dpor", [0]), ("random", "random", range(3)):
        searches = []
        for seed in seeds:
            searches.append(explore(name, "BUGGY", strategy, seed))
            if searches[-1]["holds"] is not False:
                words.append(f"{label} {VERDICTS[searches[-1]['holds']]} the bug")
                break
        else:
            runs = statistics.median(search["runs"] for search in searches)
            seconds = statistics.median(search["seconds"] for search in searches)
            fix = explore(name, "FIXED", strategy)
            words.append(f"{label} {counted(runs, 'run')}, {duration(seconds)}")
            words.append(f"{VERDICTS[fix['holds']]} the fix")
            break
    return ", ".join([*words, CHANGES[name]] if name in CHANGES else words)


def figures() -> Iterator[Figure]:
    for name in NAMES:
        work = f"`{name}`: most schedules to find the bug"
        check(name, fixed=True, schedules=2)  # Imports and compiles.
        finds = [find(name, seed) for seed in FIRST_SEEDS]
        if None in finds:
            detail = f"missed from {finds.count(None)} of {len(finds)} seeds"
            yield Figure(work, detail, None, "≤", SCHEDULES, "", failed=True)
            continue
        detail = (
            f"Tensact {counted(statistics.median(each.schedules for each in finds), 'schedule')}, "
            f"{duration(statistics.median(each.seconds for each in finds))}, "
            f"{duration(statistics.median(each.seconds_with_shrinking for each in finds))} "
            f"with shrinking; frontrun {frontrun_on(name)}"
        )
        yield Figure(work, detail, max(each.schedules for each in finds), "≤", SCHEDULES, "")
