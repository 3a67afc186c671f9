"""Checks a kernel's call on the caller's thread, and sends it."""

from collections.abc import Mapping, Sequence
from typing import Any

from tensact.actors.remote.remote_mailbox import RemoteMailbox
from tensact.actors.session.mailbox import Mailbox
from tensact.actors.session.messages import Call
from tensact.backends.kernels.binding import bind
from tensact.backends.kernels.invocation import KernelSource, members, run_view_kernel
from tensact.backends.kernels.registry import KernelDefinition, resolve
from tensact.backends.kernels.versions import local_version
from tensact.sender import Sender, T, check_writable
from tensact.tensors.errors import InvalidArgument, as_tensact_error
from tensact.tensors.input_numbers import InputNumber
from tensact.tensors.rank_zero import ScalarSpec
from tensact.tensors.storage import Ref, View, storage_of


def send_call(
    sender: Sender[T], given: Any, tensors: Sequence[Any], out: Any, scalars: Mapping[str, Any]
) -> Any:
    mailbox = sender.mailbox
    mailbox.require_open()
    kernel = resolve(given, "cpu" if mailbox.gpu is None else "cuda")
    what = f"kernel {kernel.name!r}"
    varying = {name: x for name, x in scalars.items() if isinstance(x, InputNumber)}
    if varying:  # A recording passes their values at each call.
        scalars = {**scalars, **{name: x.example for name, x in varying.items()}}
    call, handles = bind(kernel, tensors, out, scalars, sender.own)
    if kernel.is_view:
        for number in varying.values():
            float(number)  # It raises, since a view's layout cannot change with each call.
        try:
            views = run_view_kernel(call)
        except Exception as error:
            raise as_tensact_error(what, error)  # noqa: B904 (it sets the cause)
        if isinstance(views, View):
            return _viewed(sender, views, call.refs)
        return tuple(_viewed(sender, view, call.refs) for view in views)
    named = members(kernel.signature, call.counts)
    written = [at for at, io_spec in enumerate(call.io_specs) if io_spec.mut]
    if not written:
        raise InvalidArgument(f"{what} has no output or mutable input, and is no view_kernel")
    for at in written:
        check_writable(f"{what}: argument {named[at][1]!r}", call.refs[at])
    version, captured_bytes = _current_version(kernel, mailbox)
    call = call._replace(kernel=version, captured_bytes=captured_bytes)
    ticket = mailbox.send(Call(call, varying=varying), call.cost)
    for at in written:
        storage = storage_of(call.refs[at])
        if at < call.made:
            storage.ticket = ticket
        else:
            storage.note_write(ticket)
    results = [at for at in written if not call.io_specs[at].readable] or written
    made = [sender.handle(call.refs[at]) if at < call.made else handles[at] for at in results]
    is_single = len(results) == 1 and not named[results[0]][0].is_variadic
    return made[0] if is_single else tuple(made)


def _current_version(kernel: KernelDefinition, mailbox: Mailbox) -> tuple[KernelSource, int]:
    """The kernel runs later, but must see the values that it captures as they are now."""
    if not isinstance(mailbox, RemoteMailbox):
        return local_version(kernel)
    from tensact.actors.remote.kernel_versions import remote_version

    return remote_version(kernel)


def _viewed(sender: Sender[T], view: View, inputs: Sequence[Ref]) -> T:
    """A scalar has no views, so a view kernel's slice of one is copied."""
    is_of_scalar = type(view.storage.spec) is ScalarSpec and view.storage in inputs
    return sender.session().copy(sender.handle(view)) if is_of_scalar else sender.handle(view)
