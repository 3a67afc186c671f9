"""Lets a caller do an idle thread's job itself, which saves waking that thread and being woken."""

import queue
from collections.abc import Callable
from typing import Any

# A caller with a shorter timeout could overrun it, since reading an answer directly takes none.
DIRECT_FROM_SECONDS = 0.1


class Nap:
    """While its thread naps, one caller at a time may borrow that thread's state.

    There is no lock for Ctrl-C to leave held. A loan begins and ends on lines with no call, where
    neither another thread nor a signal can come in. Do not split those lines. A borrower may be
    interrupted, so the thread must repair whatever was left half done.
    """

    def __init__(self, tick: float) -> None:
        """Every `tick` seconds, the thread looks whether callers are still doing its job."""
        self._tick = tick
        self.is_on = self._is_wanted = False
        self._loan: object = None
        self._loans = 0
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()

    def forget_calls(self) -> None:
        """The thread calls this before it looks whether there is anything to stay awake for."""
        self._is_wanted = False

    def take(self, has_work: Callable[[], bool], patience: int) -> None:
        """Nap until `end`, until work has waited a tick, or for `patience` ticks with no loan."""
        self.is_on = True
        is_over, quiet, loans = has_work(), 0, self._loans
        while True:
            if (is_over or self._is_wanted) and self._loan is None: self.is_on = False; return  # noqa: E701, E702  # fmt: skip
            try:
                self._bell.get(True, self._tick)
            except queue.Empty:
                quiet, loans = (quiet + 1 if loans == self._loans else 0), self._loans
                is_over = is_over or quiet >= patience or (quiet > 0 and has_work())

    def end(self) -> None:
        """Wake the thread, or keep it from starting to nap."""
        self._is_wanted = True
        if self.is_on:
            self._bell.put(None)

    def borrow(self, job: Callable[[Any], bool], argument: Any) -> bool:
        """Call `job` if the thread is napping. Unless that gives True, the thread is woken."""
        loan, is_done = object(), False
        try:
            try:
                if self.is_on and self._loan is None and not self._is_wanted: self._loan = loan; self._loans += 1  # noqa: E501, E701, E702  # fmt: skip
                is_done = self._loan is loan and job(argument)
            finally:
                if self._loan is loan:
                    self._loan = None
        except BaseException:
            if self._loan is loan:  # Under a debugger, Ctrl-C can strike even there.
                self._loan = None
            raise
        finally:
            if self._is_wanted or not is_done:
                self.end()
        return is_done
