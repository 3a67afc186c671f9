"""Finds the waits among hosted actors of one process that could never end."""

import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from tensact.actors.core.futures import Future
from tensact.actors.core.scheduling import scheduling
from tensact.tensors.errors import SessionEntryError

# Gives the threads of the hosted actors that have to go on before a wait can end.
Needed: TypeAlias = Callable[[], Iterable[threading.Thread | None]]

# The threads of the hosted actors, each with what it waits for. Coroutines may wait for several.
hosted_threads: dict[Any, dict[Future[Any], Needed]] = {}


def refuse_endless_wait(name: str, needed: Needed) -> None:
    me, seen, pending = scheduling.current_thread(), set(), list(needed())
    while pending:
        if (thread := pending.pop()) is me:
            raise SessionEntryError(
                f"{name}: this wait could never end, because that actor is the one waiting, or "
                "is itself waiting for it"
            )
        if thread not in seen:
            seen.add(thread)
            for future, further in hosted_threads.get(thread, {}).copy().items():
                if not Future.done(future):
                    pending += further()


def begin_wait(name: str, needed: Needed, future: Future[Any]) -> None:
    """Note that this thread waits for `future`, if it is a hosted actor's. Raises if in vain."""
    if not hosted_threads or (mine := hosted_threads.get(scheduling.current_thread())) is None:
        return
    # Noted before the search, so that of two who close a circle at once, one at least sees it.
    mine[future] = needed
    try:
        if not Future.done(future):
            refuse_endless_wait(name, needed)
    except SessionEntryError:
        del mine[future]
        raise


def end_wait(future: Future[Any]) -> None:
    if hosted_threads and (mine := hosted_threads.get(scheduling.current_thread())):
        mine.pop(future, None)


def wait_for_actor(name: str, needed: Needed, future: Future[Any], timeout: float | None) -> bool:
    """`future.wait`, for one that a hosted actor settles."""
    if timeout == 0 or not hosted_threads or scheduling.current_thread() not in hosted_threads:
        return Future.wait(future, timeout)
    begin_wait(name, needed, future)
    try:
        return Future.wait(future, timeout)
    finally:
        end_wait(future)


async def await_actor(name: str, needed: Needed, future: Future[Any]) -> None:
    """`wait_for_actor`, for a coroutine."""
    begin_wait(name, needed, future)
    try:
        await future
    finally:
        end_wait(future)
