"""The supervisor: starts devices, and restarts those that die."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tensact.actors.address import Address, Drain, Message
from tensact.actors.base import Actor, Parent
from tensact.actors.device_actor import DeviceAddress, Ready
from tensact.actors.messages import Request
from tensact.actors.placement import Placed
from tensact.actors.scheduling import scheduling
from tensact.actors.segments import LeaseEnded, SegmentPool
from tensact.actors.selector import SelectorActor
from tensact.actors.waiting import thread_role
from tensact.backends.blas import BlasLimit
from tensact.backends.ledger import DeviceMemory
from tensact.tensors.errors import DeviceLost, RuntimeStateError, as_tensact_error
from tensact.tensors.failure import Failure
from tensact.tensors.policy import PolicyBoard

MAX_RESTARTS = 5
RESTART_PERIOD_SECONDS = 60.0

_log = logging.getLogger("tensact")


@dataclass(eq=False)
class DeviceSlot:
    """A device across its restarts. Once spawned, only the supervisor replaces its address."""

    name: str
    placed: Placed
    address: DeviceAddress
    memory: DeviceMemory
    max_restarts: int
    # Gives the app's hook, while it has one.
    on_restart: Callable[[], Callable[[], object] | None] = lambda: None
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
    """Reply once the device is running."""

    slot: DeviceSlot


@dataclass
class ToDevice(Message):
    """For whichever actor now runs a device, so that it cannot miss a restart."""

    slot: DeviceSlot
    message: Message

    def refuse(self, failure: Failure) -> None:
        self.message.refuse(failure)


class SupervisorAddress(Address):
    slots: tuple[DeviceSlot, ...] = ()

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.pool = SegmentPool(self.inbox.put)
        self.on_fork = self.pool.disown


class RestartHook(Actor):
    """Runs an app's `on_restart` once, on a thread of its own, where it may wait for sessions."""

    def __init__(self, address: Address, supervisor: Address, hook: Callable[[], object]) -> None:
        super().__init__(address, supervisor)
        self._hook = hook

    def run(self) -> None:
        thread_role.is_actor = False
        try:
            self._hook()
        except RuntimeStateError as error:  # Lost again, or closing: the app hears either way.
            _log.warning("%s was cut short: %s", self.address.name, error)
        except BaseException as error:
            _log.exception("%s failed", self.address.name)
            self.address.unseen.add(Failure(as_tensact_error(self.address.name, error)))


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
        if isinstance(message, LeaseEnded):
            self.address.pool.trim()
        elif not isinstance(message, Spawn | ToDevice):
            super().on_receive(message)
        elif self.draining:
            message.refuse(Failure(RuntimeStateError(f"{self.address.name} is closed")))
        elif isinstance(message, Spawn):
            self.address.slots += (message.slot,)
            self._start(message.slot)
            message.slot.address.post(Ready(message.reply))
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
        self.address.pool.close()
        if self._blas_limit is not None:
            self._blas_limit.release()

    def _start(self, slot: DeviceSlot) -> None:
        self.adopt(slot.address, slot.placed.actor, slot.placed.settings, self._board)

    def _restart_if_lost(self, slot: DeviceSlot) -> None:
        death = slot.address.dead
        if death is None or slot.retired is not None or self.draining:
            return
        if slot.address.pid is None and not slot.restarts:  # `spawn` raises the cause.
            slot.retired = Failure(RuntimeStateError(f"{slot.name} never started"))
            return
        now = scheduling.monotonic()
        recent = [when for when in slot.recent_restarts if now - when < RESTART_PERIOD_SECONDS]
        if len(recent) >= slot.max_restarts:
            limit = f"{slot.max_restarts} restarts in {RESTART_PERIOD_SECONDS:.0f} s"
            slot.retired = Failure(DeviceLost(f"{death.error}; it stays down after {limit}"))
            return
        lost, slot.address = slot.address, DeviceAddress(slot.name)
        slot.address.unseen.add(*(f for node in lost.tree() for f in node.unseen.take()))
        slot.recent_restarts = [*recent, now]
        slot.restarts += 1
        self._start(slot)
        if slot.retired is not None:  # Its handle was closed meanwhile.
            slot.address.post(Drain())
        elif (hook := slot.on_restart()) is not None:
            self.adopt(Address(f"{slot.name}/on_restart"), RestartHook, hook)
