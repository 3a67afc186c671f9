"""What a placement provides: one ordered link of packets between the app and a worker."""

import abc
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from tensact.tensors.dtypes import HostArray


class Parcel(abc.ABC):
    """Bytes that a worker has left where another can take them, bypassing the app."""

    @abc.abstractmethod
    def open(self) -> HostArray:
        """Wait for the bytes, and give them as a private, writable array."""


# Payloads and pickles travel beside a packet's msgpack body, as flat arrays of bytes.
Attachment: TypeAlias = HostArray | Parcel
OnPacket: TypeAlias = Callable[[bytes, Sequence[Attachment]], None]
# Takes the reason, such as "process 12 was killed by SIGKILL".
OnLost: TypeAlias = Callable[[str], None]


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

    def stage(self, nbytes: int) -> HostArray | None:
        """Memory that the worker sees, and can write, when it is attached; if there is any."""
        return None

    def disown(self) -> None:  # noqa: B027
        """In a forked child: let go of the worker, without disturbing it."""


Connect: TypeAlias = Callable[[OnPacket, OnLost], Link]


def opened(attachment: Attachment) -> HostArray:
    return attachment if isinstance(attachment, np.ndarray) else attachment.open()
