"""Runtime: the root of the actors, and where devices are spawned."""

import inspect
import itertools
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from tensact import process_hooks
from tensact.actors.core.address import Address
from tensact.actors.core.caller_context import CallerContext
from tensact.actors.core.futures import Future
from tensact.actors.core.replies import Reply, Waiter, seconds
from tensact.actors.core.scheduling import scheduling
from tensact.actors.hosting.waits import hosted_threads
from tensact.actors.session.device_actor import DeviceAddress
from tensact.actors.supervision.placement import DEFAULT_DEVICE, SessionDefaults, place
from tensact.actors.supervision.supervisor import (
    MAX_RESTARTS,
    DeviceSlot,
    Supervisor,
    SupervisorAddress,
)
from tensact.backends.execution.ledger import DeviceMemory
from tensact.backends.fusion.settings import FUSION_OFF, FUSION_ON, FusionSettings
from tensact.backends.interface.backend import ProvidesSessions
from tensact.backends.system.blas import BlasLimit
from tensact.closable import Closable
from tensact.device import START_SECONDS, Device, slot_of, starting
from tensact.selector import Selector, check_config
from tensact.tensors.arguments import at_least, flag
from tensact.tensors.errors import (
    InvalidArgument,
    RuntimeStateError,
    SessionEntryError,
    Unsupported,
)
from tensact.tensors.failure import Failure
from tensact.tensors.policy import Policy, PolicyBoard
from tensact.tensors.selection import TensorConfig

if TYPE_CHECKING:
    from tensact.stats import RuntimeStats
    from tensact.trace import Trace


class Runtime(Closable):
    """Use it in a `with` or `async with` block, or call `close`.

    `selector` is a config to follow exactly; by default measured costs pick each op's
    representation. `blas_threads` sets the process's BLAS thread count until the runtime closes.
    With `fusion=False`, large elementwise ops run one by one, and are never held for successors.
    With `debug=True`, the error of an op that fails later names the line that sent it.

    >>> with ta.Runtime() as rt:
    ...     rt.spawn("cpu").session().ones(3).sum().item()
    3.0
    """

    def __init__(
        self,
        *,
        selector: TensorConfig | None = None,
        blas_threads: int | None = None,
        fusion: bool = True,
        debug: bool = False,
    ) -> None:
        if not getattr(sys, "_is_gil_enabled", lambda: True)():
            raise Unsupported("Runtime: mailboxes rely on the GIL; start Python with -X gil=1")
        check_config(selector)
        if not isinstance(fusion, bool):
            raise InvalidArgument(f"Runtime: fusion is True or False, not {fusion!r}")
        self._debug = flag("Runtime", "debug", debug)
        self._fusion = FUSION_ON if fusion else FUSION_OFF
        self._blas_limit = None
        if blas_threads is not None:
            self._blas_limit = BlasLimit(at_least("Runtime", "blas_threads", blas_threads, 1))
        board, selector_address = PolicyBoard(Policy(selector)), Address("selector")
        self._selector = Selector(selector_address, board)
        self._hooks: dict[DeviceSlot, Callable[[], object]] = {}
        # Watches' callbacks. The actors hold them weakly, so that a dropped runtime still stops.
        self._kept: set[object] = set()
        # The devices that are starting, which the supervisor may not know of yet.
        self._names: dict[str, DeviceSlot] = {}
        self._device_numbers = itertools.count()
        self._trace: Trace | None = None
        self._supervisor = SupervisorAddress("runtime")
        self._supervisor.drain_when_dropped(self)
        process_hooks.supervisors.add(self._supervisor)
        arguments = self._supervisor, selector_address, board, self._blas_limit
        try:
            scheduling.uninterrupted(Supervisor.start, *arguments)
        except RuntimeError as error:  # The system has no thread to give.
            self._supervisor.kill(Failure(RuntimeStateError(f"runtime could not start: {error}")))
        if (failure := selector_address.dead) is not None:
            self._abort()
            raise failure.report()

    @property
    def selector(self) -> Selector:
        return self._selector

    def spawn(
        self,
        device: str | ProvidesSessions = DEFAULT_DEVICE,
        *,
        placement: str = "thread",
        name: str | None = None,
        threads: int | None = None,
        memory_limit: int | None = None,
        max_restarts: int = MAX_RESTARTS,
        on_restart: Callable[[Device], object] | None = None,
        ray_options: Mapping[str, Any] | None = None,
        timeout: float | None = START_SECONDS,
    ) -> Device:
        """Start a device: "cpu", "cuda:0", "auto", or a back end.

        `placement` is "thread", "process" or "ray". `threads` is its sessions' default, and
        `memory_limit` bounds the bytes of all their tensors. If it dies it is started again, up to
        `max_restarts` times a minute, and `on_restart(device)` then runs on a thread of its own.

        `name` is its name in errors and statistics. Apps that give the same one share one worker:
        the first starts it, the others attach, and it stops when the last has left.

        >>> device = rt.spawn("cpu", threads=2, memory_limit=1 << 30)
        """
        waiter: Waiter[int] = Waiter("spawn", timeout)
        handle = self._prepare(
            device, placement, name, threads, memory_limit, max_restarts, on_restart, ray_options
        )
        with self._starting(handle, waiter):
            waiter.wait()
        return handle

    async def aspawn(
        self,
        device: str | ProvidesSessions = DEFAULT_DEVICE,
        *,
        placement: str = "thread",
        name: str | None = None,
        threads: int | None = None,
        memory_limit: int | None = None,
        max_restarts: int = MAX_RESTARTS,
        on_restart: Callable[[Device], object] | None = None,
        ray_options: Mapping[str, Any] | None = None,
        timeout: float | None = START_SECONDS,
    ) -> Device:
        """`spawn`, without blocking the event loop."""
        import asyncio

        future: Future[int] = Future()
        async with asyncio.timeout(seconds("aspawn", timeout)):
            options = (threads, memory_limit, max_restarts, on_restart, ray_options)
            prepare = partial(self._prepare, device, placement, name, *options)
            # Looking for a GPU or for Ray imports a library, which can take seconds.
            quick = placement == "thread" and (device == "cpu" or not isinstance(device, str))
            handle = prepare() if quick else await asyncio.to_thread(prepare)
            with self._starting(handle, future):
                await future
        return handle

    def _prepare(
        self,
        device: str | ProvidesSessions,
        placement: str,
        name: str | None,
        threads: int | None,
        memory_limit: int | None,
        max_restarts: int,
        on_restart: Callable[[Device], object] | None,
        ray_options: Mapping[str, Any] | None,
    ) -> Device:
        if threads is not None:
            threads = at_least("spawn", "threads", threads, 1)
        if memory_limit is not None:
            memory_limit = at_least("spawn", "memory_limit", memory_limit, 0)
        max_restarts = at_least("spawn", "max_restarts", max_restarts, 0)
        if on_restart is not None and not callable(on_restart):
            raise InvalidArgument(f"spawn: on_restart must be callable, not {on_restart!r}")
        if inspect.iscoroutinefunction(on_restart):
            raise InvalidArgument("spawn: on_restart runs on a thread, so it cannot be `async def`")
        placed = place(
            device, placement, threads, memory_limit, ray_options, self._supervisor.pool, name
        )
        # Each session's mailbox carries the setting, so it reaches workers and outlives restarts.
        placed = placed._replace(mailbox=partial(placed.mailbox, fusion=self._fusion))
        name = name or f"{placed.kind}#{next(self._device_numbers)}"
        memory = DeviceMemory(name, memory_limit)
        slot = DeviceSlot(name, placed, DeviceAddress(name), memory, max_restarts)
        on_close = partial(self._hooks.pop, slot, None)
        defaults = SessionDefaults(threads, self._fusion, self._debug)
        handle = Device(self, self._supervisor, slot, defaults, on_close, self._kept)
        if on_restart is not None:
            # Held from here, and weakly by the supervisor, so that a dropped runtime still stops.
            self._hooks[slot] = hook = partial(CallerContext().run, on_restart, handle)
            slot.on_restart = weakref.ref(hook)
        return handle

    @contextmanager
    def _starting(self, handle: Device, reply: Reply) -> Iterator[None]:
        """Two devices of one name could not be told apart in statistics."""
        slot = slot_of(handle)
        name = slot.name
        try:
            taken = self._names.setdefault(name, slot) is not slot
            if taken or any(x.name == name and not x.retired for x in self._supervisor.slots):
                self._hooks.pop(slot, None)
                raise InvalidArgument(f"spawn: this runtime already has a device named {name!r}")
            with starting(handle, reply):
                yield
        finally:
            if self._names.get(name) is slot:
                del self._names[name]

    def stats(self) -> "RuntimeStats":
        """A snapshot of every open device and session, which prints as a table. It never waits."""
        from tensact.stats import collect

        return collect(self._supervisor.slots if self._supervisor.dead is None else ())

    def trace(self, path: str | os.PathLike[str], *, max_events: int = 250_000) -> "Trace":
        """Record what every session does, as a Chrome trace that Perfetto opens.

        The file is written when the returned object is closed, its `with` block ends, or the
        runtime closes. Only the newest `max_events` are kept.
        """
        from tensact.trace import Trace

        self._trace = trace = Trace(self._supervisor, path, max_events)
        return trace

    def _refuse_own_threads(self, what: str) -> None:
        super()._refuse_own_threads(what)
        for child in self._supervisor.tree():
            is_waited_for = child.thread in hosted_threads or child in self._supervisor.children
            if is_waited_for and child.thread is scheduling.current_thread():
                raise SessionEntryError(f"{what}: the runtime would wait for {child.name} to end")

    def _begin_close(self) -> Address:
        return self._supervisor

    def _end_close(self) -> None:
        if self._blas_limit is not None:
            self._blas_limit.release()
        trace, self._trace = self._trace, None
        if trace is not None:
            from tensact.trace import close_with_runtime

            if (failure := close_with_runtime(trace)) is not None:
                self._supervisor.unseen.add(failure)


def supervisor_of(runtime: Runtime) -> SupervisorAddress:
    return runtime._supervisor


def set_fusion(runtime: Runtime, settings: FusionSettings) -> None:
    """For the testers. It applies to the devices that are spawned from now on."""
    runtime._fusion = settings
