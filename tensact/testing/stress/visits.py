"""A program's calls on one hosted journal, and the model of what they may give."""

from concurrent.futures import Future
from dataclasses import dataclass, field

from tensact.hosting.stream import Stream
from tensact.tensors.errors import DeviceLost
from tensact.testing.stress.causes import Origin, loss_of
from tensact.testing.stress.checks import Array
from tensact.testing.stress.journal import Host, unique_number


@dataclass(eq=False)
class OpenStream:
    """Item n is `size` copies of n. After `length` items it ends, or raises `error`."""

    label: str
    items: Stream
    key: int
    length: int
    size: int
    error: str | None
    # How many losses were over when it was opened.
    losses_before: int
    taken: int = 0


@dataclass(eq=False)
class Visit:
    host: Host
    page: int = field(default_factory=unique_number)
    # The entries that it has sent and not cancelled, in order, each with its call.
    writes: list[tuple[int, Future[Array]]] = field(default_factory=list)
    streams: list[OpenStream] = field(default_factory=list)
    # Each call, with how many losses were over when it was made.
    calls: list[tuple[Origin, int]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.losses_before = self.losses_over()

    def losses_over(self) -> int:
        return self.host.recovered[0]

    def allow_losses(self) -> None:
        """A call may fail for a loss only if that was not over when the call was made."""
        for origin, losses_before in self.calls:
            if self.host.losses > losses_before:
                origin.causes.add(loss_of(self.host.device))


class DuePage:
    """The page once the writes so far have run: each that succeeded on that object, in order."""

    def __init__(self, visit: Visit) -> None:
        self._visit, self._writes = visit, list(visit.writes)

    def mismatch(self, got: Array) -> str | None:
        host, (life, *entries), due = self._visit.host, got.tolist(), []
        for entry, call in self._writes:
            error = call.exception()
            if error is None and call.result()[0] == life:
                due.append(entry)
            elif error is None and host.losses == self._visit.losses_before:
                return "the object was replaced, though its device was not lost"
            elif isinstance(error, DeviceLost) and entry in entries and not host.has_survived(life):
                due.append(entry)  # It ran, and only its answer was lost.
        return None if entries == due else f"the page holds {entries}, but {due} is due"
