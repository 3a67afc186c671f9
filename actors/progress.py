"""How a load reports its progress: not at all, to a callback, or as a bar on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

# Takes the checkpoint's bytes read so far, and their total.
Report: TypeAlias = Callable[[int, int], object]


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
        with bars.Progress(
            *columns, console=console, redirect_stdout=False, redirect_stderr=False
        ) as bar:
            task = bar.add_task(title, total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)
