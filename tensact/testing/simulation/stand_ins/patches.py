"""Puts stand-ins in place for as long as any simulation runs. Other threads get the real things."""

import ctypes
import gc
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any, NamedTuple

from tensact.testing.simulation.world import here

_ABSENT = object()
_IMMUTABLE_TYPE = 1 << 8


class Function:
    """Calls `simulated(world, ...)` for code that is simulated, and otherwise `real(...)`.

    Tensact's own code is left out. It takes what is simulated from `scheduling`, and its compiler
    and thread pools are real.
    """

    def __init__(self, real: Any, simulated: Callable[..., Any]) -> None:
        self.__wrapped__, self._simulated = real, simulated
        self.__name__ = real.__name__

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        world = here.world
        if world is None or world.real_calls:
            return self.__wrapped__(*arguments, **keywords)
        module = str(sys._getframe(1).f_globals.get("__name__"))
        if module.startswith("tensact.") and module != "tensact.testing.stress.scenario":
            with world.really():
                return self.__wrapped__(*arguments, **keywords)
        return self._simulated(world, *arguments, **keywords)


class Method(Function):
    """Any other thread gets the real method itself, and so runs none of this code in its call."""

    def __get__(self, instance: Any, kind: type) -> Any:
        if here.world is None:
            return self.__wrapped__.__get__(instance, kind)
        return self if instance is None else MethodType(self, instance)


class Patch(NamedTuple):
    owner: Any
    name: str
    stand_in: Any


def functions(owner: Any, **simulated: Callable[..., Any]) -> list[Patch]:
    """For those that this version of Python has."""
    kind = Method if isinstance(owner, type) else Function
    present = {name: x for name, x in simulated.items() if hasattr(owner, name)}
    return [Patch(owner, name, kind(getattr(owner, name), x)) for name, x in present.items()]


def _put(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, type) and owner.__flags__ & _IMMUTABLE_TYPE:
        # A lock that was made before the simulation can be reached only through its C type.
        (members,) = gc.get_referents(vars(owner))
        members[name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))
    elif value is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


# By owner and name: the patch in place, what was there before, and how many simulations need it.
_applied: dict[tuple[int, str], tuple[Patch, Any, int]] = {}
_changing = threading.Lock()


@contextmanager
def applied(make: Callable[[], Iterable[Patch]]) -> Iterator[None]:
    keys = []
    try:
        with _changing:
            for patch in make():
                key = id(patch.owner), patch.name
                first, before, users = _applied.get(key, (patch, _ABSENT, 0))
                if not users:
                    before = vars(patch.owner).get(patch.name, _ABSENT)
                _applied[key] = first, before, users + 1
                keys.append(key)
                _put(*first)
        yield
    finally:
        with _changing:
            for key in reversed(keys):
                patch, before, users = _applied.pop(key)
                if users > 1:
                    _applied[key] = patch, before, users - 1
                elif vars(patch.owner).get(patch.name) is patch.stand_in:
                    _put(patch.owner, patch.name, before)
