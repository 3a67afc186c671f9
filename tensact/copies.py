"""Copies into a destination that exists, from a tensor, a NumPy array or a blob."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from tensact.actors.core.replies import Reply, Waiter
from tensact.actors.session.messages import Compute, Fetch, Inspect, LoadBlob
from tensact.backends.cpu.conversion import convert, convert_into
from tensact.sender import check_writable, ref_of, sender_of
from tensact.session import Session
from tensact.tensor import Tensor
from tensact.tensors import arguments, dtypes, foreign, ops
from tensact.tensors.blob import Blob, assign_plan, elements_of, pieces
from tensact.tensors.dtypes import DType, HostArray
from tensact.tensors.errors import DTypeMismatch, InvalidArgument, ShapeMismatch, as_tensact_error
from tensact.tensors.failure import Failure
from tensact.tensors.host import host_array
from tensact.tensors.plan import plan_for
from tensact.tensors.spec import check_limits
from tensact.tensors.storage import storage_of
from tensact.tensors.tracebacks import clear_locals

Side: TypeAlias = Tensor | HostArray


def copy(src: Side, dst: Side, context: Session | None = None) -> None:
    """Fill `dst` with the values of `src`, converted to its dtype. Shapes must be identical.

    With no context this returns when the copy is complete. With one it returns at once, and the
    copy is complete after `context.sync()`, until when a NumPy destination is on loan.
    """
    _copy("copy", _source("copy", src), dst, context)


def to_host(src: Side, dtype: DTypeLike | None = None, context: Session | None = None) -> HostArray:
    """A new NumPy array with the values of `src`. With a context, it has them after its `sync`."""
    source = _source("to_host", src)
    wanted = arguments.dtype_argument("to_host", dtype, source.dtype)
    dtypes.require_convertible("to_host", source.dtype, wanted)
    check_limits("to_host", source.shape, wanted.itemsize)
    try:
        result = np.empty(source.shape, wanted)
    except MemoryError as error:
        raise as_tensact_error("to_host", error) from error
    _copy("to_host", source, result, context)
    return result


def copy_from_blob(blob: Blob, dst: Side, context: Session | None = None) -> None:
    """Fill `dst` from a blob of the same shape and dtype.

    With a context, a borrowed blob is on loan until `context.sync()`.
    """
    _load("copy_from_blob", blob, dst, context, converts=False)


def copy_from_blob_with_conversion(blob: Blob, dst: Side, context: Session | None = None) -> None:
    """`copy_from_blob`, which converts to the dtype of `dst` with no full-size temporary."""
    _load("copy_from_blob_with_conversion", blob, dst, context, converts=True)


def _copy(what: str, source: Side, dst: Side, context: Session | None) -> None:
    _check(what, source, dst, context)
    if isinstance(dst, Tensor):
        _run(what, partial(_write, source, dst), dst.session, context)
    elif isinstance(source, Tensor):
        _run(what, partial(_read, what, source, dst), source.session, context)
    else:
        _fill(source, dst)  # Capturing the source for later would be no quicker.


def _load(what: str, blob: Blob, dst: Side, context: Session | None, converts: bool) -> None:
    if not isinstance(blob, Blob):
        raise InvalidArgument(f"{what}: expected a Blob, not {type(blob).__name__}")
    if not converts and blob.dtype != (dtype := _dtype_of(what, "dst", dst)):
        raise DTypeMismatch(
            f"{what}: the blob is {blob.dtype}, but dst is {dtype}; use {what}_with_conversion"
        )
    _check(what, blob, dst, context)
    try:
        if isinstance(dst, Tensor):
            _run(what, partial(_send_blob, elements_of(what, blob), dst), dst.session, context)
        else:
            _fill_in_pieces(elements_of(what, blob), np.asarray(dst))
    except BaseException as error:
        # A traceback that held a view of a mapped file would stop that file from closing.
        clear_locals(error)
        raise


def _source(what: str, src: Any) -> Side:
    if not foreign.is_torch_tensor(src):
        _dtype_of(what, "src", src)
    return src if isinstance(src, Tensor) else host_array(what, src)


def _dtype_of(what: str, name: str, side: Any) -> DType:
    if not isinstance(side, Tensor | np.ndarray):
        raise InvalidArgument(
            f"{what}: {name} must be a Tensor or a NumPy array, not {foreign.type_name(side)}"
        )
    return dtypes.resolve_dtype(what, side.dtype)


def _check(what: str, source: Side | Blob, dst: Side, context: Session | None) -> None:
    dtype = _dtype_of(what, "dst", dst)
    if source.shape != dst.shape:
        raise ShapeMismatch(f"{what}: shapes {source.shape} and {dst.shape} must be identical")
    dtypes.require_convertible(what, source.dtype, dtype)
    if isinstance(dst, Tensor):
        check_writable(what, ref_of(dst))
        sender_of(dst).mailbox.require_open()
    else:
        _check_array(what, dst)
    if isinstance(source, Tensor):
        sender_of(source).mailbox.require_open()
    if context is not None:
        _check_context(what, source, dst, context)


def _check_array(what: str, dst: HostArray) -> None:
    if hasattr(dst, "mask"):
        raise InvalidArgument(f"{what}: the mask of dst would hide values; pass its .data")
    if dst.size and any(n > 1 and not gap for n, gap in zip(dst.shape, dst.strides, strict=True)):
        raise InvalidArgument(f"{what}: cannot write the broadcast array of shape {dst.shape}")
    if not dst.flags.writeable:
        raise InvalidArgument(f"{what}: dst, of shape {dst.shape}, is read-only")


def _check_context(what: str, source: Side | Blob, dst: Side, context: Session) -> None:
    if not isinstance(context, Session):
        raise InvalidArgument(f"{what}: context must be a Session, not {type(context).__name__}")
    for role, side in (("source", source), ("destination", dst)):
        if isinstance(side, Tensor) and side.memory == "device":
            if context is not side.session:
                raise InvalidArgument(
                    f"{what}: the {role} is in device-only memory, so the context must be its "
                    f"session, {side.session.name}, not {context.name}"
                )
            break
    sender_of(context).mailbox.require_open()


def _run(what: str, send: Callable[[Reply], None], last: Session, context: Session | None) -> None:
    """`send` queues the copy, whose last message goes to the session `last`."""
    if context is not None:
        sender_of(context).copies.start(send, ends_elsewhere=last is not context)
        return
    waiter = _WhileAwaited(what)  # On an actor's thread this refuses, before anything is queued.
    try:
        send(waiter)
        waiter.wait()
    finally:
        waiter.is_awaited = False


class _WhileAwaited(Waiter[Any]):
    """Skips a read that has not begun once Ctrl-C has given the caller its array back."""

    is_awaited = True

    def begin(self) -> bool:
        return self.is_awaited


def _write(source: Side, dst: Tensor, reply: Reply) -> None:
    sender, ref = sender_of(dst), ref_of(dst)
    # The values travel in the narrower of the two dtypes.
    dtype = dst.dtype if dst.dtype.itemsize < source.dtype.itemsize else source.dtype
    if not isinstance(source, Tensor):
        captured = sender.staged(source, dtype)
        sender.send_in_place(assign_plan(ref, captured), [ref, captured], 0)
    elif source.session is dst.session:
        sender.apply(ops.ASSIGN, (dst, source))
    else:
        arrived = ref_of(source.to(dst.session, dtype))
        plan = plan_for(ops.ASSIGN, (), False, ref.spec, arrived.spec)
        write = Compute(plan, (ref, arrived), storage_of(ref))
        # The transfer's room serves its write too, so a full session refuses both or neither.
        write.target.note_write(sender.mailbox.send_in_reserved_room(write))
    _confirm(dst, reply)


def _send_blob(source: HostArray, dst: Tensor, reply: Reply) -> None:
    ticket = sender_of(dst).mailbox.send(LoadBlob(source, ref_of(dst)), source.nbytes)
    storage_of(ref_of(dst)).note_write(ticket)
    _confirm(dst, reply)


def _confirm(dst: Tensor, reply: Reply) -> None:
    """Inspecting is answered once the write is complete, and fails if the storage has."""
    sender_of(dst).mailbox.post(Inspect(reply, storage_of(ref_of(dst))))


def _read(what: str, source: Tensor, dst: HostArray, reply: Reply) -> None:
    dst = np.asarray(dst)  # A subclass's own methods must not run on an actor's thread.
    into = dst if dst.dtype.isnative else None
    sender_of(source).mailbox.post(Fetch(_Filling(what, dst, reply), ref_of(source), into))


class _Filling:
    """Puts a snapshot into the user's array, unless the session could write it there itself."""

    def __init__(self, what: str, dst: HostArray, reply: Reply) -> None:
        self.begin, self.fail = reply.begin, reply.fail
        self._what = what
        self._dst = dst
        self._reply = reply

    def settle(self, value: HostArray) -> None:
        try:
            if value is not self._dst and self.begin():
                _fill(value, self._dst)
        except Exception as error:
            self.fail(Failure(as_tensact_error(self._what, error)))
        else:
            self._reply.settle(None)


def _fill_in_pieces(source: HostArray, dst: HostArray) -> None:
    if np.may_share_memory(source, dst):
        source = source.copy()
    for index, piece in pieces(source, dst.dtype):
        _fill(piece, dst[index])


def _fill(source: HostArray, dst: HostArray) -> None:
    if dst.dtype.isnative:
        convert_into(source, np.asarray(dst))
    else:
        np.copyto(dst, convert(source, dst.dtype.newbyteorder("=")))
