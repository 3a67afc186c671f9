"""The selector actor, which owns the policy and publishes each new one."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from tensact.actors.core.actor import Actor
from tensact.actors.core.address import Address
from tensact.actors.core.replies import Reply
from tensact.actors.session.messages import Request
from tensact.tensors.errors import as_tensact_error
from tensact.tensors.failure import Failure
from tensact.tensors.policy import PolicyBoard
from tensact.tensors.selection import TensorConfig


@dataclass(slots=True)
class Configure(Request):
    config: TensorConfig | None


class Calibrate(Request):
    __slots__ = ()


class SelectorActor(Actor):
    def __init__(self, address: Address, supervisor: Address, board: PolicyBoard) -> None:
        super().__init__(address, supervisor)
        self._board = board

    def on_receive(self, message: Any) -> None:
        board = self._board
        if isinstance(message, Configure):
            board.policy = dataclasses.replace(board.policy, config=message.config)
            message.reply.settle(None)
        elif isinstance(message, Calibrate):
            self._calibrate(message.reply)

    def _calibrate(self, reply: Reply) -> None:
        try:
            from tensact.backends.calibration import calibrate

            costs = calibrate()
        except Exception as error:  # Such as a lack of memory. The old costs still serve.
            reply.fail(Failure(as_tensact_error("calibrate", error)))
        else:
            self._board.policy = dataclasses.replace(self._board.policy, costs=costs)
            reply.settle(None)
