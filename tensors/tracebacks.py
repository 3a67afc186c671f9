"""Lets an error be kept without keeping all that the code which raised it could reach.

A frame holds its locals, its function's closure and globals, and the frames that called it. Only
the locals can be cleared, so a kept traceback is rebuilt over frames that have never run.
"""

import ast
import contextlib
import dis
import functools
import inspect
import linecache
import traceback
from collections.abc import Iterator
from itertools import islice
from types import CodeType, FrameType, FunctionType, TracebackType
from typing import Any, NamedTuple

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_NO_COLUMN = -1
_MAX_CARRIED = 10_000
# Among the globals of each frame that is made here.
_MARK = "__tensact_stand_in__"


class _Place(NamedTuple):
    """What is printed of one entry of a traceback."""

    module: str
    file: str
    name: str
    qualified_name: str
    first_line: int
    line: int
    end_line: int
    column: int
    end_column: int
    # Those in scope, where a NameError is raised: Python suggests the nearest.
    names: tuple[str, ...]


def clear_locals(error: BaseException) -> None:
    """Drop the locals of the frames in its traceback that have returned."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        # Clearing a suspended generator's frame would close it under its owner.
        if not frame.f_code.co_flags & _RESUMABLE:
            with contextlib.suppress(RuntimeError):  # It is still running.
                frame.clear()


def release_frames(error: BaseException) -> None:
    """Make an error, and those that it carries, print as before but hold no real frame.

    It never raises, not even when memory has run out: the error then keeps its own traceback.
    """
    with contextlib.suppress(Exception):
        if _is_bare(error):  # As is the error that each actor ends with.
            return
        pending, visited = [error], {id(error)}
        while pending:
            current = pending.pop()
            clear_locals(current)  # They may lead back to their frame, and await the collector.
            with contextlib.suppress(Exception):
                BaseException.with_traceback(current, detached_traceback(current))
            for inner in _carried_by(current):
                if id(inner) not in visited:
                    visited.add(id(inner))
                    pending.append(inner)


def _is_bare(error: BaseException) -> bool:
    """Whether it was never raised, and has only a message."""
    if error.__traceback__ or error.__cause__ is not None or error.__context__ is not None:
        return False
    return len(error.args) == 1 and type(error.args[0]) is str and not vars(error)


def _carried_by(error: BaseException) -> Iterator[BaseException]:
    """Its cause and context, and errors among its arguments and attributes or in lists there."""
    value: Any
    for value in (error.__cause__, error.__context__, *error.args, *vars(error).values()):
        is_sequence = type(value) is list or type(value) is tuple
        for item in value[:_MAX_CARRIED] if is_sequence else [value]:
            if issubclass(type(item), BaseException):
                yield item


def detached_traceback(error: BaseException) -> TracebackType | None:
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    rebuilt = None
    for entry in reversed(entries):
        if _MARK in entry.tb_frame.f_globals:
            rebuilt = TracebackType(rebuilt, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
        else:
            place = _place_of(entry, rebuilt is None and isinstance(error, NameError))
            rebuilt = TracebackType(rebuilt, *_stand_in(place), place.line)
    return rebuilt


def _place_of(entry: TracebackType, with_names: bool) -> _Place:
    code, namespace = entry.tb_frame.f_code, entry.tb_frame.f_globals
    linecache.lazycache(code.co_filename, namespace)  # Zipped source is found through the globals.
    line = max(entry.tb_lineno or 0, 0)
    return _Place(
        str(namespace.get("__name__")),
        code.co_filename,
        code.co_name,
        code.co_qualname,
        code.co_firstlineno,
        line,
        *_extent(code, entry.tb_lasti, line),
        (*code.co_varnames, *namespace) if with_names else (),
    )


def _extent(code: CodeType, offset: int, line: int) -> tuple[int, int, int]:
    """An instruction's last line and its columns. Compiled extensions' frames have none."""
    positions = islice(code.co_positions(), offset // 2, None) if offset >= 0 else iter(())
    start, end, column, end_column = next(positions, (None, None, None, None))
    if start != line or end is None or column is None or end_column is None:
        return line, _NO_COLUMN, _NO_COLUMN
    return end, column, end_column


@functools.lru_cache(maxsize=1024)
def _stand_in(place: _Place) -> tuple[FrameType, int]:
    """An unstarted generator's frame, which has no caller, and its instruction at that place."""
    pause = ast.Yield(
        lineno=place.line,
        end_lineno=place.end_line,
        col_offset=place.column,
        end_col_offset=place.end_column,
    )
    no_arguments = ast.arguments(
        posonlyargs=[], args=[], kwonlyargs=[], kw_defaults=[], defaults=[]
    )
    first = place.first_line
    function = ast.Lambda(no_arguments, pause, lineno=first, col_offset=0)
    outer = compile(ast.Expression(function), "", "eval")
    code = next(each for each in outer.co_consts if isinstance(each, CodeType))
    code = code.replace(
        co_filename=place.file, co_name=place.name, co_qualname=place.qualified_name
    )
    offset = next(
        each.offset for each in dis.get_instructions(code) if each.opname == "YIELD_VALUE"
    )
    namespace: dict[str, object] = {name: None for name in place.names if name[:2] != "__"}
    namespace |= {"__name__": place.module, _MARK: True}
    return FunctionType(code, namespace)().gi_frame, offset
