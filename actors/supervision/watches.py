"""Tells an app's callbacks of a device's losses, restarts and final stop."""

import concurrent.futures
import contextvars
import inspect
import logging
import queue
import sys
import weakref
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from tensact.actors.core.caller_context import CallerContext
from tensact.actors.core.scheduling import Deadline, scheduling
from tensact.backends.interface.backend import caller
from tensact.tensors.error_copies import private_copy
from tensact.tensors.errors import InvalidArgument, RuntimeStateError, TensactError

if TYPE_CHECKING:
    import asyncio

EventKind: TypeAlias = Literal["lost", "restarted", "stopped"]

# An event loop tells nobody that it has closed, so a wait for one looks this often.
_RECHECK_SECONDS = 0.1

_log = logging.getLogger("tensact")
# The watch whose callback is running here. If that closes the device, it cannot be waited for.
_calling: contextvars.ContextVar[object] = contextvars.ContextVar("tensact_watch", default=None)


@dataclass(frozen=True)
class DeviceEvent:
    """What `Device.watch` reports.

    `pid` is the process that was lost, has started or has stopped, if one was running. `error` is
    the cause of a loss, or of giving up. `restarts` counts the attempts to restart it so far.
    """

    kind: EventKind
    device: str
    pid: int | None
    error: TensactError | None
    restarts: int


class _Callback:
    """The app's function, with the context and the event loop that it was registered from."""

    def __init__(self, fn: Callable[[DeviceEvent], object]) -> None:
        if not callable(fn):
            raise InvalidArgument(f"watch: {type(fn).__name__} is not callable")
        self._fn = fn
        self._context = CallerContext()
        self._loop = _running_loop()
        is_async = any(map(inspect.iscoroutinefunction, (fn, type(fn).__call__)))
        if is_async and self._loop is None:
            raise InvalidArgument("watch: register an `async def` callback from its running loop")
        # The thread that must be free for the callback to run.
        self.needs_thread = caller.ident if is_async else None

    def call(self, watch: object, event: DeviceEvent) -> None:
        try:
            self._context.run(self._call, watch, event)
        except BaseException:
            _log.exception("%s: a watch's callback failed on %r", event.device, event.kind)

    def _call(self, watch: object, event: DeviceEvent) -> None:
        _calling.set(watch)
        if inspect.iscoroutine(result := self._fn(event)):
            if self._loop is None:
                result.close()
                raise InvalidArgument("watch: it gave a coroutine, but came from no event loop")
            _run_on(self._loop, result)


def _running_loop() -> "asyncio.AbstractEventLoop | None":
    if "asyncio" not in sys.modules:
        return None
    import asyncio

    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def _run_on(loop: "asyncio.AbstractEventLoop", coroutine: Coroutine[Any, Any, object]) -> None:
    """Wait until it has run, or its loop has ended."""
    import asyncio

    try:
        outcome = asyncio.run_coroutine_threadsafe(coroutine, loop)
    except RuntimeError:  # The loop has closed.
        coroutine.close()
        return
    while not concurrent.futures.wait([outcome], _RECHECK_SECONDS).done:
        if loop.is_closed():
            coroutine.close()
            return
    if not outcome.cancelled():
        outcome.result()


class _Keeper:
    """Holds a callback for its runtime. A watch holds this weakly, as the callback may hold that.

    When the app drops the runtime, the watch inherits the callback, so it can report the stop.
    """

    def __init__(self, callback: _Callback, kept: set[object]) -> None:
        self.callback = callback
        self.kept = kept
        # Never simulated, because the collector may put to it at any point.
        self.bequest: queue.SimpleQueue[_Callback] = queue.SimpleQueue()

    def __del__(self) -> None:
        self.bequest.put(self.callback)


class _Watch:
    """Has a thread of its own, so that a slow callback delays no other."""

    def __init__(self, device: str, keeper: _Keeper, on_end: Callable[["_Watch"], object]) -> None:
        self.events: queue.SimpleQueue[DeviceEvent | None] = scheduling.SimpleQueue()
        self.needs_thread = keeper.callback.needs_thread
        self.thread = scheduling.Thread(
            target=self._run, name=f"tensact-{device}/watch", daemon=True
        )
        self._keeper, self._bequest = weakref.ref(keeper), keeper.bequest
        self._inherited: _Callback | None = None
        self._on_end = on_end
        self._is_ended = False

    def end(self) -> None:
        """End the watch. A call of its callback that has begun goes on."""
        self._is_ended = True
        self.events.put(None)

    def _run(self) -> None:
        while self._deliver(self.events.get()):
            pass
        if (keeper := self._keeper()) is not None:
            keeper.kept.discard(keeper)
        # The app may keep `end`, and so this object, for as long as it likes.
        self._inherited, self._bequest = None, queue.SimpleQueue()
        self._on_end(self)

    def _deliver(self, event: DeviceEvent | None) -> bool:
        """Give whether more may follow."""
        if event is None or self._is_ended:
            return False
        # Raising an error changes it, so each callback gets its own.
        self._callback().call(self, replace(event, error=event.error and private_copy(event.error)))
        return event.kind != "stopped"

    def _callback(self) -> _Callback:
        if (keeper := self._keeper()) is not None:
            return keeper.callback
        self._inherited = self._inherited or self._bequest.get()
        return self._inherited


class Watches:
    """One device's. Only the supervisor publishes, and any thread may add a watch."""

    def __init__(self) -> None:
        self._watches: dict[_Watch, None] = {}
        self._stop: DeviceEvent | None = None

    def add(
        self, device: str, fn: Callable[[DeviceEvent], object], kept: set[object]
    ) -> Callable[[], None]:
        """`kept` belongs to the runtime's handle. Gives the function that ends the watch."""
        keeper = _Keeper(_Callback(fn), kept)
        watch = _Watch(device, keeper, self._watches.pop)
        scheduling.uninterrupted(self._start, watch, keeper)
        return watch.end

    def _start(self, watch: _Watch, keeper: _Keeper) -> None:
        try:
            watch.thread.start()
        except RuntimeError as error:  # The system has no thread to give.
            raise RuntimeStateError(f"watch: it could not start: {error}") from None
        keeper.kept.add(keeper)
        self._watches[watch] = None
        # Checked after that store, so the stop is put at least once. A watch ends at the first.
        if self._stop is not None:
            watch.events.put(self._stop)

    def publish(self, event: DeviceEvent) -> None:
        """Nothing follows the first stop."""
        if self._stop is None:
            if event.kind == "stopped":
                self._stop = event
            for watch in list(self._watches):
                watch.events.put(event)

    def wait(self, timeout: float) -> None:
        """Wait for the stop to be delivered, but not for a callback that this call holds up."""
        deadline = Deadline(timeout)
        for watch in list(self._watches):
            if watch is not _calling.get() and watch.needs_thread != caller.ident:
                watch.thread.join(deadline.left())
