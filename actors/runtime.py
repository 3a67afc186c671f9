"""Runtime: the root of the actors, and where devices are spawned."""

import atexit
import itertools
import sys
import weakref
from functools import partial

from tensact.actors.address import Address
from tensact.actors.closing import Closable, abort
from tensact.actors.device import Device
from tensact.actors.selector import Selector, check_config
from tensact.actors.stats import RuntimeStats, collect
from tensact.actors.supervisor import DeviceSlot, Spawn, Supervisor, SupervisorAddress
from tensact.actors.waiting import Future, Reply, Waiter
from tensact.backends.backend import ProvidesSessions
from tensact.backends.blas import BlasLimit
from tensact.backends.devices import resolve_device
from tensact.backends.ledger import DeviceMemory
from tensact.tensors.arguments import at_least
from tensact.tensors.errors import InvalidArgument, Unsupported
from tensact.tensors.policy import Policy, PolicyBoard
from tensact.tensors.selection import TensorConfig

_supervisors: weakref.WeakSet[Address] = weakref.WeakSet()


@atexit.register
def _abort_open_runtimes() -> None:
    for supervisor in list(_supervisors):
        if supervisor.dead is None:
            abort(supervisor, "was closed because the interpreter is exiting")


class Runtime(Closable):
    """Use it in a `with` or `async with` block, or call `close`.

    `selector` is a config to follow exactly; by default measured costs pick each op's
    representation. `blas_threads` sets the process's BLAS thread count until the runtime closes.
    """

    def __init__(
        self, *, selector: TensorConfig | None = None, blas_threads: int | None = None
    ) -> None:
        if not getattr(sys, "_is_gil_enabled", lambda: True)():
            raise Unsupported("Runtime: mailboxes rely on the GIL; start Python with -X gil=1")
        check_config(selector)
        self._blas_limit = None
        if blas_threads is not None:
            self._blas_limit = BlasLimit(at_least("Runtime", "blas_threads", blas_threads, 1))
        board, selector_address = PolicyBoard(Policy(selector)), Address("selector")
        self._selector = Selector(selector_address, board)
        self._device_numbers = itertools.count()
        self._supervisor = SupervisorAddress("runtime")
        self._supervisor.drain_when_dropped(self)
        _supervisors.add(self._supervisor)
        Supervisor.start(self._supervisor, selector_address, board, self._blas_limit)

    @property
    def selector(self) -> Selector:
        return self._selector

    def spawn(
        self,
        device: str | ProvidesSessions = "cpu",
        *,
        placement: str = "thread",
        threads: int | None = None,
        memory_limit: int | None = None,
    ) -> Device:
        """Start a device: "cpu", "cuda:0", "auto", or a back end.

        `threads` is its sessions' default. `memory_limit` bounds the bytes of all their tensors.
        """
        waiter: Waiter[None] = Waiter("spawn")
        handle = self._spawn(waiter, device, placement, threads, memory_limit)
        waiter.wait()
        return handle

    async def aspawn(
        self,
        device: str | ProvidesSessions = "cpu",
        *,
        placement: str = "thread",
        threads: int | None = None,
        memory_limit: int | None = None,
    ) -> Device:
        """`spawn`, without blocking the event loop."""
        import asyncio

        future: Future[None] = Future()
        spawn = partial(self._spawn, future, device, placement, threads, memory_limit)
        # Looking for a GPU imports CuPy and starts the driver, which can take seconds.
        probes = isinstance(device, str) and device != "cpu"
        handle = await asyncio.to_thread(spawn) if probes else spawn()
        await future
        return handle

    def _spawn(
        self,
        reply: Reply,
        device: str | ProvidesSessions,
        placement: str,
        threads: int | None,
        memory_limit: int | None,
    ) -> Device:
        if placement != "thread":
            raise InvalidArgument(f"spawn: placement must be 'thread', not {placement!r}")
        if threads is not None:
            threads = at_least("spawn", "threads", threads, 1)
        if memory_limit is not None:
            memory_limit = at_least("spawn", "memory_limit", memory_limit, 0)
        kind, backend = resolve_device(device)
        name = f"{kind}#{next(self._device_numbers)}"
        slot = DeviceSlot(name, backend, Address(name), DeviceMemory(name, memory_limit))
        self._supervisor.post(Spawn(reply, slot))
        return Device(self, slot, threads)

    def stats(self) -> RuntimeStats:
        """A snapshot of every open device and session."""
        return collect(self._supervisor.slots if self._supervisor.dead is None else ())

    def _begin_close(self) -> Address:
        return self._supervisor

    def _end_close(self) -> None:
        if self._blas_limit is not None:
            self._blas_limit.release()
