"""Stand-ins for a session actor's handlers, which are in place only while it records.

They hold messages and plans, never a storage, so fusion counts the same references as without.
"""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from tensact.actors.observing.lanes import Label, Lane
from tensact.actors.session import trace_labels
from tensact.actors.session.messages import Call, Compute, Submit, Sync
from tensact.tensors.plan import Plan
from tensact.tensors.storage import Storage

if TYPE_CHECKING:
    from tensact.actors.session.session_actor import SessionActor

Handler: TypeAlias = Callable[["SessionActor", Any], None]

_MAX_LABELS = 4096


class Tap:
    def __init__(
        self,
        lane: Lane,
        run: Callable[[Plan, Sequence[Any], Storage], None],
        handlers: Mapping[type, Handler],
    ) -> None:
        self._lane = lane
        self._run = run
        self._labels: dict[Plan, Label] = {}
        # Ops are seen by `run`, and kernels by `span`.
        self.handlers: Mapping[type, Handler] = {
            kind: handler if kind in (Compute, Call) else partial(self._handle, handler)
            for kind, handler in handlers.items()
        }
        lane.mark("recording", process=os.getpid())

    def run(self, plan: Plan, operands: Sequence[Any], target: Storage) -> None:
        lane, what = self._lane, self._labels.get(plan) or self._new_label(plan)
        outer, start = lane.running, time.perf_counter_ns()
        lane.running = start, what
        try:
            self._run(plan, operands, target)
        finally:
            lane.add(start, time.perf_counter_ns(), what)
            lane.running = outer

    def _new_label(self, plan: Plan) -> Label:
        if len(self._labels) >= _MAX_LABELS:
            self._labels.clear()
        what = self._labels[plan] = trace_labels.of_plan(plan)
        return what

    @contextmanager
    def span(self, group: Sequence[Any]) -> Iterator[None]:
        """Around a large op, a kernel, or a loop that stands for several."""
        lane, what = self._lane, trace_labels.of_group(group, has_run=False)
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
                lane.add(start, end, what)
            lane.running = None
            if has_kernel:
                lane.flush()

    def _begin(self, what: Label, is_users_code: bool) -> int:
        start = time.perf_counter_ns()
        self._lane.running = start, what
        if is_users_code:  # It may never return, or take its process with it.
            self._lane.flush()
        return start

    def _handle(self, handler: Handler, actor: "SessionActor", message: Any) -> None:
        lane, shown = self._lane, trace_labels.of_message(message)
        if shown is None:
            if type(message) is Sync:  # So that the slices are in the app before its answer.
                lane.flush()
            handler(actor, message)
            return
        start = self._begin(shown[0], type(message) is Submit)
        try:
            handler(actor, message)
        finally:
            backlog = actor.mailbox.backlog
            if not (backlog and backlog[0] is message):  # Or else it has parked.
                lane.add(start, time.perf_counter_ns(), *shown)
            lane.running = None
            lane.flush()
