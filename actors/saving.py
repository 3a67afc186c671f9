"""`save`: tensors and arrays to a safetensors file."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from tensact.actors.interruptible import Interrupt, in_thread
from tensact.actors.tensor import Tensor
from tensact.actors.waiting import refuse_on_actor_thread
from tensact.tensors import dtypes
from tensact.tensors.dtypes import HostArray
from tensact.tensors.errors import InvalidArgument
from tensact.tensors.host import host_array
from tensact.tensors.spec import spec_of


def save(path: str | os.PathLike[str], tensors: Mapping[str, Tensor | HostArray]) -> None:
    """Write a safetensors file. If that fails, whatever was at `path` stays as it was.

    Tensors are downloaded one at a time, each after the ops sent to its session so far.
    """
    _save(path, _checked(tensors), Interrupt())


async def asave(path: str | os.PathLike[str], tensors: Mapping[str, Tensor | HostArray]) -> None:
    """`save`, without blocking the event loop."""
    await in_thread(partial(_save, path, _checked(tensors)))


def _checked(tensors: Any) -> dict[str, Tensor | HostArray]:
    if not isinstance(tensors, Mapping):
        raise InvalidArgument(
            f"save: expected a mapping from names to tensors, not {type(tensors).__name__}"
        )
    checked: dict[str, Tensor | HostArray] = {}
    for name, value in tensors.items():
        if not isinstance(name, str) or name == "__metadata__":
            raise InvalidArgument(f"save: {name!r} cannot name a tensor")
        if isinstance(value, Tensor):
            refuse_on_actor_thread("save")
        elif type(value) is not np.ndarray:
            value = host_array(f"save: {name!r}", value)
        checked[name] = value
    return checked


def _save(path: Any, tensors: dict[str, Tensor | HostArray], interrupt: Interrupt) -> None:
    # Here, so that `import tensact` does not pay for the file formats.
    from tensact.backends.checkpoints.writing import write
    from tensact.backends.paths import path_argument

    def values(name: str) -> HostArray:
        value = tensors[name]
        if not isinstance(value, Tensor):
            return value
        snapshot = value.fetch()
        interrupt.wait(snapshot)
        return snapshot.result()

    target = path_argument("save", path)
    if target.suffix.lower() in (".npy", ".npz", ".json"):
        raise InvalidArgument(f"save: {target}: only safetensors is written, so name it that way")
    specs = {
        name: spec_of(value.shape, dtypes.resolve_dtype(f"save: {name!r}", value.dtype))
        for name, value in tensors.items()
    }
    write(target, specs, values, interrupt.check)
