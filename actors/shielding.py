"""Runs a caller's step on another thread, where Ctrl-C cannot cut it short.

Python raises KeyboardInterrupt on the main thread only, and may do so while that thread holds a
lock, which then stays held. Starting a thread or a Pykka actor takes such locks.
"""

import _thread
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from tensact.actors.scheduling import scheduling

R = TypeVar("R")


def shielded(step: Callable[[], R]) -> R:
    """Give what `step` gives. Ctrl-C ends the wait for it, but the step still runs to its end."""
    if scheduling.is_simulated or _thread.get_ident() != threading.main_thread().ident:
        return step()
    outcome: queue.SimpleQueue[tuple[Any, BaseException | None] | None] = queue.SimpleQueue()

    def run() -> None:
        try:
            outcome.put((step(), None))
        except BaseException as error:
            outcome.put((None, error))

    def start(thread: threading.Thread) -> None:
        try:
            thread.start()
        except RuntimeError:
            outcome.put(None)

    # A bare thread starts with no lock, but logging from it would leave an entry in `threading`.
    thread = threading.Thread(target=run, name="tensact-shielded", daemon=True)
    try:
        _thread.start_new_thread(start, (thread,))
    except RuntimeError:
        outcome.put(None)
    if (ended := outcome.get()) is None:  # The system has no thread to give.
        return step()
    thread.join()
    result: R
    result, error = ended
    if error is None:
        return result
    try:
        raise error
    finally:
        del error, ended  # Its traceback holds this frame, which must not hold it.
