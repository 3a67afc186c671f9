"""Wrappers that time a session actor's handlers. They are in place only during a trace.

They hold messages and plans, never a storage, so fusion counts the same references either way.
"""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

from tensact.actors.observing.tracks import Label, Track
from tensact.actors.session import trace_labels
from tensact.actors.session.messages import Call, Compute, Send, Submit, Sync
from tensact.tensors.plan import Plan
from tensact.tensors.storage import Storage

# Takes the session actor and a message.
Handler: TypeAlias = Callable[[Any, Any], None]


class Tap:
    def __init__(
        self,
        track: Track,
        run: Callable[[Plan, Sequence[Any], Storage], None],
        handlers: Mapping[type, Handler],
    ) -> None:
        self._track = track
        self._run = run
        # Ops are timed by `run` and kernels by `span`, so their handlers need no wrapper.
        self.handlers: Mapping[type, Handler] = {
            kind: handler if kind in (Compute, Call) else partial(self._handle, handler)
            for kind, handler in handlers.items()
        }
        track.mark("recording", process=os.getpid())

    def run(self, plan: Plan, operands: Sequence[Any], target: Storage) -> None:
        track, what = self._track, trace_labels.of_plan(plan)
        outer, start = track.running, time.perf_counter_ns()
        track.running = start, what
        try:
            self._run(plan, operands, target)
        finally:
            track.add(start, time.perf_counter_ns(), what)
            track.running = outer

    @contextmanager
    def span(self, group: Sequence[Any]) -> Iterator[None]:
        """Time a large op, a kernel, or a loop that stands for several of them."""
        track, what = self._track, trace_labels.of_group(group, has_run=False)
        has_kernel = any(type(message) is Call for message in group)
        start, has_run = self._begin(what, has_kernel), False
        try:
            yield
            has_run = True
        finally:
            end = time.perf_counter_ns()
            if has_run and has_kernel:
                what = trace_labels.of_group(group, has_run)
            if has_run or has_kernel or len(group) == 1:  # A declined loop's ops run again.
                track.add(start, end, what)
            track.running = None
            if has_kernel:
                track.flush()

    def _begin(self, what: Label, is_told_first: bool) -> int:
        """A worker tells the app first of users' code, which may never return, and of a send.

        That packet bounds the clocks' offset, so the send is never drawn after its receive.
        """
        start = time.perf_counter_ns()
        self._track.running = start, what
        if is_told_first:
            self._track.flush()
        return start

    def _handle(self, handler: Handler, actor: Any, message: Any) -> None:
        track, shown = self._track, trace_labels.of_message(message)
        if shown is None:
            if type(message) is Sync:  # So that the spans are in the app before its answer.
                track.flush()
            handler(actor, message)
            return
        start = self._begin(shown[0], type(message) in (Submit, Send))
        try:
            handler(actor, message)
        finally:
            track.add(start, time.perf_counter_ns(), *shown)
            track.running = None
            track.flush()
