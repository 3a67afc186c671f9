"""The session actor: runs its ops in order, on its own thread, inside its back end's scope."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

from tensact.actors.core.actor import Actor
from tensact.actors.core.address import WAKE, Address, Drain, HandleDropped, Message
from tensact.actors.session.completion import Completion, StreamCompletion
from tensact.actors.session.mailbox import Mailbox
from tensact.actors.session.messages import (
    Call,
    Compute,
    ComputeSeveral,
    Convert,
    Fetch,
    FetchOnDevice,
    Freeze,
    Inspect,
    LoadBlob,
    Receive,
    Revive,
    Send,
    Spool,
    Submit,
    Sync,
)
from tensact.actors.session.run_membership import opens_run
from tensact.actors.session.runs import Runs
from tensact.actors.session.transfer import TransferMessage
from tensact.actors.session.user_code import run_call, run_submit
from tensact.backends.execution.cuda_executor import CudaExecutor, StreamExecutor
from tensact.backends.execution.executor import Executor
from tensact.backends.execution.executors import executor_for
from tensact.backends.fusion.fuser import loop_runner
from tensact.backends.fusion.settings import NEVER
from tensact.backends.interface.backend import ProvidesSessions
from tensact.backends.interface.session import BackendSession
from tensact.tensors import frames, ops
from tensact.tensors.blob import assignments
from tensact.tensors.errors import (
    BackendError,
    DeviceLost,
    FrameError,
    as_tensact_error,
)
from tensact.tensors.failure import Failure, Upstream, cancellation
from tensact.tensors.plan import plan_for
from tensact.tensors.policy import PolicyBoard
from tensact.tensors.spec import WEAK_SPECS
from tensact.tensors.storage import Storage, claim_all, storage_of

if TYPE_CHECKING:
    from tensact.actors.observing.tracks import Track


class SessionActor(Actor):
    executor: Executor
    _completion: Completion
    _runs: Runs | None = None

    def __init__(
        self, mailbox: Mailbox, device: Address, backend: ProvidesSessions, board: PolicyBoard
    ) -> None:
        super().__init__(mailbox, device)
        self.mailbox = mailbox
        self._device = device
        self._backend = backend
        self._board = board
        self._entered = False
        self._backlog = mailbox.backlog
        self._handlers: Mapping[type, Callable[[SessionActor, Any], None]] = _HANDLERS
        self._span: Callable[[Sequence[Any]], AbstractContextManager[Any]] = nullcontext

    def run(self) -> None:
        self._backend.with_backend_session(self._serve)
        if not self._entered:
            raise BackendError("with_backend_session returned without calling its function")

    def _serve(self, session: BackendSession) -> None:
        if not isinstance(session, BackendSession):
            raise BackendError(f"the back end gave a {type(session).__name__}, no BackendSession")
        mailbox = self.mailbox
        self.executor = executor_for(session, mailbox.memory, self._board, mailbox.tally)
        limited = mailbox.memory.is_limited
        self._run = self.executor.run_within_limits if limited else self.executor.run
        if isinstance(self.executor, StreamExecutor):
            mailbox.gpu = self.executor.stream.gpu
            mailbox.is_native_cuda = isinstance(self.executor, CudaExecutor)
            self._completion = StreamCompletion(mailbox, self.executor.stream, self._lose_device)
        else:
            self._completion = Completion(mailbox)
        self._retire = self._completion.retire
        if loop_runner(session) is None:
            mailbox.fuses_from = NEVER
        else:
            self._runs = Runs(self)
        self._entered = True
        mailbox.track_switch.listen(partial(self._record_in, self._run))
        try:
            self._handle_messages()
        except BaseException as error:
            self.on_crash(error)  # Callers hear first, because finishing waits for the GPU.
            raise
        finally:
            mailbox.track_switch.listen(None)
            self._runs = None  # It refers back to this actor.
            self._completion.finish()

    def _record_in(self, run: Callable[..., None], track: "Track | None") -> None:
        """Runs on any thread. Swapping the handlers leaves no check for a small op to pay."""
        if track is None:
            self._run, self._handlers, self._span = run, _HANDLERS, nullcontext
        else:
            from tensact.actors.session.trace_tap import Tap

            tap = Tap(track, run, _HANDLERS)
            self._run, self._handlers, self._span = tap.run, tap.handlers, tap.span

    def _handle_messages(self) -> None:
        mailbox = self.mailbox
        get, backlog, compute = self._completion.next_message, self._backlog, self._compute
        fuses_from = mailbox.fuses_from
        while mailbox.dead is None:
            message = get()
            if type(message) is Compute and not backlog and message.plan.fusible_bytes < fuses_from:
                compute(message)
            elif type(message) in (Compute, Call) and not backlog:
                backlog.append(message)
                message = None  # It would make its tensors look held.
                self._resume()
            else:
                self.deliver(message)
            del message  # An idle session must pin no tensor.

    def on_drain(self) -> None:
        self._completion.finish()
        super().on_drain()

    def on_exit(self) -> None:
        self.mailbox.running = None  # A crash leaves it set, and it may hold tensors.
        if self._entered:  # Its caches of kernels must not wait for this actor to be collected.
            del self.executor, self._run

    def on_crash(self, error: BaseException) -> None:
        if not self._entered:
            self.mailbox.kill(Failure(as_tensact_error("session", error)))
        elif self.mailbox.dead is None:
            self._lose_device(f"{self.mailbox.name} crashed: {error!r}", error)

    def deliver(self, message: Any) -> None:
        if not self._backlog:
            super().deliver(message)
        elif message is WAKE:
            self._resume()
        elif isinstance(message, Message | HandleDropped):
            self._backlog.append(Drain() if isinstance(message, HandleDropped) else message)
        else:
            super().deliver(message)

    def _resume(self) -> None:
        """Work through the backlog, until it is empty or a Receive parks again."""
        backlog = self._backlog
        while self.mailbox.dead is None:
            try:
                message = backlog.popleft()
            except IndexError:
                return
            if isinstance(message, Receive) and _must_park(message):
                self._park(message)
                return
            if self._runs is not None and opens_run(message, self.mailbox.fuses_from):
                backlog.appendleft(message)
                del message
                self._runs.run_next()
            else:
                super().deliver(message)
                del message

    def on_receive(self, message: Any) -> None:
        handler = self._handlers.get(type(message))
        if handler is None:
            return
        mailbox = self.mailbox
        mailbox.running = message
        # Checked after that store: either a killer sees the message, or we see the kill.
        if mailbox.dead is None:
            handler(self, message)
        else:
            message.refuse(mailbox.dead)
        mailbox.running = None

    def _compute(self, message: Compute) -> None:
        plan, target = message.plan, message.target
        if plan.destination is None and not target.claim():
            self.executor.fail(target, cancellation(plan.op.name))
        else:
            try:
                self._run(plan, message.operands, target)
            except BaseException as error:
                self.executor.fail(target, self._failure(repr(plan), error))
        retire = self._retire  # Quicker than a call in the form of a method's.
        retire(plan.cost)

    def _compute_several(self, message: ComputeSeveral) -> None:
        plan, failure = message.plan, None
        if not claim_all(message.targets):
            failure = cancellation(plan.op.name)
        else:
            try:
                self.executor.run_several(plan, message.operands, message.targets)
            except BaseException as error:
                failure = self._failure(repr(plan), error)
        if failure is not None:
            for target in message.targets:
                self.executor.fail(target, failure)
        self._retire(plan.cost)

    def _run_kernel(self, message: Call) -> None:
        with self._span([message]):
            run_call(self, message)

    def _load_blob(self, message: LoadBlob) -> None:
        self._completion.flush()  # The load may take long.
        target = storage_of(message.destination)
        if message.destination.spec.size == target.spec.size:
            self._revive(Revive(target))
        try:
            for plan, part, piece in assignments(message.source, message.destination):
                if self.mailbox.dead is not None:
                    break
                self._run(plan, (part, piece), target)
                if isinstance(self.executor, StreamExecutor):
                    self.executor.stream.pace()
        except BaseException as error:
            self.executor.fail(target, self._failure("copy_from_blob", error))
        self._retire(message.source.nbytes)

    def _revive(self, message: Revive) -> None:
        storage = message.storage
        if storage.failure is not None:
            plan = plan_for(ops.ASSIGN, (), False, storage.spec, WEAK_SPECS[bool])
            operands = [storage, False]
            plan.convert_scalars(operands)
            try:
                self._run(plan, operands, storage)
            except BaseException as error:
                self.executor.fail(storage, self._failure("copy_from_blob", error))

    def _send(self, message: Send) -> None:
        transfer = message.transfer
        outcome: TransferMessage | Failure
        try:
            if transfer.shares:
                payload = self.executor.share(storage_of(message.source))
            elif isinstance(self.executor, CudaExecutor) and _is_native_cuda(transfer.target):
                payload = self.executor.export_on_device(message.source, transfer.spec.dtype)
            else:
                payload = self.executor.export(message.source, transfer.spec.dtype)
            outcome = TransferMessage(frames.pack_header(transfer.spec), payload)
        except BaseException as error:
            outcome = self._failure(f"to({transfer.target.name})", error)
        self._retire(transfer.cost)
        self._completion.deliver(transfer, outcome)

    def _receive(self, message: Receive) -> None:
        if _must_park(message):
            self._park(message)
            return
        transfer, target = message.transfer, message.target
        outcome = transfer.arrived[0] if target.claim() else cancellation("to")
        transfer.arrived.clear()
        if isinstance(outcome, Failure):
            self.mailbox.unseen.add(outcome)
            self.executor.fail(target, outcome)
        else:
            try:
                self._unpack(outcome, transfer.shares, target)
            except BaseException as error:
                self.executor.fail(target, self._failure("to", error))
        self._retire(transfer.cost)

    def _park(self, message: Receive) -> None:
        self._backlog.appendleft(message)
        self.mailbox.track_switch.parked(message.transfer.number)

    def _unpack(self, message: TransferMessage, shares: bool, target: Storage) -> None:
        spec = frames.unpack_header(message.header)
        if (spec.shape, spec.dtype) != (target.spec.shape, target.spec.dtype):
            raise FrameError(f"to: a transfer of {spec} arrived for {target.spec}")
        if shares:
            self.executor.receive_shared(message.payload, target)
        else:
            self.mailbox.memory.reserve("to", target)
            self.executor.receive(message.payload, target)

    def _fetch(self, message: Fetch) -> None:
        if not message.reply.begin():
            return
        try:
            if type(message) is FetchOnDevice and isinstance(self.executor, CudaExecutor):
                array = self.executor.snapshot_on_device(message.source)
            elif message.into is not None:
                array = self.executor.snapshot_into(message.source, message.into)
            else:
                array = self.executor.snapshot(message.source)
        except BaseException as error:
            self._completion.fail(message.reply, self._failure("fetch", error))
        else:
            del message.source  # So that a caller who is woken can free it at once.
            self._completion.settle(message.reply, array)

    def _spool(self, message: Spool) -> None:
        self._fetch(message)
        if message.is_barrier:
            self._completion.catch_up()

    def _inspect(self, message: Inspect) -> None:
        try:
            held = self.executor.inspect(message.storage)
        except BaseException as error:
            self._completion.fail(message.reply, self._failure("representation", error))
        else:
            self._completion.settle(message.reply, held)

    def _sync(self, message: Sync) -> None:
        self._completion.settle(message.reply, None)

    def _freeze(self, message: Freeze) -> None:
        try:
            self.executor.freeze(message.storage)
        except BaseException as error:
            self._failure("freeze", error)

    def _convert(self, message: Convert) -> None:
        try:
            self.executor.convert(message.storage, message.strided)
        except BaseException as error:
            self._failure("ensure_optimal", error)

    def _failure(self, what: str, error: BaseException) -> Failure:
        """The first cause behind an exception from the back end."""
        if isinstance(error, Upstream):
            return error.failure
        error = self.executor.classify(what, error)
        if isinstance(error, DeviceLost):
            self._lose_device(f"{what}: {error}", error)
        return self.mailbox.dead or self._record(Failure(as_tensact_error(what, error)))

    def _record(self, failure: Failure) -> Failure:
        if self.mailbox.dead is None:
            self.mailbox.unseen.add(failure)
            self.mailbox.track_switch.failed(failure.error)
        return failure

    def _lose_device(self, reason: str, cause: BaseException) -> None:
        lost = DeviceLost(f"{self._device.name} was lost: {reason}")
        lost.__cause__ = cause
        self._device.kill(Failure(lost))


def _is_native_cuda(address: Address) -> bool:
    return isinstance(address, Mailbox) and address.is_native_cuda


def _must_park(message: Receive) -> bool:
    return not message.transfer.arrived and not message.target.cancelled


_HANDLERS: dict[type, Callable[[SessionActor, Any], None]] = {
    Compute: SessionActor._compute,
    ComputeSeveral: SessionActor._compute_several,
    Call: SessionActor._run_kernel,
    LoadBlob: SessionActor._load_blob,
    Revive: SessionActor._revive,
    Send: SessionActor._send,
    Receive: SessionActor._receive,
    Submit: run_submit,
    Fetch: SessionActor._fetch,
    FetchOnDevice: SessionActor._fetch,
    Spool: SessionActor._spool,
    Inspect: SessionActor._inspect,
    Sync: SessionActor._sync,
    Freeze: SessionActor._freeze,
    Convert: SessionActor._convert,
}
