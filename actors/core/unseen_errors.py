"""Errors that no caller has been told of. Each is raised by `sync` or `close`, or else logged."""

import contextlib
import weakref
from collections.abc import Iterable

from tensact.actors.core.log_relay import log_error
from tensact.actors.core.scheduling import scheduling
from tensact.tensors.errors import TensactError
from tensact.tensors.failure import Failure

_MAX_UNSEEN = 1024
NEVER_SEEN = "an error was never seen"

# Their callbacks are built in, so dropping a reminder that was cancelled takes no lock.
_reminders: set[weakref.ref["_Reminder"]] = set()


class _SpentReminder:
    """What a cancelled reminder becomes. It has no finalizer, which could swallow a Ctrl-C."""

    __slots__ = ("__weakref__", "errors")
    errors: list[TensactError]

    def cancel(self) -> None:
        self.errors.clear()
        self.__class__ = _SpentReminder

    def log(self) -> None:
        for error in self.errors[:1]:
            self.cancel()
            log_error(f"{NEVER_SEEN}: {error}", error)


class _Reminder(_SpentReminder):
    """Belongs to a failure, and logs its error if the failure is freed before anybody saw it."""

    __slots__ = ()

    def __init__(self, error: TensactError) -> None:
        self.errors = [error]
        _reminders.add(weakref.ref(self, _reminders.discard))

    __del__ = _SpentReminder.log


def log_unless_seen(failure: Failure) -> None:
    """Log it once no tensor, future or session is left that could show it."""
    if failure.reminder is None:
        failure.reminder = _Reminder(failure.error)
        if scheduling.reminders is not None:
            scheduling.reminders.append(failure.reminder)


def _live_reminders() -> list[_Reminder]:
    return [reminder for each in list(_reminders) if (reminder := each()) is not None]


def log_all_unseen() -> None:
    """For the end of the process, which may never free them."""
    texts = set()
    for reminder in _live_reminders():
        text = repr(reminder.errors)
        (reminder.cancel if text in texts else reminder.log)()
        texts.add(text)


def forget_all_unseen() -> None:
    """Log none of those that exist now."""
    for reminder in _live_reminders():
        reminder.cancel()


class UnseenFailures:
    """Oldest first. It takes no lock, because callers and actors both use it."""

    def __init__(self) -> None:
        self._failures: dict[Failure, None] = {}

    def add(self, *failures: Failure) -> None:
        if len(self._failures) >= _MAX_UNSEEN:
            abandon(list(self._failures)[_MAX_UNSEEN // 2 :])
        for failure in failures:
            if not failure.seen and failure not in self._failures:
                # Each restart hands it to a new list, so those that are gone are dropped.
                for gone in [each for each in failure.keepers if each() is None]:
                    with contextlib.suppress(ValueError):
                        failure.keepers.remove(gone)
                log_unless_seen(failure)
                self._failures[failure] = None
                failure.keepers.append(weakref.ref(self))
                if failure.seen:  # Looked at last, so that `hand_over` cannot slip between.
                    failure.hand_over()

    def forget(self, failure: Failure) -> None:
        self._failures.pop(failure, None)

    def peek(self) -> list[Failure]:
        return [failure for failure in list(self._failures) if not failure.seen]

    def take(self) -> list[Failure]:
        """Remove and give them all. If two threads call this, each failure goes to only one."""
        if not self._failures:
            return []
        taken = [each for each in list(self._failures) if self._failures.pop(each, True) is None]
        return [failure for failure in taken if not failure.seen]


def abandon(failures: Iterable[Failure], shown: Failure | None = None) -> None:
    """No `sync` or `close` will raise these. Of those that say the same, one at most is logged."""
    texts = set() if shown is None else {repr(shown.error)}
    for failure in failures:
        text = repr(failure.error)
        (failure.hand_over if text in texts else failure.withdraw)()
        texts.add(text)


def raise_first(failures: list[Failure]) -> None:
    if failures:
        try:
            raise failures[0].copy()
        finally:
            abandon(failures, shown=failures[0])
            failures.clear()
