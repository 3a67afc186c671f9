"""A kernel with the values that it captured at a call, pickled for a worker.

Pickle sends what can be imported by its name alone, and the worker would then see the values of
import time. A replica cannot be imported, so all of it travels by value.
"""

import copy
import importlib
import io
import sys
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import cloudpickle

from tensact.actors.core import pickles
from tensact.backends.kernels import capture_kinds as kinds
from tensact.backends.kernels.captures import Captures
from tensact.backends.kernels.registry import KernelDefinition
from tensact.backends.kernels.replica import Replica
from tensact.tensors.errors import InvalidArgument

# The way to an object: a module, one of its globals, and the keys that lead on from there.
Route: TypeAlias = tuple[str, str, tuple[tuple[bool, Any], ...]]


class RemoteVersion:
    """A pickled kernel. The encoder caches these, so they must not hold the captured values."""

    def __init__(self, kernel: KernelDefinition, data: bytes) -> None:
        self.name = kernel.name
        self.data = data
        self._kernel = kernel

    def loaded(self) -> KernelDefinition:
        return self._kernel


class _Latest(NamedTuple):
    version: RemoteVersion
    captures: Captures
    # Only their pickle shows whether these have changed.
    opaque: list[Any]
    opaque_pickle: bytes | None

    def is_current(self) -> bool:
        return self.captures.is_current() and _pickle_of(self.opaque) == self.opaque_pickle


def remote_version(kernel: KernelDefinition) -> tuple[RemoteVersion, int]:
    """The kernel as it stands now, and the bytes that were copied to keep it so."""
    latest: _Latest | None = kernel.latest.get(RemoteVersion)
    if latest is not None and latest.is_current():
        return latest.version, 0
    captures = Captures(copy.copy(kernel), False, latest.captures if latest else None)
    opaque, routes = list(captures.opaque.values()), {}
    if (opaque_pickle := _pickle_of(opaque)) is None:
        routes = _routes(captures, {id(x) for x in opaque if _pickle_of([x]) is None})
        opaque = [x for x in opaque if id(x) not in routes]
        opaque_pickle = _pickle_of(opaque)
    version = RemoteVersion(captures.kernel, _pickled(captures, routes))
    kernel.latest[RemoteVersion] = _Latest(version, captures, opaque, opaque_pickle)
    return version, len(version.data)


def _pickle_of(values: list[Any]) -> bytes | None:
    try:
        return pickles.dumps("a captured value", values) if values else b""
    except InvalidArgument:
        return None


def _pickled(captures: Captures, routes: dict[int, Route]) -> bytes:
    replica, file = Replica(captures), io.BytesIO()
    try:
        _RoutingPickler(file, routes).dump(replica.kernel)
    except (Exception, SystemExit) as error:
        what = f"kernel {captures.kernel.name!r}"
        raise InvalidArgument(f"{what} cannot be sent between processes: {error!r}") from error
    finally:
        replica.release()
    return file.getvalue()


class _RoutingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """For what cannot be pickled, such as a module's lock, the worker uses its own import's."""

    def __init__(self, file: io.BytesIO, routes: dict[int, Route]) -> None:
        super().__init__(file)
        self._routes = routes

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._routes:
            return _at_end_of, self._routes[id(value)]
        return super().reducer_override(value)


def _routes(captures: Captures, wanted: set[int]) -> dict[int, Route]:
    """By id, the shortest way to each of these objects that an importable module holds."""
    pending: deque[tuple[Any, Route]] = deque()
    for record in captures.changeable:
        module = record.original.get("__name__") if record.kind is kinds.GLOBALS else "__main__"
        if module != "__main__" and module in sys.modules:
            pending += [(x, (module, name, ())) for name, x in record.original.copy().items()]
    found: dict[int, Route] = {}
    while pending:
        value, (module, name, path) = pending.popleft()
        if id(value) in found:
            continue
        found[id(value)] = module, name, path
        held = captures.records.get(id(value))
        if held is not None and held.kind not in (kinds.GLOBALS, kinds.ARRAY):
            parts = [((True, at), x) for at, x in enumerate(held.fixed)]
            parts += [((False, key), x) for key, x in zip(*held.contents, strict=True)]
            pending += [(x, (module, name, (*path, part))) for part, x in parts]
    return {key: found[key] for key in wanted & found.keys()}


def _at_end_of(module: str, name: str, path: Sequence[tuple[bool, Any]]) -> Any:
    value = getattr(importlib.import_module(module), name)
    for is_fixed, key in path:
        kind = kinds.kind_of(value)
        parts = kind.fixed(value) if is_fixed else dict(zip(*kind.read(value), strict=True))
        value = parts[key]
    return value
