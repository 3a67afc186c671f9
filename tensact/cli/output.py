"""What the command prints, to streams that may be full, closed or left by their reader."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO

from tensact.testing.stress.report import tally

PROGRESS_LINE_SECONDS = 5


def show(text: str) -> bool:
    """False if the text was lost. A reader may leave early, as `head` does, or `tee` on Ctrl-C."""
    try:
        print(text, flush=True)
    except OSError as error:
        _silence(sys.stdout)
        if not isinstance(error, BrokenPipeError):
            note(f"error: cannot write to stdout: {reason(error)}")
            return False
    return True


def note(text: str) -> None:
    """A run goes on when nobody can read its progress."""
    if sys.stderr is not None:
        try:
            print(text, file=sys.stderr, flush=True)
        except OSError:
            _silence(sys.stderr)


def reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or "it is not a file"


def _silence(stream: TextIO) -> None:
    """Python would flush it again at exit, and change the status when that fails."""
    with suppress(OSError), open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def progress_lines(
    describe: Callable[[dict[str, Any]], str], due: float = PROGRESS_LINE_SECONDS
) -> Callable[[dict[str, Any]], None]:
    """A callback that describes a run's summary on stderr, at `due` and every few seconds after."""

    def print_line(summary: dict[str, Any]) -> None:
        nonlocal due
        if summary["seconds"] >= due:
            due += PROGRESS_LINE_SECONDS
            note(describe(summary))

    return print_line


@contextmanager
def progress(seconds: float) -> Iterator[Callable[[dict[str, Any]], None]]:
    """A bar on a terminal, or else a line now and then; both on stderr."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield progress_lines(lambda s: f"{s['seconds']:.0f}/{seconds:g} s: {tally(s)}", due=0)
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), auto_refresh=False, transient=True) as bar:
        task = bar.add_task("starting", total=seconds)
        yield lambda s: bar.update(task, completed=s["seconds"], description=tally(s), refresh=True)
