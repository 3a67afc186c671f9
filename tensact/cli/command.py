"""Parses the command line, and runs `info`, `ps` or `stress`."""

import argparse
import json
import os
import platform
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from importlib import metadata
from typing import Any

from tensact.actors.supervision.placement import PLACEMENTS
from tensact.backends.cuda.probe import gpus
from tensact.backends.system.threads import default_threads
from tensact.cli import ps, simulation
from tensact.cli.output import note, progress, show
from tensact.cli.report_file import writable, write_report
from tensact.tensors.errors import TensactError
from tensact.testing.stress import page, ray_cluster
from tensact.testing.stress.planted_logs import planted_errors_unlogged
from tensact.testing.stress.report import describe
from tensact.testing.stress.runner import Options, stress
from tensact.version import __version__

# A shorter run does not send enough ops for its memory to be judged.
_LONG_RUN_SECONDS = 120
LIBRARIES = ("numpy", "pykka", "llvmlite", "ml_dtypes", "msgpack", "threadpoolctl")
RUN_FLAGS = ("faults", "seconds", "seed", "threads", "device", "placement", "hang_seconds", "kills")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        if args.command == "info":
            return 0 if show("\n".join(_info())) else 2
        if args.command == "ps":
            return 0 if show(ps.report(args.json)) else 2
        is_simulation = _is_simulation(parser, args)
        if argv is None and args.seconds >= _LONG_RUN_SECONDS:
            _restart_on_malloc()
        with planted_errors_unlogged() if args.faults else nullcontext():
            return _simulate(args) if is_simulation else _stress(args)
    except TensactError as error:  # Faults under load are in the summary: this is from the start.
        note(f"error: {error}")
        return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tensact", description="An actor runtime for tensors.")
    parser.add_argument("--version", action="version", version=f"tensact {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="list devices and versions")
    listing = commands.add_parser("ps", help="list named devices, with their apps and actors")
    listing.add_argument("--json", action="store_true", help="print the list as JSON")
    add = commands.add_parser("stress", help="check random programs against NumPy").add_argument
    duration = _number(float, 0.001, 10**7)
    for flag, kind, default, text in (
        ("--seconds", duration, Options.seconds, "how long to run"),
        ("--seed", _number(int, 0, 2**64 - 1), Options.seed, "seed of the programs and faults"),
        ("--threads", _number(int, 1, 256), Options.threads, "threads, and as many coroutines"),
        ("--hang-seconds", duration, Options.hang_seconds, "a program this slow is a hang"),
        ("--kills", _number(int, 0, 10**9), Options.kills, "kills of a shared device and its apps"),
    ):
        add(flag, type=kind, default=default, metavar="N", help=f"{text} (default {default:g})")
    add("--device", default=Options.device, help="cpu (default), cuda:N or auto")
    add(
        "--placement",
        choices=PLACEMENTS,
        default=Options.placement,
        help="where the devices run (default thread); ray joins a running cluster",
    )
    add("--faults", action="store_true", help="inject faults, and check how each is handled")
    add(
        "--simulate", action="store_true", help="run on one thread, in orders that the seed decides"
    )
    count = _number(int, 1, 10**12)
    add("--schedules", type=count, metavar="N", help="how many to simulate (default 1000)")
    add("--replay", metavar="CASE", help="simulate one shrunk case, as a failure prints it")
    add("--report", type=writable, metavar="FILE.html", help="write a page with plots of the run")
    add("--json", action="store_true", help="print the report as JSON")
    return parser


def _is_simulation(parser: argparse.ArgumentParser, args: argparse.Namespace) -> bool:
    """Refuses a flag that belongs to the other mode."""
    defaults = vars(parser.parse_args(["stress"]))
    for name in (name for name, value in vars(args).items() if value != defaults[name]):
        flag = f"--{name.replace('_', '-')}"
        if name in simulation.OWN_FLAGS and not args.simulate:
            parser.error(f"{flag} needs --simulate")
        if args.simulate and name not in (*simulation.OWN_FLAGS, *simulation.SHARED_FLAGS):
            parser.error(f"{flag} does not go with --simulate, which runs on one thread")
    return bool(args.simulate)


def _number(kind: Callable[[str], float], low: float, high: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if low <= kind(text) <= high:
                return kind(text)
        except ValueError:
            pass
        noun = "a whole number" if kind is int else "a number"
        raise argparse.ArgumentTypeError(f"expected {noun} from {low} to {high}, not {text!r}")

    return parse


def _info() -> Iterator[str]:
    yield f"Devices\n  {'cpu':<15}{default_threads()} cores, {platform.machine()}"
    for index, name in enumerate(gpus()):
        yield f"  {f'cuda:{index}':<15}{name}"
    yield f"Versions\n  {'tensact':<15}{__version__}\n  {'python':<15}{platform.python_version()}"
    for name in (*LIBRARIES, "ray"):
        try:
            version = metadata.version(name)
        except metadata.PackageNotFoundError:
            version = "not installed"
        yield f"  {name:<15}{version}"
    # CuPy's distribution is named after its CUDA version, so ask the module that `gpus` loaded.
    yield f"  {'cupy':<15}{getattr(sys.modules.get('cupy'), '__version__', 'not available')}"


def _simulate(args: argparse.Namespace) -> int:
    summary = simulation.run(args)
    text = json.dumps(summary, indent=2) if args.json else simulation.describe(summary)
    return _status(summary, show(text))


def _restart_on_malloc() -> None:
    """Python's own allocator keeps a whole megabyte for one live object, and counts as held.

    Each burst of large lists would then leave the process larger, as if it leaked.
    """
    if sys.platform == "linux" and "PYTHONMALLOC" not in os.environ:
        os.execve(sys.executable, sys.orig_argv, {**os.environ, "PYTHONMALLOC": "malloc"})


def _stress(args: argparse.Namespace) -> int:
    options = Options(**{name: getattr(args, name) for name in RUN_FLAGS})
    cluster = ray_cluster.joined() if options.placement == "ray" else nullcontext()
    with cluster, progress(options.seconds) as on_progress:
        summary = stress(options, on_progress)
    is_written = show(json.dumps(summary, indent=2) if args.json else describe(summary))
    if args.report is not None:
        is_written &= write_report(args.report, page.render(summary, _command(options)))
    status = _status(summary, is_written)
    if summary["hangs"] or summary["interrupted"]:
        os._exit(status)  # A normal exit would wait for any stuck actor.
    return status


def _status(summary: dict[str, Any], is_written: bool) -> int:
    return 1 if not summary["ok"] else 130 if summary["interrupted"] else 0 if is_written else 2


def _command(options: Options) -> str:
    words = ["tensact", "stress"]
    for name in RUN_FLAGS:
        flag, value = f"--{name.replace('_', '-')}", getattr(options, name)
        if name in ("seconds", "seed") or value != getattr(Options, name):
            words += [flag] if value is True else [flag, str(value).removesuffix(".0")]
    return shlex.join(words)
