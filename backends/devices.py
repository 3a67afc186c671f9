"""From what `spawn` is given to a back end."""

import re

from tensact.backends.backend import ProvidesSessions
from tensact.backends.cpu_backend import CpuBackend
from tensact.backends.cuda.backend import CudaBackend
from tensact.backends.cuda.probe import has_gpu
from tensact.tensors.errors import InvalidArgument


def resolve_device(device: str | ProvidesSessions) -> tuple[str, ProvidesSessions]:
    """The device's kind, as names show it, and its back end. This may import CuPy."""
    if isinstance(device, str):
        if device == "auto":
            device = "cuda:0" if has_gpu() else "cpu"
        if device == "cpu":
            return "cpu", CpuBackend()
        if match := re.fullmatch(r"cuda(?::([0-9]{1,9}))?", device):
            index = int(match[1] or 0)
            return f"cuda:{index}", CudaBackend(index)
    elif not isinstance(device, type) and callable(getattr(device, "with_backend_session", None)):
        return type(device).__name__, device
    raise InvalidArgument(
        f"spawn: {device!r} is not 'cpu', 'cuda:<index>', 'auto' or an object with "
        "with_backend_session(fn)"
    )
