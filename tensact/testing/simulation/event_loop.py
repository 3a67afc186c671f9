"""An asyncio event loop that waits through the scheduler, on its clock."""

import asyncio
import weakref
from collections.abc import Iterator
from typing import Any

from tensact.testing.simulation.scheduler import Unwinding
from tensact.testing.simulation.world import World

# What `time.monotonic` reads as a schedule begins. Real code may take 0 for long ago.
MONOTONIC_START = 100_000.0
# The rounds that its tasks get to clean up in, once the loop's own thread is being ended.
_LAST_ROUNDS = 100


class _Numbered:
    """Sets of them have the same order in every process."""

    serial: int

    def __new__(cls, *_: Any, loop: "SimulatedLoop", **__: Any) -> Any:
        made = super().__new__(cls)
        made.serial = next(loop.world.serials)
        return made

    def __hash__(self) -> int:
        return self.serial


class _Future(_Numbered, asyncio.Future[Any]):
    pass


class NumberedTask(_Numbered, asyncio.Task[Any]):
    label = "main"
    # Whether the app made it from a coroutine of its own.
    is_users = False


class SimulatedLoop(asyncio.BaseEventLoop):
    """Callbacks run in the order that they became ready, as they do on a real loop."""

    def __init__(self, world: World) -> None:
        super().__init__()
        self.world, self._selector = world, self
        self._made: list[weakref.ref[NumberedTask]] = []
        self._is_woken = False
        self._last_rounds = _LAST_ROUNDS
        world.loops.append(self)

    def time(self) -> float:
        return MONOTONIC_START + self.world.scheduler.now

    def create_future(self) -> asyncio.Future[Any]:
        future: asyncio.Future[Any] = _Future(loop=self)
        return future

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        if self.is_closed() or self.get_task_factory() is not None:
            return super().create_task(coro, **options)
        world, frame = self.world, getattr(coro, "cr_frame", None)
        task: NumberedTask = NumberedTask(coro, loop=self, **options)
        if self.is_running():
            task.label = options.get("name") or world.label(getattr(coro, "__name__", "task"))
            task.is_users = frame is not None and world.user_code.has_frame(frame)
        else:
            task.label = world.scheduler.current.name
        self._made.append(weakref.ref(task))
        return task

    def pending_tasks(self) -> list[NumberedTask]:
        return [task for task in self._tasks() if not task.done()]

    def timeouts(self) -> Iterator[float]:
        """When each timer is due that is no sleep, on the scheduler's clock."""
        for timer in sorted(vars(self)["_scheduled"]):
            callback = timer._callback
            if not timer.cancelled() and getattr(callback, "__module__", "") != "asyncio.futures":
                yield timer.when() - MONOTONIC_START

    def wake(self) -> None:
        self._is_woken = True

    _write_to_self = wake

    def select(self, timeout: float | None) -> list[Any]:
        scheduler = self.world.scheduler
        if self.world.is_ending:
            self._last_rounds -= 1
            if self._last_rounds < 0:
                raise Unwinding
        if timeout == 0 or self._is_woken:
            scheduler.offer_turn()
        else:
            scheduler.sleep(timeout, until=lambda: self._is_woken)
        self._is_woken = False
        return []

    def _process_events(self, events: list[Any]) -> None:
        """There are none, since it has no sockets."""

    def default_exception_handler(self, context: dict[str, Any]) -> None:
        self.world.fail(context.get("exception") or RuntimeError(context["message"]))

    async def shutdown_default_executor(self, timeout: float | None = None) -> None:
        """With no timeout, which is none of the app's, so that no fault can fire it."""
        await super().shutdown_default_executor()

    def close(self) -> None:
        for task in self._tasks():
            if task.done() and task._log_traceback and (error := task.exception()):
                self.world.fail(error)
        super().close()

    def abandon(self) -> None:
        """Closes the coroutines that never began, each of which Python would warn of."""
        for task in self.pending_tasks():
            if (coroutine := task.get_coro()) is not None and not getattr(coroutine, "cr_await", 1):
                coroutine.close()
        if not self.is_running():
            super().close()

    def _tasks(self) -> list[NumberedTask]:
        tasks = [task for reference in self._made if (task := reference()) is not None]
        self._made = list(map(weakref.ref, tasks))
        return tasks


def _refusal(name: str) -> Any:
    def refuse(loop: SimulatedLoop, *_: Any, **__: Any) -> None:
        loop.world.refuse(f"the event loop's {name}")

    return refuse


_OUTSIDE = """add_reader add_writer add_signal_handler connect_read_pipe connect_write_pipe
create_connection create_datagram_endpoint create_server create_unix_connection create_unix_server
getaddrinfo sock_accept sock_connect sock_recv sock_recv_into sock_sendall subprocess_exec
subprocess_shell"""
for _name in _OUTSIDE.split():
    setattr(SimulatedLoop, _name, _refusal(_name))
