"""Runs a user's code on a session's thread: a submitted function, or a kernel."""

from functools import partial
from typing import TYPE_CHECKING, Any

from tensact.actors.core.replies import safe_to_raise
from tensact.actors.session.messages import Call, Submit
from tensact.backends.execution.cuda_executor import StreamExecutor
from tensact.backends.execution.executors import loans_for
from tensact.tensors.errors import as_tensact_error
from tensact.tensors.failure import Failure, cancellation
from tensact.tensors.storage import storage_of

if TYPE_CHECKING:
    from tensact.actors.session.session_actor import SessionActor


def run_submit(actor: "SessionActor", message: Submit) -> None:
    actor._completion.flush()  # The function may take long.
    result, failure, raised = _call(actor, message)
    if failure is not None:
        pairs = zip(message.tensors, message.writable, strict=True)
        for storage in [storage_of(ref) for ref, writable in pairs if writable]:
            actor.executor.fail(storage, failure)
    message.tensors = ()  # So that a caller who is woken can free them at once.
    actor._retire(0)
    if failure is None:
        actor._completion.settle(message.reply, result)
    else:
        actor._completion.fail(message.reply, failure, raised)


def _call(actor: "SessionActor", message: Submit) -> tuple[Any, Failure | None, Exception | None]:
    """The function's result; or a failure, with the function's own exception if it had one."""
    what = f"submit({getattr(message.fn, '__name__', type(message.fn).__name__)})"
    if not message.reply.begin():
        return None, cancellation(what), None
    try:
        loans = loans_for(actor.executor, message.tensors, message.writable)
        try:
            return loans.call(partial(message.context.run, message.fn)), None, None
        except BaseException as error:
            failure = actor._record(Failure(as_tensact_error(what, error)))
            return None, failure, safe_to_raise(error)
        finally:
            loans.end()
            if isinstance(actor.executor, StreamExecutor):  # A kept loan moves its storage.
                for ref in message.tensors:
                    actor.executor.restore_memory(storage_of(ref))
    except BaseException as error:
        return None, actor._failure(what, error), None


def run_call(actor: "SessionActor", message: Call) -> None:
    from tensact.backends.kernels.invocation import describe, run_kernel

    call, failure = message.call, None
    actor._completion.flush()  # The kernel may take long.
    if not call.claim():
        failure = cancellation(f"kernel {call.kernel.name!r}")
    else:
        try:
            run_kernel(actor.executor, call)
        except BaseException as error:
            failure = actor._failure(describe(call), error)
    if failure is not None:
        for storage in call.written():
            actor.executor.fail(storage, failure)
    actor._retire(call.cost)
