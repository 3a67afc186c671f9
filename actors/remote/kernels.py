"""How a kernel and its scalars cross to a worker."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tensact.actors.remote import pickling
from tensact.tensors.dtypes import HostArray

if TYPE_CHECKING:
    from tensact.backends.kernels.invocation import KernelCall
    from tensact.backends.kernels.registry import KernelDefinition


class PickledKernel:
    """Loading can import modules or fail, so it is left to the session's thread."""

    def __init__(self, name: str, data: HostArray) -> None:
        self.name = name
        self._data = data.copy()  # The attachment may lie in a segment that is on lease.
        self._kernel: KernelDefinition | None = None

    def loaded(self) -> "KernelDefinition":
        self._kernel = self._kernel or pickling.loads("its definition", self._data)
        return self._kernel


def describe_call(call: "KernelCall") -> tuple[Any, ...]:
    """All but its kernel and its tensors."""
    scalars = [(name, _described(value)) for name, value in call.scalars.items()]
    return call.counts, [(mut, io.value) for mut, io in call.io_specs], call.made, scalars


def rebuild_call(
    kernel: PickledKernel,
    refs: Sequence[Any],
    counts: Sequence[int],
    io_specs: Sequence[tuple[bool, str]],
    made: int,
    scalars: Sequence[tuple[str, Any]],
) -> "KernelCall":
    from tensact.backends.kernels.invocation import KernelCall
    from tensact.backends.kernels.specs import IO, IOSpec

    specs = [IOSpec(mut, IO(io)) for mut, io in io_specs]
    return KernelCall(kernel, refs, counts, specs, made, {k: _rebuilt(v) for k, v in scalars})


def _described(value: Any) -> Any:
    """A NumPy scalar becomes (dtype, number), and a tuple (None, items)."""
    if isinstance(value, np.generic):
        return value.dtype, value.item()
    return (None, [_described(item) for item in value]) if type(value) is tuple else value


def _rebuilt(value: Any) -> Any:
    if type(value) is not tuple:
        return value
    dtype, content = value
    return tuple(map(_rebuilt, content)) if dtype is None else dtype.type(content)
