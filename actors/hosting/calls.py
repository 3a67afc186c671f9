"""The app's account of a hosted actor's calls, which callers and the proxy share."""

import itertools
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any

from tensact.actors.core.address import WAKE, Address, Message
from tensact.actors.core.futures import Future
from tensact.actors.core.naps import DIRECT_FROM_SECONDS
from tensact.actors.core.replies import thread_role
from tensact.actors.core.unseen_errors import log_unless_seen
from tensact.actors.hosting import waits
from tensact.actors.hosting.members import BATCHED, STREAM, UNKNOWN, Members
from tensact.actors.hosting.messages import Call
from tensact.actors.hosting.routes import Route
from tensact.actors.hosting.values import Packed, Stage
from tensact.actors.observing.latency import WINDOW
from tensact.tensors.errors import Overloaded, RuntimeStateError
from tensact.tensors.failure import Failure


class CallFuture(Future[Any]):
    """It refuses a wait that could never end."""

    # Set if its caller wrote the call itself, and so may read the answer too.
    route: Route | None = None

    def __init__(self, address: "ProxyAddress", number: int) -> None:
        super().__init__()
        self._address, self._number = address, number

    @property
    def actor_name(self) -> str:
        return self._address.name

    @property
    def has_sleeper(self) -> bool:
        return bool(self._sleepers)

    def cancel(self) -> bool:
        waits.end_wait(self)  # That is how a wait through `asyncio.wrap_future` gives up.
        if is_cancelled := super().cancel():
            self._address.abandon(self._number)
        return is_cancelled

    def done(self) -> bool:
        if (route := self.route) is not None:
            self.route = None
            route.expect_answer()
        return super().done()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        is_patient = timeout is None or (
            type(timeout) in (int, float) and timeout >= DIRECT_FROM_SECONDS
        )
        if (route := self.route) is not None and is_patient and not thread_role.is_actor:
            self.route = None
            route.read_answer(self._number)
        return super().exception(timeout)

    def wait(self, timeout: float | None) -> bool:
        address = self._address
        return self.done() or waits.wait_for_actor(address.name, address.needed, self, timeout)

    def call_when_done(self, key: object, callback: Callable[[Any], object]) -> None:
        if _is_a_wait(callback):
            waits.begin_wait(self._address.name, self._address.needed, self)
        super().call_when_done(key, callback)

    def forget_callback(self, key: object) -> bool:
        waits.end_wait(self)
        return super().forget_callback(key)

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        if getattr(fn, "__module__", None) == "asyncio.futures":  # `asyncio.wrap_future`
            waits.begin_wait(self._address.name, self._address.needed, self)
        super().add_done_callback(fn)


def _is_a_wait(callback: object) -> bool:
    """Whether it wakes someone who waits. A callback of the user's own holds nobody up."""
    return not isinstance(callback, partial)


class Feed:
    """The items of a stream that its consumer has yet to take."""

    def __init__(self) -> None:
        # Each item with its weight.
        self.items: deque[tuple[Any, int]] = deque()
        # Settled when there is another item. The consumer puts a new one here before it looks.
        self.signal: Future[Any] = Future()
        # Tells the proxy once the app has dropped the stream.
        self.watch: Any = None

    def wake(self, _: object = None) -> None:
        self.signal.settle(None)


@dataclass(slots=True, eq=False)
class Pending(Message):
    """A call that has not been answered. The future of a stream gives None at its end."""

    number: int
    name: str
    kind: int
    has_keywords: bool
    arguments: Packed | None
    future: CallFuture
    timeout: float = math.inf
    feed: Feed | None = None
    made_at: float = 0.0

    @property
    def can_be_withdrawn(self) -> bool:
        """Whether it can still be cancelled once the actor has it."""
        return self.kind in (BATCHED, STREAM)


@dataclass(slots=True)
class Abandoned(Message):
    number: int


class ProxyAddress(Address):
    """Calls are admitted, and the route is lent, on single lines with no call: see `Mailbox`."""

    feeds_parent = True

    def __init__(self, name: str, max_calls: int, max_bytes: int, stage: Stage) -> None:
        super().__init__(name)
        self.stage = stage
        self._max_calls, self._max_bytes = max_calls, max_bytes
        self.numbers = itertools.count(1)
        self.members: Members = {}
        # Settled once the object has first been built.
        self.built: Future[None] = Future()
        self.unanswered: dict[int, Pending] = {}
        # The bytes of each unanswered call's arguments, where there are enough to count.
        self._sizes: dict[int, int] = {}
        # Their sum is at most the difference of these, so it seldom has to be worked out.
        self._admitted_bytes = self._known_freed = 0
        self._arrivals = 0
        # The calls that the actor has, each with the seconds that it is expected to take.
        self.handed_over: dict[int, float] = {}
        self.durations: dict[str, float] = {}
        self.has_waiting_calls = self.is_hurried = self.is_closing = False
        # The route and its client while the object is ready, and the route also while it is built.
        self.ready: tuple[Route, Any] | None = None
        self.route: Route | None = None
        # The call for which a caller has borrowed the route, and whether the proxy is using it.
        self.lent_for: Pending | None = None
        self.is_sending = False
        # The proxies whose objects are built again before this one's.
        self.elders: Callable[[], list[ProxyAddress]] = list
        self.completed_calls = self.failed_calls = self.restarts = 0
        self._samples: dict[str, deque[tuple[float, int]]] = {}

    @property
    def is_ready(self) -> bool:
        return self.ready is not None and self.dead is None and not self.is_closing

    @property
    def pending_calls(self) -> int:
        return len(self.unanswered)

    def latencies(self) -> dict[str, list[tuple[float, int]]]:
        return {name: list(samples.copy()) for name, samples in self._samples.copy().items()}

    def needed(self) -> Iterator[threading.Thread | None]:
        """The threads that have to go on before a call can be answered."""
        for each in [self] if self.route is not None else self.elders():
            if (route := each.route) is not None and (each is self or each.ready is None):
                yield route.address.thread

    def require_room(self, nbytes: int = 0) -> None:
        if self.dead is not None:
            raise self.dead.report()
        if self.is_closing:
            raise RuntimeStateError(f"{self.name} is closed")
        if len(self.unanswered) >= self._max_calls:
            raise Overloaded(
                f"{self.name} is full: max_pending={self._max_calls} calls are unanswered"
            )
        admitted = self._admitted_bytes
        if not nbytes or admitted - self._known_freed + nbytes <= self._max_bytes:
            return
        held = sum(self._sizes.values())
        self._known_freed = admitted - held
        if held and held + nbytes > self._max_bytes:
            raise Overloaded(
                f"{self.name} is full: its unanswered calls hold {held} of max_pending_bytes="
                f"{self._max_bytes}, and this one needs {nbytes}"
            )

    def admit(self, pending: Pending) -> None:
        assert pending.arguments is not None
        pending.made_at, number, nbytes = perf_counter(), pending.number, pending.arguments.nbytes
        is_simple = not pending.arguments.parts and pending.timeout == math.inf
        if self.unanswered or not is_simple or pending.feed or not self._send_directly(pending):
            put = self.inbox.put
            while True:
                arrivals = self._arrivals
                self.require_room(nbytes)
                if self._arrivals == arrivals and not self.is_closing: self._arrivals += 1; self.unanswered[number] = pending; self._sizes[number] = nbytes; self._admitted_bytes += nbytes; put(pending); break  # noqa: E501, E701, E702  # fmt: skip
        # If it has died meanwhile, either its own sweep fails the call or this does.
        if self.dead is not None:
            self.sweep()

    def _send_directly(self, pending: Pending) -> bool:
        """While no call is unanswered, the caller borrows the route, to save waking the proxy."""
        try:
            try:
                if not (self.unanswered or self.lent_for or self.is_sending): self.lent_for = pending  # noqa: E501, E701  # fmt: skip
                return self.lent_for is pending and self._commit(pending)
            finally:
                if self.lent_for is pending:
                    self.lent_for = None
        except BaseException:
            if self.lent_for is pending:  # Under a debugger, Ctrl-C can strike even there.
                self.lent_for = None
            self.inbox.put(WAKE)  # The proxy finishes a call that was committed.
            raise

    def _commit(self, pending: Pending) -> bool:
        number, future, arguments = pending.number, pending.future, pending.arguments
        if (ready := self.ready) is None or arguments is None:
            return False
        route, client = ready
        call = Call(client, number, pending.name, pending.kind, pending.has_keywords, arguments)
        if (prepared := route.prepare(call)) is None:
            return False
        commit, packet = prepared
        if not pending.can_be_withdrawn:
            future.begin()
        seconds, future.route = self.expected_seconds(pending), route
        if not self.is_closing: self._arrivals += 1; self.unanswered[number] = pending; self.handed_over[number] = seconds; commit(packet)  # noqa: E501, E701, E702  # fmt: skip
        else:
            return False
        if not route.push():
            self.inbox.put(WAKE)
        return True

    def expected_seconds(self, pending: Pending) -> float:
        return 0.0 if pending.can_be_withdrawn else self.durations.get(pending.name, math.inf)

    def forget(self, number: int) -> Pending | None:
        """Give back a call's room. Only one thread gets the call."""
        pending = self.unanswered.pop(number, None)
        self._sizes.pop(number, None)
        self.handed_over.pop(number, None)
        if self.has_waiting_calls or self.is_closing:
            self.inbox.put(WAKE)
        return pending

    def abandon(self, number: int) -> None:
        self.inbox.put(Abandoned(number))
        if self.unanswered.pop(number, None) is not None:
            self._sizes.pop(number, None)

    def note_answer(self, pending: Pending) -> None:
        if (samples := self._samples.get(pending.name)) is None:
            samples = self._samples.setdefault(pending.name, deque(maxlen=WINDOW))
        samples.append((perf_counter() - pending.made_at, 1))
        self.completed_calls += 1

    def fail(self, number: int, failure: Failure, raised: BaseException | None = None) -> None:
        if (pending := self.forget(number)) is not None:
            is_lookup = pending.kind == UNKNOWN  # It fails, unread, before each call of a method.
            self.failed_calls += not is_lookup
            failure.withdraw()
            if pending.future.cancelled():
                return
            is_stopped_stream = pending.feed is not None and failure is self.dead
            if not (is_stopped_stream or is_lookup or isinstance(raised, TimeoutError)):
                log_unless_seen(failure)
            pending.future.fail(failure, raised)

    def is_busy(self) -> bool:
        return self.dead is None and bool(self.unanswered)

    def describe_work(self) -> str:
        return f"unanswered calls: {len(self.unanswered)}"

    def work_so_far(self) -> list[Future[Any]]:
        self.is_hurried = True  # This is called only on closing.
        self.inbox.put(WAKE)
        return self.finite_calls()

    def finite_calls(self) -> list[Future[Any]]:
        """A stream may never end, so closing stops it."""
        return [x.future for x in list(self.unanswered.values()) if x.feed is None]

    def stop_accepting(self) -> None:
        self.is_closing = True

    def sweep(self) -> None:
        assert self.dead is not None
        for number in list(self.unanswered):
            self.fail(number, self.dead)
        self.built.fail(self.dead)
        super().sweep()
