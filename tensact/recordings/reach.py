"""Takes snapshots of the Python state that a user's function can reach."""

import heapq
import itertools
import sys
import threading
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, partial
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from tensact.backends.kernels.user_code import UserCode, names_in
from tensact.recordings.changes import (
    ArrayValues,
    Attributes,
    CachedResults,
    ClassAttributes,
    Entries,
    InstanceAttributes,
    Items,
    Members,
    Snapshot,
    built_in_base,
)
from tensact.recordings.places import Places, dotted_names_in, imports_in, places_in
from tensact.recordings.sources import Source, source_in, sources_named

_MAX_VALUES = 20_000
# NumPy arrays are copied in each `while_loop` too, so few are, unless the code writes their names.
_MAX_WRITTEN_BYTES, _MAX_OTHER_BYTES, _LEAST_BYTES = 64 << 20, 1 << 20, 4096
# By id, because a class need not be hashable.
_PLAIN = set(map(id, (type(None), bool, int, float, complex, str, bytes)))
_CONTAINERS = dict, list, tuple, deque, set
_METHODS = MethodType, BuiltinMethodType, staticmethod, classmethod
_CACHED_FUNCTION = type(cache(len))
_CALLED_UNNAMED = frozenset({"__call__", "__getitem__", "__setitem__", "__next__"})
_CELL = vars(CellType)["cell_contents"]
_ATTRIBUTE = "the attribute "


class Reach:
    """It goes through variables, containers, and the attributes that the user's code names.

    The smallest containers come first, so that a data set cannot keep it from the rest.
    """

    def __init__(self, roots: Sequence[Any]) -> None:
        """The function comes first in `roots`."""
        self.snapshots: list[Snapshot] = []
        self.sources: list[Source] = []
        self.places = [Places()]
        self.user_code = UserCode(getattr(roots[0], "__module__", None))
        # A heap of each value's size, its turn, itself, and the name that it was found under.
        self._pending: list[tuple[int, int, Any, str | None]] = []
        self._turns = itertools.count()
        self._seen: dict[int, Any] = {}
        self._attributes = _CALLED_UNNAMED
        # By name, the values of attributes that no code has named so far.
        self._unnamed: dict[str, list[Any]] = {}
        self._arrays: list[tuple[Any, str | None]] = []
        self._add(roots)
        left = _MAX_VALUES
        while self._pending and self._pending[0][0] <= left:
            size, _, value, name = heapq.heappop(self._pending)
            left -= size
            self._visit(value, name)
        self.sources += sources_named(self._attributes)
        written = {x.name for each in self.places for x in each.written if not x.is_key}
        self._copy_arrays([x for x in self._arrays if x[1] in written], _MAX_WRITTEN_BYTES)
        self._copy_arrays([x for x in self._arrays if x[1] not in written], _MAX_OTHER_BYTES)

    def _copy_arrays(self, named: list[tuple[Any, str | None]], room: int) -> None:
        for array, name in sorted(named, key=lambda each: each[0].nbytes):
            if (room := room - max(array.nbytes, _LEAST_BYTES)) < 0:
                return
            if not array.dtype.hasobject:
                self.snapshots.append(ArrayValues(array, name))

    def _add(self, values: Iterable[Any], name: str | None = None) -> None:
        for value in values:
            if id(kind := type(value)) not in _PLAIN and id(value) not in self._seen:
                self._seen[id(value)] = value
                if kind is np.ndarray:
                    self._arrays.append((value, name))
                else:
                    turn = 1 + _length_of(value), next(self._turns)
                    heapq.heappush(self._pending, (*turn, value, name))

    def _visit(self, value: Any, name: str | None) -> None:
        kind = type(value)
        if kind is FunctionType:
            self._follow_function(value)
        elif kind is partial:
            self._add([value.func, value.args, value.keywords])
        elif kind is property:
            self._add([value.fget, value.fset])
        elif issubclass(kind, dict):
            self.snapshots.append(entries := Entries(value, name))
            self._add(entries.before.values(), name)
        elif issubclass(kind, list | deque | set):
            self.snapshots.append(items := Items(value, name))
            self._add(items.before, name)
        elif issubclass(kind, tuple):
            self._add(tuple.__iter__(value), name)
        elif issubclass(kind, np.ndarray):
            self._add([np.asarray(value), getattr(value, "_mask", None)], name)
        elif kind is _CACHED_FUNCTION:
            self.snapshots.append(CachedResults(value))
            self._add([value.__wrapped__])
        elif issubclass(kind, _METHODS):
            self._add([getattr(value, "__self__", None), getattr(value, "__func__", None)])
        elif kind is ModuleType and self.user_code.has_globals(vars(value)):
            self._follow_attributes(Attributes(vars(value), _ATTRIBUTE))
        elif issubclass(kind, type) and self.user_code.has_module(value.__module__):
            self._follow_attributes(ClassAttributes(value, _ATTRIBUTE))
            self._add(value.__mro__)
        if has_users_state(value, self.user_code):  # It may be a container as well.
            self._follow_object(value)
        elif source := source_in(value, name):
            self.sources.append(source)

    def _follow_function(self, function: FunctionType) -> None:
        code, namespace = function.__code__, function.__globals__
        if not self.user_code.has_globals(namespace):
            self._add([getattr(function, "__wrapped__", None)])
            return
        self.places.append(places_in(code))
        for name in names_in(code).attributes - self._attributes:
            self._add(self._unnamed.pop(name, ()), name)
        self._attributes |= names_in(code).attributes
        if id(namespace) not in self._seen:
            self._seen[id(namespace)] = namespace
            self.snapshots.append(Attributes(namespace, ""))
        named = zip(code.co_freevars, function.__closure__ or (), strict=True)
        self.snapshots.append(cells := Members({x: (cell, _CELL) for x, cell in named}, ""))
        for name, *attributes in sorted(dotted_names_in(code)):
            value = cells.before.get(name, namespace.get(name))
            self._add([value], name)
            self._add([_within_modules(value, attributes)])
        for module in filter(None, map(sys.modules.get, imports_in(code))):
            self._add(map(vars(module).get, code.co_names))
        self._add([function.__defaults__, function.__kwdefaults__])
        if vars(function):
            self._follow_attributes(Attributes(vars(function), _ATTRIBUTE))

    def _follow_object(self, owner: Any) -> None:
        kind = type(owner)
        if kind.__dictoffset__ or issubclass(kind, threading.local):
            self._follow_attributes(InstanceAttributes(owner, _ATTRIBUTE))
        if hasattr(kind, "__slots__"):
            members = (each for base in kind.__mro__ for each in vars(base).items())
            slots = {name: (owner, x) for name, x in members if type(x) is MemberDescriptorType}
            self._follow_attributes(Members(slots, _ATTRIBUTE))
        self._add([kind])

    def _follow_attributes(self, snapshot: Attributes) -> None:
        self.snapshots.append(snapshot)
        for name, value in snapshot.before.items():
            if name in self._attributes:
                self._add([value], name)
            elif id(type(value)) not in _PLAIN:
                self._unnamed.setdefault(name, []).append(value)


def has_users_state(value: Any, user_code: UserCode) -> bool:
    kind = type(value)
    is_bare = kind is SimpleNamespace or kind is threading.local or kind.__module__ == "argparse"
    return is_bare or (not issubclass(kind, type) and user_code.has_module(kind.__module__))


def _length_of(value: Any) -> int:
    if type(value) is _CACHED_FUNCTION:
        return value.cache_info().currsize
    return built_in_base(value).__len__(value) if issubclass(type(value), _CONTAINERS) else 0


def _within_modules(value: Any, attributes: Iterable[str]) -> Any:
    """It leads from `np.random.rand` to a method, and so to the generator behind that."""
    for name in attributes:
        if type(value) is ModuleType:
            members: Mapping[str, Any] = vars(value)
            value = np.random if value is np and name == "random" else members.get(name)
    return value
