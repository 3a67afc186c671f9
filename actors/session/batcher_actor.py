"""A batcher's two actors: one runs the batches, and one keeps deadlines while that is busy."""

import itertools
import math
import queue
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tensact.actors.core.actor import Actor
from tensact.actors.core.address import WAKE, Address
from tensact.actors.core.futures import Future
from tensact.actors.core.replies import thread_role
from tensact.actors.core.scheduling import scheduling
from tensact.actors.core.unseen_errors import log_unless_seen
from tensact.actors.session.batches import BatchRule, BatchRunner, Deadlines, split_result
from tensact.actors.session.mailbox import Mailbox
from tensact.tensors import foreign
from tensact.tensors.errors import as_tensact_error
from tensact.tensors.failure import Failure
from tensact.tensors.host import Handle
from tensact.tensors.trees import map_leaves

# Sends a batch's ops, and gives what the user's function returned.
SendBatch: TypeAlias = Callable[[list[Any]], Any]

# The clock is woken to sort new deadlines, and to drop answered ones, once there are so many.
_MAX_UNSORTED = 256

_request_numbers = itertools.count()


@dataclass(slots=True)
class Request:
    value: Any
    future: Future[Any]
    arrival: float
    timeout: float
    # Requests hold this and the actors do not, so that a function which refers to its own
    # batcher does not keep an idle one alive.
    send_batch: SendBatch
    number: int = field(default_factory=_request_numbers.__next__)

    @property
    def deadline(self) -> float:
        return self.arrival + self.timeout


class BatcherAddress(Address):
    """A child of its session's mailbox, so that whatever ends the session ends it too."""

    feeds_parent = True

    def __init__(self, mailbox: Mailbox, rule: BatchRule) -> None:
        super().__init__(f"{mailbox.name}/batcher")
        self.mailbox = mailbox
        self.rule = rule
        self.clock = Address(f"{self.name}/clock")
        self.add_child(self.clock)
        # By number, in order of arrival. Any thread may add or remove one.
        self.unanswered: OrderedDict[int, Request] = OrderedDict()
        self._arrivals = 0
        # The deadlines and numbers of requests that the clock has not heard of yet.
        self.new_deadlines: deque[tuple[float, int]] = deque()
        self.closing = False
        # When a sender must wake the runner, and the clock. Each actor sets its own before it
        # checks the requests, so none is missed.
        self.wake_at_count: float = 1
        self.alarm = math.inf

    def add(self, request: Request, max_pending: int) -> bool:
        """False if it is full or closing, or another sender came between; nothing is added then."""
        number, future, arrivals = request.number, request.future, self._arrivals
        future.call_when_done(self, partial(self._give_room_back, number))
        if len(self.unanswered) >= max_pending:
            return False
        # One line without a call, which no other thread and no Ctrl-C can come into.
        if self._arrivals == arrivals and not self.closing: self._arrivals += 1; self.unanswered[number] = request  # noqa: E501, E701, E702  # fmt: skip
        else:
            return False
        if request.deadline < math.inf:
            self.new_deadlines.append((request.deadline, number))
            if request.deadline < self.alarm or len(self.new_deadlines) >= _MAX_UNSORTED:
                self.clock.inbox.put(WAKE)
        if len(self.unanswered) >= self.wake_at_count:
            self.inbox.put(WAKE)
        return True

    def _give_room_back(self, number: int, _: object) -> None:
        self.unanswered.pop(number, None)

    def begin(self, request: Request) -> bool:
        """Whether it is still wanted. If so, it can no longer be cancelled."""
        if request.number in self.unanswered and request.future.begin():
            return True
        # Its canceller may not have given its room back yet, and the runner would spin until then.
        self.unanswered.pop(request.number, None)
        return False

    def settle(self, request: Request, part: Any) -> None:
        # Room is given back first, because the caller may submit again as soon as it hears.
        if self.unanswered.pop(request.number, None) is not None:
            request.future.settle(part)

    def fail(self, request: Request, failure: Failure, error: Exception | None = None) -> None:
        if self.unanswered.pop(request.number, None) is not None:
            failure.withdraw()
            request.future.fail(failure, error)

    def expire(self, requests: Iterable[Request]) -> None:
        now = scheduling.monotonic()
        for request in requests:
            if request.deadline <= now:
                late = TimeoutError(f"{self.name}: no answer within {request.timeout} s")
                self.fail(request, Failure(as_tensact_error("submit", late)), late)

    def oldest(self, count: int | None = None) -> list[Request]:
        while True:
            try:
                return list(itertools.islice(self.unanswered.values(), count))
            except RuntimeError:  # Another thread added or removed one meanwhile.
                continue

    def is_busy(self) -> bool:
        return self.dead is None and bool(self.unanswered)

    def describe_work(self) -> str:
        return f"unanswered requests: {len(self.unanswered)}"

    def work_so_far(self) -> list[Future[Any]]:
        # This is called only on closing, so stop waiting for more requests.
        self.rule = self.rule._replace(max_delay=0.0)
        self.inbox.put(WAKE)
        return [request.future for request in self.oldest()]

    def stop_accepting(self) -> None:
        self.closing = True

    def sweep(self) -> None:
        assert self.dead is not None
        for request in self.oldest():
            self.fail(request, self.dead)
        super().sweep()

    def attach(self) -> None:
        self.mailbox.add_child(self)
        # Checked after that store: either the session's killer sees us, or we see the kill.
        if self.mailbox.dead is not None:
            self.kill(self.mailbox.dead)


class _Sleeper(Actor):
    def sleep(self, until: float = math.inf) -> None:
        """Handle one message, or none if the time comes first."""
        left = max(0.0, until - scheduling.monotonic())
        try:
            message = self.address.inbox.get(True, left if left < threading.TIMEOUT_MAX else None)
        except queue.Empty:
            return
        self.deliver(message)


class Clock(_Sleeper):
    def __init__(self, batcher: BatcherAddress) -> None:
        super().__init__(batcher.clock, None)
        self._batcher = batcher
        self._deadlines = Deadlines(batcher.unanswered)

    def run(self) -> None:
        batcher, deadlines = self._batcher, self._deadlines
        while self.address.dead is None:
            batcher.alarm = math.inf
            for _ in range(len(batcher.new_deadlines)):
                deadlines.add(*batcher.new_deadlines.popleft())
            self._expire_due()
            batcher.alarm = deadlines.next()
            self.sleep(batcher.alarm)

    def _expire_due(self) -> None:
        for number in self._deadlines.take_passed(scheduling.monotonic()):
            if (request := self._batcher.unanswered.get(number)) is not None:
                self._batcher.expire([request])

    def on_exit(self) -> None:
        assert self.address.dead is not None
        self._batcher.kill(self.address.dead)


class Runner(_Sleeper, BatchRunner[Request]):
    """Runs one batch at a time, so between batches every unanswered request is a waiting one."""

    def __init__(self, batcher: BatcherAddress) -> None:
        super().__init__(batcher, None)
        self._batcher = batcher
        self.batch_mailbox = batcher.mailbox
        self._draining = False

    def run(self) -> None:
        while self.address.dead is None:
            due = self._next_batch_due()
            if due <= scheduling.monotonic():
                self._batcher.wake_at_count = math.inf
                self._run_batch()
            elif self._draining:
                super().on_drain()
            else:
                self.sleep(due)

    def on_drain(self) -> None:
        self._draining = True

    def on_exit(self) -> None:
        if self._batcher.clock.thread is not None:
            self._batcher.clock.thread.join()
        self._batcher.mailbox.remove_child(self._batcher)

    def _next_batch_due(self) -> float:
        batcher = self._batcher
        batcher.wake_at_count = 1
        oldest = next(iter(batcher.oldest(1)), None)
        if oldest is None:
            return math.inf
        batcher.wake_at_count = batcher.rule.max_batch_size
        if self._draining:
            return oldest.arrival
        return batcher.rule.due(len(batcher.unanswered), oldest.arrival)

    def _run_batch(self) -> None:
        # Chosen only once the session is free, so that requests gather or expire until then.
        self.wait_for_session()
        batcher = self._batcher
        self.run_isolating(batcher.name, batcher.oldest(batcher.rule.max_batch_size))

    def still_wanted(self, batch: list[Request]) -> list[Request]:
        self._batcher.expire(batch)
        batch = [each for each in batch if self._batcher.begin(each)]
        return batch if self._batcher.dead is None else []

    def compute(self, batch: list[Request]) -> list[Any]:
        thread_role.is_actor = False  # The function is a caller: it may wait for room or a value.
        try:
            result = batch[0].send_batch([request.value for request in batch])
            parts = split_result("Batcher", result, len(batch), self._value_of)
            return map_leaves(self._value_of, map_leaves(_private, parts))  # type: ignore[no-any-return]
        finally:
            thread_role.is_actor = True

    def _value_of(self, leaf: Any) -> Any:
        if not isinstance(leaf, Future):
            return leaf
        thread_role.is_actor = True  # It handles messages meanwhile.
        return self._wait(leaf).result(0)

    def settle(self, request: Request, part: Any) -> None:
        self._batcher.settle(request, part)

    def reject(self, request: Request, failure: Failure, raised: Exception | None) -> None:
        log_unless_seen(failure)
        self._batcher.fail(request, failure, raised)

    def is_killed(self) -> bool:
        return self._batcher.dead is not None or self.batch_mailbox.dead is not None

    def wait_for_session(self) -> None:
        if self.batch_mailbox.is_busy():
            self._wait(*self.batch_mailbox.work_so_far())

    def _wait(self, future: Future[Any]) -> Future[Any]:
        """Handle messages until the future is done, or the batcher is killed."""
        put = self.address.inbox.put
        if not future.done():
            future.add_done_callback(lambda _: put(WAKE))
        while not future.done() and self.address.dead is None:
            self.sleep()
        return future


def _private(leaf: Any) -> Any:
    """A copy of an array, which does not keep its batch alive; or a Tensor's coming snapshot."""
    if isinstance(leaf, Handle) and hasattr(leaf, "fetch"):
        return leaf.fetch()
    if foreign.is_torch_tensor(leaf):
        return leaf.detach().clone()
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf
