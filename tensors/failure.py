"""A failure is one error that many tensors and futures can carry."""

import weakref
from functools import cache
from typing import Protocol

from tensact.tensors.error_copies import copy_of_error
from tensact.tensors.errors import Cancelled, InvalidArgument, TensactError
from tensact.tensors.tracebacks import release_frames


class Keeper(Protocol):
    """Holds failures until somebody has seen them."""

    def forget(self, failure: "Failure") -> None: ...


class Reminder(Protocol):
    """Reports a failure that is freed before anybody has seen it."""

    def cancel(self) -> None: ...


class Failure:
    """The first cause of whatever failed after it, and whether a caller has been told."""

    __slots__ = ("__weakref__", "error", "keepers", "key", "reminder", "seen")

    def __init__(self, error: TensactError, *, seen: bool = False) -> None:
        release_frames(error)  # It may be kept for long, and must pin nobody's tensors.
        self.error = error
        self.seen = seen
        self.key: bytes | None = None  # Names it in every process, once it has left its own.
        self.keepers: list[weakref.ref[Keeper]] = []
        self.reminder: Reminder | None = None

    def copy(self) -> TensactError:
        """A new exception for each caller: a shared one would collect all their tracebacks."""
        return copy_of_error(self.error)

    def hand_over(self) -> None:
        """Stop keeping it: once a caller raises it, its traceback pins that caller's tensors."""
        self.withdraw()
        self.silence()

    def silence(self) -> None:
        """This process will not log it."""
        if self.reminder is not None:
            self.reminder.cancel()

    def withdraw(self) -> None:
        """No `sync` or `close` will raise it any more."""
        self.seen = True
        keepers, self.keepers = self.keepers, []
        for reference in keepers:
            if (keeper := reference()) is not None:
                keeper.forget(self)

    def report(self) -> TensactError:
        self.hand_over()
        return self.copy()


def cancellation(what: str) -> Failure:
    """The caller asked for this, so `sync` does not report it."""
    return Failure(Cancelled(f"{what} was cancelled"), seen=True)


@cache
def stand_in_failure() -> Failure:
    reason = "this was made while a function was being recorded, and has no value outside it"
    return Failure(InvalidArgument(f"{reason}; return it from that function"), seen=True)


class Upstream(Exception):
    """An op cannot run, because one of its operands has failed."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure
