"""The actor that holds a user's object, and runs its methods one at a time."""

import contextvars
import math
import queue
import threading
from collections.abc import Awaitable, Callable
from types import CoroutineType
from typing import Any

from tensact.actors.core.actor import Actor
from tensact.actors.core.address import Address
from tensact.actors.core.futures import Future
from tensact.actors.core.log_relay import log_error
from tensact.actors.core.replies import safe_to_raise, thread_role
from tensact.actors.core.scheduling import scheduling
from tensact.actors.hosting import values
from tensact.actors.hosting.members import (
    ATTRIBUTE,
    BATCHED,
    METHOD,
    SETTER,
    STREAM,
    UNKNOWN,
    closer_of,
    member,
    members_of,
    outline_of,
    rule_of,
)
from tensact.actors.hosting.messages import (
    NO_CALL,
    Attach,
    Call,
    Client,
    Consumed,
    Detach,
    Hurry,
    Withdraw,
    weight_of,
)
from tensact.actors.hosting.turns import Flow, Turns
from tensact.actors.hosting.waits import hosted_threads
from tensact.actors.session.batches import BatchRule, BatchRunner, split_result
from tensact.tensors.errors import InvalidArgument, RuntimeStateError, as_tensact_error
from tensact.tensors.failure import Failure
from tensact.tensors.tracebacks import release_frames

# So many messages at most are taken between two turns, so that a flood cannot stop the work.
_MAX_MESSAGES = 1024
_UNBUILT: Any = object()
_END = object()


class HostedAddress(Address):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.clients: dict[Client, None] = {}
        # For statistics.
        self.is_built = False
        self.queued_calls: Callable[[], int] = lambda: 0
        self.completed_calls = 0

    def mark_dead(self, failure: Failure) -> None:
        """Clients hear before any caller does, so that a call which follows a loss is kept."""
        super().mark_dead(failure)
        assert self.dead is not None
        for client in list(self.clients):
            client.dismiss(self.dead)
        self.clients.clear()


class HostedActor(Actor, BatchRunner[Call]):
    """The user's code runs as a caller, which may wait for sessions, since none waits for it."""

    address: HostedAddress

    def __init__(self, address: HostedAddress, device: Address) -> None:
        super().__init__(address, device)
        self._turns = Turns()
        address.queued_calls = self._turns.calls.__len__
        self._object: Any = _UNBUILT
        self._session: Any = None
        self._outline: object = None
        # The members of unknown kind that have turned out to be methods.
        self._found_methods: set[str] = set()
        self._event_loop: Any = None
        self._is_draining = False
        # What the user's code has just given, until it is sent.
        self._result: values.Packed | None = None

    def run(self) -> None:
        waits = hosted_threads[scheduling.current_thread()] = {}
        turns = self._turns
        try:
            while self.address.dead is None:
                if not self._is_draining:
                    self._take_messages()
                elif not turns.calls:
                    self._finish()
                if turns.calls and (self._is_draining or self._are_calls_due()):
                    self._run_calls()
                    waits.clear()  # A task that a method leaves behind holds up no other call.
                if turns.flowing and not self._is_draining:
                    self._advance(turns.flowing.popleft())
                    waits.clear()
        finally:
            del hosted_threads[scheduling.current_thread()]

    def _are_calls_due(self) -> bool:
        due = self._turns.calls_due()
        return not due or due <= scheduling.monotonic()

    def _take_messages(self) -> None:
        """Wait until there is work, and then take what else has come."""
        turns, get = self._turns, self.address.inbox.get
        due = 0.0 if turns.flowing else turns.calls_due()
        try:
            if due:
                left = None if due == math.inf else max(0.0, due - scheduling.monotonic())
                self.deliver(get(True, left if (left or 0) < threading.TIMEOUT_MAX else None))
                if not turns.rules and not turns.flowing:
                    return  # Nothing that has come since could change what is next.
            for _ in range(_MAX_MESSAGES):
                if self.address.dead is None and not self._is_draining:
                    self.deliver(get(True, 0))
        except queue.Empty:
            pass

    def on_receive(self, message: Any) -> None:
        kind, turns = type(message), self._turns
        if kind is Call:
            if message.client not in self.address.clients:
                return
            if message.kind == BATCHED:
                message.arrival = scheduling.monotonic()
                turns.rules.setdefault(message.name, BatchRule(1, 0.0))
            turns.calls[message.client, message.number] = message
        elif kind is Consumed:
            turns.give_room((message.client, message.number), message.weight)
        elif kind is Withdraw:
            self._withdraw((message.client, message.number))
        elif kind is Hurry:
            turns.hurried.add(message.client)
        elif kind is Attach:
            self._attach(message)
            hosted_threads[scheduling.current_thread()].clear()
        elif kind is Detach:
            for key in turns.keys_of(message.client):
                self._withdraw(key)
            self._dismiss(message.client, self._closed())

    def on_drain(self) -> None:
        self._is_draining = True

    def _closed(self) -> Failure:
        return Failure(RuntimeStateError(f"{self.address.name} is closed"))

    def _dismiss(self, client: Client, failure: Failure) -> None:
        self.address.clients.pop(client, None)
        self._turns.hurried.discard(client)
        client.dismiss(failure)

    def _attach(self, message: Attach) -> None:
        client = message.client
        self.address.clients[client] = None
        if self.address.dead is not None:  # Checked after that store, which a killer may miss.
            client.dismiss(self.address.dead)
            return
        what = f"{self.address.name}: its factory"
        if self._object is _UNBUILT and not self._guarded(
            client, NO_CALL, what, self._build, message
        ):
            self._close_session()
            self._dismiss(client, Failure(RuntimeStateError(f"{self.address.name} was not built")))
        else:
            client.describe(self._members)

    def _build(self, message: Attach) -> None:
        self._session, self.batch_mailbox, factory = message.open()
        built = self._awaited(factory(self._session))
        self._session.sync()  # It is not ready until its weights are, and their errors are its own.
        self._describe(built)
        self._object, self.address.is_built = built, True

    def _describe(self, built: Any) -> None:
        self._members, self._outline = members_of(built), outline_of(built)
        for name in self._found_methods:
            if self._members.get(name, UNKNOWN) == UNKNOWN:
                self._members[name] = METHOD
        for name, kind in self._members.items():
            if kind == BATCHED and (rule := rule_of(built, name)) is not None:
                self._turns.rules[name] = rule

    def _describe_again(self) -> None:
        self._describe(self._object)
        for each in list(self.address.clients):
            each.describe(self._members)

    def _note_changes(self) -> None:
        """Clients hear of new attributes before they hear that the call has ended."""
        if outline_of(self._object) != self._outline:
            self._describe_again()

    def _guarded(
        self,
        client: Client | None,
        number: int,
        what: str,
        work: Callable[[Any], None],
        argument: Any,
    ) -> bool:
        """Run the user's code. Whatever it raises fails that call alone."""
        thread_role.is_actor = False
        try:
            work(argument)
        except BaseException as error:
            thread_role.is_actor = True
            release_frames(error)
            failure = Failure(as_tensact_error(what, error))
            if client is not None and client in self.address.clients:
                client.fail(number, failure, safe_to_raise(error))
            elif self.address.dead is None:
                log_error(f"{what} failed", error)
            return False
        thread_role.is_actor = True
        return True

    def _awaited(self, result: Any) -> Any:
        """An `async def` runs to its end, on an event loop of this actor's own."""
        return self._on_event_loop(result) if type(result) is CoroutineType else result

    def _on_event_loop(self, result: Awaitable[Any]) -> Any:
        if self._event_loop is None:
            import asyncio

            self._event_loop = asyncio.Runner()

        async def outcome() -> Any:
            return await result

        return self._event_loop.run(outcome(), context=contextvars.copy_context())

    def _run_calls(self) -> None:
        batch = self._turns.take_calls()
        call = batch[0]
        what = f"{self.address.name}.{call.name}"
        if self.address.dead is not None:
            return
        self.address.completed_calls += len(batch)
        if call.kind == BATCHED:
            self.run_isolating(what, batch)
            return
        start = scheduling.monotonic()
        if self._guarded(call.client, call.number, what, self._call, call):
            result, self._result = self._result, None
            if result is not None:
                call.client.answer(call.number, result, scheduling.monotonic() - start)
            else:
                self._advance(self._turns.flows[call.client, call.number])

    def _arguments(self, call: Call) -> Any:
        return values.unpack("an argument", call.arguments, self._session.tensor)

    def _call(self, call: Call) -> None:
        hosted, arguments = self._object, self._arguments(call)
        try:
            if call.kind == ATTRIBUTE:
                result = getattr(hosted, call.name)
            elif call.kind == UNKNOWN:
                result = self._look_up(call.name)
            elif call.kind == SETTER:
                result = setattr(hosted, call.name, arguments[0])  # type: ignore[func-returns-value]
            elif call.has_keywords:
                result = member(hosted, call.name)(*arguments[:-1], **arguments[-1])
            else:
                result = member(hosted, call.name)(*arguments)
            result = self._awaited(result)
        finally:
            self._note_changes()
        if call.kind == STREAM:
            generator = result if hasattr(result, "__anext__") else iter(result)
            flow = Flow(call.client, call.number, call.name, generator)
            self._turns.flows[call.client, call.number] = flow
        else:
            self._result = self._packed(call.name, call.client, result)

    def _look_up(self, name: str) -> Any:
        if not callable(value := getattr(self._object, name)):
            return value
        if self._members.get(name, UNKNOWN) == UNKNOWN:
            self._found_methods.add(name)
            self._describe_again()
        raise InvalidArgument(f"{name} is a method, so call it")

    def _packed(self, name: str, client: Client, result: Any) -> values.Packed:
        packed = values.pack(f"the result of {name}", (result,), client.stage)
        return _with_snapshots(packed) if packed.parts else packed

    def _advance(self, flow: Flow) -> None:
        client, number, what = flow.client, flow.number, f"{self.address.name}.{flow.name}"
        is_well = self._guarded(client, number, what, self._next, flow)
        item, self._result = self._result, None
        if item is None:
            self._withdraw((client, number))
            if is_well:
                client.answer(number, None, 0.0)
            return
        flow.room -= weight_of(item)
        if flow.room > 0:
            self._turns.flowing.append(flow)
        client.stream(number, item)

    def _next(self, flow: Flow) -> None:
        try:
            if hasattr(flow.generator, "__anext__"):
                item = self._on_event_loop(anext(flow.generator, _END))
            else:
                item = next(flow.generator, _END)
        finally:
            self._note_changes()
        if item is not _END:
            self._result = self._packed(flow.name, flow.client, item)

    def _withdraw(self, key: tuple[Client, int]) -> None:
        if (flow := self._turns.withdraw(key)) is not None:
            what = f"{self.address.name}.{flow.name}, as it was stopped"
            self._guarded(flow.client, NO_CALL, what, self._close_object, flow.generator)

    def _close_object(self, closable: Any) -> None:
        if (close := closer_of(closable)) is not None and isinstance(closing := close(), Awaitable):
            self._on_event_loop(closing)

    def still_wanted(self, batch: list[Call]) -> list[Call]:
        return [call for call in batch if call.client in self.address.clients]

    def compute(self, batch: list[Call]) -> list[Any]:
        name, thread_role.is_actor = batch[0].name, False
        try:
            # Unpacked anew for each attempt, so that one cannot change the next one's requests.
            requests = [self._arguments(call)[0] for call in batch]
            try:
                result = self._awaited(member(self._object, name)(requests))
            finally:
                self._note_changes()
            parts = split_result(f"{self.address.name}.{name}", result, len(batch), Future.result)
            packed = [
                values.pack(f"the result of {name}", (part,), call.client.stage)
                for call, part in zip(batch, parts, strict=True)
            ]
            return list(map(_with_snapshots, packed))
        finally:
            thread_role.is_actor = True

    def settle(self, request: Call, part: Any) -> None:
        request.client.answer(request.number, part, 0.0)

    def reject(self, request: Call, failure: Failure, raised: Exception | None) -> None:
        request.client.fail(request.number, failure, raised)

    def wait_for_session(self) -> None:
        if self.batch_mailbox.is_busy():
            self.batch_mailbox.work_so_far()[0].wait(None)

    def is_killed(self) -> bool:
        return self.address.dead is not None

    def _finish(self) -> None:
        for key in self._turns.keys_of(None):
            self._withdraw(key)
        client = next(iter(self.address.clients), None)
        what = f"{self.address.name}.close"
        for closable in (self._object, self._session):
            self._guarded(client, NO_CALL, what, self._close_object, closable)
        self._object, self._session = _UNBUILT, None
        self.address.kill(self._closed())

    def _close_session(self) -> None:
        if self._session is not None:
            self.batch_mailbox.kill(Failure(RuntimeStateError(f"{self.address.name} is closed")))
            self._session = None

    def on_exit(self) -> None:
        self._close_session()
        self._object, self._turns = _UNBUILT, Turns()
        self.address.queued_calls = lambda: 0
        if self._event_loop is not None:
            self._event_loop.close()


def _with_snapshots(packed: values.Packed) -> values.Packed:
    for snapshot in packed.snapshots():
        snapshot.wait(None)
    return packed.settled()
