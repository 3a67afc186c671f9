"""Tells a user's code from a library's, and finds the names that it reads."""

import abc
import dis
import os
import sys
from collections.abc import Mapping
from functools import lru_cache
from types import BuiltinFunctionType, CodeType
from typing import Any, Generic, NamedTuple, Protocol

from tensact.backends.kernels import hooks

_GLOBAL_OPS = {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"}
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}
_PLAIN_METACLASSES = (type, abc.ABCMeta, type(Protocol))
_STATELESS_BASES: set[Any] = {object, abc.ABC, Generic, Protocol}
_STATELESS_BASES |= {*hooks.FOR_INPUTS, *hooks.FOR_OUTPUTS}


class UserCode:
    """The kernel's own package, and every module that is not installed or part of Python."""

    def __init__(self, kernel_module: str | None) -> None:
        self._own_package = _package_of(kernel_module)

    def has_module(self, name: str | None) -> bool:
        package = _package_of(name)
        if package == _package_of(__name__):
            return False
        if package in (self._own_package, "__main__"):
            return True
        return package not in sys.stdlib_module_names and not _is_installed(package)

    def has_globals(self, namespace: Mapping[str, Any]) -> bool:
        return self.has_module(namespace.get("__name__"))

    def has_class(self, cls: type) -> bool:
        """Whether it is the user's throughout, and can be copied without running any of it."""
        own = [base for base in cls.__mro__ if base not in _STATELESS_BASES and base is not tuple]
        return (
            type(cls) in _PLAIN_METACLASSES
            and bool(own)
            and all(self.has_module(base.__module__) and _is_plain(base) for base in own)
        )


def _package_of(module: str | None) -> str:
    return str(module).partition(".")[0]


def _is_installed(package: str) -> bool:
    """A module with no file is compiled in, or made by a library."""
    if package not in sys.modules:
        return False
    found = getattr(sys.modules[package], "__dict__", {})
    places = [place for place in (found.get("__file__"), *found.get("__path__", ())) if place]
    return not places or any(_INSTALL_FOLDERS.intersection(place.split(os.sep)) for place in places)


def _is_plain(cls: type) -> bool:
    is_native = isinstance(vars(cls).get("__new__"), BuiltinFunctionType)
    return not is_native and vars(cls).keys().isdisjoint(("__del__", "__init_subclass__"))


class Names(NamedTuple):
    globals: frozenset[str]
    # Whatever might name an attribute of a module.
    attributes: frozenset[str]


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    """Those of `code`, and of the functions and classes that it defines."""
    inner = [names_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    read = [op.argval for op in dis.get_instructions(code) if op.opname in _GLOBAL_OPS]
    strings = [each for each in code.co_consts if type(each) is str]
    return Names(
        frozenset(read).union(*(names.globals for names in inner)),
        frozenset(code.co_names).union(strings, *(names.attributes for names in inner)),
    )
