"""Keeps Ctrl-C away from code that takes a lock which a session may need.

KeyboardInterrupt can leave any lock held, even inside imports, llvmlite and `Thread.start`.
It is raised only on the main thread, so that thread hands such code to another.
"""

import _thread
import sys
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

R = TypeVar("R")


class Task(Generic[R]):
    """A call that one thread makes and another waits for. They share no lock."""

    def __init__(self, function: Callable[..., R], *arguments: Any) -> None:
        self._unclaimed = [(function, arguments)]
        self._results: list[R] = []
        self._errors: list[BaseException] = []
        self._finished: SimpleQueue[None] = SimpleQueue()

    def run(self) -> None:
        """Of several threads that try, only the first makes the call."""
        try:
            function, arguments = self._unclaimed.pop()
        except IndexError:
            return
        try:
            self._results.append(function(*arguments))
        except BaseException as error:
            self._errors.append(error)
        del function, arguments  # The waiter may count on their memory being free.
        self._finished.put(None)
        del self  # An error's traceback holds this frame, which would close a cycle.

    def wait(self) -> None:
        """Call it once."""
        self._finished.get()

    def take_result(self) -> R:
        if self._errors:
            raise self._errors.pop()
        return self._results.pop()


def uninterrupted(function: Callable[..., R], *arguments: Any) -> R:
    """`function(*arguments)`. Ctrl-C ends the wait for it, but the call itself runs to its end."""
    if threading.get_ident() != threading.main_thread().ident or sys.is_finalizing():
        return function(*arguments)
    task = Task(function, *arguments)
    # Only a bare thread starts without a lock. It starts a second one, which `threading` knows,
    # because logging from a bare thread would leave an entry there for good.
    thread = threading.Thread(target=task.run, name="tensact-uninterrupted", daemon=True)
    try:
        _thread.start_new_thread(_start, (thread, task))
    except RuntimeError:  # The system has no thread to give.
        task.run()
    task.wait()
    if thread.ident is not None:
        thread.join()
    return task.take_result()


def _start(thread: threading.Thread, task: Task[Any]) -> None:
    try:
        thread.start()
    except RuntimeError:
        task.run()
