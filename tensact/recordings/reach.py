"""Finds the tensors, numbers and random generators that a user's function can reach."""

import contextlib
import operator
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from types import CellType, FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tensact.backends.kernels.user_code import UserCode, names_in
from tensact.recordings.carried_places import Place, places_in

# The search goes outwards from the function, and looks at so many values, so many in a container.
_MAX_VALUES, _MAX_ITEMS = 20_000, 1000
NUMBERS = int, float, complex, np.number, np.bool_
_PLAIN = {type(None), bool, int, float, complex, str, bytes, np.ndarray}


class Binding(NamedTuple):
    """A variable, attribute or item, with the value that it was found to have."""

    name: str
    # What bytecode may call it.
    places: tuple[Place, ...]
    value: Any
    read: Callable[[], Any]
    restore: Callable[[], object]

    def current(self) -> Any:
        try:
            return self.read()
        except (LookupError, AttributeError, ValueError):  # The last is an empty cell's.
            return None


class Reach:
    """It goes through variables, containers, and the attributes that the user's code names."""

    def __init__(self, fn: Any, arguments: Iterable[Any], tensor_type: type) -> None:
        self.tensors: list[Binding] = []
        self.numbers: list[Binding] = []
        self.generators: list[Any] = []
        # As in `Places`, for all the code that was reached.
        self.carried, self.used = set[Place](), set[Place]()
        self._tensor_type = tensor_type
        self._user_code = UserCode(getattr(fn, "__module__", None))
        self._pending = deque([fn, *arguments])
        self._seen: dict[int, Any] = {}
        # By id, the name of the variable or attribute in which each value was first found.
        self._names: dict[int, str] = {}
        self._attributes = frozenset({"__call__"})
        # By the id of each object with attributes, the names that have been looked up in it.
        self._owners: dict[int, frozenset[str]] = {}
        self._search()

    def _search(self) -> None:
        pending, left = self._pending, _MAX_VALUES
        while pending and left:
            before = len(self._attributes)
            while pending and left:
                value, left = pending.popleft(), left - 1
                if type(value) not in _PLAIN and id(value) not in self._seen:
                    self._seen[id(value)] = value
                    self._visit(value)
            if left and len(self._attributes) > before:  # Objects met earlier may have these too.
                for key in self._owners:
                    self._follow_attributes(self._seen[key])

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if kind is FunctionType:
            self._follow_function(value)
        elif kind is partial:
            self._pending += value.func, value.args, value.keywords
        elif kind is property:
            self._pending += value.fget, value.fset
        elif issubclass(kind, dict):
            self._follow_dict(value)
        elif issubclass(kind, tuple):
            self._pending += islice(value, _MAX_ITEMS)
        elif kind is list or kind is deque:
            self._follow_list(value)
        elif kind in _generator_types():
            self.generators.append(value)
        elif kind.__name__.endswith("method"):  # Of Python, C or Cython, bound or in a class.
            self._pending += getattr(value, "__self__", None), getattr(value, "__func__", None)
        elif kind is ModuleType or kind is SimpleNamespace:
            self._follow_attributes(value)
        elif self._user_code.has_module((value if issubclass(kind, type) else kind).__module__):
            self._follow_attributes(value)
            self._pending += value.__mro__ if issubclass(kind, type) else [kind]

    def _follow_function(self, function: FunctionType) -> None:
        if not self._user_code.has_globals(function.__globals__):
            self._pending.append(getattr(function, "__wrapped__", None))
            return
        code, namespace = function.__code__, function.__globals__
        names, places = names_in(code), places_in(code)
        self._attributes |= names.attributes
        self.carried |= places.carried
        self.used |= places.used
        self._follow_names("", namespace, names.globals, namespace.__setitem__)
        self._pending += function.__defaults__, function.__kwdefaults__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._follow_member("", name, cell, vars(CellType)["cell_contents"])

    def _follow_attributes(self, owner: Any) -> None:
        kind, title = type(owner), "the attribute "
        names = self._attributes - self._owners.get(id(owner), frozenset())
        self._owners[id(owner)] = self._attributes
        if kind is ModuleType and not self._user_code.has_globals(vars(owner)):
            self._pending += _shared_generator(owner, names)
            return
        if issubclass(kind, type):
            self._follow_names(title, vars(owner), names, partial(setattr, owner))
            return
        own = vars(owner) if kind.__dictoffset__ else {}
        self._follow_names(title, own, names, own.__setitem__)
        for base in kind.__mro__[:-1]:
            for name in sorted(names.intersection(vars(base)).difference(own)):
                if type(shared := vars(base)[name]) is MemberDescriptorType:
                    self._follow_member(title, name, owner, shared)
                elif issubclass(type(shared), NUMBERS):  # `self.t += 1` gives the object its own.
                    read, restore = partial(own.get, name, shared), partial(own.pop, name, None)
                    self._follow_name(title, name, shared, read, restore)

    def _follow_names(
        self, title: str, namespace: Any, names: frozenset[str], write: Callable[..., object]
    ) -> None:
        for name in sorted(namespace.keys() & names):
            value, read = namespace.get(name), partial(namespace.get, name)
            self._follow_name(title, name, value, read, partial(write, name, value))

    def _follow_member(self, title: str, name: str, owner: Any, member: Any) -> None:
        with contextlib.suppress(AttributeError, ValueError):  # It is not set.
            value, read = member.__get__(owner), partial(member.__get__, owner)
            self._follow_name(title, name, value, read, partial(member.__set__, owner, value))

    def _follow_name(
        self,
        title: str,
        name: str,
        value: Any,
        read: Callable[[], Any],
        restore: Callable[[], object],
    ) -> None:
        if self._is_kept(value):
            self._keep(Binding(title + name, (Place("name", name),), value, read, restore))
        else:
            self._names.setdefault(id(value), name)
            self._pending.append(value)

    def _follow_dict(self, mapping: dict[Any, Any]) -> None:
        items = Place("items", self._names.get(id(mapping)))
        for key, value in [*islice(dict.items(mapping), _MAX_ITEMS)]:
            if self._is_kept(value):
                read = partial(mapping.get, key)
                restore = partial(operator.setitem, mapping, key, value)
                places = items, Place("key", key)
                self._keep(Binding(f"the item {key!r}", places, value, read, restore))
            else:
                self._pending.append(value)

    def _follow_list(self, sequence: Any) -> None:
        places = (Place("items", self._names.get(id(sequence))),)
        items = [*islice(sequence, _MAX_ITEMS)]
        self._pending += items
        # Tensors may have been taken out or put in, so their whole list is restored.
        refill = self._tensor_type in map(type, items) and partial(_refill, sequence, [*sequence])
        for at, item in enumerate(items):
            if self._is_kept(item):
                read = partial(sequence.__getitem__, at)
                restore = refill or partial(_put_back, sequence, at, item)
                self._keep(Binding(f"item {at} of a list", places, item, read, restore))

    def _is_kept(self, value: Any) -> bool:
        return type(value) is self._tensor_type or issubclass(type(value), NUMBERS)

    def _keep(self, binding: Binding) -> None:
        is_tensor = type(binding.value) is self._tensor_type
        (self.tensors if is_tensor else self.numbers).append(binding)


def _refill(sequence: Any, items: list[Any]) -> None:
    sequence.clear()
    sequence.extend(items)


def _put_back(sequence: Any, at: int, item: Any) -> None:
    if at < len(sequence):
        sequence[at] = item


def _generator_types() -> tuple[type, ...]:
    if "numpy.random" not in sys.modules:
        return (random.Random,)
    return random.Random, np.random.Generator, np.random.RandomState


def _shared_generator(module: ModuleType, names: frozenset[str]) -> list[Any]:
    """The one behind the module's functions, if these names may lead to them."""
    if module is random:
        return [random.random]
    is_numpys = module.__name__ == "numpy.random" or (module is np and "random" in names)
    return [np.random.random] if is_numpys else []
