"""Says where a scenario's threads and asyncio tasks are, by the lines of the user's own code."""

import asyncio
import gc
import linecache
import sys
import sysconfig
import threading
import traceback
from collections.abc import Collection, Iterator
from pathlib import Path
from types import AsyncGeneratorType, CoroutineType, FrameType, GeneratorType
from typing import Any, TypeAlias

from tensact.testing.stress.scenario import Scenario, Scene

_MAX_PLACES = 20
_MAX_LINES_A_PLACE = 3
_MAX_NAMES_A_PLACE = 3
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")

# Each frame with its line, innermost first.
Stack: TypeAlias = list[tuple[FrameType, int]]


def describe_stacks(scenario: Scenario, older: Collection[threading.Thread]) -> list[str]:
    """Of the threads that are not `older`, and of their tasks. Those in one place share lines."""
    module = getattr(getattr(scenario, "func", scenario), "__module__", None)
    own_package = str(module).partition(".")[0]
    names_by_place: dict[tuple[str, ...], list[str]] = {}
    with_own_lines_first = sorted(
        _stacks(own_package, older), key=lambda each: not _own_frames(each[1], own_package)
    )
    for name, stack in with_own_lines_first:
        names_by_place.setdefault(_place(stack, own_package), []).append(name)
    lines = []
    for (where, *callers), names in list(names_by_place.items())[:_MAX_PLACES]:
        lines += [f"{_listed(names)}: {where}", *(f"  from {caller}" for caller in callers)]
    if left_out := sum(map(len, list(names_by_place.values())[_MAX_PLACES:])):
        lines.append(f"and {left_out:,} more, elsewhere")
    return lines


def _stacks(own_package: str, older: Collection[threading.Thread]) -> Iterator[tuple[str, Stack]]:
    frames = sys._current_frames()
    for thread in threading.enumerate():
        if thread in older or (innermost := frames.get(thread.ident or 0)) is None:
            continue
        stack = list(traceback.walk_stack(innermost))
        tasks = [(f"task {task.get_name()}", _awaits(task)) for task in _tasks(stack)]
        found = [(thread.name, stack), *tasks]
        if any(_is_scene(frame) for frame, _ in stack) or any(
            _own_frames(each, own_package) for _, each in found
        ):
            yield from found


def _tasks(stack: Stack) -> list[asyncio.Task[Any]]:
    """The pending tasks of the event loop that a thread runs."""
    for frame, _ in stack:
        if _package(frame) == "asyncio" and frame.f_code.co_name in ("run_forever", "run"):
            owner = frame.f_locals.get("self")
            # A loop that is written in C has no frame, but its Runner has.
            loop = getattr(owner, "_loop", owner)
            if isinstance(loop, asyncio.AbstractEventLoop):
                tasks = asyncio.all_tasks(loop)
                return sorted(tasks, key=lambda task: (len(task.get_name()), task.get_name()))
    return []


def _awaits(task: asyncio.Task[Any]) -> Stack:
    """`Task.get_stack` gives only the outermost coroutine."""
    frames: list[FrameType | None] = []
    awaited: Any = task.get_coro()
    while True:
        if type(awaited).__name__ in ("async_generator_asend", "async_generator_athrow"):
            awaited = gc.get_referents(awaited)[0]  # No attribute leads to its generator.
        if isinstance(awaited, CoroutineType):
            frame, awaited = awaited.cr_frame, awaited.cr_await
        elif isinstance(awaited, AsyncGeneratorType):
            frame, awaited = awaited.ag_frame, awaited.ag_await
        elif isinstance(awaited, GeneratorType):
            frame, awaited = awaited.gi_frame, awaited.gi_yieldfrom
        else:
            return [(each, each.f_lineno) for each in reversed(frames) if each is not None]
        frames.append(frame)


def _place(stack: Stack, own_package: str) -> tuple[str, ...]:
    """The user's innermost line with the library's function that it is in, then its callers."""
    callee = None
    for frame, _ in stack:
        if _is_own(frame, own_package) or _is_scene(frame):
            break
        callee = f"{_package(frame)}.{frame.f_code.co_qualname}"
    lines = [_line(*each) for each in _own_frames(stack, own_package)[:_MAX_LINES_A_PLACE]]
    if not lines:
        return (f"in {callee or 'compiled code'}",)
    return (f"{lines[0]}  (in {callee})" if callee else lines[0], *lines[1:])


def _line(frame: FrameType, number: int) -> str:
    code = frame.f_code
    place = f"{Path(code.co_filename).name}:{number} in {code.co_name}"
    source = linecache.getline(code.co_filename, number or 0, frame.f_globals).strip()
    return f"{place}: {source}" if source else place


def _own_frames(stack: Stack, own_package: str) -> Stack:
    return [each for each in stack if _is_own(each[0], own_package)]


def _is_own(frame: FrameType, own_package: str) -> bool:
    """The scenario's package is the user's even where it is installed beside the libraries."""
    package, path = _package(frame), frame.f_code.co_filename
    if package == "tensact" or path.startswith("<frozen"):
        return False
    if "site-packages" in path or "dist-packages" in path:
        return package == own_package
    return not Path(path).is_relative_to(_STANDARD_LIBRARY)


def _is_scene(frame: FrameType) -> bool:
    """Such a frame is at the bottom of the scenario's thread, and of each client's."""
    return frame.f_globals.get("__name__") == Scene.__module__


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _listed(names: list[str]) -> str:
    shown, others = names[:_MAX_NAMES_A_PLACE], names[_MAX_NAMES_A_PLACE:]
    return ", ".join(shown) + (f" and {len(others):,} more" if others else "")
