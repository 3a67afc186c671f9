"""How a kernel and its scalars cross to a worker."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tensact.actors.remote import pickling
from tensact.tensors.dtypes import HostArray

if TYPE_CHECKING:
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


def describe_scalars(scalars: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [(name, _described(value)) for name, value in scalars.items()]


def rebuild_scalars(described: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    return {name: _rebuilt(value) for name, value in described}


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
