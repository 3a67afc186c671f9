"""Notes what the user's code does in a failing schedule, and keeps what tasks did to each other."""

import ast
import asyncio
import dis
import inspect
import sys
import traceback
from collections.abc import Hashable
from dataclasses import dataclass, field
from types import FrameType, TracebackType
from typing import Any, NamedTuple

from tensact.testing.simulation import accesses
from tensact.testing.simulation.accesses import CONTAINERS, UNKNOWN, Statement, brief, value_of
from tensact.testing.simulation.user_code import place_of, source_of, stack_of
from tensact.testing.simulation.wait_kinds import wait_in
from tensact.testing.simulation.world import World

_MAX_LINES = 30
_MAX_SOURCE = 56
_MAX_ENTRIES = 20_000
_NO_ERRORS = (StopIteration, StopAsyncIteration, GeneratorExit)


class _Note(NamedTuple):
    text: str
    # What it touched. With none, the note is always shown.
    location: Hashable | None = None
    writes: bool = False
    is_wait: bool = False


@dataclass
class _Entry:
    who: str
    place: str
    source: str
    notes: list[_Note] = field(default_factory=list)


class _Open(NamedTuple):
    """A statement that has begun."""

    statement: Statement
    entry: _Entry
    # The containers whose methods it calls, as they were.
    before: dict[int, str]


def name_of(task: Any) -> str:
    return str(task.name).removeprefix("tensact-")


def _is_own_variable(node: ast.AST, frame: FrameType) -> bool:
    return isinstance(node, ast.Name) and node.id in frame.f_code.co_cellvars


def _instruction(frame: FrameType) -> str:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]


def _is_awaiting(frame: FrameType, given: object) -> bool:
    """Python reports a coroutine's pause as a return. `sleep(0)` pauses with no future."""
    if _instruction(frame) not in ("YIELD_VALUE", "RESUME"):
        return False
    return bool(frame.f_code.co_flags & inspect.CO_COROUTINE) or asyncio.isfuture(given)


def _is_inside_store(frames: list[FrameType], frame: FrameType) -> bool:
    """Whether `frame` is in a Tensor's `x[...] = value`, which has by then been queued."""
    callee = str(frames[frames.index(frame) - 1].f_globals.get("__name__"))
    is_store = _instruction(frame) in ("STORE_SUBSCR", "STORE_SLICE")
    return is_store and not callee.startswith("tensact.testing.")


class Timeline:
    def __init__(self, world: World) -> None:
        self._world = world
        self.statements = accesses.Statements()
        self._entries: list[_Entry] = []
        self._open: dict[FrameType, _Open] = {}
        self._entered: set[tuple[FrameType, int]] = set()
        self._has_fault = False
        self._bound: set[Hashable] = set()

    def begin_statement(self, frame: FrameType) -> None:
        statement, entry, before = self.statements.at(frame), self._add(frame), {}
        passage, block = "", (frame, statement.first)
        if statement.is_with:  # Python comes to its line on the way in, and on the way out.
            self._entered ^= {block}
            passage = "enters" if block in self._entered else "leaves"
        for node in statement.reads:
            value = value_of(node, frame)
            text = "" if value is UNKNOWN else f"reads {ast.unparse(node)} = {brief(value)}"
            if accesses.is_state(value) and (location := accesses.location_of(node, frame)):
                entry.notes.append(_Note(text, location))
            if isinstance(value, CONTAINERS):
                entry.notes.append(_Note(text, accesses.contents_of(value)))
        for at, node in enumerate(statement.receivers):
            value = value_of(node, frame)
            if value is UNKNOWN or not accesses.is_state(value):
                continue
            text = f"reads {ast.unparse(node)} = {brief(value)}"
            if location := accesses.location_of(node, frame):
                entry.notes.append(_Note(text, location))
            if isinstance(value, CONTAINERS):
                before[at] = self._state_of(value)
                entry.notes.append(_Note(text, accesses.contents_of(value)))
            elif not accesses.is_plain(value) and not self._is_users(value):
                # Such as a lock, a queue or a tensor, whose insides the line itself describes.
                entry.notes.append(_Note(passage, accesses.contents_of(value), writes=True))
        self._open[frame] = _Open(statement, entry, before)

    def end_statement(self, frame: FrameType) -> bool:
        """False if this line is a further one of the statement that is under way."""
        begun = self._open.get(frame)
        if begun is not None:
            first, last = begun.statement[:2]
            if first < last and first <= frame.f_lineno <= last:
                return False
            self._note_writes(frame)
        return True

    def leave_frame(self, frame: FrameType, event: str, value: Any) -> None:
        if event == "exception":
            if frame in self._open and not issubclass(value[0], _NO_ERRORS):
                if not self._has_passed_users_code(value[2]):  # That frame has shown it.
                    self._note(frame, _Note(f"raises {value[0].__name__}", is_wait=True))
                del self._open[frame]
        elif frame in self._open and _is_awaiting(frame, value):
            if self._entries[-1].notes[-1:] != [_Note("awaits", is_wait=True)]:
                self._note(frame, _Note("awaits", is_wait=True))
        elif frame in self._open:
            self._note_writes(frame)

    def note_wait(self) -> None:
        frames = stack_of(sys._getframe())
        frame = self._world.user_code.first_of(frames)
        if frame is not None and (wait := wait_in(frames, self._world)) is not None:
            self._note(frame, _Note(wait.text, is_wait=True))

    def note_interruption(self) -> None:
        frames = stack_of(sys._getframe())
        if (frame := self._world.user_code.first_of(frames)) is None:
            return
        if frame in self._open and _is_inside_store(frames, frame):
            self._note_writes(frame, goes_on=True)
            self._note(frame, _Note("is interrupted"))
        elif frame in self._open:
            self._note(frame, _Note("is interrupted"))
        else:
            self._add(frame).notes.append(_Note("is interrupted before this line"))

    def note_fault(self, text: str) -> None:
        self._has_fault = True
        self._entries.append(_Entry("fault", "", text, [_Note("")]))

    def lines(self) -> list[str]:
        shown = self._rows(with_waits=True)
        if len(shown) > _MAX_LINES:
            shown = self._rows(with_waits=False)
        left_out, shown = len(shown) - _MAX_LINES, shown[-_MAX_LINES:]
        widths = [
            max((len(row[at]) for row in shown if row[1] or not at), default=0) for at in range(3)
        ]
        lines = ["  ".join([*map(str.ljust, row, widths), row[3]]).rstrip() for row in shown]
        return [f"... after {left_out:,} earlier lines"] * (left_out > 0) + lines

    def _rows(self, with_waits: bool) -> list[tuple[str, str, str, str]]:
        users: dict[Hashable, set[str]] = {}
        written = set()
        for entry in self._entries:
            for note in entry.notes:
                users.setdefault(note.location, set()).add(entry.who)
                written.update([note.location] * note.writes)
        # A fault needs no second thread to leave something half done.
        shared = {None, *(x for x in written if len(users[x]) > 1 or self._has_fault)}
        rows = []
        for entry in self._entries:
            notes = [note for note in entry.notes if note.location in shared]
            if any(with_waits or not note.is_wait for note in notes):
                texts = dict.fromkeys(note.text for note in notes if note.text)
                source = entry.source
                if entry.place and len(source) > _MAX_SOURCE:
                    source = source[: _MAX_SOURCE - 3] + "..."
                rows.append((entry.who, entry.place, source, "; ".join(texts)))
        return rows

    def _note_writes(self, frame: FrameType, goes_on: bool = False) -> None:
        statement, _, before = self._open[frame]
        # What a constructor writes, nobody else can have seen yet.
        is_new = frame.f_code.co_name in ("__init__", "__post_init__")
        for node in () if is_new else statement.writes:
            if isinstance(node, ast.Name) and value_of(node, frame) is UNKNOWN:
                continue  # It was deleted, or is a comprehension's own.
            if (location := accesses.location_of(node, frame)) is not None:
                value = value_of(node, frame)
                text = f"writes {ast.unparse(node)}" + f" = {brief(value)}" * (value is not UNKNOWN)
                # Nor can anybody have seen a function's variable before its first value.
                is_first = location not in self._bound and _is_own_variable(node, frame)
                self._bound.add(location)
                self._note(frame, _Note(text, location, writes=not is_first))
        for at, state in before.items():
            value = value_of(node := statement.receivers[at], frame)
            if isinstance(value, CONTAINERS) and self._state_of(value) != state:
                text = f"leaves {ast.unparse(node)} = {brief(value)}"
                self._note(frame, _Note(text, accesses.contents_of(value), writes=True))
        begun = self._open.pop(frame)
        if goes_on:
            self._open[frame] = _Open(statement._replace(writes=[]), begun.entry, {})

    def _note(self, frame: FrameType, note: _Note) -> None:
        """On the statement's own line, unless others have run since it began."""
        begun = self._open.get(frame)
        if begun is None or not self._entries or self._entries[-1] is not begun.entry:
            entry = self._add(frame, begun and begun.statement.first)
            if begun is not None:
                self._open[frame] = begun._replace(entry=entry)
        self._entries[-1].notes.append(note)

    def _add(self, frame: FrameType, line: int | None = None) -> _Entry:
        running = asyncio.current_task() if asyncio._get_running_loop() else None
        who = getattr(running, "label", None) or name_of(self._world.scheduler.current)
        entry = _Entry(who, place_of(frame, line), source_of(frame, line))
        if len(self._entries) >= _MAX_ENTRIES:
            del self._entries[: _MAX_ENTRIES // 2]
        self._entries.append(entry)
        return entry

    def _has_passed_users_code(self, path: TracebackType | None) -> bool:
        frames = [frame for frame, _ in traceback.walk_tb(path)][1:]
        return self._world.user_code.first_of(frames) is not None

    def _is_users(self, value: object) -> bool:
        module = sys.modules.get(type(value).__module__)
        return self._world.user_code.has_module(getattr(module, "__dict__", {}))

    def _state_of(self, container: Any) -> str:
        return f"{len(container)} {brief(container)}"
