"""The options of `spawn` that all the apps of a worker must agree on."""

from typing import NamedTuple

from tensact.tensors.errors import InvalidArgument


class DeviceOptions(NamedTuple):
    """`device` is "cpu", "auto", "cuda:0" or a back end's class name. None is the default."""

    device: str | None = None
    threads: int | None = None
    memory_limit: int | None = None


def require_agreement(name: str, running: DeviceOptions, asked: DeviceOptions) -> None:
    conflicts = [
        f"{option}={has!r}, but this app asked for {option}={wanted!r}"
        for option, has, wanted in zip(DeviceOptions._fields, running, asked, strict=True)
        if wanted not in (None, "auto", has)
    ]
    if conflicts:
        raise InvalidArgument(
            f"spawn: the device {name!r} is running with {'; and with '.join(conflicts)}"
        )
