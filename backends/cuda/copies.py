"""Copies on the current stream, and the arrays that cross from one stream to another."""

from typing import Any, NamedTuple

from tensact.backends.cuda import kernels
from tensact.backends.cuda.array import DeviceArray
from tensact.backends.cuda.provider import cupy
from tensact.tensors import ops
from tensact.tensors.dtypes import DType
from tensact.tensors.layout import Layout
from tensact.tensors.plan import plan_for
from tensact.tensors.spec import spec_of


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


def copy_of(array: DeviceArray, dtype: DType) -> DeviceArray:
    """A new, compact array."""
    plan = plan_for(ops.ASTYPE, (dtype,), False, spec_of(array.shape, array.dtype))
    copy: DeviceArray = kernels.bind(plan)(array)
    return copy


def record(stream: Any) -> Any:
    """An event behind all that is on `stream`. A thread that waits for it sleeps."""
    event = cupy().cuda.Event(block=True, disable_timing=True)
    event.record(stream)
    return event
