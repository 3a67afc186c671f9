"""Closing an actor and all under it, from the caller's thread."""

import contextvars
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Self, TypeVar

from tensact.actors.core.address import Address
from tensact.actors.core.futures import Future
from tensact.actors.core.replies import refuse_on_actor_thread, seconds
from tensact.actors.core.scheduling import scheduling
from tensact.actors.core.stopping import abort, finish
from tensact.actors.core.unseen_errors import abandon, raise_first

R = TypeVar("R")


def in_background(work: Callable[[], R]) -> Future[R]:
    """Run `work` to its end, whatever becomes of the coroutine that awaits it.

    Its thread is a daemon, unlike those of the loop's executor, so Ctrl-C can end the program.
    """
    outcome: Future[R] = Future()
    context = contextvars.copy_context()

    def run() -> None:
        try:
            outcome.settle(context.run(work))
        except BaseException as error:
            outcome.set_exception(error)

    thread = scheduling.Thread(target=run, name="tensact-background", daemon=True)
    scheduling.uninterrupted(thread.start)
    return outcome


class Closed(NamedTuple):
    """The actors that a close has ended. Their errors stay unseen until it is reported."""

    tree: list[Address]
    # What was still at work when the time ran out.
    lateness: str | None

    def report(self) -> None:
        raise_first([failure for node in self.tree for failure in node.unseen.take()])
        if self.lateness is not None:
            raise TimeoutError(f"close: {self.lateness}")


def _ends_normally(error: BaseException | None) -> bool:
    return error is None or (isinstance(error, SystemExit) and error.code in (None, 0))


class ClosedOnExit:
    """Closes at the end of a `with` or `async with` block, or aborts if the block raised."""

    def close(self) -> None:
        raise NotImplementedError

    async def aclose(self) -> None:
        raise NotImplementedError

    def _abort(self) -> None:
        """Close at once, and raise nothing that would mask the block's error."""
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if _ends_normally(error):
            self.close()
        else:
            self._abort()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        import asyncio

        try:
            await (self.aclose() if _ends_normally(error) else in_background(self._abort))
        except asyncio.CancelledError:  # That is how Ctrl-C and a timeout reach a coroutine.
            await in_background(self._abort)
            raise


class Closable(ClosedOnExit):
    """A handle to an actor, which closes it and all under it."""

    def _begin_close(self) -> Address:
        raise NotImplementedError

    def _end_close(self) -> None:
        """Runs on the closing thread, once the actors are done."""

    def close(self, timeout: float | None = None) -> None:
        """Finish queued work, release everything, then raise the first error that nobody saw.

        Work still left after `timeout` seconds fails; if no op did, that is a TimeoutError.
        """
        self._refuse_own_threads("close")
        self._close(seconds("close", timeout)).report()

    async def aclose(self, timeout: float | None = None) -> None:
        """`close`, without blocking the event loop."""
        self._refuse_own_threads("aclose")
        closed = await in_background(partial(self._close, seconds("aclose", timeout)))
        closed.report()

    def _refuse_own_threads(self, what: str) -> None:
        """Raise on a thread that closing would have to wait for."""
        refuse_on_actor_thread(what)

    def _close(self, timeout: float | None) -> Closed:
        address = self._begin_close()
        tree = list(address.tree())
        closed_before, drained = address.dead is not None, False
        try:
            drained = not closed_before and finish(address, timeout, "close")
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
        abandon([failure for node in tree for failure in node.unseen.take()])
