"""Takes snapshots of the Python state that a user's function can reach."""

import heapq
import itertools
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
from tensact.recordings.places import Places, dotted_names_in, places_in
from tensact.recordings.sources import Source, source_in, sources_named

_MAX_VALUES = 20_000
_MAX_ARRAY_BYTES = 64 << 20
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
        self._copy_arrays()

    def _copy_arrays(self) -> None:
        left = _MAX_ARRAY_BYTES
        for array, name in sorted(self._arrays, key=lambda each: each[0].nbytes):
            if (left := left - array.nbytes) >= 0:
                self.snapshots.append(ArrayValues(array, name))

    def _add(self, values: Iterable[Any], name: str | None = None) -> None:
        for value in values:
            if id(kind := type(value)) not in _PLAIN and id(value) not in self._seen:
                self._seen[id(value)] = value
                size = built_in_base(value).__len__(value) if issubclass(kind, _CONTAINERS) else 0
                heapq.heappush(self._pending, (1 + size, next(self._turns), value, name))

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
            if value.flags.writeable and not value.dtype.hasobject:
                self._arrays.append((np.asarray(value), name))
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


def _within_modules(value: Any, attributes: Iterable[str]) -> Any:
    """It leads from `np.random.rand` to a method, and so to the generator behind that."""
    for name in attributes:
        if type(value) is ModuleType:
            members: Mapping[str, Any] = vars(value)
            value = np.random if value is np and name == "random" else members.get(name)
    return value
