"""The kinds of memory that hold a tensor, and which device has which."""

from typing import Literal, TypeAlias

from tensact.tensors.errors import InvalidArgument, Unsupported

MemoryKind: TypeAlias = Literal["host", "device", "pinned", "managed"]

# The default comes first.
_ON_A_HOST: tuple[MemoryKind, ...] = ("host",)
_ON_A_GPU: tuple[MemoryKind, ...] = ("device", "pinned", "managed")


def special_kind(what: str, kind: MemoryKind | None, owner: str, on_gpu: bool) -> MemoryKind | None:
    """A checked `memory=` argument, as None if it is the device's default."""
    if kind is None:
        return None
    known = _ON_A_HOST + _ON_A_GPU
    if not isinstance(kind, str) or kind not in known:
        raise InvalidArgument(f"{what}: memory is one of {known}, not {kind!r}")
    offered = _ON_A_GPU if on_gpu else _ON_A_HOST
    if kind not in offered:
        names = ", ".join(map(repr, offered))
        raise Unsupported(f"{what}: {owner} has no {kind!r} memory, only {names}")
    return None if kind == offered[0] else kind
