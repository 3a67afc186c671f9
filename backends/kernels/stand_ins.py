"""What a replica of a kernel has in place of a user's class, globals or module."""

import types
from collections.abc import Sequence
from typing import Any, Protocol


class ClassCopy(type(Protocol)):  # type: ignore[misc]
    """A copied class counts the original's instances as its own, since a cache may hold some.

    This derives from Protocol's metaclass so that it suits plain, abstract and protocol bases.
    """

    def __instancecheck__(cls, value: Any) -> bool:
        names = [(base.__module__, base.__qualname__) for base in type(value).__mro__]
        return (cls.__module__, cls.__qualname__) in names or super().__instancecheck__(value)


class GlobalsCopy(dict[str, Any]):
    """The globals that some code names. Any other, as `eval` may ask for, is the module's own."""

    __slots__ = ("_named", "_original")

    def __init__(self, original: dict[str, Any], named: Sequence[str]) -> None:
        self._original = original
        self.reset()
        self._named = named

    def __missing__(self, name: str) -> Any:
        if name in self._named:
            raise KeyError(name)
        return self._original[name]

    def reset(self) -> None:
        """Drop all but what Python itself looks up here."""
        self._named = ()
        self.clear()
        for name in ("__name__", "__package__", "__spec__", "__file__", "__builtins__"):
            if name in self._original:
                self[name] = self._original[name]


class ModuleCopy:
    """A module over a copy of its globals. Pickle would send a real module by its name alone."""

    __slots__ = ("__dict__", "__module")

    def __init__(self, module: types.ModuleType, namespace: dict[str, Any]) -> None:
        self.__module, self.__dict__ = module, namespace

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__module, name)

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: part for name, part in vars(self).items() if name[:2] != "__"}
        return ModuleCopy, (self.__module, {}), state
