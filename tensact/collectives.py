"""Collectives over sessions, made of ordinary transfers and ops.

Each call queues its work and returns one new, writable tensor for each session, in the order given.
It waits for no value, though a full session holds up its sender as it does for any op.
"""

from collections.abc import Iterable
from typing import TypeVar

import numpy as np

from tensact.sender import require_tensor, sender_of
from tensact.session import Session
from tensact.tensor import Tensor
from tensact.tensors import dtypes
from tensact.tensors.errors import DTypeMismatch, InvalidArgument, ShapeMismatch, Unsupported

__all__ = ["all_gather", "all_reduce", "broadcast"]

T = TypeVar("T")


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

    The first tensor's session adds, and the others get copies, so all hold the same bits.

    >>> ta.collectives.all_reduce([s.tensor([1, 2]), other.tensor([10, 20])])[1].get()
    array([11, 22])
    """
    parts = _one_on_each_session("all_reduce", tensors)
    if dtypes.NAMES[parts[0].dtype] in dtypes.FLOAT8S:
        raise Unsupported(f"all_reduce: {parts[0].dtype} is for storage; convert it with astype")
    total = _private_copy(parts[0])
    for part in parts[1:]:
        total.session.add(total, part.to(total.session), out=total)
    return _spread(total, [part.session for part in parts])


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
