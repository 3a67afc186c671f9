"""How a session is told to record, from any thread and without a message that could end a run."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from tensact.actors.core.scheduling import scheduling

if TYPE_CHECKING:
    from tensact.actors.observing.tracks import Track


class TrackSwitch:
    """Whatever runs the session listens. It may start before or after the track is set."""

    def __init__(self) -> None:
        self.track: Track | None = None
        self._listener: Callable[[Track | None], None] | None = None
        self._lock = scheduling.Lock()

    def set(self, track: "Track | None") -> None:
        with self._lock:
            self.track = track
            if self._listener is not None:
                self._listener(track)

    def listen(self, listener: "Callable[[Track | None], None] | None") -> None:
        """With None, the session is over."""
        with self._lock:
            told, self._listener = listener or self._listener, listener
            if told is not None and self.track is not None:
                told(self.track if listener else None)

    def parked(self, transfer: int | None) -> None:
        if (track := self.track) is not None:
            track.parked(transfer)

    def failed(self, error: BaseException) -> None:
        if (track := self.track) is not None:
            track.mark("failed", error=error)
