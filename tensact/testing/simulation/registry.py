"""Gives each schedule a Pykka registry of its own, so that `stop_all` stays on its own side."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pykka

from tensact.testing.simulation.scheduler import Scheduler

_NAME = "_actor_refs"
_REAL = vars(pykka.ActorRegistry)[_NAME]
_users: list[object] = []
_changing = threading.Lock()


class _Actors(threading.local):
    scheduler: Scheduler | None = None
    references: list[Any] = _REAL

    def __get__(self, *_: object) -> list[Any]:
        scheduler = self.scheduler
        if scheduler is not None and (scheduler.is_over or scheduler.current.is_doomed):
            return []  # A Pykka actor that is being unwound would stop all the others.
        return self.references


_actors = _Actors()


@contextmanager
def registries_apart() -> Iterator[None]:
    with _changing:
        _users.append(None)
        setattr(pykka.ActorRegistry, _NAME, _actors)
    try:
        yield
    finally:
        with _changing:
            _users.pop()
            setattr(pykka.ActorRegistry, _NAME, _actors if _users else _REAL)


def begin_registry(scheduler: Scheduler) -> None:
    """For the calling thread, from now on."""
    _actors.scheduler, _actors.references = scheduler, []
