"""The ways that a caller waits for an actor, and the rule that an actor never does."""

import concurrent.futures
import contextlib
import logging
import numbers
import threading
from collections.abc import Callable, Generator
from operator import attrgetter
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from tensact.actors.scheduling import scheduling
from tensact.tensors.errors import (
    InvalidArgument,
    RuntimeStateError,
    SessionEntryError,
    Unsupported,
)
from tensact.tensors.failure import Failure

T = TypeVar("T")

_log = logging.getLogger("tensact")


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

    __slots__ = ("_answered", "_answers", "_timeout", "_what")

    def __init__(self, what: str, timeout: float | None = None) -> None:
        refuse_on_actor_thread(what)
        self._what = what
        self._timeout = seconds(what, timeout)
        self._answers: list[tuple[Any, Failure | None]] = []
        self._answered = scheduling.Lock()
        self._answered.acquire()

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
            raise TimeoutError(f"{self._what}: no answer within {self._timeout} s")
        value: T
        value, failure = self._answers[0]
        if failure is not None:
            raise failure.report()
        return value


class _Condition(threading.Condition):
    """Entered and left in C. Ctrl-C in the stock one's Python methods can leave its lock held,
    and whoever settles that future would then wait for ever.
    """

    __enter__: Any = property(attrgetter("_lock.__enter__"))
    __exit__: Any = property(attrgetter("_lock.__exit__"))


class Future(concurrent.futures.Future[T]):
    """A standard future that can also be awaited. Its callbacks run on the actor's thread."""

    # How many times this process is a forked child.
    forks: ClassVar[int] = 0

    def __init__(self) -> None:
        super().__init__()
        # Each error offered, with its failure: a session and its killer may both offer one.
        self._offers: tuple[tuple[BaseException, Failure], ...] = ()
        self._forks = Future.forks
        self._condition = scheduling.Condition() if scheduling.is_simulated else _Condition()

    def _require_answerable(self, what: str) -> None:
        refuse_on_actor_thread(what)
        if self._forks != Future.forks:
            raise RuntimeStateError(f"{what}: it belongs to the process that this was forked from")

    def begin(self) -> bool:
        with self._condition:
            if self._state in ("PENDING", "CANCELLED"):
                return self.set_running_or_notify_cancel()
            return False

    def settle(self, value: T) -> None:
        self._answer(self.set_result, value)

    def fail(self, failure: Failure, error: BaseException | None = None) -> None:
        error = failure.copy() if error is None else error
        if not self.done():
            self._offers += ((error, failure),)
        self._answer(self.set_exception, error)

    def _answer(self, setter: Any, answer: Any) -> None:
        try:
            setter(answer)
        except concurrent.futures.InvalidStateError:
            self.begin()  # Tells concurrent.futures.wait of a cancellation.

    def add_done_callback(self, fn: Callable[[concurrent.futures.Future[T]], object]) -> None:
        """On an actor's thread, not even SystemExit in `fn` stops it or the other callbacks."""

        def guarded(future: concurrent.futures.Future[T]) -> None:
            try:
                fn(future)
            except BaseException:
                if not thread_role.is_actor:
                    raise
                _log.exception("a future's callback failed")

        super().add_done_callback(guarded)

    def result(self, timeout: float | None = None) -> T:
        error = self.exception(timeout)
        if error is None:
            return super().result(0)
        try:
            raise error  # The standard `result` gives None for an exception that is false.
        finally:
            del self, error  # The error's traceback holds this frame, which must not hold it.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self.done() and timeout != 0:
            self._require_answerable("Future.result")
        error = super().exception(seconds("Future.result", timeout))
        for offered, failure in self._offers:
            if offered is error:
                failure.hand_over()
        return error

    def __await__(self) -> Generator[Any, None, T]:
        """Cancelling the await abandons the wait, and leaves the future alone."""
        if not self.done():
            import asyncio

            self._require_answerable("await")
            if scheduling.is_simulated:
                raise Unsupported("await: a simulation has no event loop; use the blocking calls")
            loop = asyncio.get_running_loop()
            finished = loop.create_future()

            def finish() -> None:
                if not finished.done():
                    finished.set_result(None)

            def wake(_: object) -> None:
                with contextlib.suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(finish)

            super().add_done_callback(wake)
            try:
                yield from finished
            finally:
                self._remove_callback(wake)  # Waits that time out must not pile up.
        return self.result()

    def _remove_callback(self, fn: Callable[[Any], None]) -> None:
        with self._condition:
            if not self.done():  # Or else another thread may be going through the list.
                self._done_callbacks.remove(fn)  # type: ignore[attr-defined]
