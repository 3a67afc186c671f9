"""Waits for a tree of actors to end, or stops it at once."""

from collections.abc import Callable, Iterable
from functools import partial

from tensact.actors.core.address import Address
from tensact.actors.core.futures import wait_for_all
from tensact.actors.core.long_waits import wait_patiently
from tensact.actors.core.replies import thread_role
from tensact.actors.core.scheduling import Deadline, scheduling
from tensact.tensors.errors import RuntimeStateError
from tensact.tensors.failure import Failure

# How long a running op may take to end once its session is killed. Threads cannot be stopped.
_GRACE_SECONDS = 1.0
# How long a close waits for the app's callbacks to hear of it.
_WATCH_SECONDS = 2.0
_MAX_NAMED = 8


class WatchedAddress(Address):
    """An actor whose end is reported to the app's callbacks."""

    def wait_for_watches(self, timeout: float) -> None:
        """Wait until they have heard of it, or the time is up."""


def _join(addresses: Iterable[Address], timeout: float | None) -> bool:
    """Give whether their threads all end in time."""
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
    if not waited(partial(_join, tree)):
        return False
    _wait_for_watches(address, deadline)
    return True


def _wait_for_watches(address: Address, deadline: Deadline) -> None:
    if isinstance(address, WatchedAddress):
        left = deadline.left()
        address.wait_for_watches(_WATCH_SECONDS if left is None else min(left, _WATCH_SECONDS))


def abort(address: Address, reason: str) -> None:
    """Drop all queued work, and raise nothing."""
    tree = list(address.tree())
    failure = Failure(RuntimeStateError(f"{address.name} {reason}"), seen=True)
    # A kill that was cut short would leave other threads waiting for their answers.
    scheduling.uninterrupted(address.kill, failure)
    if not thread_role.is_actor:
        deadline = Deadline(_GRACE_SECONDS)
        _join(tree, _GRACE_SECONDS)
        _wait_for_watches(address, deadline)
