"""How a session is told to record, from any thread and without a message that could end a run."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from tensact.actors.core.scheduling import scheduling

if TYPE_CHECKING:
    from tensact.actors.observing.lanes import Lane


class LaneSwitch:
    """Whatever runs the session listens. It may start before or after the lane is set."""

    def __init__(self) -> None:
        self.lane: Lane | None = None
        self._listener: Callable[[Lane | None], None] | None = None
        self._lock = scheduling.Lock()

    def set(self, lane: "Lane | None") -> None:
        with self._lock:
            self.lane = lane
            if self._listener is not None:
                self._listener(lane)

    def listen(self, listener: "Callable[[Lane | None], None] | None") -> None:
        """With None, the session is over."""
        with self._lock:
            told, self._listener = listener or self._listener, listener
            if told is not None and self.lane is not None:
                told(self.lane if listener else None)

    def parked(self, transfer: int | None) -> None:
        if (lane := self.lane) is not None:
            lane.parked(transfer)

    def failed(self, error: BaseException) -> None:
        if (lane := self.lane) is not None:
            lane.mark("failed", error=error)
