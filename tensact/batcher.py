"""Batcher: gathers requests from many threads or coroutines into one call on a session."""

import copy
import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tensact.actors.core.address import Address
from tensact.actors.core.caller_context import CallerContext
from tensact.actors.core.futures import Future
from tensact.actors.core.replies import seconds, thread_role
from tensact.actors.core.scheduling import scheduling
from tensact.actors.session.batcher_actor import BatcherAddress, Clock, Request, Runner
from tensact.actors.session.batches import BatchRule
from tensact.closable import Closable
from tensact.sender import sender_of
from tensact.session import Session
from tensact.tensor import NO_TENSORS
from tensact.tensors.arguments import at_least
from tensact.tensors.errors import (
    InvalidArgument,
    Overloaded,
    RuntimeStateError,
    SessionEntryError,
)
from tensact.tensors.failure import Failure

BatchFunction: TypeAlias = Callable[[list[Any]], Any]


class Batcher(Closable):
    """Calls `fn(requests)` on its own thread, one batch at a time, and gives each caller its part.

    `fn` sends ops to `session`. It returns a Tensor or an array with one row a request, a list with
    one value a request, or a dict of those. A batch that fails is run again in halves, so `fn` must
    be safe to repeat.

    A batch starts once it has `max_batch_size` requests, or its oldest has waited `max_delay`
    seconds. At most `max_pending` requests may be unanswered.

    >>> with ta.Batcher(s, lambda requests: 2 * s.tensor(requests)) as batcher:
    ...     batcher.submit([1, 2]).result()
    array([2, 4])
    """

    def __init__(
        self,
        session: Session,
        fn: BatchFunction,
        *,
        max_batch_size: int = 32,
        max_delay: float = 0.002,
        max_pending: int = 1024,
    ) -> None:
        if not isinstance(session, Session):
            raise InvalidArgument(f"Batcher: expected a Session, not {type(session).__name__}")
        if not callable(fn):
            raise InvalidArgument(f"Batcher: {type(fn).__name__} is not callable")
        if inspect.iscoroutinefunction(fn):
            raise InvalidArgument("Batcher: fn runs on a thread, so it cannot be `async def`")
        self._max_pending = at_least("Batcher", "max_pending", max_pending, 1)
        rule = BatchRule.checked("Batcher", max_batch_size, max_delay)
        rule = rule._replace(max_batch_size=min(rule.max_batch_size, self._max_pending))
        mailbox = sender_of(session).mailbox
        mailbox.require_accepting()
        self._session = session
        self._send_batch = partial(_send_batch, session, CallerContext(), fn)
        self._address = BatcherAddress(mailbox, rule)
        self._address.drain_when_dropped(self)
        scheduling.uninterrupted(_start, self._address)
        self._require_open()

    def __repr__(self) -> str:
        return f"Batcher({self._session.name!r}, pending={len(self._address.unanswered)})"

    def submit(self, request: Any, /, *, timeout: float | None = None) -> Future[Any]:
        """Queue a copy of `request`, or raise Overloaded. Never blocks.

        The future gives this request's part of the result, and can be awaited. It fails with
        TimeoutError after `timeout` seconds, and can be cancelled until its batch starts.
        """
        address, arrival = self._address, scheduling.monotonic()
        limit = seconds("Batcher.submit", timeout)
        self._refuse_in_function("submit to")
        self._require_room()  # Also before the copy, so that a refusal is cheap.
        future: Future[Any] = Future()
        limit = math.inf if limit is None else limit
        queued = Request(_captured(request), future, arrival, limit, self._send_batch)
        while not address.add(queued, self._max_pending):
            self._require_room()
        # If the batcher has died meanwhile, either its own sweep refuses the request or this does.
        if address.dead is not None:
            address.sweep()
        return future

    def _refuse_own_threads(self, what: str) -> None:
        super()._refuse_own_threads(what)
        self._refuse_in_function("close")

    def _refuse_in_function(self, action: str) -> None:
        if scheduling.current_thread() is self._address.thread and not thread_role.is_actor:
            raise SessionEntryError(f"{self._address.name}: its own function may not {action} it")

    def _require_open(self) -> None:
        if self._address.dead is not None:
            raise self._address.dead.report()
        if self._address.closing:
            raise RuntimeStateError(f"{self._address.name} is closed")

    def _require_room(self) -> None:
        self._require_open()
        if len(self._address.unanswered) >= self._max_pending:
            raise Overloaded(
                f"{self._address.name} is full: max_pending={self._max_pending} requests are "
                "unanswered"
            )

    def _begin_close(self) -> Address:
        self._address.closing = True
        return self._address


def _start(address: BatcherAddress) -> None:
    try:
        address.attach()
        Clock.start(address)
        Runner.start(address)
    except RuntimeError as error:  # The system has no thread to give.
        address.kill(Failure(RuntimeStateError(f"{address.name} could not start: {error}")))
        address.mailbox.remove_child(address)


def _send_batch(
    session: Session, context: CallerContext, fn: BatchFunction, requests: list[Any]
) -> Any:
    """`session` is unused, but passing it makes each waiting request keep the session open."""
    return context.run(fn, requests)


def _captured(request: Any) -> Any:
    if type(request) is np.ndarray and not request.dtype.hasobject:
        array = request.copy()
        array.flags.writeable = False  # A batch that is run again must see the same values.
        return array
    try:
        # Copying a Tensor is an op, for which a full session would block the caller.
        return copy.deepcopy(request, {NO_TENSORS: True})
    except MemoryError:
        raise
    except Exception as error:
        raise InvalidArgument(
            f"Batcher.submit: the {type(request).__name__} cannot be copied: {error}"
        ) from error
