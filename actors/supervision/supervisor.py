"""The supervisor: starts devices, and restarts those that die."""

import logging
import queue
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tensact.actors.core.actor import Parent
from tensact.actors.core.address import Address, Drain, Message, lose_device
from tensact.actors.core.log_relay import LogRelay
from tensact.actors.core.scheduling import Deadline, scheduling
from tensact.actors.core.stopping import WatchedAddress
from tensact.actors.remote.segments import SegmentPool, Trim
from tensact.actors.session.device_actor import DeviceAddress, Ready
from tensact.actors.session.messages import Request
from tensact.actors.supervision.placement import Placed
from tensact.actors.supervision.restart_hook import HookAddress, RestartHook
from tensact.actors.supervision.restarts import RESTART_PERIOD_SECONDS, Backoff
from tensact.actors.supervision.selector_actor import SelectorActor
from tensact.actors.supervision.watches import DeviceEvent, EventKind, Watches
from tensact.backends.execution.ledger import DeviceMemory
from tensact.backends.system.blas import BlasLimit
from tensact.tensors.error_copies import private_copy
from tensact.tensors.errors import DeviceLost, RuntimeStateError, TensactError
from tensact.tensors.failure import Failure
from tensact.tensors.policy import PolicyBoard

MAX_RESTARTS = 5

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
    backoff: Backoff = field(default_factory=Backoff)
    # Whether its losses are logged. The stress tester, which causes them, turns this off.
    is_logged: bool = True
    # Why it will not be restarted again.
    retired: Failure | None = None
    # From a loss until the device runs again, and the messages that wait for that.
    is_down: bool = False
    held: list[Message] = field(default_factory=list)
    # The last of its addresses whose end has been dealt with.
    ended: DeviceAddress | None = None
    # When the last restart came up. None if it has failed.
    up_since: float | None = None
    # The actor that is running the hook, and whether the last restart still needs its call.
    hook: HookAddress | None = None
    is_hook_due: bool = False
    watches: Watches = field(default_factory=Watches)
    # Its hosted actors, oldest first. Any thread may add or remove one, so readers take a copy.
    hosted: dict[Any, None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.address.watches_told = self.watches.wait

    def replace_address(self) -> None:
        address = DeviceAddress(self.name)
        address.counters, address.watches_told = self.address.counters, self.watches.wait
        self.address = address

    def publish(self, kind: EventKind, error: TensactError | None = None) -> None:
        error = error and private_copy(error)
        self.watches.publish(DeviceEvent(kind, self.name, self.address.pid, error, self.restarts))

    @property
    def is_ready(self) -> bool:
        """Running, and neither closing nor restarting. The app's hook is part of a restart."""
        address = self.address
        is_running = address.pid is not None and address.dead is None and not address.is_closing
        is_restarting = self.is_down or self.is_hook_due or self.hook is not None
        return is_running and self.retired is None and not is_restarting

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
    """A message for a device. If the device is down, it is held until the restart."""

    slot: DeviceSlot
    message: Message

    def refuse(self, failure: Failure) -> None:
        self.message.refuse(failure)


@dataclass
class Review(Message):
    """A device has come up, or its handle has been closed."""

    slot: DeviceSlot


@dataclass
class _ReviewWhenReady:
    """The Reply to a restarted device's `Ready`."""

    supervisor: Address
    slot: DeviceSlot

    def begin(self) -> bool:
        return True

    def settle(self, value: Any) -> None:
        self.supervisor.post(Review(self.slot))

    def fail(self, failure: Failure, error: BaseException | None = None) -> None:
        """The supervisor hears of the device's end, as of any child's."""


class SupervisorAddress(WatchedAddress):
    slots: tuple[DeviceSlot, ...] = ()

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.pool = SegmentPool(self.inbox.put)
        self.on_fork = self.pool.disown

    def wait_for_watches(self, timeout: float) -> None:
        deadline = Deadline(timeout)
        for slot in self.slots:
            slot.watches.wait(deadline.left() or 0.0)


class Supervisor(Parent):
    address: SupervisorAddress
    is_root = True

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
        self._relay = LogRelay(address.name)
        self._restart_at: dict[DeviceSlot, float] = {}
        self._trim_at: float | None = None
        self.adopt(selector, SelectorActor, board)

    def run(self) -> None:
        while self.address.dead is None:
            timeout = self._do_what_is_due()
            try:
                message = self.address.inbox.get(True, timeout)
            except queue.Empty:
                continue
            self.deliver(message)
            del message

    def _do_what_is_due(self) -> float | None:
        """Restart devices and trim the pool. Gives the seconds until either is next due."""
        now = scheduling.monotonic()
        for slot in [slot for slot, due in self._restart_at.items() if due <= now]:
            self._review(slot)
        if self._trim_at is not None and self._trim_at <= now:
            self._trim_at = self.address.pool.trim()
        times = [due for due in (*self._restart_at.values(), self._trim_at) if due is not None]
        return max(0.0, min(times) - scheduling.monotonic()) if times else None

    def on_receive(self, message: Any) -> None:
        if isinstance(message, Trim):
            self._trim_at = self.address.pool.trim()
        elif isinstance(message, Review):
            self._review(message.slot)
            self._forget_closed()
        elif not isinstance(message, Spawn | ToDevice):
            super().on_receive(message)
        elif self.draining:
            message.refuse(self._closed())
        elif isinstance(message, Spawn):
            self.address.slots += (message.slot,)
            self._start(message.slot)
            message.slot.address.post(Ready(message.reply))
        else:
            message.slot.held.append(message.message)
            self._review(message.slot)

    def on_child_ended(self, child: Address) -> None:
        for slot in self.address.slots:
            if slot.hook is child:
                slot.hook = None
                self._review(slot)
            elif slot.address is child:
                self._review(slot)
        self._forget_closed()

    def on_drain(self) -> None:
        super().on_drain()
        for slot in self.address.slots:
            self._review(slot)

    def on_exit(self) -> None:
        for slot in self.address.slots:
            self._review(slot)
        self.address.pool.close()
        if self._blas_limit is not None:
            self._blas_limit.release()
        self._relay.close()

    def _closed(self) -> Failure:
        return self.address.dead or Failure(RuntimeStateError(f"{self.address.name} is closed"))

    def _is_wanted(self, slot: DeviceSlot) -> bool:
        return slot.retired is None and not self.draining and self.address.dead is None

    def _forget_closed(self) -> None:
        closed = [slot for slot in self.address.slots if slot.is_closed]
        for slot in closed:
            self._review(slot)  # Its own Review may never come, if Ctrl-C cut its close short.
        self.address.slots = tuple(slot for slot in self.address.slots if slot not in closed)

    def _start(self, slot: DeviceSlot) -> None:
        self.adopt(slot.address, slot.placed.actor, slot.placed.settings, self._board)

    def _review(self, slot: DeviceSlot) -> None:
        """Act on whatever has become of a device. It is safe to call at any time."""
        address = slot.address
        if slot.ended is not address:
            if slot.is_down and address.pid is not None:
                slot.is_hook_due = slot.on_restart() is not None
                slot.is_down, slot.up_since = False, scheduling.monotonic()
                slot.publish("restarted")
                self._warn(slot, f"{slot.name} was restarted, in process {address.pid}")
            if address.dead is not None:
                self._note_end(slot, address.dead)
        if not self._is_wanted(slot):
            self._restart_at.pop(slot, None)
            if slot.ended is address:
                slot.publish("stopped")
            self._release_held(slot, slot.retired or self._closed())
        elif not slot.is_down:
            self._run_hook_if_due(slot)
            self._release_held(slot, None)
        elif slot in self._restart_at and self._restart_at[slot] <= scheduling.monotonic():
            del self._restart_at[slot]
            self._restart(slot)

    def _note_end(self, slot: DeviceSlot, death: Failure) -> None:
        slot.ended, slot.is_down = slot.address, True
        has_run = slot.address.pid is not None
        if not has_run and not slot.restarts:  # `spawn` raises the cause.
            slot.retired = slot.retired or Failure(RuntimeStateError(f"{slot.name} never started"))
            return
        cause = str(death.error) if has_run else f"{slot.name} did not restart: {death.error}"
        if has_run and slot.name not in cause:
            cause = f"{slot.name} was lost: {cause}"
        if has_run and isinstance(death.error, DeviceLost):
            slot.publish("lost", death.error)
        if not self._is_wanted(slot):
            if isinstance(death.error, DeviceLost):
                self._warn(slot, cause)
            return
        now, up_since, slot.up_since = scheduling.monotonic(), slot.up_since, None
        delay = slot.backoff.delay_after(
            0 if up_since is None else now - up_since, slot.max_restarts
        )
        if delay is None:
            limit = f"{slot.max_restarts} restarts in {RESTART_PERIOD_SECONDS:.0f} s"
            stop = Failure(DeviceLost(f"{cause}; it stays down after {limit}"))
            slot.retired = slot.retired or stop
            self._warn(slot, str(stop.error))
            slot.publish("stopped", stop.error)
        else:
            self._restart_at[slot] = now + delay
            self._write_off_hook(slot, death)
            self._warn(slot, f"{cause}; restarting it {f'in {delay:g} s' if delay else 'now'}")

    def _write_off_hook(self, slot: DeviceSlot, death: Failure) -> None:
        """Work that the hook lost is not reported, because its next call does that work again."""
        for session in slot.address.children:
            if slot.hook is not None and session in slot.hook.opened:
                session.unseen.forget(death)

    def _restart(self, slot: DeviceSlot) -> None:
        lost = slot.address
        slot.replace_address()
        slot.address.unseen.add(*(f for node in lost.tree() for f in node.unseen.take()))
        slot.restarts += 1
        self._start(slot)
        is_closed = slot.retired is not None  # Its handle was closed meanwhile.
        slot.address.post(Drain() if is_closed else Ready(_ReviewWhenReady(self.address, slot)))

    def _run_hook_if_due(self, slot: DeviceSlot) -> None:
        """It waits for any earlier call of the hook, which could overwrite this one's results."""
        if not slot.is_hook_due or slot.hook is not None:
            return
        if (hook := slot.on_restart()) is not None:
            slot.hook = HookAddress(f"{slot.name}/on_restart")
            fail_restart = partial(self._fail_restart, slot, slot.address)
            self.adopt(slot.hook, RestartHook, hook, fail_restart)
            if slot.hook.thread is None:
                fail_restart("on_restart got no thread")
        slot.is_hook_due = False  # Last, so that the device is never seen as ready in between.

    def _fail_restart(self, slot: DeviceSlot, restarted: DeviceAddress, reason: str) -> bool:
        """Runs on the hook's thread."""
        if restarted.dead is not None or not self._is_wanted(slot):
            return False
        slot.up_since = None
        lose_device(restarted, reason)
        return True

    def _release_held(self, slot: DeviceSlot, refusal: Failure | None) -> None:
        if slot.held:
            self._relay.catch_up()  # So that the log explains what the caller finds.
        held, slot.held = slot.held, []
        for message in held:
            if refusal is None:
                slot.address.post(message)
            else:
                message.refuse(refusal)

    def _warn(self, slot: DeviceSlot, text: str) -> None:
        if slot.is_logged:
            self._relay.put(partial(_log.warning, "%s", text))
