"""The arrays that cross from one stream to another, and the events that order them."""

from typing import Any, NamedTuple

from tensact.backends.cuda.array import DeviceArray
from tensact.backends.cuda.provider import cupy
from tensact.tensors.dtypes import DType
from tensact.tensors.layout import Layout


class Borrowed(DeviceArray):
    """An array whose memory may have been allocated for another stream.

    CuPy's pool gives a dropped block straight back to the stream that allocated it. So each use
    on any other stream must hold `owner` until that use is complete.
    """

    __slots__ = ("owner",)

    def __init__(
        self, memory: Any, dtype: DType, layout: Layout, writable: bool, owner: object
    ) -> None:
        super().__init__(memory, dtype, layout, writable)
        self.owner = owner


class Handover(NamedTuple):
    """A transfer's payload in GPU memory. It holds its values once `ready`, an event, is done."""

    data: Any
    ready: Any
    gpu: int


def record(stream: Any) -> Any:
    """An event behind all that is on `stream`. A thread that waits for it sleeps."""
    event = cupy().cuda.Event(block=True, disable_timing=True)
    event.record(stream)
    return event
