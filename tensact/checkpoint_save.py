"""`save`: tensors and arrays to a safetensors file.

All of a save's reads join their sessions' queues at once, so nothing sent later can overtake
one. Each session writes its own tensors into the file, a piece at a time.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tensact.actors.core.address import Message
from tensact.actors.core.futures import Future
from tensact.actors.core.replies import refuse_on_actor_thread
from tensact.actors.session.joint_sends import post_together
from tensact.actors.session.mailbox import Mailbox
from tensact.actors.session.messages import Spool
from tensact.closable import in_background
from tensact.interrupt import Interrupt
from tensact.recordings.recorder import recorder_of, refuse_transfer
from tensact.sender import ref_of, sender_of
from tensact.tensor import Tensor
from tensact.tensors import dtypes
from tensact.tensors.dtypes import HostArray
from tensact.tensors.errors import InvalidArgument, as_tensact_error
from tensact.tensors.failure import Failure
from tensact.tensors.host import host_array
from tensact.tensors.indexing import blocks
from tensact.tensors.spec import spec_of

if TYPE_CHECKING:
    from tensact.backends.checkpoints.draft import Draft

# About this much of a checkpoint is on its way from each session to the file at a time.
_PIECE_BYTES = 16 << 20
# A read in flight costs at least this much, in a staging buffer or in bookkeeping.
_MIN_READ_BYTES = 128 << 10


def save(path: str | os.PathLike[str], tensors: Mapping[str, Tensor | HostArray]) -> None:
    """Write a safetensors file. If that fails, whatever was at `path` stays as it was.

    Each tensor is written as it stood when this call began, whatever is sent afterwards.

    >>> ta.save("model.safetensors", {"weight": s.ones((4, 8)), "bias": np.zeros(4)})
    """
    with _saving(path, _checked(tensors), Interrupt()) as written:
        written.result()


async def asave(path: str | os.PathLike[str], tensors: Mapping[str, Tensor | HostArray]) -> None:
    """`save`, which leaves the event loop free while the sessions and the disk work."""
    interrupt = Interrupt()
    try:
        with ExitStack() as saving:
            await saving.enter_context(_saving(path, _checked(tensors), interrupt))
            committed = in_background(saving.pop_all().close)
        await committed
    finally:
        interrupt.is_requested = True


def _checked(tensors: Any) -> dict[str, Tensor | HostArray]:
    if not isinstance(tensors, Mapping):
        raise InvalidArgument(
            f"save: expected a mapping from names to tensors, not {type(tensors).__name__}"
        )
    checked: dict[str, Tensor | HostArray] = {}
    for name, value in tensors.items():
        if not isinstance(name, str) or name == "__metadata__":
            raise InvalidArgument(f"save: {name!r} cannot name a tensor")
        if isinstance(value, Tensor):
            refuse_on_actor_thread("save")
            sender_of(value).mailbox.require_open()
        elif type(value) is not np.ndarray:
            value = host_array(f"save: {name!r}", value)
        checked[name] = value
    return checked


@contextmanager
def _saving(
    path: Any, values: dict[str, Tensor | HostArray], interrupt: Interrupt
) -> Iterator[Future[None]]:
    """Give a future of the last write. The file takes its place as the block ends."""
    # Here, so that `import tensact` does not pay for the file formats.
    from tensact.backends.checkpoints.draft import drafting
    from tensact.backends.system.paths import path_argument

    target = path_argument("save", path).absolute()
    _require_safetensors_name(target)
    specs = {
        name: spec_of(value.shape, dtypes.resolve_dtype(f"save: {name!r}", value.dtype))
        for name, value in values.items()
    }
    with drafting(target, specs, interrupt.check) as draft:
        writes = _Writes(draft)
        try:
            writes.send({name: x for name, x in values.items() if isinstance(x, Tensor)})
            # Written before an event loop runs on, because a coroutine could then change them.
            for name, value in values.items():
                if not isinstance(value, Tensor):
                    draft.write(draft.offsets[name], value)
            yield writes.done
        finally:
            writes.done.cancel()  # Reads that have not begun are then skipped.


def _require_safetensors_name(path: Path) -> None:
    if path.suffix.lower() in (".npy", ".npz", ".json"):
        raise InvalidArgument(f"save: {path}: only safetensors is written, so name it that way")


class _Writes:
    """The pieces of a file that sessions have yet to write."""

    def __init__(self, draft: "Draft") -> None:
        self.draft = draft
        self.done: Future[None] = Future()
        self.left: set[int] = set()

    def send(self, tensors: Mapping[str, Tensor]) -> None:
        mailboxes: list[Mailbox] = []
        reads: list[Message] = []
        # The bytes that each session has read since it last waited for the file to catch up.
        unpaced: dict[Mailbox, int] = {}
        for name, tensor in tensors.items():
            mailbox, offset = sender_of(tensor).mailbox, self.draft.offsets[name]
            if recorder_of(mailbox) is not None:
                refuse_transfer()
            for key in blocks(tensor.shape, _PIECE_BYTES // tensor.dtype.itemsize):
                source = ref_of(tensor if key is ... else tensor[key])
                piece = _Piece(self, len(reads), offset)
                self.left.add(len(reads))
                offset += source.spec.nbytes
                held = unpaced.get(mailbox, 0) + max(source.spec.nbytes, _MIN_READ_BYTES)
                unpaced[mailbox] = held if held < _PIECE_BYTES // 2 else 0
                mailboxes.append(mailbox)
                reads.append(Spool(piece, source, is_barrier=not unpaced[mailbox]))
        if reads:
            post_together(mailboxes, reads)
        else:
            self.done.settle(None)


class _Piece:
    """The reply to one read. It writes the snapshot on the thread that answers."""

    def __init__(self, writes: _Writes, number: int, offset: int) -> None:
        self._writes = writes
        self._number = number
        self._offset = offset

    def begin(self) -> bool:
        return not self._writes.done.done()

    def settle(self, value: HostArray) -> None:
        writes = self._writes
        try:
            writes.draft.write(self._offset, value)
        except Exception as error:
            self.fail(Failure(as_tensact_error("save", error)))
        writes.left.discard(self._number)
        if not writes.left:
            writes.done.settle(None)

    def fail(self, failure: Failure, error: BaseException | None = None) -> None:
        if self._number in self._writes.left:  # A kill may refuse what has just been answered.
            self._writes.done.fail(failure)
