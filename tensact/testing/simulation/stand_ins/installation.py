"""Puts all the stand-ins in place, also where code has kept a function under a name of its own."""

import sched
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

from tensact.testing.simulation.stand_ins import clocks, locks, outside, threads
from tensact.testing.simulation.stand_ins.patches import Function, Patch, applied
from tensact.testing.simulation.user_code import UserCode

# They keep the clock under a name of their own.
_LIBRARIES = ("threading", "queue")


def _real(function: object) -> object:
    while isinstance(function, Function):
        function = function.__wrapped__
    return function


def _kept(owner: Any, by_real: dict[int, Any], seen: set[int]) -> Iterator[Patch]:
    """As a default, such as `clock=time.monotonic`, or as an attribute of a class."""
    if id(owner) in seen:
        return
    seen.add(id(owner))
    if type(owner) is FunctionType:
        defaults, keywords = owner.__defaults__ or (), owner.__kwdefaults__ or {}
        if any(id(x) in by_real for x in defaults):
            yield Patch(owner, "__defaults__", tuple(by_real.get(id(x), x) for x in defaults))
        if any(id(x) in by_real for x in keywords.values()):
            replaced = {name: by_real.get(id(x), x) for name, x in keywords.items()}
            yield Patch(owner, "__kwdefaults__", replaced)
        if owner.__name__ == "__init__":  # A dataclass keeps each `default_factory` here.
            for cell in owner.__closure__ or ():
                with suppress(ValueError):  # It is empty.
                    if stand_in := by_real.get(id(cell.cell_contents)):
                        yield Patch(cell, "cell_contents", stand_in)
        if wrapped := vars(owner).get("__wrapped__"):
            yield from _kept(wrapped, by_real, seen)
    elif type(owner) in (staticmethod, classmethod):
        yield from _kept(owner.__func__, by_real, seen)
    elif issubclass(type(owner), type):
        for name, member in list(vars(owner).items()):
            function = member.__func__ if type(member) is staticmethod else member
            if id(function) in by_real:
                yield Patch(owner, name, by_real[id(function)])
            else:
                yield from _kept(member, by_real, seen)


def _is_defined_in(module: str, value: Any) -> bool:
    is_code = issubclass(type(value), type | FunctionType)
    return is_code and getattr(value, "__module__", None) == module


def _patches(user_code: UserCode) -> list[Patch]:
    patches = [*locks.patches(), *threads.patches(), *clocks.patches(), *outside.patches()]
    by_real = {id(_real(x)): x for owner, _, x in patches if isinstance(owner, ModuleType)}
    seen: set[int] = set()
    patches += _kept(sched.scheduler, by_real, seen)
    for name, module in list(sys.modules.items()):
        if type(module) is ModuleType and (
            name in _LIBRARIES or user_code.has_module(vars(module))
        ):
            for alias, value in list(vars(module).items()):
                stand_in = by_real.get(id(_real(value)))
                if stand_in and (name not in _LIBRARIES or stand_in.__name__ == "monotonic"):
                    patches.append(Patch(module, alias, stand_in))
                elif name not in _LIBRARIES and _is_defined_in(name, value):
                    patches += _kept(value, by_real, seen)
    return patches


def stand_ins_installed(user_code: UserCode) -> AbstractContextManager[None]:
    return applied(partial(_patches, user_code))
