"""The flags and the output of `tensact stress --simulate`."""

import argparse
from typing import Any

from tensact.backends.system.threads import default_threads
from tensact.cli.output import progress_lines
from tensact.testing.counts import counted
from tensact.testing.simulation.search import Search, search
from tensact.testing.stress.report import count_of, headline, verdict

OWN_FLAGS = ("simulate", "schedules", "replay")
SHARED_FLAGS = ("seed", "faults", "device", "json")


def run(args: argparse.Namespace) -> dict[str, Any]:
    schedules = args.schedules or Search.schedules
    options = Search(schedules, args.seed, args.faults, args.device, args.replay, default_threads())
    return search(options, progress_lines(lambda s: f"{s['schedules']:,}/{schedules:,} schedules"))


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
