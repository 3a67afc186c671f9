"""From what `spawn` is given to a back end."""

from tensact.backends.backend import ProvidesSessions
from tensact.backends.cpu_backend import CpuBackend
from tensact.tensors.errors import InvalidArgument


def resolve_device(device: str | ProvidesSessions) -> tuple[str, ProvidesSessions]:
    """The device's kind, as names show it, and its back end."""
    if isinstance(device, str):
        if device in ("cpu", "auto"):
            return "cpu", CpuBackend()
    elif not isinstance(device, type) and callable(getattr(device, "with_backend_session", None)):
        return type(device).__name__, device
    raise InvalidArgument(
        f"spawn: {device!r} is not 'cpu', 'auto' or an object with with_backend_session(fn)"
    )
