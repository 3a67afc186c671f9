"""Turns one session's records back into the messages that its actor takes."""

import contextvars
import itertools
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from tensact.actors.core.address import Message
from tensact.actors.core.caller_context import CallerContext
from tensact.actors.remote import kernels, pickling, programs, wire
from tensact.actors.remote.answers import (
    Answer,
    ArrayAnswer,
    HeldAnswer,
    Outbox,
    ProducedAnswer,
    ResultAnswer,
)
from tensact.actors.remote.link import Parcel, opened
from tensact.actors.session.mailbox import Mailbox
from tensact.actors.session.messages import (
    Call,
    Compute,
    ComputeSeveral,
    Convert,
    Fetch,
    Freeze,
    Inspect,
    Produce,
    Receive,
    Revive,
    RunProgram,
    Send,
    Skipped,
    Spoil,
    Submit,
    Sync,
)
from tensact.actors.session.transfer import Transfer, TransferMessage
from tensact.tensors import frames, ops
from tensact.tensors.dtypes import BOOL, DType, HostArray
from tensact.tensors.errors import TensactError, as_tensact_error
from tensact.tensors.failure import Failure, cancellation, stand_in_failure
from tensact.tensors.layout import row_major
from tensact.tensors.memory import MemoryKind
from tensact.tensors.plan import Plan
from tensact.tensors.program import Program
from tensact.tensors.spec import MAX_BYTES, Role, Spec, spec_of
from tensact.tensors.storage import Ref, Storage, View, new_storage, new_view

# Records are read on the session's thread, whose own context must not pass for a caller's.
_NO_CALLER = contextvars.Context().run(CallerContext)

Keep: TypeAlias = Callable[[HostArray], HostArray]

# A recording's stand-in has no number, and fails whatever uses it. No write covers it.
_STAND_IN = new_storage(spec_of((MAX_BYTES,), BOOL))
_STAND_IN.failure = stand_in_failure()


class HostedSession:
    """Holds each storage from the record that makes it to the one that frees it."""

    def __init__(
        self, mailbox: Mailbox, outbox: Outbox, peers: Mapping[int, "HostedSession"], keep: Keep
    ) -> None:
        self.mailbox = mailbox
        mailbox.yields_at = -1
        self._outbox = outbox
        self._peers = peers
        self._keep = keep
        self._storages: dict[Any, Storage] = {None: _STAND_IN}
        self._programs: dict[int, Program] = {}
        self._own_numbers = itertools.count(-1, -1)
        # Each plan, with the places of its tensor operands and of its host operands.
        self._plans: dict[int, tuple[Plan, list[int], list[int]]] = {}
        self._kernels: dict[int, kernels.PickledKernel] = {}
        # Transfers from other sessions of this worker, whose Receive has not come yet.
        self._incoming: dict[int, Transfer] = {}
        # A storage with views must stay strided. These stand for the views that the app holds.
        self._pins: dict[int, View] = {}
        self._interrupted: set[int] = set()
        self._attachments: Sequence[HostArray] = ()
        self._next_memory: MemoryKind | None = None

    def receive(self, records: Sequence[Any], attachments: Sequence[HostArray]) -> None:
        self._attachments = attachments
        for record in records:
            if type(record) is int:
                if self._storages.pop(record, None) is None:
                    del self._programs[record]
                if self._pins:
                    self._pins.pop(record, None)
            elif record[0] == wire.COMPUTE:
                self._compute(record)
            else:
                _HANDLERS[record[0]](self, *record[1:])
        self._attachments = ()

    def _queue(self, work: Message, cost: int) -> None:
        try:
            self.mailbox.send(work, cost)
        except TensactError:
            self.mailbox.post(work)  # The session is dead, so this refuses it.

    def _ref(self, described: Any) -> Ref:
        if type(described) is not tuple:
            return self._storages[described]
        return new_view(self._storages[described[0]], described[1])

    def _plan(self, number: int, described: Sequence[Any]) -> None:
        plan = wire.rebuild_plan(*described)
        tensors, hosts = (
            [index for index, spec in enumerate(plan.operands) if spec.role is role]
            for role in (Role.TENSOR, Role.HOST)
        )
        self._plans[number] = plan, tensors, hosts

    def _compute(self, record: Sequence[Any]) -> None:
        """The hot path. It takes its record whole, because unpacking into a call is slow."""
        _, plan_number, number, *operands = record
        plan, tensors, hosts = self._plans[plan_number]
        storages = self._storages
        for index in tensors:
            ref = operands[index]
            if type(ref) is int:
                operands[index] = storages[ref]
            else:  # `x[1:] += y` has one view twice.
                operands[index] = (
                    operands[0] if index and ref == record[3] and not tensors[0] else self._ref(ref)
                )
        for index in hosts:
            data = self._attachments[operands[index]]
            data = self._keep(data) if plan.op is ops.UPLOAD else data
            operands[index] = wire.as_array(data, plan.operands[index])
        if type(number) is tuple:  # One number for each of several results.
            targets = list(map(self._new, number, plan.results))
            self._queue(ComputeSeveral(plan, operands, targets), plan.cost)
            return
        if plan.destination is None:
            storages[number] = target = new_storage(plan.result)
            target.number = number
            if self._next_memory is not None:
                target.memory, self._next_memory = self._next_memory, None
        self._queue(Compute(plan, operands, storages[number]), plan.cost)

    def _new(self, number: int, spec: Spec) -> Storage:
        storage = self._storages[number] = new_storage(spec)
        storage.number = number
        return storage

    def _make(self, made: Sequence[Any]) -> list[int]:
        """Create the storages that `Encoder._describe_new` lists, and give their numbers."""
        for number, shape, dtype in made:
            self._new(number, spec_of(shape, dtype))
        return [number for number, _, _ in made]

    def _skipped(
        self, made: Sequence[Any], written: Sequence[int], described: Any, transfer: int | None
    ) -> None:
        self._make(made)
        failure = pickling.rebuild_failure(described, self._attachments)
        self._queue(Skipped([self._storages[number] for number in written], failure, transfer), 0)

    def _memory(self, kind: MemoryKind) -> None:
        """Set the kind of memory for the result of the next op."""
        self._next_memory = kind

    def _revive(self, number: int) -> None:
        self.mailbox.post(Revive(self._storages[number]))

    def _fetch(
        self,
        request: int,
        described: Any,
        dtype: DType | None,
        staged: int | None,
        transfer: int | None,
    ) -> None:
        source, into = self._ref(described), None
        spec = source.spec if dtype is None else spec_of(source.spec.shape, dtype)
        if staged is not None:
            into = wire.as_array(self._attachments[staged], spec)
        answer = ArrayAnswer(self._outbox, request, spec.dtype, into)
        self.mailbox.post(Fetch(answer, source, into, transfer))

    def _sync(self, request: int) -> None:
        self.mailbox.post(Sync(Answer(self._outbox, request)))

    def _submit(
        self,
        request: int,
        name: str,
        place: int,
        path: Sequence[str],
        described: Sequence[Any],
        writable: Sequence[bool],
    ) -> None:
        call = self._function(name, f"submit({name}): the function", place, path)
        answer = ResultAnswer(self._outbox, request, name)
        refs = [self._ref(ref) for ref in described]
        self._queue(Submit(answer, call, refs, writable, _NO_CALLER), 0)

    def _produce(
        self, request: int, name: str, place: int, path: Sequence[str], described: Sequence[Any]
    ) -> None:
        call = self._function(name, f"{name}: an argument", place, path)
        refs = [self._ref(ref) for ref in described]
        answer = ProducedAnswer(self._outbox, request, name, self._number)
        self._queue(Produce(answer, call, refs, [False] * len(refs), _NO_CALLER), 0)

    def _number(self, storage: Storage) -> int:
        """Hold a storage that the session has made. The app's own numbers are all positive."""
        storage.number = next(self._own_numbers)
        self._storages[storage.number] = storage
        return storage.number

    def _function(self, name: str, what: str, place: int, path: Sequence[str]) -> Any:
        pickling.extend_search_path(path)
        pickled = [self._attachments[place]]  # In a list, so that `call` can let go of it.

        def call(*arguments: Any) -> Any:
            # Loading can import modules or fail, so it happens here and not on the link's thread.
            return pickling.loads(what, pickled.pop())(*arguments)

        call.__name__ = name
        return call

    def _kernel(self, number: int, name: str, place: int, path: Sequence[str]) -> None:
        pickling.extend_search_path(path)
        self._kernels[number] = kernels.PickledKernel(name, opened(self._attachments[place]))

    def _call(
        self, kernel: int, made: Sequence[Any], given: Sequence[Any], described: Any, origin: str
    ) -> None:
        refs = [self._ref(ref) for ref in (*self._make(made), *given)]
        call = kernels.rebuild_call(self._kernels[kernel], refs, *described)
        self._queue(Call(call, origin), call.cost)

    def _program(self, number: int, described: Any, path: Sequence[str]) -> None:
        pickling.extend_search_path(path)
        self._programs[number] = programs.rebuild(
            described, lambda x: kernels.PickledKernel(x[0], opened(self._attachments[x[1]]))
        )

    def _run(
        self,
        name: str,
        number: int,
        described: Sequence[Any],
        numbers: Sequence[Any],
        made: Sequence[int],
        origin: str,
    ) -> None:
        """An input that is described by one number in a tuple is the attachment at that place."""
        program = self._programs[number]
        inputs = [
            wire.as_array(self._attachments[x[0]], spec)
            if type(x) is tuple and len(x) == 1
            else self._ref(x)
            for x, spec in zip(described, program.specs, strict=False)
        ]
        targets = list(map(self._new, made, (program.specs[x] for x in program.kept)))
        for target in targets if self._interrupted else ():
            if target.number in self._interrupted:
                target.cancelled = True
        cost = program.cost
        self._queue(RunProgram(name, program, inputs, numbers, targets, cost, origin), cost)

    def interrupt(self, numbers: Sequence[int]) -> None:
        """Stop the loop that makes these, from the link's thread. It may not have been read yet."""
        self._interrupted.update(numbers)
        for number in numbers:
            if (target := self._storages.get(number)) is not None:
                target.cancelled = True

    def _cancel(self, name: str, numbers: Sequence[int]) -> None:
        """Follows `interrupt`. If the loop had just ended, its results fail for later work."""
        self._interrupted.difference_update(numbers)
        targets = [self._storages[number] for number in numbers]
        self.mailbox.post(Spoil(targets, cancellation(f"recording {name!r}")))

    def _send(self, key: int, described: Any, peer: int, header: bytes, shares: bool) -> None:
        target = self._peers.get(peer)
        if target is not None:
            transfer = Transfer(_spec_in(header), target.mailbox, shares)
            target._incoming[key], transfer.number = transfer, key
            self._queue(Send(self._ref(described), transfer), transfer.cost)

    def _receive(self, number: int, header: bytes, key: int, place: int | None) -> None:
        """The payload is the attachment at `place`, or else comes from a session in this worker."""
        spec = _spec_in(header)
        if place is None:
            transfer = self._incoming.pop(key)
        else:
            transfer, data = Transfer(spec, self.mailbox, shares=False), self._attachments[place]
            transfer.number = key
            if isinstance(data, Parcel):
                # It may be slow or lost, which must park or fail this session alone.
                threading.Thread(target=_open, args=(data, header, transfer), daemon=True).start()
            else:
                payload = wire.as_array(self._keep(data), spec)
                transfer.arrived.append(TransferMessage(header, payload))
        self._queue(Receive(transfer, self._new(number, spec)), transfer.cost)

    def _discard(self, key: int) -> None:
        del self._incoming[key]

    def _freeze(self, number: int) -> None:
        self._storages[number].frozen = True
        self.mailbox.post(Freeze(self._storages[number]))

    def _pinned(self, number: int, has_views: bool) -> Storage:
        storage = self._storages[number]
        self._pins.pop(number, None)
        if has_views:
            self._pins[number] = new_view(storage, row_major(storage.spec.shape))
        return storage

    def _convert(self, number: int, has_views: bool, strided: bool) -> None:
        self.mailbox.post(Convert(self._pinned(number, has_views), strided))

    def _inspect(self, request: int, number: int, has_views: bool) -> None:
        answer = HeldAnswer(self._outbox, request)
        self.mailbox.post(Inspect(answer, self._pinned(number, has_views)))


def _open(parcel: Parcel, header: bytes, transfer: Transfer) -> None:
    try:
        transfer.deliver(TransferMessage(header, wire.as_array(parcel.open(), transfer.spec)))
    except Exception as error:
        transfer.deliver(Failure(as_tensact_error("to", error)))


def _spec_in(header: bytes) -> Spec:
    """Of any size: a tensor that is too large must fail its own op, and not the link."""
    return frames.unpack_header(header, max_payload_bytes=sys.maxsize)


_HANDLERS: dict[int, Callable[..., None]] = {
    wire.PLAN: HostedSession._plan,
    wire.SKIPPED: HostedSession._skipped,
    wire.MEMORY: HostedSession._memory,
    wire.REVIVE: HostedSession._revive,
    wire.FETCH: HostedSession._fetch,
    wire.SYNC: HostedSession._sync,
    wire.SUBMIT: HostedSession._submit,
    wire.PRODUCE: HostedSession._produce,
    wire.KERNEL: HostedSession._kernel,
    wire.CALL: HostedSession._call,
    wire.PROGRAM: HostedSession._program,
    wire.RUN: HostedSession._run,
    wire.CANCEL: HostedSession._cancel,
    wire.SEND: HostedSession._send,
    wire.RECEIVE: HostedSession._receive,
    wire.DISCARD: HostedSession._discard,
    wire.FREEZE: HostedSession._freeze,
    wire.CONVERT: HostedSession._convert,
    wire.INSPECT: HostedSession._inspect,
}
