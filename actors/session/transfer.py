"""The message in which a tensor crosses from one session to another."""

import itertools
from typing import Any, NamedTuple, Protocol

from tensact.actors.core.address import WAKE, Message
from tensact.actors.core.unseen_errors import UnseenFailures
from tensact.tensors.failure import Failure
from tensact.tensors.spec import Spec

_numbers = itertools.count()


class TransferMessage(NamedTuple):
    """A frame's msgpack header, with the payload beside it and never inside it."""

    header: bytes
    payload: Any


class Target(Protocol):
    """The receiving session's mailbox."""

    name: str
    unseen: UnseenFailures
    takes_gpu_arrays: bool

    def post(self, message: Message) -> None: ...


class Transfer:
    """What a Send and its Receive share. The source delivers, and never waits for the target."""

    __slots__ = ("arrived", "cost", "number", "shares", "source", "spec", "target")

    def __init__(self, spec: Spec, target: Target, shares: bool, source: str = "") -> None:
        # A worker replaces this with the number that the transfer has in the app.
        self.number = next(_numbers)
        self.spec = spec
        self.source = source  # The sending session's name, for the report of a hang.
        self.target = target
        # Whether the payload is the frozen buffer itself.
        self.shares = shares
        self.cost = 0 if shares else spec.nbytes
        # The first entry stands: a killed source's refusal can race with its own delivery.
        self.arrived: list[TransferMessage | Failure] = []

    def deliver(self, outcome: TransferMessage | Failure) -> None:
        self.arrived.append(outcome)
        self.target.post(WAKE)
