"""Turns one session's messages into records, and gathers those into packets."""

import contextvars
import itertools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from tensact.actors.core import pickles
from tensact.actors.core.address import WAKE, Drain, Message
from tensact.actors.core.caller_context import CallerContext, with_numpy_errors
from tensact.actors.remote import kernels, pickling, programs, wire
from tensact.actors.remote.connection import Connection
from tensact.actors.remote.remote_mailbox import Awaited, RemoteMailbox
from tensact.actors.session.messages import (
    Call,
    Compute,
    ComputeSeveral,
    Convert,
    Fetch,
    Freeze,
    Inspect,
    LoadBlob,
    Produce,
    Receive,
    RunProgram,
    Send,
    Spool,
    Submit,
    Sync,
    Work,
)
from tensact.actors.session.transfer import Transfer, TransferMessage
from tensact.backends.cpu.conversion import convert_into
from tensact.tensors import frames, ops
from tensact.tensors.blob import assign_plan, assignments
from tensact.tensors.costs import work_of
from tensact.tensors.dtypes import DType, HostArray
from tensact.tensors.errors import InvalidArgument
from tensact.tensors.failure import Failure
from tensact.tensors.plan import MAX_PLANS, Plan
from tensact.tensors.program import Program
from tensact.tensors.rank_zero import RankZero
from tensact.tensors.spec import Role, Shape, Spec, spec_of
from tensact.tensors.storage import Ref, Storage, View, new_storage, storage_of

# The window: the most work, counted in elements, that is handed over and not yet complete. Work in
# the worker can no longer be cancelled, so this is kept to about 50 ms.
WINDOW_ELEMENTS = 1 << 26
# A piece of a blob counts as this much work, so the window lets only a few be in transit.
_PIECE_WORK = WINDOW_ELEMENTS // 3
_MAX_KERNELS = 256
_MAX_KERNEL_BYTES = 16 << 20
# A multiply-add in BLAS takes about this much less time than an element of any other op.
_MATMUL_SPEEDUP = 32
_DEFAULT_NUMPY_ERRORS = contextvars.Context().run(CallerContext).numpy_errors()


class Freed(weakref.ref[Any]):
    """Posts itself to the proxy once no handle or queued op refers to a storage or a program."""

    __slots__ = ("number",)
    number: int


Checkpoint: TypeAlias = tuple[int, int, int, Any, Message]


class InWorker(NamedTuple):
    """The payload of a transfer between two sessions of one worker, which never leaves it."""

    # The `Storage.shared` of a frozen buffer that the two sessions share.
    shared: object


class Encoder:
    """Belongs to the proxy. In the app, a storage's `data` is its number in the worker."""

    def __init__(self, mailbox: RemoteMailbox, connection: Connection) -> None:
        self._mailbox = mailbox
        mailbox.yields_at = -1
        self._failures, self._tell_device = connection.failures, connection.tell_device
        self._plans: dict[Plan, tuple[int, int, list[int]]] = {}
        self._programs: dict[weakref.ref[Any], int] = {}
        self._has_wound_down = False
        self._kernels: dict[object, int] = {}
        self._kernel_bytes = 0
        self._numbers = itertools.count(1)
        self._entries = mailbox.memory.own.entries
        self._path: list[str] = []
        self.records: list[Any] = []
        self.attachments: list[Any] = []
        # Transfers whose Receive was skipped. The worker may hold their payloads.
        self._abandoned: list[Transfer] = []
        # Running totals of what has been handed over, and `ops` as of the newest request.
        self.ops = self.nbytes = self.work = self._ops_covered = 0
        # The requests of the newest Submit, and of the newest Spool that is a barrier.
        self.submit = self.barrier = 0
        # What is left of the blob that is being handed over.
        self._pieces: Iterator[tuple[Plan, Ref, HostArray]] | None = None

    def flush(self) -> None:
        if not self.records:
            return
        if self._mailbox.dead is not None:
            # A kill takes the storages' numbers, and a record without one would end the worker.
            self.records, self.attachments = [], []
            return
        if self._ops_covered != self.ops:  # Only an answer says that they are complete.
            self.sync()
        body, attachments = self.contents()
        self.records, self.attachments = [], []
        self._mailbox.line.send(body, attachments)

    def contents(self) -> tuple[bytes, list[Any]]:
        """The body and the attachments of the packet so far."""
        return wire.pack((self._mailbox.number, self.records)), self.attachments

    def checkpoint(self, request: Message) -> Checkpoint:
        """What `roll_back` needs. No record may be waiting, and no request."""
        return self.ops, self.nbytes, self.work, getattr(request, "source", None), request

    def roll_back(self, checkpoint: Checkpoint, messages: Iterable[Any]) -> None:
        """Undo as much as was done of encoding these brief ops and frees, and then the request."""
        self.ops, self.nbytes, self.work, source, request = checkpoint
        if isinstance(request, Fetch):
            request.source = source
        self._ops_covered, self.records, self.attachments = self.ops, [], []
        self._mailbox.awaited.clear()
        self._plans.clear()
        for message in messages:
            if type(message) is Compute:
                made = [message.target] if message.plan.destination is None else []
            else:
                made = getattr(message, "targets", [])
            for storage in made:
                self._entries.pop(weakref.ref(storage), None)
                storage.data = None
                if not storage.cancelled:
                    storage.unclaimed = True

    def _request(self, message: Message | None, *snapshot: Any) -> int:
        request = next(self._numbers)
        self._ops_covered = self.ops
        self._mailbox.awaited[request] = Awaited(
            message, self.ops, self.nbytes, self.work, *snapshot
        )
        return request

    def _count(self, cost: int, work: int) -> None:
        self.ops += 1
        self.nbytes += cost
        self.work += work

    def _begin(self, message: Work, cost: int, work: int) -> bool:
        """Count work as handed over. False if it is skipped, which the worker is then told."""
        if (failure := message.begin()) is None:
            self._count(cost, work)
        else:
            self._skip(message, cost, failure)
        return failure is None

    def _skip(self, message: Work, cost: int, failure: Failure) -> None:
        self._count(cost, 0)
        written = message.written()
        new = [storage for storage in written if storage.data is None]
        made = self._describe_new(new)
        for storage in new:
            self._mailbox.memory.own.record(storage, 0)
        described = pickling.describe_failure(failure, self.attachments)
        self._failures.remember(failure)
        transfer = message.transfer.number if isinstance(message, Receive) else None
        self.records.append((wire.SKIPPED, made, [x.data for x in written], described, transfer))

    def _describe_new(self, storages: Iterable[Storage]) -> list[Any]:
        return [(self._register(x), x.spec.shape, x.spec.dtype) for x in storages]

    def adopt(self, number: int, shape: Shape, dtype: DType, is_scalar: bool) -> Storage:
        """The app's side of a storage that the worker has made and numbered. For any thread."""
        storage = new_storage(
            (RankZero.SCALAR if is_scalar else RankZero.ARRAY).result(shape, dtype)
        )
        storage.claim()
        self._register(storage, number)
        return storage

    def _register(self, storage: Storage, number: int = 0) -> int:
        freed = Freed(storage, self._mailbox.put)
        storage.data = freed.number = number = number or next(self._numbers)
        self._entries[freed] = storage.spec.nbytes
        return number

    def free(self, freed: Freed) -> None:
        if self._entries.pop(freed, None) is None:
            self._programs.pop(freed, None)  # After a roll back, it is freed a second time.
        self.records.append(freed.number)

    def close(self) -> None:
        """Let go of all memory."""
        self._abandoned.clear()
        # No `Freed` is handled from now on, so the storages that remain are charged no longer.
        for entry in self._entries.copy():
            if type(entry) is Freed:
                self._entries[entry] = 0

    def compute(self, message: Compute | ComputeSeveral) -> None:
        """The hot path, so `_begin` is spelled out."""
        plan = message.plan
        if (failure := message.begin()) is not None:
            self._skip(message, plan.cost, failure)
            return
        plan_number, work, hosts = self._plans.get(plan) or self._define(plan)
        self.ops += 1
        self.nbytes += plan.cost
        self.work += work
        number: int | list[int]
        if not isinstance(message, Compute):
            number = list(map(self._register, message.targets))
        elif plan.destination is not None:
            number = message.target.data
        else:
            number = self._register(message.target)
            if message.target.memory is not None:
                self.records.append((wire.MEMORY, message.target.memory))
        record = [wire.COMPUTE, plan_number, number]
        for operand in message.operands:
            if type(operand) is Storage:
                operand = operand.data
            elif type(operand) is View:
                operand = _described(operand)
            record.append(operand)
        for index in hosts:
            record[3 + index] = wire.attach(self.attachments, record[3 + index])
        self.records.append(record)

    def load_blob(self, message: LoadBlob) -> bool:
        """Hand over the next piece. True once none is left, and the blob is no longer needed."""
        target = storage_of(message.destination)
        if self._pieces is None:
            self._pieces = assignments(message.source, message.destination)
            if message.overwrites_storage:
                self.records.append((wire.REVIVE, target.data))
        assignment = next(self._pieces, None)
        if assignment is None:
            self._pieces = None
            self._count(message.source.nbytes, 0)
            return True
        _, part, piece = assignment
        narrower = min(piece.dtype, target.spec.dtype, key=lambda dtype: dtype.itemsize)
        staged = self._mailbox.stage(spec_of(piece.shape, narrower))
        convert_into(piece, staged)
        plan = assign_plan(part, staged)
        plan_number = (self._plans.get(plan) or self._define(plan))[0]
        place = wire.attach(self.attachments, staged)
        self.records.append((wire.COMPUTE, plan_number, target.data, _described(part), place))
        if part is not message.destination:
            self.work += _PIECE_WORK
            self.sync()
            self.flush()
        return False

    def _define(self, plan: Plan) -> tuple[int, int, list[int]]:
        if len(self._plans) >= MAX_PLANS:
            self._plans.clear()
        work = work_of(plan) // (_MATMUL_SPEEDUP if plan.op.kind is ops.Kind.CONTRACTION else 1)
        hosts = [index for index, spec in enumerate(plan.operands) if spec.role is Role.HOST]
        defined = self._plans[plan] = len(self._plans), work, hosts
        self.records.append((wire.PLAN, defined[0], wire.describe_plan(plan)))
        return defined

    def fetch(self, message: Fetch) -> int:
        request = self._snapshot(message, message.source, message.source.spec)
        del message.source  # So that it can be freed before the answer comes.
        return request

    def spool(self, message: Spool) -> None:
        if message.reply.begin():
            request = self.fetch(message)
            self.barrier = request if message.is_barrier else self.barrier

    def _snapshot(self, message: Message, source: Ref, spec: Spec) -> int:
        is_small = spec.nbytes <= wire.MAX_IN_BODY
        staged = None if is_small else self._mailbox.link.stage(spec.nbytes)
        place = None if staged is None else wire.attach(self.attachments, staged)
        dtype = None if spec is source.spec else spec.dtype
        request = self._request(message, spec, staged)
        transfer = message.transfer.number if isinstance(message, Send) else None
        self.records.append((wire.FETCH, request, _described(source), dtype, place, transfer))
        return request

    def send(self, message: Send) -> None:
        transfer, target = message.transfer, message.transfer.target
        self._count(transfer.cost, transfer.cost // transfer.spec.dtype.itemsize)
        if not isinstance(target, RemoteMailbox) or target.link is not self._mailbox.link:
            self._snapshot(message, message.source, transfer.spec)
            del message.source
            return
        storage, header = storage_of(message.source), frames.pack_header(transfer.spec)
        if transfer.shares:
            self._mailbox.memory.share(storage)
        key, source = transfer.number, _described(message.source)
        self.records.append((wire.SEND, key, source, target.number, header, transfer.shares))
        # The target has a line of its own, so it is told only once the worker has done this.
        stays = InWorker(storage.shared if transfer.shares else None)
        self.records.append((wire.SYNC, self._request(message, None, None, stays)))
        del message.source

    def receive(self, message: Receive) -> None:
        transfer, target = message.transfer, message.target
        if not self._begin(message, transfer.cost, 0):
            self._abandoned.append(transfer)
            self._mailbox.put(WAKE)
            return
        header, payload = message.take()
        number, place = self._register(target), None
        if isinstance(payload, InWorker):
            target.shared = payload.shared
            if transfer.shares:
                self._mailbox.memory.share(target)
        else:
            place = wire.attach(self.attachments, payload)
        self.records.append((wire.RECEIVE, number, header, transfer.number, place))

    def discard_abandoned(self) -> None:
        """Have the worker drop the payloads that have arrived for a skipped Receive."""
        for transfer in [each for each in self._abandoned if each.arrived]:
            self._abandoned.remove(transfer)
            outcome = transfer.arrived[0]
            if isinstance(outcome, TransferMessage) and isinstance(outcome.payload, InWorker):
                self.records.append((wire.DISCARD, transfer.number))

    def submit_call(self, message: Submit) -> None:
        # The function may take any time, so nothing sent before it waits for its answer or pickle.
        self.flush()
        if not self._begin(message, 0, 0):
            return
        self.submit = self._request(message)
        # Context variables cannot be pickled, so only NumPy's error handling goes along.
        fn, name, errors = message.fn, message.name, message.context.numpy_errors()
        if errors != _DEFAULT_NUMPY_ERRORS:
            fn = partial(with_numpy_errors, errors, fn)
        place = wire.attach(self.attachments, _pickled(f"submit({name}): the function", fn))
        path = self._new_path()
        refs = [_described(ref) for ref in message.tensors]
        self.records.append((wire.SUBMIT, self.submit, name, place, path, refs, message.writable))
        message.tensors = ()
        self.flush()

    def produce(self, message: Produce) -> None:
        self._count(0, sum(ref.spec.size for ref in message.tensors))
        place = wire.attach(self.attachments, _pickled(f"{message.name}: an argument", message.fn))
        request, refs = self._request(message), [_described(ref) for ref in message.tensors]
        self.records.append((wire.PRODUCE, request, message.name, place, self._new_path(), refs))
        message.tensors = ()

    def _new_path(self) -> list[str]:
        """`sys.path`, which unpickling needs; or nothing if the worker already has it."""
        path = [] if self._path == sys.path else pickling.search_path()
        self._path = list(sys.path)
        return path

    def call(self, message: Call) -> None:
        call = message.call
        number = self._kernels.get(call.kernel)
        if number is None:
            number = self._define_kernel(call.kernel)
        if not self._begin(message, call.cost, sum(ref.spec.size for ref in call.refs)):
            return
        made = self._describe_new(map(storage_of, call.refs[: call.made]))
        given = [_described(ref) for ref in call.refs[call.made :]]
        described = kernels.describe_call(call)
        self.records.append((wire.CALL, number, made, given, described, message.origin))

    def run_program(self, message: RunProgram) -> None:
        program = message.program
        number = self._programs.get(weakref.ref(program)) or self._define_program(program)
        # Later work waits here, where it can still be cancelled, until a loop has ended.
        work = WINDOW_ELEMENTS + 1 if program.has_loop else program.work
        if not self._begin(message, message.cost, work):
            return
        inputs = [
            [wire.attach(self.attachments, x)] if type(x) is np.ndarray else _described(x)
            for x in message.inputs
        ]
        targets = list(map(self._register, message.targets))
        fields = message.name, number, inputs, message.numbers, targets, message.origin
        self.records.append((wire.RUN, *fields))
        if program.has_loop:
            self.sync(message)

    def has_defined(self, program: Program) -> bool:
        return weakref.ref(program) in self._programs

    def _define_program(self, program: Program) -> int:
        """Send it once. The worker keeps it until the app drops the recording."""
        freed = Freed(program, self._mailbox.put)
        self._programs[freed] = freed.number = number = next(self._numbers)
        described = programs.describe(
            program, lambda x: (x.name, wire.attach(self.attachments, x.data))
        )
        self.records.append((wire.PROGRAM, number, described, self._new_path()))
        return number

    def stop_loops(self) -> None:
        """Tell the worker of the loops that were cancelled, and whether the session is closing."""
        for awaited in list(self._mailbox.awaited.values()):
            if isinstance(awaited.message, RunProgram) and awaited.message.is_cancelled:
                self.cancel(awaited.message)
        if self._mailbox.is_winding_down and not self._has_wound_down:
            self._has_wound_down = True
            self._tell_device(wire.WIND_DOWN, self._mailbox.number)

    def cancel(self, message: RunProgram) -> None:
        numbers = [x.data for x in message.targets]
        # A session that is in a loop does not read its line.
        self._tell_device(wire.INTERRUPT, self._mailbox.number, numbers)
        self.records.append((wire.CANCEL, message.name, numbers))

    def _define_kernel(self, kernel: Any) -> int:
        """Number a `RemoteVersion` of a kernel, and send its pickle in a packet of its own."""
        self.flush()
        if len(self._kernels) >= _MAX_KERNELS or self._kernel_bytes > _MAX_KERNEL_BYTES:
            self._kernels.clear()  # Reusing a number frees the worker's copy too.
            self._kernel_bytes = 0
        # Capped, so that one large kernel does not empty the cache at each new kernel.
        self._kernel_bytes += min(len(kernel.data), _MAX_KERNEL_BYTES // 4)
        number = self._kernels[kernel] = len(self._kernels)
        place = wire.attach(self.attachments, kernel.data)
        self.records.append((wire.KERNEL, number, kernel.name, place, self._new_path()))
        self.flush()
        return number

    def sync(self, message: Message | None = None) -> None:
        self.records.append((wire.SYNC, self._request(message)))

    def inspect(self, message: Inspect) -> None:
        storage = message.storage
        self.records.append(
            (wire.INSPECT, self._request(message), storage.data, bool(storage.views))
        )

    def freeze(self, message: Freeze) -> None:
        self.records.append((wire.FREEZE, message.storage.data))

    def convert(self, message: Convert) -> None:
        storage = message.storage
        self.records.append((wire.CONVERT, storage.data, bool(storage.views), message.strided))


def _described(ref: Ref) -> Any:
    if isinstance(ref, View):
        return ref.storage.data, (ref.spec.shape, ref.strides, ref.offset)
    return ref.data


def _pickled(what: str, fn: Callable[..., Any]) -> bytes:
    """A function that cannot be pickled is replaced by one that raises, in the session's order."""
    try:
        return pickles.dumps(what, fn)
    except InvalidArgument as error:
        return pickles.dumps(what, partial(_refuse, str(error)))


def _refuse(reason: str, *_: Any) -> NoReturn:
    raise InvalidArgument(reason)


ENCODERS: dict[type, Callable[[Encoder, Any], Any]] = {
    Compute: Encoder.compute,
    ComputeSeveral: Encoder.compute,
    Call: Encoder.call,
    RunProgram: Encoder.run_program,
    Fetch: Encoder.fetch,
    Spool: Encoder.spool,
    LoadBlob: Encoder.load_blob,
    Send: Encoder.send,
    Receive: Encoder.receive,
    Submit: Encoder.submit_call,
    Produce: Encoder.produce,
    Sync: Encoder.sync,
    Drain: Encoder.sync,
    Inspect: Encoder.inspect,
    Freeze: Encoder.freeze,
    Convert: Encoder.convert,
}
