"""Device: the handle to a device actor, which stays good across restarts."""

import itertools
from typing import TYPE_CHECKING

from tensact.actors.address import Address
from tensact.actors.closing import Closable
from tensact.actors.device_actor import OpenSession, Ready
from tensact.actors.mailbox import (
    DEFAULT_PENDING_BYTES,
    DEFAULT_PENDING_OPS,
    Limits,
    OnFull,
)
from tensact.actors.session import Session
from tensact.actors.supervisor import DeviceSlot, ToDevice
from tensact.actors.waiting import Waiter, refuse_on_actor_thread
from tensact.backends.ledger import SessionMemory
from tensact.tensors.arguments import at_least
from tensact.tensors.errors import RuntimeStateError
from tensact.tensors.failure import Failure

if TYPE_CHECKING:
    from tensact.actors.runtime import Runtime


class Device(Closable):
    """Made by `Runtime.spawn`. Closing it closes its sessions."""

    def __init__(self, runtime: "Runtime", slot: DeviceSlot, threads: int | None) -> None:
        self._runtime = runtime
        self._slot = slot
        self._threads = threads
        self._session_numbers = itertools.count()

    @property
    def name(self) -> str:
        """How errors and statistics refer to it."""
        return self._slot.name

    @property
    def pid(self) -> int:
        """The process that its sessions run in. During a restart, this waits for the new one."""
        address = self._slot.address
        if address.dead is None and address.pid is not None:
            return address.pid
        waiter: Waiter[int] = Waiter("pid")
        self._runtime._supervisor.post(ToDevice(self._slot, Ready(waiter)))
        return waiter.wait()

    def __repr__(self) -> str:
        return f"Device({self.name!r})"

    def session(
        self,
        *,
        threads: int | None = None,
        memory_limit: int | None = None,
        max_pending_ops: int = DEFAULT_PENDING_OPS,
        max_pending_bytes: int = DEFAULT_PENDING_BYTES,
        on_full: OnFull = "block",
    ) -> Session:
        """Open a session, with a thread and a queue of its own.

        `threads` bounds its own kernels, and defaults to the device's. An op that would take its
        tensors past `memory_limit` bytes fails with `OutOfMemory`. When either bound on
        pending work is reached, a sender blocks, or with `on_full="raise"` gets `Overloaded`.
        """
        session = self._open(
            threads, memory_limit, Limits(max_pending_ops, max_pending_bytes, on_full)
        )
        session.sync()
        return session

    async def asession(
        self,
        *,
        threads: int | None = None,
        memory_limit: int | None = None,
        max_pending_ops: int = DEFAULT_PENDING_OPS,
        max_pending_bytes: int = DEFAULT_PENDING_BYTES,
        on_full: OnFull = "block",
    ) -> Session:
        """`session`, without blocking the event loop."""
        session = self._open(
            threads, memory_limit, Limits(max_pending_ops, max_pending_bytes, on_full)
        )
        await session.async_sync()
        return session

    def _open(self, threads: int | None, memory_limit: int | None, limits: Limits) -> Session:
        refuse_on_actor_thread("session")
        threads = self._threads if threads is None else at_least("session", "threads", threads, 1)
        name = f"{self.name}/session-{next(self._session_numbers)}"
        if memory_limit is not None:
            memory_limit = at_least("session", "memory_limit", memory_limit, 0)
        memory = SessionMemory(self._slot.memory, name, memory_limit)
        mailbox = self._slot.placed.mailbox(name, limits, memory)
        # The handle exists first, so that an abandoned wait drops it and so closes the session.
        session = Session(self, mailbox, threads)
        self._runtime._supervisor.post(ToDevice(self._slot, OpenSession(mailbox, threads)))
        return session

    def _begin_close(self) -> Address:
        self._slot.retired = Failure(RuntimeStateError(f"{self.name} is closed"))
        self._runtime._hooks.pop(self.name, None)
        return self._slot.address
