"""Device: the handle to a device actor, which stays good across restarts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from tensact.actors.core.address import Address
from tensact.actors.core.futures import wait_for_all
from tensact.actors.core.replies import Reply, refuse_on_actor_thread, seconds
from tensact.actors.core.scheduling import Deadline, scheduling
from tensact.actors.core.stopping import abort, finish
from tensact.actors.hosting.waits import await_actor, refuse_endless_wait, wait_for_actor
from tensact.actors.session.device_actor import OpenSession
from tensact.actors.session.mailbox import (
    DEFAULT_PENDING_BYTES,
    DEFAULT_PENDING_OPS,
    Limits,
    Mailbox,
    OnFull,
)
from tensact.actors.supervision.placement import SessionDefaults
from tensact.actors.supervision.supervisor import DeviceSlot, Review, Spawn, ToDevice
from tensact.actors.supervision.watches import DeviceEvent
from tensact.backends.execution.ledger import SessionMemory
from tensact.closable import Closable, Closed
from tensact.session import Session
from tensact.session_names import SessionNames
from tensact.tensors.arguments import at_least
from tensact.tensors.errors import RuntimeStateError
from tensact.tensors.failure import Failure

if TYPE_CHECKING:
    from tensact.hosting.handle import ActorHandle
    from tensact.hosting.homes import Hosting

DEFAULT_PENDING_CALLS = 1024
# How long a caller waits for a device to start, or to open a session.
START_SECONDS = 120.0


class Device(Closable):
    """Made by `Runtime.spawn`. Closing it closes its sessions and hosted actors."""

    def __init__(
        self,
        runtime: object,
        supervisor: Address,
        slot: DeviceSlot,
        defaults: SessionDefaults,
        on_close: Callable[[], object],
        kept: set[object],
    ) -> None:
        self._runtime = runtime  # A runtime stays open while the app holds one of its devices.
        self._supervisor = supervisor
        self._on_close = on_close
        self._slot = slot
        self._defaults = defaults
        self._hosting: list[Hosting] = []
        self._kept = kept
        self._session_names = SessionNames(slot.name)

    @property
    def name(self) -> str:
        """How errors and statistics refer to it."""
        return self._slot.name

    @property
    def pid(self) -> int | None:
        """The process that its sessions run in, or None while it is down and once it is closed."""
        address = self._slot.address
        return address.pid if address.dead is None else None

    def __repr__(self) -> str:
        return f"Device({self.name!r})"

    def watch(self, callback: Callable[[DeviceEvent], object]) -> Callable[[], None]:
        """Call `callback(event)` for each loss, each restart and the final stop, in order.

        It runs on a thread of its own, and may use the device; what it raises is logged. An
        `async def` callback runs on the event loop that registers it. A device that has already
        stopped reports that. Gives a function that ends the watch.

        >>> events, spare = [], rt.spawn("cpu")
        >>> unwatch = spare.watch(events.append)
        >>> spare.close()
        >>> events[0].kind
        'stopped'
        """
        if self._supervisor.inherited and self._supervisor.dead is not None:
            raise self._supervisor.dead.report()
        return self._slot.watches.add(self.name, callback, self._kept)

    def session(
        self,
        *,
        name: str | None = None,
        threads: int | None = None,
        memory_limit: int | None = None,
        max_pending_ops: int = DEFAULT_PENDING_OPS,
        max_pending_bytes: int = DEFAULT_PENDING_BYTES,
        on_full: OnFull = "block",
        timeout: float | None = START_SECONDS,
    ) -> Session:
        """Open a session, with a thread and a queue of its own.

        `name` follows the device's in errors, statistics and traces. If an open session of the
        device has it already, this one's ends in "#2", "#3" and so on.

        `threads` bounds its own kernels, and defaults to the device's. An op that would take its
        tensors past `memory_limit` bytes fails with `OutOfMemory`. When either bound on
        pending work is reached, a sender blocks, or with `on_full="raise"` gets `Overloaded`.
        `timeout` bounds this call, which waits while the device is frozen or restarting.

        >>> s = device.session(max_pending_ops=64, on_full="raise")
        """
        limits = Limits(max_pending_ops, max_pending_bytes, on_full)
        with self._opening(name, threads, memory_limit, limits, timeout) as session:
            session.sync(timeout)
        return session

    async def asession(
        self,
        *,
        name: str | None = None,
        threads: int | None = None,
        memory_limit: int | None = None,
        max_pending_ops: int = DEFAULT_PENDING_OPS,
        max_pending_bytes: int = DEFAULT_PENDING_BYTES,
        on_full: OnFull = "block",
        timeout: float | None = START_SECONDS,
    ) -> Session:
        """`session`, without blocking the event loop."""
        limits = Limits(max_pending_ops, max_pending_bytes, on_full)
        with self._opening(name, threads, memory_limit, limits, timeout) as session:
            await session.async_sync(timeout)
        return session

    @contextmanager
    def _opening(
        self,
        name: str | None,
        threads: int | None,
        memory_limit: int | None,
        limits: Limits,
        timeout: float | None,
    ) -> Iterator[Session]:
        """Open a session, and end it again if its caller's wait fails or is abandoned."""
        refuse_on_actor_thread("session")
        timeout = seconds("session", timeout)
        threads = (
            self._defaults.threads
            if threads is None
            else at_least("session", "threads", threads, 1)
        )
        if memory_limit is not None:
            memory_limit = at_least("session", "memory_limit", memory_limit, 0)
        mailbox = self._session_names.claim(name, partial(self._new_mailbox, limits, memory_limit))
        if self._defaults.debug:
            from tensact.origins import note_origins

            note_origins(mailbox)
        session = Session(self, self._slot, mailbox, threads)
        if (hook := self._slot.hook) is not None and hook.thread is scheduling.current_thread():
            hook.opened.add(mailbox)
        try:
            self._supervisor.post(ToDevice(self._slot, OpenSession(mailbox, threads)))
            yield session
        except BaseException as error:
            mailbox.kill(Failure(RuntimeStateError(f"{mailbox.name} was abandoned as it opened")))
            if isinstance(error, TimeoutError):
                raise TimeoutError(f"session: {self.name} opened none within {timeout} s") from None
            raise

    def host(
        self,
        factory: Callable[[Session], Any],
        *,
        name: str | None = None,
        max_pending: int = DEFAULT_PENDING_CALLS,
        max_pending_bytes: int = DEFAULT_PENDING_BYTES,
        timeout: float | None = None,
    ) -> "ActorHandle":
        """Build `factory(session)` on an actor of its own beside this device, and wait for it.

        The factory gets that actor's own session, and runs again after each restart. The object's
        methods then run there one at a time. With a `name`, the object is built only once, and
        later calls get the same one. Past either bound on unanswered calls, a call is `Overloaded`.

        >>> words = device.host(lambda s: "a few words")
        >>> words.split().result()
        ['a', 'few', 'words']
        """
        from tensact.hosting.handle import address_of, completed

        refuse_on_actor_thread("host")
        timeout, limits = seconds("host", timeout), (max_pending, max_pending_bytes)
        with self._actors().starting(self, factory, name, limits) as handle:
            address = address_of(handle)
            if not wait_for_actor(address.name, address.needed, address.built, timeout):
                raise TimeoutError(f"host: {address.name} was not built within {timeout} s")
            address.built.result()
        return completed(handle)

    async def ahost(
        self,
        factory: Callable[[Session], Any],
        *,
        name: str | None = None,
        max_pending: int = DEFAULT_PENDING_CALLS,
        max_pending_bytes: int = DEFAULT_PENDING_BYTES,
        timeout: float | None = None,
    ) -> "ActorHandle":
        """`host`, without blocking the event loop."""
        import asyncio

        from tensact.hosting.handle import address_of, completed

        with self._actors().starting(
            self, factory, name, (max_pending, max_pending_bytes)
        ) as handle:
            address = address_of(handle)
            async with asyncio.timeout(seconds("ahost", timeout)):
                await await_actor(address.name, address.needed, address.built)
        return completed(handle)

    def _actors(self) -> "Hosting":
        from tensact.hosting.homes import Hosting

        if not self._hosting:  # Of two threads that both add one, the first counts.
            self._hosting.append(Hosting(self._supervisor, self._slot, self._defaults))
        return self._hosting[0]

    def _new_mailbox(self, limits: Limits, memory_limit: int | None, name: str) -> Mailbox:
        memory = SessionMemory(self._slot.memory, name, memory_limit)
        return self._slot.placed.mailbox(name, limits, memory)

    def _refuse_own_threads(self, what: str) -> None:
        super()._refuse_own_threads(what)
        refuse_endless_wait(
            f"{what}: {self.name}", lambda: [node.thread for node in self._slot.address.tree()]
        )

    def _close(self, timeout: float | None) -> Closed:
        """Its hosted actors finish first. Their proxies outlive restarts, so are not under it."""
        actors, deadline = list(self._slot.hosted), Deadline(timeout)
        try:
            if wait_for_all([f for each in actors for f in each.work_so_far()], deadline.left()):
                for each in reversed(actors):
                    finish(each, deadline.left(), "close")
            late = [each.name for each in actors if each.is_busy()]
        except BaseException:
            self._abort()
            raise
        self._abort_actors("was closed before its work was done")
        closed = super()._close(deadline.left())
        lateness = f"{', '.join(late)} still had work after {timeout} s" if late else None
        return Closed([*actors, *closed.tree], lateness or closed.lateness)

    def _abort(self) -> None:
        self._abort_actors("was closed by an error in its with block")
        super()._abort()

    def _abort_actors(self, reason: str) -> None:
        for each in list(self._slot.hosted):
            if each.dead is None:
                abort(each, reason)

    def _begin_close(self) -> Address:
        self._slot.retired = Failure(RuntimeStateError(f"{self.name} is closed"))
        self._on_close()
        self._supervisor.post(Review(self._slot))  # It may be waiting for a restart.
        return self._slot.address


def slot_of(device: Device) -> DeviceSlot:
    return device._slot


@contextmanager
def starting(device: Device, reply: Reply) -> Iterator[None]:
    """Start a device, and end it again if its caller's wait fails or is abandoned."""
    try:
        device._supervisor.post(Spawn(reply, device._slot))
        yield
    except BaseException:
        closed = Failure(RuntimeStateError(f"{device.name} was abandoned as it started"))
        device._begin_close().kill(closed)
        raise
