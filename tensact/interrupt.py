"""Long work on a caller's thread, which a cancelled `await` can stop part of the way through."""

from collections.abc import Callable
from typing import Any, TypeVar

from tensact.actors.core.futures import Future
from tensact.actors.core.scheduling import scheduling
from tensact.tensors.errors import Cancelled

R = TypeVar("R")

_RECHECK_SECONDS = 0.1


class Interrupt:
    """The work calls `check` now and then, which raises once a stop is requested."""

    def __init__(self) -> None:
        self.is_requested = False

    def check(self) -> None:
        if self.is_requested:
            raise Cancelled("the await was cancelled")

    def wait(self, future: Future[Any]) -> None:
        """Wait until the future is done. Its error is left for the caller to see."""
        while not future.done():
            self.check()
            future.wait(_RECHECK_SECONDS if scheduling.rechecks else None)


async def in_thread(work: Callable[[Interrupt], R]) -> R:
    import asyncio

    interrupt = Interrupt()
    try:
        return await asyncio.to_thread(work, interrupt)
    finally:
        interrupt.is_requested = True
