"""The flags and the output of `tensact stress --simulate`."""

import argparse
from collections.abc import Callable
from typing import Any

from tensact.testing.counts import counted
from tensact.testing.simulation.search import Search, search
from tensact.testing.stress.report import count_of, headline, verdict

OWN_FLAGS = ("simulate", "schedules", "replay")
SHARED_FLAGS = ("seed", "faults", "device", "json")
_PROGRESS_LINE_SECONDS = 5


def run(args: argparse.Namespace, note: Callable[[str], None]) -> dict[str, Any]:
    """Gives the summary, and sends `note` a line of progress now and then."""
    due = _PROGRESS_LINE_SECONDS

    def print_progress(summary: dict[str, Any]) -> None:
        nonlocal due
        if summary["seconds"] >= due:
            due += _PROGRESS_LINE_SECONDS
            note(f"{summary['schedules']:,}/{options.schedules:,} schedules")

    schedules = args.schedules or Search.schedules
    options = Search(schedules, args.seed, args.faults, args.device, args.replay)
    return search(options, print_progress)


def describe(summary: dict[str, Any]) -> str:
    lines = []
    for fault in summary["faults"]:
        lines.append(headline(fault))
        lines += [f"  {line}" for line in fault["program"]]
        lines.append(f"replay: {fault['replay']}")
    if summary["injected"]:
        counts = (f"{count:,} {kind}" for kind, count in summary["injected"].items())
        lines.append(f"faults met: {', '.join(counts)}")
    turns, ops, checks = (count_of(summary, name) for name in ("turns", "ops", "checks"))
    rate = counted(summary["schedules_per_second"], "schedule")
    lines += [
        f"seed {summary['seed']}: {turns}, {ops} and {checks} in {summary['seconds']} s",
        f"{rate} a second, digest {summary['digest']}",
        f"{verdict(summary)}: {count_of(summary, 'schedules')}",
    ]
    return "\n".join(lines)
