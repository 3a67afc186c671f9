"""take on CUDA. CuPy's own wraps an index that is out of range, so the indices are checked here."""

from typing import Any

from tensact.backends.cuda.allocation import allocate
from tensact.backends.cuda.array import DeviceArray
from tensact.backends.cuda.library import CupyLibrary
from tensact.tensors.dtypes import HostArray
from tensact.tensors.ops.lookup import require_in_range
from tensact.tensors.plan import OpFunction, Plan


class _CheckedIndices(DeviceArray):
    """Known to be in range, so that take need not wait."""

    __slots__ = ()


def checked_on_host(plan: Plan, values: HostArray, indices: DeviceArray) -> DeviceArray:
    """A take's `indices`, which were uploaded from `values`, if all are in range."""
    if values.size:
        require_in_range(int(values.min()), int(values.max()), *_indexed(plan))
    return _CheckedIndices(indices.memory, indices.dtype, indices.layout)


def _indexed(plan: Plan) -> tuple[Any, ...]:
    """The shape of x, and the axis."""
    return plan.inputs[0].shape, *plan.attributes


def bind_take(plan: Plan) -> OpFunction:
    library = CupyLibrary()
    unchecked = library.bind_call(plan, "take")

    def extremes(indices: DeviceArray) -> Any:
        found = library.expose(indices)
        return library.xp.stack([found.min(), found.max()]).tolist()

    def take(x: DeviceArray, indices: DeviceArray | int) -> Any:
        if isinstance(indices, int):
            require_in_range(indices, indices, *_indexed(plan))
        elif indices.layout.size and type(indices) is not _CheckedIndices:
            # This waits for the stream. No op may use the result before it is known to be good.
            lowest, highest = allocate(lambda: extremes(indices))
            require_in_range(lowest, highest, *_indexed(plan))
        return unchecked(x, indices)

    return take
