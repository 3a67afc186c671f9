"""How requests become batches, for a Batcher and for a hosted actor's batched methods."""

import heapq
import math
from collections.abc import Callable, Container, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from tensact.actors.core.futures import Future
from tensact.actors.core.replies import safe_to_raise
from tensact.actors.core.unseen_errors import abandon
from tensact.actors.session.mailbox import Mailbox
from tensact.tensors import foreign
from tensact.tensors.arguments import at_least
from tensact.tensors.errors import InvalidArgument, ShapeMismatch, as_tensact_error
from tensact.tensors.failure import Failure
from tensact.tensors.host import Handle
from tensact.tensors.tracebacks import release_frames

R = TypeVar("R")

# Deadlines of answered requests are dropped once there are this many more than twice the others.
MAX_STALE_DEADLINES = 256


class BatchRule(NamedTuple):
    max_batch_size: int
    max_delay: float

    @classmethod
    def checked(cls, what: str, max_batch_size: Any, max_delay: Any) -> "BatchRule":
        size = at_least(what, "max_batch_size", max_batch_size, 1)
        if not isinstance(max_delay, int | float | np.integer | np.floating) or not max_delay >= 0:
            raise InvalidArgument(f"{what}: max_delay is 0 or more seconds, not {max_delay!r}")
        return cls(size, float(max_delay))

    def due(self, waiting: int, oldest_arrival: float) -> float:
        """When the next batch starts."""
        return oldest_arrival + (0.0 if waiting >= self.max_batch_size else self.max_delay)


class Deadlines:
    """Those of the requests whose numbers are in `unanswered`. It belongs to one thread."""

    def __init__(self, unanswered: Container[int]) -> None:
        self._unanswered: Any = unanswered
        self._heap: list[tuple[float, int]] = []

    def add(self, deadline: float, number: int) -> None:
        heapq.heappush(self._heap, (deadline, number))
        if len(self._heap) > 2 * len(self._unanswered) + MAX_STALE_DEADLINES:
            self._heap = sorted(each for each in self._heap if each[1] in self._unanswered)

    def take_passed(self, now: float) -> Iterator[int]:
        while self.next() <= now:
            yield heapq.heappop(self._heap)[1]

    def next(self) -> float:
        while self._heap and self._heap[0][1] not in self._unanswered:
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else math.inf


def split_result(what: str, result: Any, count: int, wait: Callable[[Future[Any]], Any]) -> Any:
    """Each request's part of what a batch function gave. `wait` gives a snapshot's value."""
    if not isinstance(result, dict):
        return _parts(_checked(what, result, count), wait)
    outputs = {name: _checked(what, output, count) for name, output in result.items()}
    parts = {name: _parts(output, wait) for name, output in outputs.items()}
    return [{name: parts[name][index] for name in parts} for index in range(count)]


def _checked(what: str, output: Any, count: int) -> Any:
    if isinstance(output, list):
        if len(output) != count:
            raise ShapeMismatch(
                f"{what}: the function gave a list of length {len(output)} for a batch of "
                f"{count}; it needs one value a request"
            )
        return output
    is_tensor = isinstance(output, Handle) and hasattr(output, "fetch")
    if not (is_tensor or isinstance(output, np.ndarray) or foreign.is_torch_tensor(output)):
        raise InvalidArgument(
            f"{what}: the function must return a Tensor or an array with one row a request, a "
            f"list with one value a request, or a dict of those, not {type(output).__name__}"
        )
    if (shape := tuple(output.shape))[:1] != (count,):
        raise ShapeMismatch(
            f"{what}: the function gave shape {shape} for a batch of {count}; "
            "it needs one row a request"
        )
    return output.fetch() if is_tensor else output


def _parts(output: Any, wait: Callable[[Future[Any]], Any]) -> list[Any]:
    if isinstance(output, list):
        return output
    rows = wait(output) if isinstance(output, Future) else output
    return [rows[index, ...] for index in range(len(rows))]


class BatchRunner(Generic[R]):
    """Runs batches of requests that send their ops to `batch_mailbox`."""

    batch_mailbox: Mailbox

    def still_wanted(self, batch: list[R]) -> list[R]:
        """Those that are neither cancelled nor late. None are, once the runner has been killed."""
        raise NotImplementedError

    def compute(self, batch: list[R]) -> list[Any]:
        raise NotImplementedError

    def settle(self, request: R, part: Any) -> None:
        raise NotImplementedError

    def reject(self, request: R, failure: Failure, raised: Exception | None) -> None:
        raise NotImplementedError

    def wait_for_session(self) -> None:
        raise NotImplementedError

    def run_isolating(self, name: str, batch: list[R]) -> None:
        """Halve a batch that fails, until each request at fault stands alone."""
        if not (batch := self.still_wanted(batch)):
            return
        unseen = self.batch_mailbox.unseen
        earlier = set(unseen.peek())
        outcome = self._attempt(batch)
        if not isinstance(outcome, BaseException):
            for request, part in zip(batch, outcome, strict=True):
                self.settle(request, part)
            return
        # Several of its ops may have failed, and the result names only the first.
        self.wait_for_session()
        if self.is_killed():
            return  # The killer answers every request.
        # Some may be other callers' errors, so they are logged unless something shows them.
        abandon([failure for failure in unseen.peek() if failure not in earlier])
        if len(batch) == 1:
            self.reject(batch[0], Failure(as_tensact_error(name, outcome)), safe_to_raise(outcome))
        else:
            self.run_isolating(name, batch[: len(batch) // 2])
            self.run_isolating(name, batch[len(batch) // 2 :])

    def is_killed(self) -> bool:
        raise NotImplementedError

    def _attempt(self, batch: list[R]) -> list[Any] | BaseException:
        try:
            return self.compute(batch)
        except BaseException as error:
            release_frames(error)
            return error
