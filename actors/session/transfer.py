"""The message in which a tensor crosses from one session to another."""

import itertools
from typing import Any, NamedTuple

from tensact.actors.core.address import WAKE, Address
from tensact.tensors.failure import Failure
from tensact.tensors.spec import Spec

_numbers = itertools.count()


class TransferMessage(NamedTuple):
    """A frame's msgpack header, with the payload beside it and never inside it."""

    header: bytes
    payload: Any


class Transfer:
    """What a Send and its Receive share. The source delivers, and never waits for the target."""

    __slots__ = ("arrived", "cost", "number", "shares", "source", "spec", "target")

    def __init__(self, spec: Spec, target: Address, shares: bool, source: str = "") -> None:
        # A worker's stand-in takes the app's, or None if it stands for a cancelled op.
        self.number: int | None = next(_numbers)
        self.spec = spec
        self.source = source  # A name, for the account of a hang.
        self.target = target
        # Whether the payload is the frozen buffer itself.
        self.shares = shares
        self.cost = 0 if shares else spec.nbytes
        # The first entry stands: a killed source's refusal can race with its own delivery.
        self.arrived: list[TransferMessage | Failure] = []

    def deliver(self, outcome: TransferMessage | Failure) -> None:
        self.arrived.append(outcome)
        self.target.post(WAKE)
