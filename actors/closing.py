"""Closing an actor and all under it, from the caller's thread, in bounded time."""

from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from types import TracebackType
from typing import NamedTuple, Self, TypeVar

from tensact.actors.address import Address, Drain, raise_first
from tensact.actors.scheduling import scheduling
from tensact.actors.waiting import refuse_on_actor_thread, seconds, thread_role
from tensact.tensors.errors import RuntimeStateError
from tensact.tensors.failure import Failure

R = TypeVar("R")

# How long a running op may take to end once its session is killed. Threads cannot be stopped.
_GRACE_SECONDS = 1.0


def _join(addresses: Iterable[Address], timeout: float | None) -> bool:
    deadline = None if timeout is None else scheduling.monotonic() + timeout
    for address in addresses:
        if address.thread is not None and address.thread is not scheduling.current_thread():
            address.thread.join(
                None if deadline is None else max(0, deadline - scheduling.monotonic())
            )
            if address.thread.is_alive():
                return False
    return True


def abort(address: Address, reason: str) -> None:
    """Drop all queued work, and raise nothing."""
    tree = list(address.tree())
    address.kill(Failure(RuntimeStateError(f"{address.name} {reason}"), seen=True))
    if not thread_role.is_actor:
        _join(tree, _GRACE_SECONDS)


def to_its_end(work: Callable[[], R]) -> Awaitable[R]:
    """Run `work` on a thread, even if the await is cancelled before a thread is free for it."""
    import asyncio

    return asyncio.shield(asyncio.get_running_loop().run_in_executor(None, work))


class Closed(NamedTuple):
    """The actors that a close has ended. Their errors stay unseen until it is reported."""

    tree: list[Address]
    # What was still at work when the time ran out.
    lateness: str | None

    def report(self) -> None:
        raise_first([failure for node in self.tree for failure in node.unseen.take()])
        if self.lateness is not None:
            raise TimeoutError(f"close: {self.lateness}")


class ClosedOnExit:
    """Closes at the end of a `with` or `async with` block, or aborts if the block raised."""

    def close(self) -> None:
        raise NotImplementedError

    async def aclose(self) -> None:
        raise NotImplementedError

    def _abort(self) -> None:
        """Must not mask the block's error with one of its own."""
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is None:
            self.close()
        else:
            self._abort()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await (self.aclose() if kind is None else to_its_end(self._abort))


class Closable(ClosedOnExit):
    """A handle to an actor, which closes it and all under it."""

    def _begin_close(self) -> Address:
        raise NotImplementedError

    def _end_close(self) -> None:
        """Runs on the closing thread, once the actors are done."""

    def close(self, timeout: float | None = 30) -> None:
        """Finish queued work, release everything, then raise the first error that nobody saw.

        Work still left after `timeout` seconds fails; if no op did, that is a TimeoutError.
        """
        self._refuse_own_threads("close")
        self._close(seconds("close", timeout)).report()

    async def aclose(self, timeout: float | None = 30) -> None:
        """`close`, without blocking the event loop."""
        self._refuse_own_threads("aclose")
        closed = await to_its_end(partial(self._close, seconds("aclose", timeout)))
        closed.report()

    def _refuse_own_threads(self, what: str) -> None:
        """Those that closing would wait for."""
        refuse_on_actor_thread(what)

    def _close(self, timeout: float | None) -> Closed:
        address = self._begin_close()
        tree = list(address.tree())
        closed_before, drained = address.dead is not None, False
        try:
            address.post(Drain())
            drained = not closed_before and _join(tree, timeout)
            late = ", ".join(node.name for node in tree if node.is_busy() and not closed_before)
        finally:
            if not drained:
                abort(address, "was closed before its work was done")
            self._end_close()
        return Closed(tree, f"{late} still had work after {timeout} s" if late else None)

    def _abort(self) -> None:
        address = self._begin_close()
        tree = list(address.tree())
        try:
            abort(address, "was closed by an error in its with block")
        finally:
            self._end_close()
        for node in tree:
            for failure in node.unseen.take():
                failure.hand_over()
