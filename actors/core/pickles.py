"""Pickles users' functions and values. They pass only between processes of one user."""

import io
import pickle
import sys
from collections.abc import Iterable
from functools import cache, cached_property, lru_cache, singledispatchmethod
from typing import Any

from tensact.tensors.errors import InvalidArgument

# A larger pickle is data rather than code, and is read where it lies.
_MAX_COPIED = 1 << 20
_SUBIMPORT = ("cloudpickle.cloudpickle", "subimport")
_CACHED = type(cache(abs))


def load_pickler() -> Any:
    """A worker does without it until it has a result or an error to send."""
    import cloudpickle

    return cloudpickle


@cache
def pickler_class() -> Any:
    """cloudpickle's, and the decorators of `functools` that it cannot carry out of a script."""

    class Pickler(load_pickler().Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            kind = type(value)
            if kind is cached_property:  # Before Python 3.12 it holds a lock.
                return kind, (value.func,), {"attrname": value.attrname}
            if kind is singledispatchmethod:
                return _dispatching, (value.func, dict(value.dispatcher.registry))
            if kind is _CACHED and _is_in_script(value):
                return _cached, (value.__wrapped__, value.cache_parameters())
            return super().reducer_override(value)

    return Pickler


def _is_in_script(function: Any) -> bool:
    return function.__module__ == "__main__" or "<locals>" in getattr(function, "__qualname__", "")


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


def _dispatching(function: Any, registry: dict[type, Any]) -> Any:
    method: singledispatchmethod[Any] = singledispatchmethod(function)
    for kind, each in registry.items():
        method.register(kind, each)
    return method


def dumps(what: str, value: Any) -> bytes:
    file = io.BytesIO()
    try:
        pickler_class()(file).dump(value)
    except (Exception, SystemExit) as error:
        raise InvalidArgument(f"{what} cannot be sent between processes: {error!r}") from error
    return file.getvalue()


class _OrderlyUnpickler(pickle.Unpickler):
    """Imports packages before their modules.

    Python locks a module before its package. So two sessions that ask at once for two modules of a
    package which imports both can deadlock, and one then gets a half-made module or an error.
    """

    def find_class(self, module: str, name: str) -> Any:
        _import_outside_in(module)
        found = super().find_class(module, name)
        # That is how cloudpickle names a module which a function uses.
        return _import_outside_in if (module, name) == _SUBIMPORT else found


def _import_outside_in(name: str) -> Any:
    package = name.rpartition(".")[0]
    if package and (package in sys.modules or name not in sys.modules):
        _import_outside_in(package)
    __import__(name)
    return sys.modules[name]


def loads(what: str, data: bytes | memoryview, buffers: Iterable[Any] = ()) -> Any:
    try:
        if len(data) > _MAX_COPIED:
            return pickle.loads(data, buffers=buffers)
        return _OrderlyUnpickler(io.BytesIO(data), buffers=buffers).load()
    except (Exception, SystemExit) as error:
        raise InvalidArgument(f"{what} cannot be rebuilt where it was sent: {error!r}") from error
