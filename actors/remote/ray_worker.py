"""The Ray actor that hosts a worker."""

import gc
import queue
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tensact.actors.remote.ray_access import Kept, RayAccess
from tensact.actors.remote.ray_parcel import PARCEL_FROM_BYTES, RayParcel
from tensact.actors.remote.shared_device import SharedDevice
from tensact.actors.remote.worker import Worker
from tensact.tensors.dtypes import HostArray

# A body and its attachments: arrays, or on the way to a worker also Ray's object references.
Packet: TypeAlias = tuple[bytes, list[Any]]


class TensactWorker:
    """The app keeps at most one `deliver` and one `collect` in flight, which keeps the order.

    A named device has one of these for each app, as a plain object.
    """

    def __init__(
        self,
        path: Sequence[str],
        shared: SharedDevice | None = None,
        about: Mapping[str, Any] | None = None,
        on_answer: Callable[[], object] = lambda: None,
    ) -> None:
        sys.path += [folder for folder in path if folder not in sys.path]
        self._answers: queue.SimpleQueue[Packet] = queue.SimpleQueue()
        self._on_answer = on_answer
        self._worker = Worker(self._send, self._send, shared=shared, about=about)

    def _send(self, body: bytes, attachments: Sequence[HostArray] = ()) -> None:
        self._answers.put((body, list(attachments)))
        self._on_answer()

    def has_answers(self) -> bool:
        return not self._answers.empty()

    def close(self) -> None:
        self._worker.close()
        self._answers = queue.SimpleQueue()
        del self._worker  # It refers back to this.
        gc.collect()  # Users' objects often have cycles, and an idle worker never collects.

    def deliver(self, packets: Sequence[Packet]) -> None:
        for body, attachments in packets:
            self._worker.receive(body, [self._taken(each) for each in attachments])

    def _taken(self, attachment: Any) -> Any:
        if isinstance(attachment, np.ndarray):
            return attachment.copy()  # Ray's is read-only, and pins the whole batch.
        return RayParcel(Kept(RayAccess.current, attachment))  # The payload of a transfer.

    def collect(self) -> tuple[list[Packet], HostArray | None]:
        """Wait for packets, and give all there are, up to one that starts with a large payload.

        That payload leaves None in its place. As a result of its own, it stays on this node until
        someone asks for it.
        """
        packets = []
        while True:
            packets.append(self._answers.get())
            attachments = packets[-1][1]
            if attachments and attachments[0].nbytes >= PARCEL_FROM_BYTES:
                payload, attachments[0] = attachments[0], None
                return packets, payload
            if self._answers.empty():
                return packets, None
