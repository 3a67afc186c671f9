"""The flags and the output of `tensact stress --simulate`."""

import argparse
import json
import sys
from typing import Any

from tensact.tensors.errors import TensactError
from tensact.testing.simulation.search import Search, search

OWN_FLAGS = ("simulate", "schedules", "replay")
SHARED_FLAGS = ("seed", "faults", "device", "json")
_PROGRESS_LINE_SECONDS = 5


def run(args: argparse.Namespace) -> int:
    due = _PROGRESS_LINE_SECONDS

    def print_progress(summary: dict[str, Any]) -> None:
        nonlocal due
        if summary["seconds"] >= due:
            due += _PROGRESS_LINE_SECONDS
            print(f"{summary['schedules']:,}/{options.schedules:,} schedules", file=sys.stderr)

    schedules = args.schedules or Search.schedules
    options = Search(schedules, args.seed, args.faults, args.device, args.replay)
    try:
        summary = search(options, print_progress)
    except TensactError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(json.dumps(summary, indent=2) if args.json else _describe(summary), flush=True)
    return 1 if not summary["ok"] else 130 if summary["interrupted"] else 0


def _describe(summary: dict[str, Any]) -> str:
    lines = []
    for fault in summary["faults"]:
        lines.append(f"{fault['kind'].replace('_', ' ')}: {fault['message']}")
        lines += [f"  {line}" for line in fault["program"]]
        lines.append(f"replay: {fault['replay']}")
    if summary["injected"]:
        counts = (f"{count:,} {kind}" for kind, count in summary["injected"].items())
        lines.append(f"faults met: {', '.join(counts)}")
    verdict = (
        "FAILED" if not summary["ok"] else "interrupted" if summary["interrupted"] else "clean"
    )
    totals = [
        "seed {seed}: {turns:,} turns, {ops:,} ops and {checks:,} checks in {seconds} s",
        "{schedules_per_second:,} schedules a second, digest {digest}",
        verdict + ": {schedules:,} schedules",
    ]
    return "\n".join([*lines, *(line.format(**summary) for line in totals)])
