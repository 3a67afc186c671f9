"""Turns a session's tracing on and off from any thread. A message would end a fusible run."""

from collections.abc import Callable

from tensact.actors.core.scheduling import scheduling
from tensact.actors.observing.tracks import Track


class TrackSwitch:
    """The session's actor or proxy listens. It may start before or after the track is set."""

    def __init__(self) -> None:
        self.track: Track | None = None
        self._listener: Callable[[Track | None], None] | None = None
        self._lock = scheduling.Lock()

    def set(self, track: Track | None) -> None:
        with self._lock:
            self.track = track
            if self._listener is not None:
                self._listener(track)

    def listen(self, listener: Callable[[Track | None], None] | None) -> None:
        """None means that the session has ended, and stops any recording."""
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
