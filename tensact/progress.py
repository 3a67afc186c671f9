"""How a load reports its progress: not at all, to a callback, or as a bar on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

# Takes the checkpoint's bytes read so far, and their total.
Report: TypeAlias = Callable[[int, int], object]

_REDRAW_SECONDS = 0.1


@contextmanager
def reporter(progress: bool | Report | None, title: str) -> Iterator[Report]:
    if callable(progress):
        yield progress
    elif not progress:
        yield lambda done, total: None
    else:
        from rich import progress as bars
        from rich.console import Console

        columns = (
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.DownloadColumn(binary_units=True),
            bars.TimeRemainingColumn(elapsed_when_finished=True),
        )
        console = Console(stderr=True)
        # The load redraws the bar itself, since Ctrl-C could strand a thread that did.
        with bars.Progress(
            *columns,
            console=console,
            auto_refresh=False,
            redirect_stdout=False,
            redirect_stderr=False,
        ) as bar:
            task, drawn_at = bar.add_task(title, total=None), 0.0

            def report(done: int, total: int) -> None:
                nonlocal drawn_at
                bar.update(task, completed=done, total=total)
                if time.monotonic() - drawn_at >= _REDRAW_SECONDS:
                    bar.refresh()
                    drawn_at = time.monotonic()

            yield report
