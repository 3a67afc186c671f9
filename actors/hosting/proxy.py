"""The actor that stands for a hosted actor in the app, through every restart of its device."""

import math
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from tensact.actors.core.actor import Actor
from tensact.actors.core.address import WAKE, Address, Message
from tensact.actors.core.replies import thread_role
from tensact.actors.core.scheduling import scheduling
from tensact.actors.hosting import values
from tensact.actors.hosting.calls import Abandoned, Pending, ProxyAddress
from tensact.actors.hosting.members import Members
from tensact.actors.hosting.messages import NO_CALL, Call, Consumed, Hurry, Withdraw, weight_of
from tensact.actors.hosting.routes import Route
from tensact.actors.session.batches import Deadlines
from tensact.tensors.dtypes import HostArray
from tensact.tensors.errors import DeviceLost, RuntimeStateError, as_tensact_error
from tensact.tensors.failure import Failure

# A call that the actor has can no longer be cancelled. So it is handed over only once those before
# it are expected to end this soon, going by how long their methods last took.
_AHEAD_SECONDS = 0.001
_MAX_AHEAD = 64
_LOAN_SECONDS = 50e-6


class Home(Protocol):
    """The device, across its restarts."""

    def open(self, client: "Attachment") -> Route:
        """A route to a new life of the actor. It opens once the device is running."""

    def why_it_stays_down(self) -> Failure | None: ...

    def fail_restart(self, reason: str) -> None: ...

    def on_change(self, address: ProxyAddress) -> None:
        """The object has become ready, or its proxy has ended."""


@dataclass(slots=True)
class Job(Message):
    run: Callable[[], object]


@dataclass(slots=True)
class Taken(Message):
    """A stream's consumer has taken items of this weight."""

    number: int
    weight: int


class StreamDropped(weakref.ref[Any], Message):
    """Posts itself once the app has let go of a stream."""

    number = NO_CALL  # Until it is set, which Ctrl-C may prevent.


@dataclass(slots=True)
class _Dismissed(Message):
    client: "Attachment"
    failure: Failure
    # The calls with lower numbers were made while the object was there.
    first_kept: int


class Attachment:
    """The proxy as one life of the actor sees it. The actor or its line's reader calls these."""

    route: Route

    def __init__(self, address: ProxyAddress) -> None:
        self.address = address
        self.has_been_ready = self.is_hurried = self._is_dismissed = False
        # Why the object could not be built.
        self.fault: tuple[Failure, BaseException | None] | None = None

    def stage(self, nbytes: int) -> HostArray | None:
        return None

    def describe(self, members: Members) -> None:
        self.address.members, self.has_been_ready = members, True
        self.address.post(WAKE)

    def answer(self, number: int, result: values.Packed | None, seconds: float) -> None:
        address = self.address
        if (pending := address.unanswered.get(number)) is None:
            address.forget(number)
            return
        try:
            value = result and values.unpack("the result", result)[0]
        except Exception as error:
            address.fail(number, Failure(as_tensact_error(address.name, error)))
            return
        address.durations[pending.name] = seconds
        # A caller that reads its own answer may be interrupted, and the reader then repeats this.
        if not thread_role.is_actor:
            pending.future.settle(value)
        # Room is given back first, because the caller may call again as soon as it hears.
        if address.forget(number) is not None:
            address.note_answer(pending)
            pending.future.settle(value)

    def stream(self, number: int, item: values.Packed) -> None:
        address = self.address
        if (pending := address.unanswered.get(number)) is None or pending.feed is None:
            return
        try:
            pending.feed.items.append((values.unpack("an item", item)[0], weight_of(item)))
        except Exception as error:
            self.abandon(number, Failure(as_tensact_error(address.name, error)))
        pending.feed.wake()

    def abandon(self, number: int, failure: Failure) -> None:
        """Fail a call here, and stop its stream if it has one."""
        self.address.fail(number, failure)
        self.address.post(Abandoned(number))

    @property
    def is_current(self) -> bool:
        return (ready := self.address.ready) is not None and ready[1] is self

    def fail(self, number: int, failure: Failure, raised: BaseException | None) -> None:
        if number != NO_CALL:
            self.address.fail(number, failure, raised)
        elif self.has_been_ready:
            failure = Failure(failure.error)  # The actor's own may count as seen.
            self.address.unseen.add(failure)
        else:
            self.fault = failure, raised

    def dismiss(self, failure: Failure) -> None:
        address, was_dismissed, self._is_dismissed = self.address, self._is_dismissed, True
        if was_dismissed:
            return
        if was_ready := self.is_current:
            address.ready = None
        address.post(_Dismissed(self, failure, next(address.numbers) if was_ready else 0))

    def declare_ready(self) -> None:
        if not self._is_dismissed: self.address.ready = self.route, self  # noqa: E701  # fmt: skip


class ActorProxy(Actor):
    """Keeps calls in order until the actor is about to run them, and rebuilds it after a loss."""

    address: ProxyAddress

    def __init__(self, address: ProxyAddress, supervisor: Address, home: Home) -> None:
        super().__init__(address, supervisor)
        self._home = home
        self._waiting: deque[int] = deque()
        self._deadlines = Deadlines(address.unanswered)
        self._client: Attachment | None = None
        self._awaited_snapshot: object = None
        self._is_draining = self._has_left = self._has_announced = False

    def run(self) -> None:
        address, get = self.address, self.address.inbox.get
        while address.dead is None:
            self._while_sending(self._act)
            left = self._deadlines.next() - scheduling.monotonic()
            try:
                message = get(True, max(0.0, left) if left < threading.TIMEOUT_MAX else None)
            except queue.Empty:
                continue
            self._while_sending(partial(self.deliver, message))
            del message

    def _while_sending(self, work: Callable[[], None]) -> None:
        """A caller's loan of the route is brief, and not even Ctrl-C can leave it open."""
        address = self.address
        while True:
            if address.lent_for is None: address.is_sending = True; break  # noqa: E701, E702  # fmt: skip
            scheduling.sleep(_LOAN_SECONDS)
        try:
            work()
        finally:
            address.is_sending = False

    def on_receive(self, message: Any) -> None:
        kind, address = type(message), self.address
        if kind is Pending:
            self._waiting.append(message.number)
            if message.timeout < math.inf:
                self._deadlines.add(scheduling.monotonic() + message.timeout, message.number)
        elif kind is Taken and message.number in address.handed_over:
            self._send(Consumed, message.number, message.weight)
        elif kind is Abandoned or kind is StreamDropped:
            self._send(Withdraw, message.number)
            if (pending := address.forget(message.number)) is not None:
                pending.future.cancel()
        elif kind is _Dismissed and message.client is self._client:
            self._on_dismissed(message)
        elif kind is Job:
            message.run()

    def on_drain(self) -> None:
        self.address.stop_accepting()
        self._is_draining = True

    def _send(self, kind: Any, *fields: Any) -> None:
        if (ready := self.address.ready) is not None:
            ready[0].send(kind(ready[1], *fields))

    def _act(self) -> None:
        """Do whatever has become possible."""
        address, client = self.address, self._client
        if address.dead is not None:
            return
        self._expire()
        if self._is_draining and not self._has_left and not address.finite_calls():
            self._leave()
        elif client is None:
            self._reconnect()
        elif client.has_been_ready:
            if not self._has_announced:
                self._announce(client)
            if address.handed_over:
                client.route.finish()
            self._hand_over()
            if (address.is_hurried or self._is_draining) and not client.is_hurried:
                client.is_hurried = True
                self._send(Hurry)

    def _expire(self) -> None:
        address = self.address
        for number in self._deadlines.take_passed(scheduling.monotonic()):
            if (pending := address.unanswered.get(number)) is not None:
                late = TimeoutError(f"{address.name}: no answer within {pending.timeout} s")
                self._send(Withdraw, number)
                address.fail(number, Failure(as_tensact_error(pending.name, late)), late)

    def _reconnect(self) -> None:
        address = self.address
        if address.built.done() and any(each.ready is None for each in address.elders()):
            return
        self._client = client = Attachment(address)
        self._has_announced = False
        address.route = client.route = self._home.open(client)

    def _announce(self, client: Attachment) -> None:
        address, self._has_announced = self.address, True
        address.restarts += address.built.done()
        client.declare_ready()
        address.built.settle(None)
        self._home.on_change(address)

    def _hand_over(self) -> None:
        address, waiting = self.address, self._waiting
        address.has_waiting_calls = bool(waiting)  # Set before the look, so no answer is missed.
        while waiting and (ready := address.ready) is not None:
            if (pending := address.unanswered.get(waiting[0])) is not None:
                if not self._can_go(pending):
                    return
                self._send_call(pending, *ready)
            waiting.popleft()
        address.has_waiting_calls = bool(waiting)

    def _can_go(self, pending: Pending) -> bool:
        assert pending.arguments is not None
        for snapshot in pending.arguments.snapshots():
            if not snapshot.done():
                if self._awaited_snapshot is not snapshot:
                    self._awaited_snapshot = snapshot
                    snapshot.call_when_done(self, lambda _: self.address.inbox.put(WAKE))
                return False
        self._awaited_snapshot = None
        if pending.can_be_withdrawn:
            return True
        ahead = [seconds for seconds in list(self.address.handed_over.values()) if seconds]
        return len(ahead) < _MAX_AHEAD and sum(ahead) < _AHEAD_SECONDS

    def _send_call(self, pending: Pending, route: Route, client: Attachment) -> None:
        address, number, arguments = self.address, pending.number, pending.arguments
        assert arguments is not None
        if pending.future.cancelled() if pending.can_be_withdrawn else not pending.future.begin():
            address.forget(number)
            return
        try:
            arguments = arguments.settled() if arguments.parts else arguments
        except Exception as error:  # A Tensor among them has failed.
            address.fail(number, Failure(as_tensact_error(address.name, error)))
            return
        pending.arguments, address.handed_over[number] = None, address.expected_seconds(pending)
        route.send(
            Call(client, number, pending.name, pending.kind, pending.has_keywords, arguments)
        )

    def _closed(self) -> Failure:
        return Failure(RuntimeStateError(f"{self.address.name} is closed"), seen=True)

    def _leave(self) -> None:
        self._has_left, client = True, self._client
        if client is None or not client.has_been_ready:
            self.address.kill(self._closed())
        else:
            client.route.leave()

    def _on_dismissed(self, message: _Dismissed) -> None:
        address, client, failure = self.address, message.client, message.failure
        self._client = address.route = None
        client.route.close(failure)
        is_lost = isinstance(failure.error, DeviceLost)
        if not address.built.done():
            cause, raised = client.fault or (failure, None)
            address.built.fail(cause, raised)
            address.kill(cause)
        elif self._has_left or not (is_lost or client.fault):
            address.kill(failure)
        else:
            for number in [each for each in list(address.unanswered) if each < message.first_kept]:
                address.fail(number, failure)
            address.handed_over.clear()
            if (final := self._home.why_it_stays_down()) is not None:
                address.kill(final)
            elif client.fault is not None and not is_lost:
                self._home.fail_restart(
                    f"{address.name} was not built again: {client.fault[0].error}"
                )

    def on_exit(self) -> None:
        address = self.address
        assert address.dead is not None
        address.ready = address.route = None
        if self._client is not None:
            self._while_sending(partial(self._client.route.close, address.dead))
        self._home.on_change(address)
        del self._home, self._client  # They hold the device, and so the runtime.
