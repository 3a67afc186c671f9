"""Takes the ops that one thread sends to a session, so that they are noted and not run."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn, TypeVar

from tensact.actors.core.address import WAKE
from tensact.actors.core.scheduling import scheduling
from tensact.actors.session.mailbox import Mailbox
from tensact.actors.session.messages import (
    Call,
    Compute,
    ComputeSeveral,
    Freeze,
    Produce,
    RunProgram,
    Submit,
)
from tensact.backends.execution.executor import upload_plan
from tensact.recordings.traces import note_constant
from tensact.sender import Sender
from tensact.tensors import ops
from tensact.tensors.arguments import require_scalar
from tensact.tensors.errors import InvalidArgument
from tensact.tensors.failure import stand_in_failure
from tensact.tensors.plan import Plan, plan_for
from tensact.tensors.program import KernelStep, Nested, Program, Sent, placed_in
from tensact.tensors.spec import Role, Spec, spec_of
from tensact.tensors.storage import Ref, Storage, new_storage, storage_of

R = TypeVar("R")

MAX_STEPS = 1_000_000

_recorders: ContextVar[tuple["Recorder", ...]] = ContextVar("recorders", default=())
_TAPPED = ("post", "require_accepting", "send")


def stand_in(spec: Spec) -> Storage:
    """It has failed from the start, so any use outside its recording is a clear error."""
    storage = new_storage(spec)
    storage.failure = stand_in_failure()
    return storage


def recorder_of(mailbox: Mailbox) -> "Recorder | None":
    """The innermost one that is open on this thread."""
    for recorder in reversed(_recorders.get()):
        # A copy of the context may outlive the recording, or go to another thread.
        if recorder.mailbox is mailbox and recorder.thread is scheduling.current_thread():
            return recorder
    return None


@contextmanager
def unrecorded() -> Iterator[None]:
    """What this thread sends within it is run, once, even while a function is being recorded."""
    token = _recorders.set(())
    try:
        yield
    finally:
        _recorders.reset(token)


def _refuse(what: str, advice: str) -> NoReturn:
    raise InvalidArgument(f"a function that is being recorded cannot {what}; {advice}")


def refuse_transfer() -> NoReturn:
    _refuse("move, save or load tensors", "do that before or after the call")


class Recorder:
    def __init__(self, sender: Sender[Any]) -> None:
        self.mailbox = sender.mailbox
        self.thread: object = None
        self.sent: list[Sent] = []

    def listen(self, work: Callable[[], R]) -> R:
        """Take what `work` sends. Ctrl-C could cut a context manager's exit short."""
        self.mailbox.require_open()
        outer = _recorders.get()
        try:
            _recorders.set((*outer, self))
            _tap(self)
            self.thread = scheduling.current_thread()
            return work()
        finally:
            self.thread = None
            try:
                _recorders.set(outer)
                _untap(self)
            except BaseException:
                _untap(self)
                raise

    def add(self, action: Any, operands: Sequence[Any], made: Sequence[Storage]) -> None:
        if len(self.sent) >= MAX_STEPS:
            _refuse(f"send more than {MAX_STEPS:,} ops", "repeat them with s.while_loop")
        for storage in made:
            storage.failure = stand_in_failure()
        self.sent.append(Sent(action, operands, made))

    def take(self, message: Any) -> None:
        if isinstance(message, Compute):
            is_new = message.plan.destination is None
            self._take_op(message.plan, message.operands, [message.target] * is_new)
        elif isinstance(message, ComputeSeveral):
            self._take_op(message.plan, message.operands, message.targets)
        elif isinstance(message, RunProgram):
            inputs = [x if isinstance(x, Ref) else self._constant(x) for x in message.inputs]
            self._take_program(message.program, inputs, message.numbers, message.targets)
        elif isinstance(message, Call):
            call, made = message.call, message.call.made
            action = KernelStep(call._replace(refs=()), tuple(message.varying))
            # A program's numbers are Python's. The kernel's call gives each its type back.
            numbers = [require_scalar("call", *each)[1] for each in message.varying.items()]
            operands = [*call.refs[made:], *numbers]
            self.add(action, operands, list(map(storage_of, call.refs[:made])))
        elif isinstance(message, Produce):
            _refuse(
                f"call {message.name.replace('tensact.index', 'a read through a mask')}, since "
                "it waits for a Python value, or for a shape that depends on data",
                "compute with tensors, and use xp.where to keep every shape fixed",
            )
        elif isinstance(message, Submit):
            _refuse("call submit", "write that code as ops or as a kernel")
        else:
            refuse_transfer()

    def _take_op(self, plan: Plan, operands: Sequence[Any], made: Sequence[Storage]) -> None:
        if any(spec.role is Role.HOST for spec in plan.operands):
            pairs = list(zip(operands, plan.operands, strict=True))
            operands = [self._constant(x) if spec.role is Role.HOST else x for x, spec in pairs]
            specs = [spec_of(x.shape, x.dtype) if x.role is Role.HOST else x for x in plan.operands]
            op = ops.COPY if plan.op is ops.UPLOAD else plan.op
            plan = plan_for(op, plan.attributes, plan.has_out, *specs)
        self.add(plan, operands, made)

    def _constant(self, array: Any) -> Storage:
        """A NumPy array that the function closes over is uploaded once, now."""
        data = array if hasattr(array, "shape") else array.data  # A GPU's array is in a Handover.
        plan = upload_plan(spec_of(data.shape, data.dtype))
        storage = new_storage(plan.result)
        note_constant(storage, array)
        with unrecorded():
            storage.ticket = self.mailbox.send(Compute(plan, [array], storage), plan.cost)
        return storage

    def _take_program(
        self, program: Program, inputs: list[Ref], numbers: Sequence[Any], made: Sequence[Storage]
    ) -> None:
        """Its steps become ours, so that they fuse with those around them."""
        buffers: list[Ref] = [*inputs, *map(new_storage, program.specs[program.inputs :])]
        for buffer, storage in zip(program.kept, made, strict=True):
            buffers[buffer] = storage
        operands = [
            [
                numbers[x] if isinstance(x, int) else placed_in(buffers[x[0]], x[1])
                for x in step.operands
            ]
            for step in program.steps
        ]
        if any(x is None for each in operands for x in each):
            self.add(Nested(program, repeats=False), [*inputs, *numbers], made)
            return
        for step, each in zip(program.steps, operands, strict=True):
            self.add(step.action, each, [storage_of(buffers[x]) for x in step.made])


class _Tap:
    """Stands in for some of a mailbox's methods, so that no op pays for a check at other times."""

    def __init__(self, mailbox: Mailbox) -> None:
        self.recorders: set[Recorder] = set()
        self.before = {name: vars(mailbox)[name] for name in _TAPPED if name in vars(mailbox)}
        self._mailbox = mailbox
        self._post, self._require_accepting, self._send = (getattr(mailbox, x) for x in _TAPPED)

    def send(self, message: Any, cost: int, in_turn: bool = False) -> Any:
        if (recorder := recorder_of(self._mailbox)) is None:
            return self._send(message, cost, in_turn)
        recorder.take(message)
        return 0

    def post(self, message: Any) -> None:
        if isinstance(message, Freeze):
            if message.storage.failure is stand_in_failure():
                return
        elif message is not WAKE and recorder_of(self._mailbox):
            _refuse(
                "read a value or wait, since nothing has been computed",
                "return the tensor and read it after the call, or branch with xp.where or "
                "s.while_loop",
            )
        self._post(message)

    def require_accepting(self) -> None:
        """Whatever queues work without `send` calls this first."""
        if recorder_of(self._mailbox):
            refuse_transfer()
        self._require_accepting()


_taps: dict[Mailbox, _Tap] = {}
# Reentrant, so that a thread which Ctrl-C has left holding it can go on. No actor takes it.
_taps_lock = threading.RLock()


def _tap(recorder: Recorder) -> None:
    mailbox = recorder.mailbox
    with _taps_lock:
        if mailbox not in _taps:
            tap = _taps[mailbox] = _Tap(mailbox)
            vars(mailbox).update({name: getattr(tap, name) for name in _TAPPED})
        _taps[mailbox].recorders.add(recorder)


def _untap(recorder: Recorder) -> None:
    mailbox = recorder.mailbox
    with _taps_lock:
        if (tap := _taps.get(mailbox)) is not None:
            tap.recorders.discard(recorder)
            if not tap.recorders:
                for name in set(_TAPPED).difference(tap.before):
                    vars(mailbox).pop(name, None)
                vars(mailbox).update(tap.before)
                del _taps[mailbox]
