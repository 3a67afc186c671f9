"""What a placement provides: a link of packets between the app and a worker.

Each session or hosted actor uses a line of the link. A line keeps its own packets in order, and
each of them comes after whatever was sent on the link itself before it.
"""

import abc
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tensact.tensors.dtypes import HostArray


class Parcel(abc.ABC):
    """Bytes that a worker has left where another can take them, bypassing the app."""

    @abc.abstractmethod
    def open(self) -> HostArray:
        """Wait for the bytes, and give them as a private, writable array."""


# Payloads and pickles travel beside a packet's msgpack body, as flat arrays of bytes.
Attachment: TypeAlias = HostArray | Parcel
OnPacket: TypeAlias = Callable[[bytes, Sequence[Attachment]], object]
# An OnPacket for a line. True says that a caller was blocked for this, and that nothing more is
# due, so that caller may want to read the next answer itself.
OnAnswer: TypeAlias = Callable[[bytes, Sequence[Attachment]], bool]
# Takes the reason, such as "process 12 was killed by SIGKILL".
OnLost: TypeAlias = Callable[[str], None]


class Line:
    """One that shares its link's connection, whose answers come to the link's OnPacket.

    A line that `is_direct` has a connection of its own, which a caller may use while no actor is
    writing to it: the caller puts a `packet` in `unfinished`, and calls `write_directly`.
    """

    is_direct = False
    # A packet that a caller has undertaken to write, and then how many of its bytes have gone.
    unfinished: list[Any]

    def __init__(self, link: "Link") -> None:
        self._link = link

    def send(self, body: bytes, attachments: Sequence[Attachment] = ()) -> None:
        """As a link's."""
        self._link.send(body, attachments)

    def finish(self) -> None:
        """Write what a caller has left unfinished, from an actor's thread."""

    def packet(self, body: bytes, attachments: Sequence[HostArray]) -> bytes | None:
        """None if a caller cannot write just now."""
        return None

    def write_directly(self) -> bool:
        """False if an actor must `finish`."""
        return False

    def read_directly(self, take: OnAnswer) -> None:
        """Wait briefly for a packet, and offer it to `take`, if the line's reader is napping.

        The reader gets the packet unless `take` gives True. After Ctrl-C it may get it even then.
        """

    def expect_answer(self) -> None:
        """No caller will read the answer to what was written directly."""

    def close(self) -> None:
        """End this end's threads."""


class Link(abc.ABC):
    """The app's end. It calls its OnPacket from one thread, in order, and its OnLost at the end."""

    # Whether `send` takes Parcels.
    carries_parcels = False

    @abc.abstractmethod
    def send(self, body: bytes, attachments: Sequence[Attachment] = ()) -> None:
        """Queue a packet, from an actor's thread. It never waits for the worker, nor raises."""

    @abc.abstractmethod
    def post(self, body: bytes) -> None:
        """`send` for any other thread, in the same order. It takes no lock, so Ctrl-C is safe."""

    @abc.abstractmethod
    def close(self) -> None:
        """End the worker, even a frozen one, and this end's threads. Takes under a second."""

    def open_line(self, name: str, body: bytes, on_answer: OnAnswer) -> Line:
        """Send a packet that opens a session or an actor, and give that a line.

        If the line has its own connection, the worker's end is the packet's attachment.
        """
        self.send(body)
        return Line(self)

    def stage(self, nbytes: int) -> HostArray | None:
        """Memory that the worker sees, and can write, when it is attached; if there is any."""
        return None

    def give_to_user(self, data: HostArray) -> bool:
        """Whether an attachment that lies in the worker's memory can be the user's, uncopied."""
        return False

    def disown(self) -> None:  # noqa: B027
        """In a forked child: let go of the worker, without disturbing it."""


Connect: TypeAlias = Callable[[OnPacket, OnLost], Link]


def opened(attachment: Attachment) -> HostArray:
    return attachment if isinstance(attachment, np.ndarray) else attachment.open()
