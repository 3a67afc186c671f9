"""Refuses two effects that a function has only as it is recorded, where each call needs them.

One is to give another tensor the name of one that it used, as a swap of buffers does. The other is
to draw from one of NumPy's or Python's random generators.
"""

import contextlib
import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable
from functools import partial
from itertools import islice
from types import CellType, FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tensact.backends.kernels.user_code import UserCode, names_in
from tensact.sender import BaseTensor, ref_of
from tensact.tensors.errors import InvalidArgument
from tensact.tensors.failure import stand_in_failure
from tensact.tensors.storage import Storage, layout_of, storage_of

# The search goes outwards from the function, and looks at so many values, so many in a container.
MAX_VALUES, _MAX_ITEMS = 20_000, 1000
_PLAIN = {type(None), bool, int, float, complex, str, bytes, np.ndarray}


class _Binding(NamedTuple):
    """A variable, attribute or item that holds a tensor."""

    name: str
    tensor: Any
    read: Callable[[], Any]
    restore: Callable[[], object]


class OuterState:
    """What `fn` can reach through variables, containers and the attributes that it names."""

    def __init__(self, fn: Any, arguments: Iterable[Any], tensor_type: type[BaseTensor]) -> None:
        self._tensor_type = tensor_type
        self._user_code = UserCode(getattr(fn, "__module__", None))
        self._bindings: list[_Binding] = []
        self._generators: list[tuple[Any, bytes]] = []
        self._pending = deque([fn, *arguments])
        self._seen: dict[int, Any] = {}
        self._attributes = frozenset({"__call__"})
        # By the id of each object with attributes, the names that have been looked up in it.
        self._owners: dict[int, frozenset[str]] = {}
        self._search()

    def refuse_changes(self, what: str, used: Collection[Storage]) -> None:
        """`used` are the storages that the recorded ops read or write. Rebinding is undone."""
        known = {storage_of(ref_of(each.tensor)) for each in self._bindings}
        rebound = [each for each in self._bindings if self._is_rebound(each, known)]
        if lost := [each for each in rebound if storage_of(ref_of(each.tensor)) in used]:
            for restore in {each.restore for each in rebound}:
                restore()
            raise InvalidArgument(
                f"{what} makes {lost[0].name} another tensor, which a call would not do; pass the "
                "tensors and return them, or write into them with [...] ="
            )
        if any(pickle.dumps(generator) != state for generator, state in self._generators):
            raise InvalidArgument(
                f"{what} draws from a generator of NumPy or Python, so every call would repeat "
                "those numbers; draw from s.xp.random, or pass the numbers as an argument"
            )

    def _is_rebound(self, binding: _Binding, known: set[Storage]) -> bool:
        try:
            now = binding.read()
        except (LookupError, AttributeError, ValueError):  # The last is an empty cell's.
            return False
        if type(now) is not self._tensor_type:
            return False
        old, new = ref_of(binding.tensor), ref_of(now)
        storage = storage_of(new)
        is_same = storage is storage_of(old) and layout_of(new) == layout_of(old)
        # Any other tensor may be another thread's work.
        return not is_same and (storage in known or storage.failure is stand_in_failure())

    def _search(self) -> None:
        pending, left = self._pending, MAX_VALUES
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
        elif issubclass(kind, dict):
            self._follow_keys(value, [*islice(dict.keys(value), _MAX_ITEMS)], "the item {!r}")
        elif kind is list or kind is deque or issubclass(kind, tuple):
            self._follow_sequence(value)
        elif kind in _generator_types():
            self._generators.append((value, pickle.dumps(value)))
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
        names = names_in(function.__code__)
        self._attributes |= names.attributes
        self._follow_keys(function.__globals__, sorted(names.globals), "{}")
        self._pending += function.__defaults__, function.__kwdefaults__
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            self._follow_member(name, cell, vars(CellType)["cell_contents"])

    def _follow_attributes(self, owner: Any) -> None:
        names = self._attributes - self._owners.get(id(owner), frozenset())
        self._owners[id(owner)] = self._attributes
        if type(owner) is ModuleType and not self._user_code.has_globals(vars(owner)):
            self._pending += _shared_generator(owner, names)
        elif issubclass(type(owner), type):
            self._pending += map(vars(owner).get, names)
        else:
            attributes = vars(owner) if type(owner).__dictoffset__ else {}
            self._follow_keys(attributes, sorted(attributes.keys() & names), "the attribute {}")
            for name in sorted(names) if hasattr(type(owner), "__slots__") else ():
                if type(slot := getattr(type(owner), name, None)) is MemberDescriptorType:
                    self._follow_member(f"the attribute {name}", owner, slot)

    def _follow_keys(self, mapping: dict[Any, Any], keys: Iterable[Any], name: str) -> None:
        for key in keys:
            if type(value := dict.get(mapping, key)) is self._tensor_type:
                read, restore = partial(mapping.get, key), partial(mapping.update, {key: value})
                self._bindings.append(_Binding(name.format(key), value, read, restore))
            elif value is not None:
                self._pending.append(value)

    def _follow_member(self, name: str, owner: Any, member: Any) -> None:
        with contextlib.suppress(AttributeError, ValueError):  # It is not set.
            if type(value := member.__get__(owner)) is self._tensor_type:
                read, restore = (
                    partial(member.__get__, owner),
                    partial(member.__set__, owner, value),
                )
                self._bindings.append(_Binding(name, value, read, restore))
            else:
                self._pending.append(value)

    def _follow_sequence(self, sequence: Any) -> None:
        items = [*islice(sequence, _MAX_ITEMS)]
        self._pending += items
        if isinstance(sequence, tuple) or self._tensor_type not in map(type, items):
            return
        restore = partial(_refill, sequence, list(sequence))
        for at, item in enumerate(items):
            if type(item) is self._tensor_type:
                read = partial(sequence.__getitem__, at)
                self._bindings.append(_Binding(f"item {at} of a list", item, read, restore))


def _refill(sequence: Any, items: list[Any]) -> None:
    sequence.clear()
    sequence.extend(items)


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
