"""How many schedules `tensact stress --simulate` runs in a second, in a new process."""

import json
import statistics
import subprocess
import sys
from collections.abc import Iterator

from harness import Figure, require

SCHEDULES = 2000
ROUNDS = 3


def figures() -> Iterator[Figure]:
    for flags, target in (((), 200), (("--faults",), None)):
        arguments = ["stress", "--simulate", *flags, "--schedules", str(SCHEDULES)]
        command = [sys.executable, "-m", "tensact", *arguments, "--json"]
        runs = [json.loads(subprocess.check_output(command)) for _ in range(ROUNDS)]
        require(all(run["schedules"] == SCHEDULES for run in runs), "a run ended early")
        require(len({run["digest"] for run in runs}) == 1, "the runs' digests differ")
        seconds = statistics.median(run["seconds"] for run in runs)
        detail = f"{seconds:.1f} s, {runs[0]['turns'] / SCHEDULES:.0f} turns a schedule"
        work = f"`tensact {' '.join(arguments)}`: schedules a second"
        yield Figure(work, detail, SCHEDULES / seconds, "≥", target, "")
