"""A trace's events, and the tracks (one row each in the viewer) that they are recorded on."""

import time
from collections import deque
from typing import TypeAlias

MAX_TEXT = 400

# A name, a category, and arguments as pairs. Equal labels are shared, and msgpack carries them.
Label: TypeAlias = tuple[str, str, tuple[tuple[str, str], ...]]

PARKED: Label = ("parked", "parked", ())


def label(name: str, category: str, **arguments: object) -> Label:
    pairs = tuple((key, _cut(str(value))) for key, value in arguments.items())
    return _cut(name), category, pairs


def _cut(text: str) -> str:
    return text if len(text) <= MAX_TEXT else f"{text[: MAX_TEXT - 3]}..."


# A track, a start, an end, a label, and the number of any transfer. Times are nanoseconds on the
# track's clock. A mark has no end, and nor has parking. A plain tuple is much the quickest to make.
Event: TypeAlias = tuple["Track", int, int | None, Label, int | None]


class Ring:
    """The newest events of all tracks. Any thread may add one."""

    def __init__(self, limit: int | None) -> None:
        self.events: deque[Event] = deque(maxlen=limit)
        self.added = 0


class Clock:
    """The offset from a worker's clock to the app's. Each packet's trip gives a bound on it."""

    def __init__(self) -> None:
        self._bounds: tuple[int, int] | None = None

    def narrow(self, low: int, high: int) -> None:
        if self._bounds is not None:
            low, high = max(low, self._bounds[0]), min(high, self._bounds[1])
        self._bounds = low, high

    @property
    def offset(self) -> int:
        """0 if the two may be one clock. Otherwise the high bound, so effects follow causes."""
        low, high = self._bounds or (0, 0)
        return 0 if low <= 0 <= high else high


class Track:
    """The events of a session, or of a device. Tracks with one name are drawn as one."""

    def __init__(self, ring: Ring, device: str, name: str, clock: Clock | None = None) -> None:
        self.ring = ring
        self.device = device
        self.name = name
        self.clock = clock or Clock()
        self.is_on_gpu = False
        # The start and label of the span that is open.
        self.running: tuple[int, Label] | None = None
        self.ended_at: int | None = None
        self._parked_for: int | None = None

    def add(self, start: int, end: int | None, what: Label, transfer: int | None = None) -> None:
        ring = self.ring
        ring.added += 1
        ring.events.append((self, start, end, what, transfer))

    def mark(self, name: str, **arguments: object) -> None:
        self.add(time.perf_counter_ns(), None, label(name, "mark", **arguments))

    def parked(self, transfer: int | None) -> None:
        if transfer != self._parked_for:
            self._parked_for = transfer
            self.add(time.perf_counter_ns(), None, PARKED, transfer)

    def flush(self) -> None:
        """In a worker, send the app all that there is so far."""
