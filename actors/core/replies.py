"""How an actor replies to a caller that waits, and the rule that an actor itself never waits."""

import concurrent.futures
import numbers
import threading
from typing import Any, Generic, Protocol, TypeVar

from tensact.actors.core.scheduling import scheduling
from tensact.tensors.errors import InvalidArgument, SessionEntryError
from tensact.tensors.failure import Failure

T = TypeVar("T")


class _ThreadRole(threading.local):
    is_actor = False


thread_role = _ThreadRole()


def refuse_on_actor_thread(what: str) -> None:
    if thread_role.is_actor:
        raise SessionEntryError(
            f"{what}: this would wait on an actor's own thread, which can deadlock; "
            "call it from another thread"
        )


def seconds(what: str, timeout: Any) -> float | None:
    """A checked timeout. None means no limit, and a deadline already past means 0."""
    if timeout is None:
        return None
    if not isinstance(timeout, numbers.Real) or timeout != timeout:
        raise InvalidArgument(f"{what}: timeout must be a number or None, not {timeout!r}")
    return None if float(timeout) >= threading.TIMEOUT_MAX else max(0.0, float(timeout))


def safe_to_raise(error: BaseException) -> Exception | None:
    """A user's exception, unless it would end, cancel or hang the caller who waits for it.

    An asyncio future never settles with StopIteration, and takes CancelledError for its own.
    """
    is_signal = isinstance(error, StopIteration | concurrent.futures.CancelledError)
    return error if isinstance(error, Exception) and not is_signal else None


class Reply(Protocol):
    """Where an answer goes. The first answer stands, whichever thread gives it."""

    def begin(self) -> bool:
        """False if the caller has cancelled."""

    def settle(self, value: Any) -> None: ...

    def fail(self, failure: Failure, error: BaseException | None = None) -> None:
        """`error` is raised in place of the failure's own."""


class Waiter(Generic[T]):
    """The reply to one blocking call. A bare lock is quicker than a future, and safe on Ctrl-C."""

    __slots__ = ("_answered", "_answers", "_timeout", "what")

    def __init__(self, what: str, timeout: float | None = None) -> None:
        refuse_on_actor_thread(what)
        self.what = what
        self._timeout = seconds(what, timeout)
        self._answers: list[tuple[Any, Failure | None]] = []
        self._answered = scheduling.Lock()
        self._answered.acquire()

    def waits_at_least(self, seconds: float) -> bool:
        return self._timeout is None or self._timeout >= seconds

    def begin(self) -> bool:
        return True

    def settle(self, value: T) -> None:
        self._answer((value, None))

    def fail(self, failure: Failure, error: BaseException | None = None) -> None:
        self._answer((None, failure))

    def _answer(self, answer: tuple[Any, Failure | None]) -> None:
        self._answers.append(answer)
        if self._answers[0] is answer:
            self._answered.release()

    def wait(self) -> T:
        if not self._answered.acquire(True, -1 if self._timeout is None else self._timeout):
            raise TimeoutError(f"{self.what}: no answer within {self._timeout} s")
        value: T
        value, failure = self._answers[0]
        if failure is not None:
            raise failure.report()
        return value
