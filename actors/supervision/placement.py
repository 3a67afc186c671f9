"""From the arguments of `spawn` to the actor that will run the device."""

import re
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from tensact.actors.core import pickles
from tensact.actors.core.scheduling import scheduling
from tensact.actors.session.device_actor import DeviceActor, DeviceOwner
from tensact.actors.session.mailbox import Mailbox
from tensact.backends.devices import device_kind, resolve_device
from tensact.backends.fusion.settings import FusionSettings
from tensact.backends.interface.backend import ProvidesSessions
from tensact.backends.system import process_role
from tensact.tensors.errors import InvalidArgument, RuntimeStateError, Unsupported

if TYPE_CHECKING:
    from tensact.actors.remote.link import Connect
    from tensact.actors.remote.remote_device import Find
    from tensact.actors.remote.segments import SegmentPool

PLACEMENTS = ("thread", "process", "ray")
# A name becomes a file's, and must fit in the address of a socket.
_MAX_NESTED_WORKERS = 3
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}")


class _DefaultDevice(str):
    """Tells an app that takes a named device as it finds it from one that asks for the CPU."""


DEFAULT_DEVICE: str = _DefaultDevice("cpu")


class Placed(NamedTuple):
    """All that the supervisor needs to start a device, and to start it again."""

    kind: str
    actor: type[DeviceOwner]
    settings: Any
    mailbox: Callable[..., Mailbox]
    # Whether its worker can map the runtime's segments.
    shares_memory: bool = False


class SessionDefaults(NamedTuple):
    """What a device gives its sessions. A worker needs them to open one for a hosted actor."""

    threads: int | None
    fusion: FusionSettings
    debug: bool


def place(
    device: str | ProvidesSessions,
    placement: str,
    threads: int | None,
    memory_limit: int | None,
    ray_options: Mapping[str, Any] | None,
    pool: "SegmentPool",
    name: str | None = None,
) -> Placed:
    if name is not None and not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise InvalidArgument(
            "spawn: name must be 1 to 64 ASCII letters, digits, '_', '-' or '.', and start with "
            f"neither of the last two, not {name!r:.100}"
        )
    is_default = device is DEFAULT_DEVICE
    device = "cpu" if is_default else device
    if placement not in PLACEMENTS:
        raise InvalidArgument(f"spawn: placement is one of {PLACEMENTS}, not {placement!r}")
    if ray_options is not None and placement != "ray":
        raise InvalidArgument(f"spawn: ray_options need placement='ray', not {placement!r}")
    if scheduling.is_simulated and placement != "thread":
        raise Unsupported(f"spawn: a simulation runs on one thread, so not with {placement=}")
    if placement == "thread":
        kind, backend = resolve_device(device)
        if scheduling.is_simulated and kind.startswith("cuda"):
            raise Unsupported(f"spawn: a simulation cannot decide when {kind} finishes its work")
        return Placed(kind, DeviceActor, backend, Mailbox)

    _require_no_recursion()
    from tensact.actors.remote.device_options import DeviceOptions
    from tensact.actors.remote.remote_device import RemoteDeviceActor, WorkerSettings
    from tensact.actors.remote.remote_mailbox import RemoteMailbox

    kind = device_kind(device)  # The worker looks for the GPU; the app need not have one.
    pickled = None if isinstance(device, str) else pickles.dumps("spawn: the back end", device)
    find = _process(pool, name) if placement == "process" else _ray(kind, ray_options, name)
    options = DeviceOptions(None if is_default else kind, threads, memory_limit)
    settings = WorkerSettings(find, options, options, pickled)
    return Placed(kind, RemoteDeviceActor, settings, RemoteMailbox, placement == "process")


def _require_no_recursion() -> None:
    """Without this, a module that uses a worker as it is imported would start them for ever."""
    if process_role.depth >= _MAX_NESTED_WORKERS:
        raise RuntimeStateError(
            f"spawn: workers may be nested at most {_MAX_NESTED_WORKERS} deep. A worker imports "
            "the module that defines a function or class which it is sent. If that module calls "
            "spawn as it is imported, move the call into a function"
        )


def _at_once(connect: "Connect") -> "Find":
    return lambda is_wanted: connect


def _process(pool: "SegmentPool", name: str | None) -> "Find":
    import socket

    if not hasattr(socket, "AF_UNIX"):  # The link's modules would not even import.
        raise Unsupported("spawn: process placement needs Unix sockets")
    if getattr(sys, "frozen", False) or not sys.executable:  # It would start the app again.
        raise Unsupported(
            "spawn: process placement needs a Python interpreter to start, and a frozen or "
            "embedded app has none; use placement='thread'"
        )
    if name is None:
        from tensact.actors.remote.process_link import ProcessLink

        return _at_once(partial(ProcessLink, pool))
    if sys.platform != "linux":
        raise Unsupported("spawn: named worker processes need Linux")
    from tensact.actors.sharing.attaching import attach
    from tensact.actors.sharing.folder import folder_path

    return partial(attach, folder_path(), name, pool)


def _ray(kind: str, options: Mapping[str, Any] | None, name: str | None) -> "Find":
    if name is None:
        from tensact.actors.remote.ray_link import ray_connector

        return _at_once(ray_connector(kind, options))
    from tensact.actors.remote.ray_named_link import NamedRayDevice

    return NamedRayDevice(kind, options, name).find
