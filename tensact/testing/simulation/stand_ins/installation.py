"""Puts all the stand-ins in place, also where a module has imported a function by name."""

import sys
from contextlib import AbstractContextManager
from functools import partial
from types import ModuleType

from tensact.testing.simulation.stand_ins import clocks, locks, outside, threads
from tensact.testing.simulation.stand_ins.patches import Function, Patch, applied
from tensact.testing.simulation.user_code import UserCode

# They keep the clock under a name of their own.
_LIBRARIES = ("threading", "queue")


def _real(function: object) -> object:
    while isinstance(function, Function):
        function = function.__wrapped__
    return function


def _patches(user_code: UserCode) -> list[Patch]:
    patches = [*locks.patches(), *threads.patches(), *clocks.patches(), *outside.patches()]
    by_real = {id(_real(x)): x for owner, _, x in patches if isinstance(owner, ModuleType)}
    for name, module in list(sys.modules.items()):
        if type(module) is ModuleType and (
            name in _LIBRARIES or user_code.has_module(vars(module))
        ):
            for alias, value in list(vars(module).items()):
                stand_in = by_real.get(id(_real(value)))
                if stand_in and (name not in _LIBRARIES or stand_in.__name__ == "monotonic"):
                    patches.append(Patch(module, alias, stand_in))
    return patches


def stand_ins_installed(user_code: UserCode) -> AbstractContextManager[None]:
    return applied(partial(_patches, user_code))
