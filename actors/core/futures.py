"""The future that an actor settles, and that any thread or coroutine may wait for."""

import concurrent.futures
import contextlib
import threading
from collections.abc import Callable, Generator, Iterable
from functools import partial
from typing import Any, ClassVar, NamedTuple, TypeVar

import pykka

from tensact.actors.core.caller_context import CallerContext
from tensact.actors.core.log_relay import log_error
from tensact.actors.core.replies import refuse_on_actor_thread, seconds, thread_role
from tensact.actors.core.scheduling import Deadline, scheduling
from tensact.actors.core.standard_waits import StateSnapshot, WaiterList, state_seen
from tensact.tensors.errors import RuntimeStateError
from tensact.tensors.failure import Failure

T = TypeVar("T")


class _Ending(NamedTuple):
    value: Any
    error: BaseException | None = None
    failure: Failure | None = None


class GetTimeout(TimeoutError, pykka.Timeout):
    """Pykka's own is no TimeoutError, and callers of `get` may expect either."""


class Future(concurrent.futures.Future[T]):
    """A standard future that can also be awaited. Its callbacks run on the actor's thread.

    It has no lock, because Ctrl-C could leave one held and an actor would then wait for ever.
    Each change of state is one `dict.setdefault`, so the first thread to make it wins.
    """

    # How many times this process is a forked child.
    forks: ClassVar[int] = 0

    def __init__(self) -> None:
        # "started" is True, or False if it was cancelled first. "ending" is an _Ending.
        self._facts: dict[str, Any] = {}
        self._callbacks: dict[object, Callable[[Any], object]] = {}
        self._sleepers: set[threading.Lock] = set()
        self._forks = Future.forks
        self.snapshots: dict[int, str] = {}

    def __repr__(self) -> str:
        return f"<Future at {id(self):#x} state={self.live_state().partition('_')[0].lower()}>"

    def cancelled(self) -> bool:
        return self._facts.get("started") is False

    def done(self) -> bool:
        return "ending" in self._facts or self.cancelled()

    def running(self) -> bool:
        return self._facts.get("started", False) and "ending" not in self._facts

    def has_failed(self) -> bool:
        return "ending" in self._facts and self._facts["ending"].error is not None

    def cancel(self) -> bool:
        if self._facts.setdefault("started", False):
            return False
        self._announce()
        return True

    def begin(self) -> bool:
        if self._facts.setdefault("started", True):
            return "ending" not in self._facts
        self._announce()  # Ctrl-C may have stopped `cancel` halfway.
        return False

    set_running_or_notify_cancel = begin

    def settle(self, value: T) -> None:
        self._end(_Ending(value))

    def set_result(self, result: T) -> None:
        self.settle(result)

    def fail(self, failure: Failure, error: BaseException | None = None) -> None:
        self._end(_Ending(None, failure.copy() if error is None else error, failure))

    def set_exception(self, exception: BaseException | None) -> None:
        self._end(_Ending(None, exception))

    def _end(self, ending: _Ending) -> None:
        if self.begin() and self._facts.setdefault("ending", ending) is ending:
            self._announce()

    def _announce(self) -> None:
        for sleeper in list(self._sleepers):
            with contextlib.suppress(RuntimeError):  # It has been woken already.
                sleeper.release()
        for key in list(self._callbacks):
            self._call_once(key)

    def _call_once(self, key: object) -> None:
        """On an actor's thread, not even SystemExit stops that actor or the other callbacks."""
        callback = self._callbacks.pop(key, None)
        try:
            if callback is not None:
                callback(self)
        except BaseException as error:
            if not isinstance(error, Exception) and not thread_role.is_actor:
                raise
            log_error("a future's callback failed", error)

    def call_when_done(self, key: object, callback: Callable[[Any], object]) -> None:
        self._callbacks[key] = callback
        if self.done():  # Checked after that store: either its settler sees it, or we see that.
            self._call_once(key)

    def forget_callback(self, key: object) -> bool:
        return self._callbacks.pop(key, None) is not None

    def add_done_callback(self, fn: Callable[[concurrent.futures.Future[T]], object]) -> None:
        # `asyncio.wait` adds its callback here, and that must run on its own loop.
        if getattr(fn, "__module__", None) == "asyncio.tasks":
            self._require_answerable("asyncio.wait")
            self.call_when_done(fn, _on_running_loop(fn))
        else:
            self.call_when_done(object(), partial(CallerContext().run, fn))

    def remove_done_callback(self, fn: Callable[..., object]) -> int:
        """For `asyncio.wait`, which takes its callback back."""
        return int(self.forget_callback(fn))

    def wait(self, timeout: float | None) -> bool:
        """Give whether it is done in time. Its error is left unseen."""
        if self.done() or timeout == 0:
            return self.done()
        sleeper = scheduling.Lock()
        sleeper.acquire()
        try:
            self._sleepers.add(sleeper)
            return self.done() or sleeper.acquire(True, -1 if timeout is None else timeout)
        finally:
            self._sleepers.discard(sleeper)

    def result(self, timeout: float | None = None) -> T:
        error = self.exception(timeout)
        if error is None:
            value: T = self._facts["ending"].value
            return value
        try:
            raise error
        finally:
            del self, error  # The error's traceback holds this frame, which must not hold it.

    def get(self, *, timeout: float | None = None) -> T:
        """`result`, by Pykka's name for it, so that `pykka.get_all` takes this future."""
        if timeout != 0:
            self._require_answerable("Future.get")
        if not self.wait(seconds("Future.get", timeout)):
            raise GetTimeout(f"Future.get: no answer within {timeout} s")
        try:
            return self.result(0)
        finally:
            del self  # As in `result`.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if timeout is not None or "ending" not in self._facts:
            self._wait_for_ending(timeout)
        ending: _Ending = self._facts["ending"]
        if ending.failure is not None:
            ending.failure.hand_over()
        return ending.error

    def _wait_for_ending(self, timeout: float | None) -> None:
        if timeout != 0:
            self._require_answerable("Future.result")
        if not self.wait(seconds("Future.result", timeout)):
            raise TimeoutError(f"Future.result: no answer within {timeout} s")
        if self.cancelled():
            raise concurrent.futures.CancelledError

    def __await__(self) -> Generator[Any, None, T]:
        """Cancelling the await abandons the wait, and leaves the future alone."""
        if not self.done():
            import asyncio

            self._require_answerable("await")
            finished = asyncio.get_running_loop().create_future()

            def finish(_: object) -> None:
                if not finished.done():
                    finished.set_result(None)

            try:
                self.call_when_done(finish, _on_running_loop(finish))
                yield from finished
            finally:
                self.forget_callback(finish)  # Waits that time out must not pile up.
        return self.result()

    def _require_answerable(self, what: str) -> None:
        if self.done():
            return
        refuse_on_actor_thread(what)
        if self._forks != Future.forks:
            raise RuntimeStateError(f"{what}: it belongs to the process that this was forked from")

    def live_state(self) -> str:
        """By the names that `concurrent.futures` uses."""
        if "ending" in self._facts:
            return "FINISHED"
        started = self._facts.get("started")
        return "PENDING" if started is None else "RUNNING" if started else "CANCELLED_AND_NOTIFIED"

    # What `concurrent.futures.wait` and `as_completed` read.
    _state: Any = property(state_seen)
    _condition: Any = property(StateSnapshot)
    _waiters: Any = property(WaiterList)


def _on_running_loop(callback: Callable[[Any], object]) -> Callable[[Any], None]:
    import asyncio

    loop = asyncio.get_running_loop()

    def schedule(future: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(callback, future)

    return schedule


def wait_for_all(futures: Iterable[Future[Any]], timeout: float | None) -> bool:
    deadline = Deadline(timeout)
    return all(future.wait(deadline.left()) for future in futures)
