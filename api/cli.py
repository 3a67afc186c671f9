"""The `tensact` command."""

import argparse
import json
import os
import platform
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib import metadata
from pathlib import Path
from typing import Any

from tensact.actors.placement import PLACEMENTS
from tensact.backends.cuda.probe import gpus
from tensact.backends.threads import available_cores
from tensact.tensors.errors import TensactError
from tensact.testing import page, ray_cluster
from tensact.testing.report import describe, tally
from tensact.testing.simulation import command as simulation
from tensact.testing.stress import Options, stress
from tensact.version import __version__

LIBRARIES = ("numpy", "pykka", "numba", "ml_dtypes", "msgpack", "threadpoolctl")
PROGRESS_LINE_SECONDS = 5
RUN_FLAGS = ("faults", "seconds", "seed", "threads", "device", "placement", "hang_seconds")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.command == "stress" and _is_simulation(parser, args):
        return simulation.run(args)
    return _info() if args.command == "info" else _stress(args)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tensact", description="An actor runtime for tensors.")
    parser.add_argument("--version", action="version", version=f"tensact {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="list devices and versions")
    add = commands.add_parser("stress", help="check random programs against NumPy").add_argument
    duration = _number(float, 0.001, 1e7)
    for flag, kind, default, text in (
        ("--seconds", duration, Options.seconds, "how long to run"),
        ("--seed", _number(int, 0, 2**64 - 1), Options.seed, "seed of the programs"),
        ("--threads", _number(int, 1, 256), Options.threads, "threads, and as many coroutines"),
        ("--hang-seconds", duration, Options.hang_seconds, "a program this slow is a hang"),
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
    add("--report", type=_writable, metavar="FILE.html", help="write a page with plots of the run")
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


def _writable(text: str) -> Path:
    """Tried now, so that a long run is not lost. A file that exists is kept until the run ends."""
    path = Path(text)
    try:
        existed = path.exists()
        if existed and not path.is_file():
            raise argparse.ArgumentTypeError(f"cannot write {text!r}: it is not a file")
        path.open("a").close()
        if not existed:
            path.resolve().unlink()
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot write {text!r}: {error.strerror}") from None
    return path


def _info() -> int:
    print(f"Devices\n  {'cpu':<15}{available_cores()} cores, {platform.machine()}")
    for index, name in enumerate(gpus()):
        print(f"  {f'cuda:{index}':<15}{name}")
    print(f"Versions\n  {'tensact':<15}{__version__}\n  {'python':<15}{platform.python_version()}")
    for name in (*LIBRARIES, "ray"):
        try:
            version = metadata.version(name)
        except metadata.PackageNotFoundError:
            version = "not installed"
        print(f"  {name:<15}{version}")
    # CuPy's distribution is named after its CUDA version, so ask the module that `gpus` loaded.
    print(f"  {'cupy':<15}{getattr(sys.modules.get('cupy'), '__version__', 'not available')}")
    return 0


def _stress(args: argparse.Namespace) -> int:
    options = Options(**{name: getattr(args, name) for name in RUN_FLAGS})
    cluster = ray_cluster.joined() if options.placement == "ray" else nullcontext()
    try:
        with cluster, _progress(options.seconds) as on_progress:
            summary = stress(options, on_progress)
    except TensactError as error:  # Faults under load are in the summary: this is from the start.
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(json.dumps(summary, indent=2) if args.json else describe(summary), flush=True)
    status = 1 if not summary["ok"] else 130 if summary["interrupted"] else 0
    if args.report is not None:
        try:
            args.report.write_text(page.render(summary, _command(options)), "utf-8", "replace")
        except OSError as error:
            print(f"error: cannot write {args.report}: {error.strerror}", file=sys.stderr)
            status = status or 2
    if summary["hangs"] or summary["interrupted"]:
        os._exit(status)  # A normal exit would wait for any stuck actor.
    return status


def _command(options: Options) -> str:
    words = ["tensact", "stress"]
    for name in RUN_FLAGS:
        flag, value = f"--{name.replace('_', '-')}", getattr(options, name)
        if name in ("seconds", "seed") or value != getattr(Options, name):
            words += [flag] if value is True else [flag, str(value).removesuffix(".0")]
    return shlex.join(words)


@contextmanager
def _progress(seconds: float) -> Iterator[Callable[[dict[str, Any]], None]]:
    """A bar on a terminal, or else a line now and then; both on stderr."""
    if not sys.stderr.isatty():
        due = 0.0

        def print_line(summary: dict[str, Any]) -> None:
            nonlocal due
            if summary["seconds"] >= due:
                due += PROGRESS_LINE_SECONDS
                print(f"{summary['seconds']:.0f}/{seconds:g} s: {tally(summary)}", file=sys.stderr)

        yield print_line
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), auto_refresh=False, transient=True) as bar:
        task = bar.add_task("starting", total=seconds)
        yield lambda s: bar.update(task, completed=s["seconds"], description=tally(s), refresh=True)
