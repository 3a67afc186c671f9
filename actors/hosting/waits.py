"""Finds the waits among hosted actors of one process that could never end."""

import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from tensact.actors.core.futures import Future
from tensact.actors.core.scheduling import scheduling
from tensact.tensors.errors import SessionEntryError

# Gives the threads of the hosted actors that have to go on before a wait can end.
Needed: TypeAlias = Callable[[], Iterable[threading.Thread | None]]

# The threads of the hosted actors, each with what it is waiting for, if anything.
hosted_threads: dict[Any, tuple[Future[Any], Needed] | None] = {}


def refuse_endless_wait(name: str, needed: Needed) -> None:
    me, seen, pending = scheduling.current_thread(), set(), list(needed())
    while pending:
        if (thread := pending.pop()) is me:
            raise SessionEntryError(
                f"{name}: this wait could never end, because that actor is the one waiting, or "
                "is itself waiting for it"
            )
        wait = None if thread in seen else hosted_threads.get(thread)
        seen.add(thread)
        if wait is not None and not Future.done(wait[0]):
            pending += wait[1]()


def wait_for_actor(name: str, needed: Needed, future: Future[Any], timeout: float | None) -> bool:
    """`future.wait`, for one that a hosted actor settles."""
    if (
        timeout == 0
        or not hosted_threads
        or (me := scheduling.current_thread()) not in hosted_threads
    ):
        return Future.wait(future, timeout)
    try:
        # Noted before the search, so that of two who close a circle at once, one at least sees it.
        hosted_threads[me] = future, needed
        if not Future.done(future):
            refuse_endless_wait(name, needed)
        return Future.wait(future, timeout)
    finally:
        hosted_threads[me] = None
