"""The device actor: owns its sessions' lives. No op passes through it."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tensact.actors.core.actor import Parent
from tensact.actors.core.address import Address, Message
from tensact.actors.core.stopping import WatchedAddress
from tensact.actors.session.counters import DeviceCounters
from tensact.actors.session.mailbox import Mailbox
from tensact.actors.session.messages import Request
from tensact.actors.session.session_actor import SessionActor
from tensact.backends.interface.backend import ProvidesSessions, with_threads
from tensact.tensors.errors import DeviceLost, RuntimeStateError, TensactError
from tensact.tensors.failure import Failure
from tensact.tensors.policy import PolicyBoard


@dataclass
class OpenSession(Message):
    """Start the actor behind a mailbox. Its owner learns the outcome from the mailbox."""

    mailbox: Mailbox
    threads: int | None

    def refuse(self, failure: Failure) -> None:
        self.mailbox.kill(failure)


class Ready(Request):
    """Reply with the device's process id, once it is running."""

    __slots__ = ()


class DeviceAddress(WatchedAddress):
    # None until the device is running.
    pid: int | None = None
    is_closing = False

    def __init__(self, name: str) -> None:
        super().__init__(name)
        # A device's slot replaces these with its own, which last across restarts.
        self.counters = DeviceCounters()
        self.watches_told: Callable[[float], None] = lambda timeout: None

    def stop_accepting(self) -> None:
        self.is_closing = True

    def wait_for_watches(self, timeout: float) -> None:
        self.watches_told(timeout)


class DeviceOwner(Parent):
    """What a device does on any placement."""

    address: DeviceAddress

    def stop_error(self) -> TensactError:
        return DeviceLost(f"{self.address.name} was lost: its actor was stopped")

    def on_receive(self, message: Any) -> None:
        if isinstance(message, Ready):
            message.reply.settle(self.address.pid)
        elif not isinstance(message, OpenSession):
            super().on_receive(message)
        elif self.draining:
            message.refuse(Failure(RuntimeStateError(f"{self.address.name} is closed")))
        else:
            self.address.counters.add(message.mailbox)
            self.open_session(message)

    def on_child_ended(self, child: Address) -> None:
        self.address.counters.remove(child)

    def on_exit(self) -> None:
        self.address.counters.remove(*self.address.children)

    def open_session(self, message: OpenSession) -> None:
        raise NotImplementedError


class DeviceActor(DeviceOwner):
    """A device whose sessions run in this process."""

    def __init__(
        self,
        address: DeviceAddress,
        supervisor: Address | None,
        backend: ProvidesSessions,
        board: PolicyBoard,
    ) -> None:
        super().__init__(address, supervisor)
        address.pid = os.getpid()
        self._backend = backend
        self._board = board

    def open_session(self, message: OpenSession) -> None:
        backend = self._backend
        if message.threads is not None:
            backend = with_threads(backend, message.threads)
        self.adopt(message.mailbox, SessionActor, backend, self._board)
