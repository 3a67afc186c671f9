"""A batcher's two actors: one runs the batches, and one keeps deadlines while that is busy."""

import concurrent.futures
import math
import queue
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeAlias

from tensact.actors.address import WAKE, Address
from tensact.actors.base import Actor
from tensact.actors.mailbox import Mailbox
from tensact.actors.messages import Sync
from tensact.actors.scheduling import scheduling
from tensact.actors.session import Session
from tensact.actors.tensor import Tensor
from tensact.actors.waiting import Future, safe_to_raise, thread_role
from tensact.tensors.dtypes import HostArray
from tensact.tensors.errors import InvalidArgument, ShapeMismatch, as_tensact_error
from tensact.tensors.failure import Failure
from tensact.tensors.tracebacks import release_frames

Output: TypeAlias = Tensor | list[Tensor]
BatchFunction: TypeAlias = Callable[[list[Any]], Output | dict[Any, Output]]
_Snapshots: TypeAlias = Future[HostArray] | list[Future[HostArray]]


@dataclass(slots=True)
class Request:
    value: Any
    future: Future[Any]
    arrival: float
    timeout: float
    # Requests hold these and the actors do not, so that a function which refers to its own
    # batcher does not keep an idle one alive.
    fn: BatchFunction
    session: Session

    @property
    def deadline(self) -> float:
        return self.arrival + self.timeout


class BatcherAddress(Address):
    """A child of its session's mailbox, so that whatever ends the session ends it too."""

    def __init__(self, mailbox: Mailbox, max_batch_size: int, max_delay: float) -> None:
        super().__init__(f"{mailbox.name}/batcher")
        self.mailbox = mailbox
        self.max_batch_size = max_batch_size
        self.max_delay = max_delay
        self.clock = Address(f"{self.name}/clock")
        self.children = (self.clock,)
        # In order of arrival. Any thread may add or remove one, so readers take a copy.
        self.unanswered: dict[concurrent.futures.Future[Any], Request] = {}
        self.closing = False
        # Each actor says what it must be woken for before it looks, so no request is missed.
        self.wake_at_count: float = 1
        self.alarm = math.inf

    def add(self, request: Request) -> None:
        self.unanswered[request.future] = request
        if request.deadline < self.alarm:
            self.clock.inbox.put(WAKE)
        if len(self.unanswered) >= self.wake_at_count:
            self.inbox.put(WAKE)

    def on_done(self, future: Any) -> None:
        """Gives a cancelled request's room back."""
        if self.unanswered.pop(future, None) is not None:
            future.begin()  # Tells concurrent.futures.wait.

    def begin(self, request: Request) -> bool:
        """Whether it is still wanted. If so, it can no longer be cancelled."""
        future = request.future
        if future in self.unanswered and (future.running() or future.begin()):
            return True
        # Its canceller may not have got to `on_done`, and the runner would spin until it had.
        self.unanswered.pop(future, None)
        return False

    def settle(self, request: Request, part: Any) -> None:
        # Room is given back first, because the caller may submit again as soon as it hears.
        if self.unanswered.pop(request.future, None) is not None:
            request.future.settle(part)

    def fail(self, request: Request, failure: Failure, error: Exception | None = None) -> None:
        if self.unanswered.pop(request.future, None) is not None:
            failure.hand_over()
            request.future.fail(failure, error)

    def expire(self, requests: Iterable[Request]) -> None:
        now = scheduling.monotonic()
        for request in requests:
            if request.deadline <= now:
                late = TimeoutError(f"{self.name}: no answer within {request.timeout} s")
                self.fail(request, Failure(as_tensact_error("submit", late)), late)

    def requests(self) -> Iterable[Request]:
        return self.unanswered.copy().values()

    def is_busy(self) -> bool:
        return self.dead is None and bool(self.unanswered)

    def sweep(self) -> None:
        assert self.dead is not None
        for request in self.requests():
            self.fail(request, self.dead)
        super().sweep()

    def attach(self) -> None:
        self.mailbox.children += (self,)
        # Checked after that store: either the session's killer sees us, or we see the kill.
        if self.mailbox.dead is not None:
            self.kill(self.mailbox.dead)

    def detach(self) -> None:
        while True:
            children = self.mailbox.children
            others = tuple(child for child in children if child is not self)
            if self.mailbox.children is children:  # No other batcher came between.
                self.mailbox.children = others
                return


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

    def run(self) -> None:
        batcher = self._batcher
        while self.address.dead is None:
            batcher.alarm = math.inf
            batcher.expire(batcher.requests())
            batcher.alarm = min((each.deadline for each in batcher.requests()), default=math.inf)
            self.sleep(batcher.alarm)

    def on_exit(self) -> None:
        assert self.address.dead is not None
        self._batcher.kill(self.address.dead)


class Runner(_Sleeper):
    """Runs one batch at a time, so between batches every unanswered request is a waiting one."""

    def __init__(self, batcher: BatcherAddress) -> None:
        super().__init__(batcher, None)
        self._batcher = batcher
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
        self._batcher.detach()

    def _next_batch_due(self) -> float:
        batcher = self._batcher
        batcher.wake_at_count = 1
        oldest = next(iter(batcher.requests()), None)
        if oldest is None:
            return math.inf
        batcher.wake_at_count = batcher.max_batch_size
        if self._draining or len(batcher.unanswered) >= batcher.max_batch_size:
            return oldest.arrival
        return oldest.arrival + batcher.max_delay

    def _run_batch(self) -> None:
        # Chosen only once the session is free, so that requests gather or expire until then.
        self._wait_for_session()
        self._run_isolating(list(islice(self._batcher.requests(), self._batcher.max_batch_size)))

    def _run_isolating(self, batch: list[Request]) -> None:
        """Halve a batch that fails, until each request at fault stands alone."""
        batcher, unseen = self._batcher, self._batcher.mailbox.unseen
        batcher.expire(batch)
        batch = [each for each in batch if batcher.begin(each)]
        if not batch or batcher.dead is not None:
            return
        earlier = unseen.peek()
        outcome = self._attempt(batch)
        if not isinstance(outcome, BaseException):
            for request, part in zip(batch, outcome, strict=True):
                batcher.settle(request, part)
            return
        # Several of its ops may have failed, and the result names only the first.
        self._wait_for_session()
        if batcher.dead is not None or batcher.mailbox.dead is not None:
            return  # The killer answers every request.
        for failure in unseen.peek():
            if failure not in earlier:
                failure.hand_over()
        if len(batch) == 1:
            failure = Failure(as_tensact_error(batcher.name, outcome))
            batcher.fail(batch[0], failure, safe_to_raise(outcome))
        else:
            self._run_isolating(batch[: len(batch) // 2])
            self._run_isolating(batch[len(batch) // 2 :])

    def _attempt(self, batch: list[Request]) -> list[Any] | BaseException:
        try:
            return self._compute(batch)
        except BaseException as error:
            release_frames(error)
            return error

    def _compute(self, batch: list[Request]) -> list[Any]:
        thread_role.is_actor = False  # The function is a caller: it may wait for room or a value.
        try:
            result = batch[0].fn([request.value for request in batch])
        finally:
            thread_role.is_actor = True
        if not isinstance(result, dict):
            return self._parts(_fetch(result, len(batch)))
        snapshots = {name: _fetch(output, len(batch)) for name, output in result.items()}
        parts = {name: self._parts(each) for name, each in snapshots.items()}
        return [{name: parts[name][index] for name in parts} for index in range(len(batch))]

    def _parts(self, snapshots: _Snapshots) -> list[HostArray]:
        if isinstance(snapshots, list):
            return [self._wait(snapshot).result(0) for snapshot in snapshots]
        rows = self._wait(snapshots).result(0)
        return [rows[index, ...].copy() for index in range(len(rows))]

    def _wait_for_session(self) -> None:
        if self._batcher.mailbox.is_busy():
            reached: Future[None] = Future()
            self._batcher.mailbox.post(Sync(reached))
            self._wait(reached)

    def _wait(self, future: Future[Any]) -> Future[Any]:
        """Until it is done or the batcher is killed, and all the while hearing messages."""
        put = self.address.inbox.put
        if not future.done():
            future.add_done_callback(lambda _: put(WAKE))
        while not future.done() and self.address.dead is None:
            self.sleep()
        return future


def _fetch(output: object, count: int) -> _Snapshots:
    tensors: list[Any] = output if isinstance(output, list) else [output]
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise InvalidArgument(
                "Batcher: the function must return a Tensor, a list of Tensors or a dict of "
                f"those, not {type(tensor).__name__}"
            )
    if isinstance(output, Tensor):
        if output.shape[:1] != (count,):
            raise ShapeMismatch(
                f"Batcher: the function gave shape {output.shape} for a batch of {count}; "
                "it needs one row a request"
            )
        return output.fetch()
    if len(tensors) != count:
        raise ShapeMismatch(
            f"Batcher: the function gave a list of length {len(tensors)} for a batch of {count}; "
            "it needs one Tensor a request"
        )
    return [tensor.fetch() for tensor in tensors]
