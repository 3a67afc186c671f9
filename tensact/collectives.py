"""Collectives over sessions, made of ordinary transfers and ops.

Each call queues its work and returns one new, writable tensor for each session, in the order given.
It waits for no value, though a full session holds up its sender as it does for any op.
"""

from collections.abc import Iterable
from typing import TypeVar

import numpy as np

from tensact.actors.session.device_actor import DeviceActor
from tensact.sender import require_tensor, sender_of
from tensact.session import Session
from tensact.tensor import Tensor
from tensact.tensors import dtypes
from tensact.tensors.errors import DTypeMismatch, InvalidArgument, ShapeMismatch, Unsupported

__all__ = ["all_gather", "all_reduce", "broadcast"]

T = TypeVar("T")

# Splitting a sum takes n times as many transfers, which pays once each piece has this many bytes.
MIN_PIECE_BYTES = 4 << 20
MIN_PIECE_BYTES_IN_WORKERS = 16 << 20
# Each of two sessions would move as many bytes as the first does without a split.
_MIN_SESSIONS = 3


def broadcast(tensor: Tensor, sessions: Iterable[Session]) -> list[Tensor]:
    """A copy of `tensor` on each of `sessions`, which may include its own.

    >>> ta.collectives.broadcast(s.arange(2), [s, other])[1].get()
    array([0, 1])
    """
    require_tensor("broadcast", tensor)
    targets = _listed("broadcast", sessions, Session)
    _require_distinct_and_open("broadcast", targets)
    return _spread(_private_copy(tensor), targets)


def all_gather(tensors: Iterable[Tensor]) -> list[Tensor]:
    """On each tensor's session, all of `tensors` stacked along a new first axis.

    >>> ta.collectives.all_gather([s.tensor(1), other.tensor(2)])[0].get()
    array([1, 2])
    """
    parts = _one_on_each_session("all_gather", tensors)
    if not parts[0].size:  # Each write below would cover a whole stack, and so clear its failure.
        return [own.session.stack([part.to(own.session) for part in parts]) for own in parts]
    stacks = [part.session.zeros((len(parts), *part.shape), part.dtype) for part in parts]
    for index, part in enumerate(parts):
        for stack in stacks:
            stack[index, ...] = part if part.session is stack.session else part.to(stack.session)
    return stacks


def all_reduce(tensors: Iterable[Tensor]) -> list[Tensor]:
    """On each tensor's session, ((tensors[0] + tensors[1]) + tensors[2]) + ..., in their dtype.

    Each element is summed on one session and copied to the others, so all hold the same bits. A
    large tensor is cut into one piece for each session, so that they share the work.

    >>> ta.collectives.all_reduce([s.tensor([1, 2]), other.tensor([10, 20])])[1].get()
    array([11, 22])
    """
    parts = _one_on_each_session("all_reduce", tensors)
    if dtypes.NAMES[parts[0].dtype] in dtypes.FLOAT8S:
        raise Unsupported(f"all_reduce: {parts[0].dtype} is for storage; convert it with astype")
    if _is_worth_splitting(parts):
        return _sum_in_pieces(parts)
    total = _private_copy(parts[0])
    for part in parts[1:]:
        total.session.add(total, part.to(total.session), out=total)
    return _spread(total, [part.session for part in parts])


def _is_worth_splitting(parts: list[Tensor]) -> bool:
    """Never among unlike back ends, whose sums may differ from those of the first."""
    piece_bytes = parts[0].size // len(parts) * parts[0].dtype.itemsize
    senders = list(map(sender_of, parts))
    on_threads = all(each.slot.placed.actor is DeviceActor for each in senders)
    least = MIN_PIECE_BYTES if on_threads else MIN_PIECE_BYTES_IN_WORKERS
    if len(parts) < _MIN_SESSIONS or piece_bytes < least:
        return False
    kinds = {
        (each.slot.placed.kind.partition(":")[0], each.mailbox.gpu is None) for each in senders
    }
    return len(kinds) == 1


def _sum_in_pieces(parts: list[Tensor]) -> list[Tensor]:
    count, size = len(parts), parts[0].size
    sessions = [part.session for part in parts]
    pieces = [slice(size * at // count, size * (at + 1) // count) for at in range(count)]
    totals: dict[int, Tensor] = {}
    for source, part in enumerate(parts):
        flat = part.reshape(size)
        for owner in _starting_after(source, count):
            session, piece = sessions[owner], _on(sessions[owner], flat[pieces[owner]])
            if source == 0:
                totals[owner] = piece
            else:  # The first piece may be frozen, or a view of an input, so it is not written.
                out = None if source == 1 else totals[owner]
                totals[owner] = session.add(totals[owner], piece, out=out)
    results = [session.zeros(parts[0].shape, parts[0].dtype) for session in sessions]
    flats = [result.reshape(size) for result in results]
    for owner in range(count):
        total = totals.pop(owner)
        for target in _starting_after(owner, count):
            flats[target][pieces[owner]] = _on(sessions[target], total)
    return results


def _starting_after(source: int, count: int) -> list[int]:
    """The next session is served first, because it sends its own pieces only after that."""
    return [(source + step) % count for step in range(1, count + 1)]


def _on(session: Session, tensor: Tensor) -> Tensor:
    return tensor if tensor.session is session else tensor.to(session)


def _private_copy(tensor: Tensor) -> Tensor:
    """`.to()` alone would share a frozen tensor's storage, and give frozen results."""
    return tensor.astype(tensor.dtype)


def _spread(private: Tensor, sessions: list[Session]) -> list[Tensor]:
    return [private if each is private.session else private.to(each) for each in sessions]


def _one_on_each_session(what: str, tensors: Iterable[Tensor]) -> list[Tensor]:
    parts = _listed(what, tensors, Tensor)
    _require_distinct_and_open(what, [part.session for part in parts])
    first = parts[0]
    for index, part in enumerate(parts):
        if part.shape != first.shape:
            raise ShapeMismatch(f"{what}: tensor {index} has shape {part.shape}, not {first.shape}")
        if part.dtype != first.dtype:
            raise DTypeMismatch(f"{what}: tensor {index} has dtype {part.dtype}, not {first.dtype}")
    return parts


def _listed(what: str, items: Iterable[T], kind: type[T]) -> list[T]:
    # A Tensor is iterable, and iterating over it can queue ops.
    if isinstance(items, Tensor) or not np.iterable(items):
        found = type(items).__name__
        raise InvalidArgument(f"{what}: expected a list of {kind.__name__}s, not {found}")
    listed = list(items)
    if not listed:
        raise InvalidArgument(f"{what}: the list of {kind.__name__}s is empty")
    for index, item in enumerate(listed):
        if not isinstance(item, kind):
            found = type(item).__name__
            raise InvalidArgument(f"{what}: item {index} must be a {kind.__name__}, not {found}")
    return listed


def _require_distinct_and_open(what: str, sessions: list[Session]) -> None:
    seen = set()
    for session in sessions:
        if session in seen:
            raise InvalidArgument(f"{what}: {session.name} takes part more than once")
        seen.add(session)
        sender_of(session).mailbox.require_open()
