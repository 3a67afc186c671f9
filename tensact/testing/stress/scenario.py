"""The one form of a user's scenario, which runs unchanged on threads and in a simulation."""

import inspect
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tensact.actors.core.futures import Future
from tensact.actors.core.scheduling import scheduling
from tensact.device import Device
from tensact.runtime import Runtime
from tensact.tensors.errors import InvalidArgument

R = TypeVar("R")

Scenario: TypeAlias = Callable[["Scene"], object]


class Scene:
    """What a scenario is given: `runtime`, its `devices`, and `rng`, a seeded NumPy generator."""

    def __init__(
        self,
        runtime: Runtime,
        devices: Sequence[Device],
        seed: int | Sequence[int],
        on_error: Callable[[BaseException], object] = lambda _: None,
    ) -> None:
        self.runtime = runtime
        self.devices = tuple(devices)
        self.rng = np.random.default_rng(seed)
        # Hears of each error at once, though the clients that are left may never end.
        self._on_error = on_error
        self._clients: list[Any] = []

    def start(
        self, client: Callable[..., Coroutine[Any, Any, R]] | Callable[..., R], /, *arguments: Any
    ) -> Future[R]:
        """Run `client(*arguments)` on a thread of its own. If it raises, the scenario fails."""
        require_scenario("start", client)
        outcome: Future[R] = Future()
        outcome.begin()

        def run() -> None:
            try:
                outcome.set_result(_finished(client(*arguments)))
            except BaseException as error:
                self._on_error(error)
                outcome.set_exception(error)

        name = f"client-{len(self._clients)} ({getattr(client, '__name__', 'callable')})"
        thread = scheduling.Thread(target=run, name=name, daemon=True)
        self._clients.append(thread)
        thread.start()
        return outcome

    def sleep(self, seconds: float) -> None:
        """`time.sleep`, which in a simulation takes no real time and lets the others run."""
        scheduling.sleep(seconds)


def require_scenario(what: str, scenario: object) -> None:
    if not callable(scenario):
        raise InvalidArgument(f"{what}: expected a function, not {scenario!r}")
    if inspect.isasyncgenfunction(scenario) or inspect.isgeneratorfunction(scenario):
        raise InvalidArgument(f"{what}: calling {scenario!r} would not run it, since it yields")


def _finished(result: Any) -> Any:
    """An `async def` runs to its end, on an event loop of its own."""
    if not inspect.iscoroutine(result):
        return result
    import asyncio

    return asyncio.run(result)


def play(scenario: Scenario, scene: Scene) -> None:
    """Run a scenario until it and all its clients have ended. The scene hears what they raise."""
    try:
        _finished(scenario(scene))
    except BaseException as error:  # pytest's `fail` raises no Exception.
        if isinstance(error, KeyboardInterrupt | SystemExit):
            raise
        scene._on_error(error)
    for thread in scene._clients:  # Clients may start more meanwhile.
        thread.join()
    scene._clients.clear()
