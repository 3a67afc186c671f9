"""Lets the scheduler switch between the lines of the user's code, by a trace function."""

import dis
import importlib
import sys
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from tensact.testing.simulation.timeline import Timeline
from tensact.testing.simulation.world import World

_IMPORT = vars(importlib.import_module("importlib._bootstrap"))["_find_and_load"].__code__
# Python 3.12 crashes if a frame that reports its opcodes outlives its thread's trace function.
SPLITS_LINES = sys.version_info[:2] != (3, 12)
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF", "STORE_SUBSCR")


@lru_cache(maxsize=4096)
def _updates_in(code: CodeType) -> frozenset[int]:
    """The offsets of the stores that follow a read of the same thing, as that of `self.n += 1`."""
    offsets, read, line = set[int](), set[str](), None
    for step in dis.get_instructions(code):
        if step.positions and step.positions.lineno != line:
            read, line = set(), step.positions.lineno
        is_lookup = step.opname == "BINARY_SUBSCR" or step.argrepr == "[]" or step.argval == "get"
        if step.opname in _STORES:
            if ("[]" if step.opname == "STORE_SUBSCR" else step.argval) in read:
                offsets.add(step.offset)
        elif is_lookup:
            read.add("[]")
        elif step.opname in ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF"):
            read.add(step.argval)
    return frozenset(offsets)


class LineTurns:
    def __init__(self, world: World, switches: bool, timeline: Timeline | None) -> None:
        self._world, self._switches, self._timeline = world, switches, timeline
        self._is_users = world.user_code.has_frame

    def on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        if self._is_users(frame):
            return self._on_event
        if frame.f_code is _IMPORT:
            # A module is imported only once, so its turns would make this schedule unlike the next.
            self._world.real_calls += 1
            return self._on_import_event
        return None

    def _on_import_event(self, frame: FrameType, event: str, _: Any) -> Any:
        self._world.real_calls -= event == "return"
        return self._on_import_event

    def _on_event(self, frame: FrameType, event: str, value: Any) -> Any:
        world, timeline = self._world, self._timeline
        if world.real_calls or world.is_ending:
            return self._on_event
        if event == "line":
            is_new = timeline is not None and timeline.end_statement(frame)
            self._offer_turn()
            if self._switches and SPLITS_LINES and _updates_in(frame.f_code):
                # Python 3.14 stops reporting them whenever a hook changes, until asked afresh.
                frame.f_trace_opcodes = False
                frame.f_trace_opcodes = True
            if timeline is not None and is_new:
                timeline.begin_statement(frame)
        elif event == "opcode":
            if frame.f_lasti in _updates_in(frame.f_code):
                self._offer_turn()
        elif timeline is not None:
            timeline.leave_frame(frame, event, value)
        if timeline is not None:
            # Before 3.13, Python now writes the last `f_locals` back, over what others have done.
            frame.f_locals  # noqa: B018
        return self._on_event

    def _offer_turn(self) -> None:
        if self._switches:
            # Inside a hook Python calls no other, which would leave the other tasks without.
            sys.call_tracing(self._world.scheduler.offer_turn_if_wanted, ())
