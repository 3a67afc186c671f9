"""The session actor: runs its ops in order, on its own thread, inside its back end's scope."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from tensact.actors.core.actor import Actor
from tensact.actors.core.address import WAKE, Address, Drain, HandleDropped, Message, lose_device
from tensact.actors.core.replies import safe_to_raise
from tensact.actors.core.scheduling import scheduling
from tensact.actors.observing.tracks import Track
from tensact.actors.session.completion import Completion, QueuedCompletion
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
    Produce,
    Receive,
    Revive,
    RunProgram,
    Send,
    Skipped,
    Spoil,
    Spool,
    Submit,
    Sync,
    Work,
)
from tensact.actors.session.programs import Programs
from tensact.actors.session.run_membership import opens_run
from tensact.actors.session.runs import Runs
from tensact.actors.session.transfer import TransferMessage
from tensact.backends.execution.executor import Executor
from tensact.backends.execution.executors import executor_for, loans_for
from tensact.backends.execution.shortcuts import Shortcut
from tensact.backends.fusion.fuser import Host, loop_runner
from tensact.backends.fusion.settings import NEVER
from tensact.backends.interface.backend import ProvidesSessions
from tensact.backends.interface.session import BackendSession
from tensact.tensors import frames, ops
from tensact.tensors.blob import assignments
from tensact.tensors.errors import BackendError, DeviceLost, FrameError, as_tensact_error
from tensact.tensors.failure import Failure, Upstream, cancellation
from tensact.tensors.plan import Plan, plan_for
from tensact.tensors.policy import PolicyBoard
from tensact.tensors.spec import WEAK_SPECS
from tensact.tensors.storage import storage_of


class SessionActor(Actor):
    """Handles each message as it comes, unless the backlog holds earlier ones.

    Messages go to the backlog behind a parked Receive, and while a run is being gathered.
    """

    executor: Executor
    _completion: Completion
    _runs: Runs | None = None
    _programs: Programs | None = None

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
        self._shortcuts = {} if limited else self.executor.shortcuts
        mailbox.gpu, mailbox.takes_gpu_arrays = self.executor.gpu, self.executor.takes_gpu_arrays
        if (work := self.executor.queue) is None:
            self._completion = Completion(mailbox)
        else:
            self._completion = QueuedCompletion(mailbox, work, partial(lose_device, self._device))
        self._retire = self._completion.retire
        if loop_runner(session) is None:
            mailbox.fuses_from = NEVER
        else:
            self._runs = self._new_runs()
        self._entered = True
        mailbox.track_switch.listen(partial(self._record_in, self._run, self._shortcuts))
        try:
            self._handle_messages()
        except BaseException as error:
            self.on_crash(error)  # Callers hear first, because finishing waits for the GPU.
            raise
        finally:
            mailbox.track_switch.listen(None)
            self._runs = self._programs = None  # They refer back to this actor.
            self._completion.finish()

    def _new_runs(self) -> Runs:
        mailbox = self.mailbox
        host = Host(
            self._retire,
            self._failure,
            lambda: mailbox.dead is not None,
            scheduling.monotonic,
            lambda group: self._span(group),  # Looked up each time, because a trace replaces it.
        )
        return Runs(
            mailbox, self.executor, host, self._completion.flush, self._run_kernel, self._compute
        )

    def _record_in(
        self, run: Callable[..., None], shortcuts: dict[Plan, Shortcut], track: Track | None
    ) -> None:
        """Start or stop tracing, from any thread.

        This swaps the handlers, so a small op never checks whether tracing is on.
        """
        self._shortcuts = shortcuts if track is None else {}
        if track is None:
            self._run, self._handlers, self._span = run, _HANDLERS, nullcontext
        else:
            from tensact.actors.session.trace_tap import Tap

            tap = Tap(track, run, _HANDLERS)
            self._run, self._handlers, self._span = tap.run, tap.handlers, tap.span

    def _handle_messages(self) -> None:
        mailbox = self.mailbox
        get, backlog, compute = self._completion.next_message, self._backlog, self._compute
        fuses_from = mailbox.fuses_from if self._runs is None else self._runs.replays_from
        # Python 3.11 specialises a function that is called only once if its loop is `while True`.
        while True:
            if mailbox.dead is not None:
                return
            message = get()
            if type(message) is Compute and not backlog and message.plan.fusible_bytes < fuses_from:
                compute(message)
            elif type(message) is RunProgram and not backlog and self._handlers is _HANDLERS:
                self._run_program(message)
            elif type(message) in _MAY_WAIT and not backlog:
                backlog.append(message)
                message = None  # Fusion would count this reference as a holder of its tensors.
                self._resume()
            else:
                self.deliver(message)
            del message  # An idle session must pin no tensor.

    def on_drain(self) -> None:
        self._completion.finish()
        super().on_drain()

    def on_exit(self) -> None:
        self.mailbox.running = None  # A crash leaves it set, and it may hold tensors.
        if self._entered:  # Free the executor's caches now, and not when this actor is collected.
            del self.executor, self._run, self._shortcuts

    def on_crash(self, error: BaseException) -> None:
        if not self._entered:
            self.mailbox.kill(Failure(as_tensact_error("session", error)))
        elif self.mailbox.dead is None:
            lose_device(self._device, f"{self.mailbox.name} crashed: {error!r}", error)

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
            if self.mailbox.parks_on(message):
                backlog.appendleft(message)
                return
            if self._runs is not None and opens_run(message, self.mailbox.fuses_from):
                backlog.appendleft(message)
                del message
                self._runs.run_next()
            elif self._runs is not None and _opens_series(message, self._runs.replays_from):
                backlog.appendleft(message)
                del message
                self._runs.run_queued()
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

    def _finish(self, work: Work, cost: int, failure: Failure | None) -> None:
        if failure is not None:
            for storage in work.written():
                self.executor.fail(storage, failure)
        self._retire(cost)

    def _attempt(
        self, what: str | Plan, action: Callable[..., None], *arguments: Any
    ) -> Failure | None:
        try:
            action(*arguments)
        except BaseException as error:
            return self._failure(what, error)
        return None

    def _compute(self, message: Compute) -> None:
        """The hot path, so `begin`, `claim`, `_attempt` and `_finish` are spelled out."""
        plan, target = message.plan, message.target
        try:
            if plan.destination is None:
                del target.unclaimed
        except AttributeError:
            self.executor.fail(target, cancellation(plan.op.name))
        else:
            try:
                shortcut = self._shortcuts.get(plan)
                if shortcut is None or not shortcut(message.operands, target):
                    self._run(plan, message.operands, target)
            except BaseException as error:
                self.executor.fail(target, self._failure(plan, error))
        retire = self._retire  # A local is quicker to call than an attribute that is no method.
        retire(plan.cost)

    def _compute_several(self, message: ComputeSeveral) -> None:
        plan, run = message.plan, self.executor.run_several
        failure = message.begin() or self._attempt(
            plan, run, plan, message.operands, message.targets
        )
        self._finish(message, plan.cost, failure)

    def _run_program(self, message: RunProgram) -> None:
        if self._programs is None:
            self._programs = Programs(self.mailbox, self.executor, self._completion.flush)
        if (failure := message.begin()) is None:
            try:
                self._programs.run(message)
            except BaseException as error:
                failure = self._failure(f"recording {message.name!r}", error, message.origin)
        self._finish(message, message.cost, failure)

    def _run_kernel(self, message: Call) -> None:
        from tensact.backends.kernels.invocation import describe, run_kernel

        with self._span([message]):
            self._completion.flush()  # The kernel may take long.
            if (failure := message.begin()) is None:
                try:
                    run_kernel(self.executor, message.call)
                except BaseException as error:
                    failure = self._failure(describe(message.call), error, message.origin)
            self._finish(message, message.call.cost, failure)

    def _submit(self, message: Submit) -> None:
        self._completion.flush()  # The function may take long.
        result, failure, raised = None, message.begin(), None
        if failure is None:
            result, failure, raised = self._call_submitted(message)
        self._finish(message, 0, failure)
        message.tensors = ()  # So that a caller who is woken can free them at once.
        if failure is None:
            self._completion.settle(message.reply, result)
        else:
            self._completion.fail(message.reply, failure, raised)

    def _call_submitted(self, message: Submit) -> tuple[Any, Failure | None, Exception | None]:
        """The function's result; or a failure, with the function's own exception if it had one."""
        what = f"submit({message.name})"
        try:
            loans = loans_for(self.executor, message.tensors, message.writable)
            try:
                return loans.call(partial(message.context.run, message.fn)), None, None
            except BaseException as error:
                failure = self._record(Failure(as_tensact_error(what, error)))
                return None, failure, safe_to_raise(error)
            finally:
                loans.end()
        except BaseException as error:
            return None, self._failure(what, error), None

    def _produce(self, message: Produce) -> None:
        self._completion.flush()  # The routine may take long.
        try:
            made = self.executor.produce(message.name, message.fn, message.tensors)
        except BaseException as error:
            failure = self._failure(message.name, error)
            self._retire(0)
            self._completion.fail(message.reply, failure)
        else:
            message.tensors = ()  # So that a caller who is woken can free them at once.
            self._retire(0)
            self._completion.settle(message.reply, made)

    def _skip(self, message: Skipped) -> None:
        self._finish(message, 0, message.failure)

    def _spoil(self, message: Spoil) -> None:
        for storage in message.storages:
            self.executor.fail(storage, message.failure)

    def _load_blob(self, message: LoadBlob) -> None:
        self._completion.flush()  # The load may take long.
        failure = self._attempt("copy_from_blob", self._load_pieces, message)
        self._finish(message, message.source.nbytes, failure)

    def _load_pieces(self, message: LoadBlob) -> None:
        target = storage_of(message.destination)
        if message.overwrites_storage:
            self._revive(Revive(target))
        for plan, part, piece in assignments(message.source, message.destination):
            if self.mailbox.dead is not None:
                break
            self._run(plan, (part, piece), target)
            self.executor.pace()

    def _revive(self, message: Revive) -> None:
        storage = message.storage
        if storage.failure is not None:
            plan = plan_for(ops.ASSIGN, (), False, storage.spec, WEAK_SPECS[bool])
            operands = [storage, False]
            plan.convert_scalars(operands)
            if failure := self._attempt("copy_from_blob", self._run, plan, operands, storage):
                self.executor.fail(storage, failure)

    def _send(self, message: Send) -> None:
        transfer = message.transfer
        outcome: TransferMessage | Failure
        try:
            if transfer.shares:
                payload = self.executor.share(storage_of(message.source))
            elif transfer.target.takes_gpu_arrays:
                payload = self.executor.export_on_device(message.source, transfer.spec.dtype)
            else:
                payload = self.executor.export(message.source, transfer.spec.dtype)
            outcome = TransferMessage(frames.pack_header(transfer.spec), payload)
        except BaseException as error:
            outcome = self._failure(f"to({transfer.target.name})", error)
        self._retire(transfer.cost)
        self._completion.deliver(transfer, outcome)

    def _receive(self, message: Receive) -> None:
        failure = message.begin() or self._attempt("to", self._unpack, message)
        self._finish(message, message.transfer.cost, failure)

    def _unpack(self, message: Receive) -> None:
        (header, payload), target = message.take(), message.target
        spec = frames.unpack_header(header)
        if (spec.shape, spec.dtype) != (target.spec.shape, target.spec.dtype):
            raise FrameError(f"to: a transfer of {spec} arrived for {target.spec}")
        if message.transfer.shares:
            self.executor.receive_shared(payload, target)
        else:
            self.mailbox.memory.reserve("to", target)
            self.executor.receive(payload, target)

    def _fetch(self, message: Fetch) -> None:
        if not message.reply.begin():
            return
        try:
            if type(message) is FetchOnDevice:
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
        self._attempt("freeze", self.executor.freeze, message.storage)

    def _convert(self, message: Convert) -> None:
        self._attempt("ensure_optimal", self.executor.convert, message.storage, message.strided)

    def _failure(self, what: str | Plan, error: BaseException, origin: str = "") -> Failure:
        """The failure for an exception: a failed operand's, or else a new one."""
        if isinstance(error, Upstream):
            return error.failure
        if isinstance(what, Plan):
            origin, what = what.origin, repr(what)
        error = self.executor.classify(what, error)
        if isinstance(error, DeviceLost):
            lose_device(self._device, f"{what}: {error}", error)
        error = as_tensact_error(what, error)
        if origin:
            error.args = (f"{error}\n  It was sent from {origin}",)
        return self.mailbox.dead or self._record(Failure(error))

    def _record(self, failure: Failure) -> Failure:
        if self.mailbox.dead is None:
            self.mailbox.unseen.add(failure)
            self.mailbox.track_switch.failed(failure.error)
        return failure


_MAY_WAIT = (Compute, Call, Receive)


def _opens_series(message: Any, min_bytes: int) -> bool:
    return type(message) is Compute and opens_run(message, min_bytes)


_HANDLERS: dict[type, Callable[[SessionActor, Any], None]] = {
    Compute: SessionActor._compute,
    ComputeSeveral: SessionActor._compute_several,
    RunProgram: SessionActor._run_program,
    Call: SessionActor._run_kernel,
    LoadBlob: SessionActor._load_blob,
    Spoil: SessionActor._spoil,
    Revive: SessionActor._revive,
    Send: SessionActor._send,
    Receive: SessionActor._receive,
    Submit: SessionActor._submit,
    Produce: SessionActor._produce,
    Skipped: SessionActor._skip,
    Fetch: SessionActor._fetch,
    FetchOnDevice: SessionActor._fetch,
    Spool: SessionActor._spool,
    Inspect: SessionActor._inspect,
    Sync: SessionActor._sync,
    Freeze: SessionActor._freeze,
    Convert: SessionActor._convert,
}
