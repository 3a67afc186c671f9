"""A failure is one error that many tensors and futures can carry."""

import contextlib
import weakref
from typing import Any, Protocol, TypeVar

from tensact.tensors.errors import Cancelled, TensactError
from tensact.tensors.tracebacks import detached_traceback, release_frames

E = TypeVar("E", bound=BaseException)

_MAX_COPIED_CAUSES = 16


class Keeper(Protocol):
    """Holds failures until somebody has seen them."""

    def forget(self, failure: "Failure") -> None: ...


class Failure:
    """The first cause of whatever failed after it, and whether a caller has been told."""

    __slots__ = ("__weakref__", "error", "keepers", "key", "seen")

    def __init__(self, error: TensactError, *, seen: bool = False) -> None:
        release_frames(error)  # It may be kept for long, and must pin nobody's tensors.
        self.error = error
        self.seen = seen
        self.key: bytes | None = None  # Names it in every process, once it has left its own.
        self.keepers: list[weakref.ref[Keeper]] = []

    def copy(self) -> TensactError:
        """A new exception for each caller: a shared one would collect all their tracebacks."""
        return copy_of_error(self.error)

    def hand_over(self) -> None:
        """A caller may now raise its cause, whose traceback would pin that caller's tensors."""
        self.seen = True
        keepers, self.keepers = self.keepers, []
        for reference in keepers:
            if (keeper := reference()) is not None:
                keeper.forget(self)

    def report(self) -> TensactError:
        self.hand_over()
        return self.copy()


def copy_of_error(error: E) -> E:
    """With its attributes and its cause, but no traceback."""
    copy = bare_exception(type(error), error.args)
    if isinstance(error, OSError):
        for field in ("errno", "filename", "filename2"):
            if (value := getattr(error, field)) is not None:
                vars(OSError)[field].__set__(copy, value)
    copy.__dict__.update(error.__dict__)
    set_cause(copy, error.__cause__)
    return copy


def private_copy(error: E, depth: int = _MAX_COPIED_CAUSES) -> E:
    """With copies of its causes too, so that whoever raises the originals adds no frame to it.

    A cause that cannot be copied is left out.
    """
    copy = copy_of_error(error)
    set_cause(copy, None)
    with contextlib.suppress(Exception):
        BaseException.with_traceback(copy, detached_traceback(error))
    with contextlib.suppress(Exception):
        if error.__cause__ is not None and depth:
            set_cause(copy, private_copy(error.__cause__, depth - 1))
    return copy


def set_cause(error: BaseException, cause: BaseException | None) -> None:
    """Also on a frozen dataclass, which refuses every assignment."""
    vars(BaseException)["__cause__"].__set__(error, cause)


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
