"""The asynchronous copies that a session is the context of, until they are complete."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from tensact.actors.core.futures import Future, wait_for_all
from tensact.actors.core.long_waits import wait_patiently
from tensact.actors.core.replies import Reply
from tensact.actors.core.unseen_errors import UnseenFailures
from tensact.tensors.error_copies import private_copy
from tensact.tensors.errors import TensactError
from tensact.tensors.failure import Failure


class _Echo(Failure):
    """A copy's failure, which its context raises even if the cause has been seen elsewhere.

    It does not keep the cause alive, because that holds the frames of whoever has raised it.
    """

    __slots__ = ("_cause",)

    def __init__(self, cause: Failure) -> None:
        super().__init__(private_copy(cause.error))
        self._cause = weakref.ref(cause)

    def copy(self) -> TensactError:
        cause = self._cause()
        return super().copy() if cause is None else cause.copy()

    def hand_over(self) -> None:
        super().hand_over()
        if (cause := self._cause()) is not None:
            cause.hand_over()


class _Outcome:
    """The reply to a copy's last message."""

    def __init__(self, unseen: UnseenFailures, on_end: Callable[[], None]) -> None:
        self._unseen = unseen
        self._on_end = on_end
        self._answers: list[object] = []

    def begin(self) -> bool:
        return True

    def settle(self, value: Any) -> None:
        self._answers.append(None)
        self._on_end()

    def fail(self, failure: Failure, error: BaseException | None = None) -> None:
        echo = _Echo(failure)
        self._answers.append(echo)
        if self._answers[0] is echo:  # A kill may refuse what has just been answered.
            self._unseen.add(echo)
            self._on_end()


class _After:
    """A reply that is held back until some copies have ended."""

    def __init__(self, reply: Reply, endings: list[Future[None]]) -> None:
        self.begin, self.fail = reply.begin, reply.fail
        self._reply = reply
        self._endings = endings

    def settle(self, value: Any) -> None:
        while self._endings:
            ending = self._endings.pop()
            if not ending.done():
                ending.add_done_callback(lambda _: self.settle(value))
                return
        self._reply.settle(value)


class PendingCopies:
    """Makes a session's `sync` wait for the copies that end on other sessions.

    Only the answer is held back, so no actor stalls. A copy that ends on the session itself is
    already ahead of the `sync` in its queue.
    """

    def __init__(self, unseen: UnseenFailures) -> None:
        self._unseen = unseen
        self.elsewhere: set[Future[None]] = set()

    def start(self, send: Callable[[Reply], None], ends_elsewhere: bool) -> None:
        """`send` queues the copy, and must see that the reply is answered unless it raises."""
        if not ends_elsewhere:
            send(_Outcome(self._unseen, lambda: None))
            return
        ending: Future[None] = Future()
        send(_Outcome(self._unseen, lambda: ending.settle(None)))
        self.elsewhere.add(ending)
        ending.add_done_callback(self.elsewhere.discard)

    def before(self, reply: Reply) -> Reply:
        """`reply`, to be settled only after the copies sent so far."""
        return _After(reply, list(self.elsewhere)) if self.elsewhere else reply

    def wait(self, timeout: float | None) -> bool:
        wait = partial(wait_for_all, list(self.elsewhere))
        return wait_patiently("close", wait, timeout, lambda: "copies to other sessions")
