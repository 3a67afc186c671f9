"""Closing an actor and all under it, from the caller's thread."""

import threading
from collections.abc import Callable, Iterable
from functools import partial
from types import TracebackType
from typing import NamedTuple, Self, TypeVar

from tensact.actors.address import Address
from tensact.actors.patience import wait_patiently
from tensact.actors.scheduling import Deadline, scheduling
from tensact.actors.unseen import abandon, raise_first
from tensact.actors.waiting import (
    Future,
    refuse_on_actor_thread,
    seconds,
    thread_role,
    wait_for_all,
)
from tensact.tensors.errors import RuntimeStateError
from tensact.tensors.failure import Failure

R = TypeVar("R")

# How long a running op may take to end once its session is killed. Threads cannot be stopped.
_GRACE_SECONDS = 1.0
_MAX_NAMED = 8


def _join(addresses: Iterable[Address], timeout: float | None) -> bool:
    deadline = Deadline(timeout)
    for address in addresses:
        if address.thread is not None and address.thread is not scheduling.current_thread():
            address.thread.join(deadline.left())
            if address.thread.is_alive():
                return False
    return True


def describe_work(tree: list[Address]) -> str:
    """What these actors have yet to finish."""
    named = [f"{node.name} ({node.describe_work()})" for node in tree if node.is_busy()] or [
        node.name for node in tree if node.thread and node.thread.is_alive() and not node.children
    ]
    more = f" and {len(named) - _MAX_NAMED} more" if len(named) > _MAX_NAMED else ""
    return ", ".join(named[:_MAX_NAMED]) + more


def finish(address: Address, timeout: float | None, what: str) -> bool:
    """Have a tree of actors do all that they have accepted, and end. False if time runs out."""
    tree, deadline = list(address.tree()), Deadline(timeout)

    def waited(wait: Callable[[float | None], bool]) -> bool:
        return wait_patiently(what, wait, deadline.left(), partial(describe_work, tree))

    # Batchers finish first, because their requests send to sessions and to other batchers.
    feeders = [node for node in tree[1:] if node.feeds_parent]
    others = [node for node in feeders if node.thread is not scheduling.current_thread()]
    if not waited(partial(wait_for_all, [f for node in others for f in node.work_so_far()])):
        return False
    for node in feeders:
        node.drain()
    if not waited(partial(_join, feeders)):
        return False
    address.drain()
    return waited(partial(_join, tree))


def abort(address: Address, reason: str) -> None:
    """Drop all queued work, and raise nothing."""
    tree = list(address.tree())
    failure = Failure(RuntimeStateError(f"{address.name} {reason}"), seen=True)
    # A kill that was cut short would leave other threads waiting for their answers.
    scheduling.uninterrupted(address.kill, failure)
    if not thread_role.is_actor:
        _join(tree, _GRACE_SECONDS)


def in_background(work: Callable[[], R]) -> Future[R]:
    """Run `work` to its end, whatever becomes of the coroutine that awaits it.

    Its thread is a daemon, unlike those of the loop's executor, so Ctrl-C can end the program.
    """
    outcome: Future[R] = Future()

    def run() -> None:
        try:
            outcome.settle(work())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="tensact-background", daemon=True)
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
        if _ends_normally(error):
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
        """Those that closing would wait for."""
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
