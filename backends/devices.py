"""Turns the device argument of `spawn` into a back end."""

import re

from tensact.backends.cpu.backend import CpuBackend
from tensact.backends.cuda.backend import CudaBackend
from tensact.backends.cuda.probe import has_gpu
from tensact.backends.interface.backend import ProvidesSessions
from tensact.tensors.errors import InvalidArgument


def resolve_device(device: str | ProvidesSessions) -> tuple[str, ProvidesSessions]:
    """The device's kind and its back end, in this process. This may import CuPy."""
    kind = device_kind(device)
    if not isinstance(device, str):
        return kind, device
    if kind == "auto":
        kind = "cuda:0" if has_gpu() else "cpu"
    return kind, CpuBackend() if kind == "cpu" else CudaBackend(int(kind.removeprefix("cuda:")))


def device_kind(device: str | ProvidesSessions) -> str:
    """The checked argument as it appears in names: "cpu", "auto", "cuda:0" or a class's name."""
    if isinstance(device, str):
        if device in ("cpu", "auto"):
            return device
        if match := re.fullmatch(r"cuda(?::([0-9]{1,9}))?", device):
            return f"cuda:{int(match[1] or 0)}"
    elif not isinstance(device, type) and callable(getattr(device, "with_backend_session", None)):
        return type(device).__name__
    raise InvalidArgument(
        f"spawn: {device!r} is not 'cpu', 'cuda:<index>', 'auto' or an object with "
        "with_backend_session(fn)"
    )
