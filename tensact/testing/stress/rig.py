"""The devices, shared sessions and hosted actors that programs run on, and that faults strike."""

import weakref
from collections.abc import Sequence
from typing import Any

from tensact.actors.core.address import Address
from tensact.device import Device, slot_of
from tensact.runtime import Runtime
from tensact.sender import sender_of
from tensact.session import Session
from tensact.tensors.errors import (
    BackendError,
    Cancelled,
    DeviceLost,
    IndexOutOfRange,
    OutOfMemory,
    Overloaded,
    TensactError,
)
from tensact.testing.stress.causes import ENDINGS, Cause, Damage, loss_of
from tensact.testing.stress.journal import Host

# Each device's sessions, as (pending ops, pending bytes): small, so that senders meet full queues.
QUEUES = ((4, 1 << 16), (32, 1 << 22))
# Spawn the devices with this, so that the supervisor never gives up on one.
MAX_RESTARTS = 1 << 30
# Long enough for calls to meet a back-off, and short enough that a run is not spent in them.
_MAX_RESTART_DELAY = 0.01


def expect_losses(device: Device) -> None:
    """A device that is taken down on purpose comes back quickly, and does not flood the log."""
    slot_of(device).backoff.max_delay = _MAX_RESTART_DELAY
    slot_of(device).is_logged = False


class Rig:
    """One thread at a time may change it. Any thread may read `sessions`."""

    def __init__(
        self, rt: Runtime, devices: Sequence[Device], queues: Sequence[tuple[int, int]] = QUEUES
    ) -> None:
        self.rt = rt
        self.devices = list(devices)
        # The first of several is spared: it must never notice a loss, and it keeps any leak.
        self.mortal = self.devices[1:] or self.devices
        self.damage = Damage()
        # How many times a fault has set out to take a device down.
        self.losses = 0
        # Those that were replaced too, for as long as a program holds them.
        self._opened: list[weakref.ref[Session]] = []
        self._doomed: list[Address] = []
        self._places = [(device, *queue) for device in devices for queue in queues]
        self.sessions = [self._open(index) for index in range(len(self._places))]
        self.hosts: list[Host] = []

    def add_session(self, device: Device) -> None:
        self._places.append((device, *QUEUES[-1]))
        self.sessions.append(self._open(len(self.sessions)))

    def add_hosts(self, devices: Sequence[Device]) -> None:
        for device in devices:
            self.hosts.append(Host(device, f"journal-{len(self.hosts)}"))

    def _open(self, index: int, **options: Any) -> Session:
        device, ops, nbytes = self._places[index]
        options = {"max_pending_ops": ops, "max_pending_bytes": nbytes, **options}
        doomed = slot_of(device).address in self._doomed and slot_of(device).address.dead is None
        try:
            session = device.session(**options)
        except DeviceLost:
            if not doomed:
                raise
            return self._open(index, **options)
        if doomed:
            self.damage.note(session, loss_of(device))
        self._opened = [*(each for each in self._opened if each()), weakref.ref(session)]
        if options.get("memory_limit") is not None:
            self.damage.note(session, Cause(OutOfMemory, f"{session.name} already holds"))
        if options.get("on_full") == "raise":
            self.damage.note(session, Cause(Overloaded, f"{session.name} is full"))
        return session

    def replace(self, index: int, **options: Any) -> None:
        """The old session serves the programs that hold it, and closes when they drop it."""
        self.sessions[index] = self._open(index, **options)

    def note_loss(self, device: Device) -> None:
        """That covers the sessions that open on it before it is down."""
        self._doomed = [*(each for each in self._doomed if not each.dead), slot_of(device).address]
        self.losses += 1
        for host in self.hosts:
            host.losses += host.device is device
        expect_losses(device)
        for reference in self._opened:
            if (session := reference()) is not None and session.device is device:
                self.damage.note(session, loss_of(device))

    def is_losing_a_device(self) -> bool:
        return any(address.dead is None for address in self._doomed)

    def losses_over(self) -> int:
        """How many of the losses can no longer reach a session that is opened from now on."""
        return self.losses - self.is_losing_a_device()

    def repair(self) -> None:
        """Put a plain session in the place of each that has ended. Waits for any restart."""
        for index, session in enumerate(self.sessions):
            if sender_of(session).mailbox.dead is not None:
                self.replace(index)
        if not self.is_losing_a_device():
            for host in self.hosts:
                host.await_fresh_object()


def is_planted(error: TensactError) -> bool:
    """Whether a fault can have left this error for a `close` to raise."""
    if type(error) is BackendError:
        return "planted by action" in str(error)
    return type(error) in (*ENDINGS, OutOfMemory, IndexOutOfRange, Cancelled)
