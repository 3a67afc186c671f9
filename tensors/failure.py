"""A failure is one error that many tensors and futures can carry."""

import contextlib
import inspect
import traceback
import weakref
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, TypeVar

from tensact.tensors.errors import Cancelled, TensactError

E = TypeVar("E", bound=BaseException)

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Failure:
    """The first cause of whatever failed after it, and whether a caller has been told."""

    __slots__ = ("error", "keepers", "key", "seen")

    def __init__(self, error: TensactError, *, seen: bool = False) -> None:
        self.error = error
        self.seen = seen
        self.key: bytes | None = None  # Names it in every process, once it has left its own.
        # Each takes it off one list of unseen failures.
        self.keepers: list[weakref.WeakMethod[Callable[[Failure], None]]] = []

    def copy(self) -> TensactError:
        """A new exception for each caller: a shared one would collect all their tracebacks."""
        error = bare_exception(type(self.error), self.error.args)
        error.__dict__.update(self.error.__dict__)
        error.__cause__ = self.error.__cause__
        return error

    def hand_over(self) -> None:
        """A caller may now raise its cause, whose traceback would pin that caller's tensors."""
        self.seen = True
        for keeper in tuple(self.keepers):
            if (forget := keeper()) is not None:
                forget(self)

    def report(self) -> TensactError:
        self.seen = True
        return self.copy()


def bare_exception(kind: type[E], args: tuple[Any, ...]) -> E:
    """An exception made without its own `__init__`, which need not take `args`.

    The built-in base that gives it its layout is initialised, since that may keep other state.
    """
    base: Any = kind
    while base.__module__ != "builtins":
        base = base.__base__
    error: E = base.__new__(kind, *args)
    base.__init__(error, *args)
    return error


def cancellation(what: str) -> Failure:
    """The caller asked for this, so `sync` does not report it."""
    return Failure(Cancelled(f"{what} was cancelled"), seen=True)


class Upstream(Exception):
    """An op cannot run, because one of its operands has failed."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def clear_frames(frames: Iterable[FrameType]) -> None:
    """Drop the locals of frames that have returned."""
    for frame in frames:
        # Clearing a suspended generator's frame would close it under its owner.
        if not frame.f_code.co_flags & _RESUMABLE:
            with contextlib.suppress(RuntimeError):  # It is still running.
                frame.clear()


def release_frames(error: BaseException) -> None:
    """Keep an error's tracebacks printable, but stop their locals from pinning tensors."""
    pending: list[BaseException | None] = [error]
    visited = set()
    while pending:
        current = pending.pop()
        if current is not None and id(current) not in visited:
            visited.add(id(current))
            clear_frames(frame for frame, _ in traceback.walk_tb(current.__traceback__))
            pending += [current.__cause__, current.__context__]
