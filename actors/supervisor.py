"""The supervisor: starts devices, and restarts those that die."""

import time
from dataclasses import dataclass, field
from typing import Any

from tensact.actors.address import Address, Drain, Message
from tensact.actors.base import Parent
from tensact.actors.device_actor import DeviceActor, OpenSession
from tensact.actors.messages import Request
from tensact.actors.selector import SelectorActor
from tensact.backends.backend import ProvidesSessions
from tensact.backends.blas import BlasLimit
from tensact.backends.ledger import DeviceMemory
from tensact.tensors.errors import DeviceLost, RuntimeStateError
from tensact.tensors.failure import Failure
from tensact.tensors.policy import PolicyBoard

MAX_RESTARTS = 5
RESTART_PERIOD_SECONDS = 60.0


@dataclass(eq=False)
class DeviceSlot:
    """A device across its restarts. Once spawned, only the supervisor replaces its address."""

    name: str
    backend: ProvidesSessions
    address: Address
    memory: DeviceMemory
    restarts: int = 0
    recent_restarts: list[float] = field(default_factory=list)
    # Why it will not be restarted again.
    retired: Failure | None = None

    @property
    def is_closed(self) -> bool:
        """Closed by the app, and not merely given up on."""
        if self.retired is None or isinstance(self.retired.error, DeviceLost):
            return False
        return self.address.dead is not None


@dataclass(slots=True)
class Spawn(Request):
    slot: DeviceSlot


@dataclass
class ToDevice(Message):
    """For whichever actor now runs a device, so that it cannot miss a restart."""

    slot: DeviceSlot
    message: OpenSession

    def refuse(self, failure: Failure) -> None:
        self.message.refuse(failure)


class SupervisorAddress(Address):
    slots: tuple[DeviceSlot, ...] = ()


class Supervisor(Parent):
    address: SupervisorAddress

    def __init__(
        self,
        address: SupervisorAddress,
        selector: Address,
        board: PolicyBoard,
        blas_limit: BlasLimit | None,
    ) -> None:
        super().__init__(address, None)
        self._board = board
        self._blas_limit = blas_limit
        self.adopt(selector, SelectorActor, board)

    def on_receive(self, message: Any) -> None:
        if not isinstance(message, Spawn | ToDevice):
            super().on_receive(message)
        elif self.draining:
            message.refuse(Failure(RuntimeStateError(f"{self.address.name} is closed")))
        elif isinstance(message, Spawn):
            self.address.slots += (message.slot,)
            self._start(message.slot)
            message.reply.settle(None)
        else:
            slot = message.slot
            self._restart_if_lost(slot)
            if slot.retired is None:
                slot.address.post(message.message)
            else:
                message.refuse(slot.retired)

    def on_child_ended(self, child: Address) -> None:
        for slot in self.address.slots:
            if slot.address is child:
                self._restart_if_lost(slot)
        self.address.slots = tuple(slot for slot in self.address.slots if not slot.is_closed)

    def on_exit(self) -> None:
        if self._blas_limit is not None:
            self._blas_limit.release()

    def _start(self, slot: DeviceSlot) -> None:
        self.adopt(slot.address, DeviceActor, slot.backend, self._board)

    def _restart_if_lost(self, slot: DeviceSlot) -> None:
        death = slot.address.dead
        if death is None or slot.retired is not None or self.draining:
            return
        now = time.monotonic()
        recent = [when for when in slot.recent_restarts if now - when < RESTART_PERIOD_SECONDS]
        if len(recent) >= MAX_RESTARTS:
            limit = f"{MAX_RESTARTS} restarts in {RESTART_PERIOD_SECONDS:.0f} s"
            slot.retired = Failure(DeviceLost(f"{death.error}; it stays down after {limit}"))
            return
        lost, slot.address = slot.address, Address(slot.name)
        slot.address.unseen.add(*(f for node in lost.tree() for f in node.unseen.take()))
        slot.recent_restarts = [*recent, now]
        slot.restarts += 1
        self._start(slot)
        if slot.retired is not None:  # Its handle was closed meanwhile.
            slot.address.post(Drain())
