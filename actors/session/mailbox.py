"""A session's address, with the back-pressure that bounds its queue."""

import gc
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from tensact.actors.core.address import WAKE, Address, Message, refuse
from tensact.actors.core.futures import Future
from tensact.actors.core.replies import refuse_on_actor_thread
from tensact.actors.core.scheduling import scheduling
from tensact.actors.observing.latency import Stopwatch
from tensact.actors.observing.track_switch import TrackSwitch
from tensact.actors.session.messages import Receive, Sync
from tensact.actors.session.run_membership import carries_upload, fusible_bytes, storages_read
from tensact.backends.execution.executor import Tally
from tensact.backends.execution.ledger import SessionMemory
from tensact.backends.fusion.settings import FUSION_ON, MAX_RUN_OPS, FusionSettings
from tensact.tensors.arguments import at_least
from tensact.tensors.dtypes import HostArray
from tensact.tensors.errors import DeviceLost, InvalidArgument, Overloaded, RuntimeStateError
from tensact.tensors.failure import Failure
from tensact.tensors.spec import Spec

R = TypeVar("R")
OnFull: TypeAlias = Literal["block", "raise"]

DEFAULT_PENDING_OPS = 4096
DEFAULT_PENDING_BYTES = 256 << 20
# A blocked sender looks again this often, in case Ctrl-C cut short the thread due to wake it.
_RECHECK_SECONDS = 1.0
# Waking a sender for each op that completes costs more than a small op does. So behind this many
# ops or more, it first waits for half of them, though for no longer than this.
_LONG_QUEUE = 256
_PATIENCE_SECONDS = 0.005
# A sender offers the GIL to the session when so many ops are pending. Left alone it would keep the
# GIL for thousands, whose objects would then live long enough to set off full garbage collections.
_YIELD_AT = 128
# It goes on in steps, to this many at most, while the collector has room for a step's objects.
_YIELD_BY, _FEWEST_MORE, _OBJECTS_AN_OP = 384, 32, 5
# While no pending op costs more bytes than this, room is found for many ops at once.
_SMALL_COST = 2 << 20


@dataclass(frozen=True)
class Limits:
    max_pending_ops: int
    max_pending_bytes: int
    on_full: OnFull

    def __post_init__(self) -> None:
        at_least("session", "max_pending_ops", self.max_pending_ops, 1)
        at_least("session", "max_pending_bytes", self.max_pending_bytes, 1)
        if self.on_full not in ("block", "raise"):
            raise InvalidArgument(f"session: on_full is 'block' or 'raise', not {self.on_full!r}")


@dataclass(slots=True)
class Owed(Message):
    """An answer that is known, and waits for the GPU to complete the work before it."""

    give: Callable[[], None]
    on_refusal: Callable[[Failure], None]

    def refuse(self, failure: Failure) -> None:
        self.on_refusal(failure)


class Mailbox(Address):
    """Counts the work that is sent and completed, and holds senders back while too much is pending.

    Senders take no lock: with one, busy threads would wait on the operating system for every op.
    CPython switches threads and raises KeyboardInterrupt only at calls and loops, and under a
    debugger also between lines. So the statements that count an op and queue it stand on one
    line, which acts as a compare-and-swap: it runs only if no other sender has come since this
    one checked for room. Do not split those lines.
    """

    # Slots for what every op reads, because an object with this many attributes has a slow dict.
    __slots__ = (
        "_clear_cost",
        "_room_signals",
        "_stop_due",
        "_wake_due",
        "blocked",
        "clear_until",
        "dead",
        "done_bytes",
        "done_ops",
        "is_closing",
        "largest",
        "max_bytes",
        "max_ops",
        "put",
        "sent_bytes",
        "sent_ops",
        "start_due",
        "yields_at",
    )

    def __init__(
        self, name: str, limits: Limits, memory: SessionMemory, fusion: FusionSettings = FUSION_ON
    ) -> None:
        super().__init__(name)
        self.max_ops = int(limits.max_pending_ops)
        self.max_bytes = int(limits.max_pending_bytes)
        self._max_run = min(self.max_ops, MAX_RUN_OPS)
        self.raises_when_full = limits.on_full == "raise"
        self.memory = memory
        self.tally = Tally()
        self.put = self.inbox.put
        self.is_closing = self.is_winding_down = False
        self.sent_ops = self.sent_bytes = self.done_ops = self.done_bytes = 0
        # The stopwatch is next called when `sent_ops`, or `done_ops`, reaches these counts.
        self.stopwatch, self.start_due, self._stop_due = Stopwatch(), 0, 0
        # -1 at both ends of a link, where ops are handed over in packets and yielding only delays.
        self.yields_at = _YIELD_AT
        self.track_switch = TrackSwitch()
        # The largest cost since the queue was last empty, which `ready` makes room for.
        self.largest = 0
        # Until `sent_ops` reaches the first, an op that costs no more than the second is known to
        # have room. Whatever takes room in another way, or must stop senders, resets the first.
        self.clear_until = self._clear_cost = 0
        # Blocked senders in order of arrival, so that small ops cannot starve a large one.
        self.blocked: deque[threading.Lock] = deque()
        self._wake_due = 0  # The first of them is not woken until `done_ops` reaches this.
        # Coroutines in `ready` queue on one lock for each event loop. The first waits for a signal.
        self._ready_lines: weakref.WeakValueDictionary[Any, Any] | None = None
        self._room_signals: set[Future[None]] = set()
        self.coroutines_waiting = 0
        # The actor keeps these here so that a kill can refuse them: the messages that it has taken
        # from the inbox but not started, the one in hand, and answers that wait for a GPU.
        self.backlog: deque[Message] = deque()
        self.running: Message | None = None
        self.owed: deque[Owed] = deque()
        # Set as the actor starts: the GPU that holds its tensors, and whether it takes and gives
        # arrays in that GPU's memory. Any other session exchanges only NumPy arrays.
        self.gpu: int | None = None
        self.takes_gpu_arrays = False
        self.fusion = fusion
        # Set by the actor: the bytes from which an op opens a run, and whether a run awaits more.
        self.fuses_from = fusion.min_bytes
        self.is_holding = False

    def send(self, message: Message, cost: int, in_turn: bool = False) -> int:
        """Queue work once there is room, and give its ticket: its place in the session's order.

        `in_turn` is for the first of the blocked senders, which gets 0 if there is no room yet.
        """
        put = self.put  # CPython is slow to look up an attribute that is called like a method.
        if (sent := self.sent_ops) < self.clear_until and cost <= self._clear_cost and self.dead is None: self.sent_ops = sent = sent + 1; self.sent_bytes += cost; put(message)  # noqa: E501, E701, E702  # fmt: skip
        else:
            return self._send_if_room(message, cost, in_turn)
        if self.dead is not None:
            self.sweep()
        return sent

    def _send_if_room(self, message: Message, cost: int, in_turn: bool) -> int:
        while True:
            if self.sent_ops >= self.start_due:
                self.start_due = self.stopwatch.start(self.sent_ops + 1)
            if self.dead is not None or self.is_closing:
                self.require_accepting()
            sent = self.sent_ops
            pending = sent - self.done_ops
            if cost > self.largest or not pending:
                self.largest = cost
            if self.blocked and not in_turn:
                break  # Others were waiting first.
            # `not self.has_room(cost)`, spelled out to save a call for each op.
            if pending >= self.max_ops or (
                self.sent_bytes - self.done_bytes + cost > self.max_bytes and pending and cost
            ):
                continues_run = pending < self._max_run and self._run_continued_by(message) == sent
                if not continues_run:
                    break
            put, largest = self.put, self.largest
            clear = self._clear_from(sent, cost, largest) if largest <= _SMALL_COST else 0
            # If no other sender has come: count the op, count its bytes, and queue it.
            if self.sent_ops == sent and not self.is_closing: self.sent_ops = sent + 1; self.sent_bytes += cost; self.clear_until = 0 if self.blocked else clear; self._clear_cost = largest; put(message)  # noqa: E501, E701, E702  # fmt: skip
            else:
                continue
            if self.dead is not None:
                self.sweep()
            if pending == self.yields_at:
                self._offer_gil(pending)
            return sent + 1
        return 0 if in_turn else self.wait_for_room(cost, partial(self.send, message, cost, True))

    def _offer_gil(self, pending: int) -> None:
        """Waking a thread costs as much as dozens of ops, so go on while no collection is near."""
        more = (gc.get_threshold()[0] - gc.get_count()[0]) // _OBJECTS_AN_OP
        more = min(more, _YIELD_BY - pending)
        if more >= _FEWEST_MORE and not scheduling.is_simulated:
            self.yields_at, self.clear_until = pending + more, 0
        else:
            self.yields_at = _YIELD_AT
            time.sleep(0)

    def _clear_from(self, sent: int, cost: int, largest: int) -> int:
        """How far `sent_ops` may go after this op, with no look at the bounds or the clock."""
        done, free = self.done_ops, self.max_bytes - self.sent_bytes + self.done_bytes - cost
        most = self.yields_at if sent - done < self.yields_at < self.max_ops else self.max_ops
        return min(self.start_due, done + most, sent + 1 + free // (largest or 1))

    def send_in_reserved_room(self, message: Message) -> int:
        """`send` without waiting, for work that costs no bytes and belongs with the op before."""
        self.sent_ops = ticket = self.sent_ops + 1; self.put(message)  # noqa: E702  # fmt: skip
        if self.dead is not None:
            self.sweep()
        return ticket

    def _run_continued_by(self, message: Any) -> int | None:
        """For a large fusible op, the ticket of the newest op whose result it reads.

        If that op was the last sent, the two run as one loop and its result may never be stored.
        So the rest of a run that has been let in may pass the limit on bytes. There are two
        exceptions. An upload is real memory already, so it waits for room. And a session that
        raises when full still does, because fusion must not change what raises.
        """
        # A run's narrow ops, such as those on its masks, have a sixteenth of its bytes at least.
        is_small = 16 * fusible_bytes(message) < self.fuses_from
        if self.raises_when_full or is_small or carries_upload(message):
            return None
        return max((storage.ticket for storage in storages_read(message)), default=None)

    def parks_on(self, message: Message) -> bool:
        """Whether the session must wait here, for a transfer that has yet to arrive."""
        if type(message) is not Receive or message.transfer.arrived or message.target.cancelled:
            return False
        self.track_switch.parked(message.transfer.number)
        return True

    def retire(self, cost: int, ops: int = 1) -> None:
        """Give back the room of work that is now complete."""
        self.done_bytes += cost
        self.done_ops = done = self.done_ops + ops
        if done >= self._stop_due:
            self._stop_due = self.stopwatch.stop(done)
        if self.blocked and done >= self._wake_due:
            self._wake_first()
        if self._room_signals and self.has_room(self.largest):
            self._signal_room()

    def stage(self, spec: Spec) -> HostArray:
        """Memory to copy an upload into. The session then takes it without another copy."""
        return np.empty(spec.shape, spec.dtype)

    def has_room(self, cost: int) -> bool:
        pending = self.sent_ops - self.done_ops
        return not pending or (
            pending < self.max_ops
            and (not cost or self.sent_bytes - self.done_bytes + cost <= self.max_bytes)
        )

    def is_awaited(self) -> bool:
        """Whether somebody waits for room."""
        return bool(self.blocked or self._room_signals)

    def rouse(self) -> None:
        """Have the actor look at its inbox now, if it would otherwise do so only in a moment."""

    def _end_hold(self) -> None:
        """A run must not wait for more ops while their sender waits for room."""
        self.rouse()
        if self.is_holding:
            self.put(WAKE)

    def is_busy(self) -> bool:
        return self.dead is None and self.sent_ops != self.done_ops

    def describe_work(self) -> str:
        pending = f"pending ops: {self.sent_ops - self.done_ops}"
        fn = getattr(self.running, "fn", None)
        return pending if fn is None else f"{pending}, running {getattr(fn, '__name__', fn)}"

    def work_so_far(self) -> list[Future[Any]]:
        reached: Future[None] = Future()
        self.post(Sync(reached))
        return [reached]

    def wind_down(self) -> None:
        """Have the session stop any `while_loop` that does not end soon."""
        self.is_winding_down = True

    def stop_accepting(self) -> None:
        self.clear_until, self.is_closing = 0, True
        self.wind_down()
        self._wake_first()
        self._signal_room()

    def require_accepting(self) -> None:
        self.require_open()
        if self.is_closing:
            raise RuntimeStateError(f"{self.name} is closed")

    def require_open(self) -> None:
        if self.dead is not None:
            raise self.dead.report()

    async def ready(self) -> None:
        import asyncio

        self.require_accepting()
        if self.has_room(self.largest):
            return
        if self._ready_lines is None:
            self._ready_lines = weakref.WeakValueDictionary()
        self.coroutines_waiting += 1
        try:
            # The next in line runs only once this one has had the chance to send its op.
            async with self._ready_lines.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
                await self._until_room()
        finally:
            self.coroutines_waiting -= 1

    async def _until_room(self) -> None:
        while True:
            signal: Future[None] = Future()
            try:
                self._room_signals.add(signal)
                self.require_accepting()
                if self.has_room(self.largest):
                    return
                self._end_hold()
                await signal
            finally:
                self._room_signals.discard(signal)

    def wait_for_room(self, cost: int, attempt: Callable[[], R]) -> R:
        """Take a place in the line, and once at its head repeat `attempt` until it succeeds."""
        if self.raises_when_full:
            self.largest = max(self.largest, cost)
            raise Overloaded(
                f"{self.name} is full: {self.sent_ops - self.done_ops} of {self.max_ops} ops and "
                f"{self.sent_bytes - self.done_bytes} of {self.max_bytes} bytes are pending, and "
                f"this op needs {cost} bytes"
            )
        refuse_on_actor_thread(f"sending to the full {self.name}")
        turn = scheduling.Lock()
        turn.acquire()
        try:
            try:
                self.clear_until = 0; self.blocked.append(turn)  # noqa: E702  # fmt: skip
                self._end_hold()
                if scheduling.rechecks and self.blocked[0] is turn:
                    self._let_queue_shorten(turn)
                while True:
                    self.require_accepting()
                    if self.blocked[0] is turn:
                        self._wake_due = 0
                        if outcome := attempt():
                            return outcome
                    turn.acquire(True, _RECHECK_SECONDS if scheduling.rechecks else -1)
            finally:
                self._leave_line(turn)
        except BaseException:
            self._leave_line(turn)  # Ctrl-C may have struck as it was leaving.
            raise

    def _let_queue_shorten(self, turn: threading.Lock) -> None:
        if (pending := self.sent_ops - self.done_ops) >= _LONG_QUEUE:
            self._wake_due = self.sent_ops - pending // 2
            turn.acquire(True, _PATIENCE_SECONDS)

    def _leave_line(self, turn: threading.Lock) -> None:
        if turn in self.blocked:
            self.blocked.remove(turn)
        self._wake_first()

    def _wake_first(self) -> None:
        try:  # noqa: SIM105 (suppress() is slow, and this runs for every op of a flood)
            self.blocked[0].release()
        except (IndexError, RuntimeError):  # It has left, or is awake already.
            pass

    def _signal_room(self) -> None:
        for signal in list(self._room_signals):
            signal.settle(None)

    def mark_dead(self, failure: Failure) -> None:
        if self.is_busy() and isinstance(failure.error, DeviceLost):
            self.unseen.add(failure)
        super().mark_dead(failure)

    def sweep(self) -> None:
        assert self.dead is not None
        # A stuck actor cannot answer, so even the request that it is handling is refused.
        refuse(self.running, self.dead)
        for answer in _drain(self.owed):
            answer.refuse(self.dead)
        for message in _drain(self.backlog):
            refuse(message, self.dead)
        super().sweep()
        self._wake_first()
        self._signal_room()
        self.memory.release_all()


def _drain(items: deque[R]) -> Iterator[R]:
    """Takes each item once, even while other threads do the same."""
    while True:
        try:
            yield items.popleft()
        except IndexError:
            return
