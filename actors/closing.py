"""Closing an actor and all under it, from the caller's thread, in bounded time."""

from collections.abc import Iterable
from types import TracebackType
from typing import Self

from tensact.actors.address import Address, Drain, raise_first
from tensact.actors.scheduling import scheduling
from tensact.actors.waiting import refuse_on_actor_thread, seconds, thread_role
from tensact.tensors.errors import RuntimeStateError
from tensact.tensors.failure import Failure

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
        import asyncio

        await (self.aclose() if kind is None else asyncio.to_thread(self._abort))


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
        refuse_on_actor_thread("close")
        timeout = seconds("close", timeout)
        address = self._begin_close()
        tree = list(address.tree())
        closed_before, drained = address.dead is not None, False
        try:
            address.post(Drain())
            drained = not closed_before and _join(tree, timeout)
            late = [node.name for node in tree if node.is_busy()]
        finally:
            if not drained:
                abort(address, "was closed before its work was done")
            self._end_close()
        raise_first([failure for node in tree for failure in node.unseen.take()])
        if late and not closed_before:
            raise TimeoutError(f"close: {', '.join(late)} still had work after {timeout} s")

    async def aclose(self, timeout: float | None = 30) -> None:
        """`close`, without blocking the event loop."""
        import asyncio

        refuse_on_actor_thread("aclose")
        await asyncio.to_thread(self.close, timeout)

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
