"""Copies of what containers and objects hold, which later tell what has changed in them."""

import contextlib
import gc
import inspect
import operator
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from tensact.recordings.places import Place

_ABSENT: Any = object()


class Change(NamedTuple):
    name: str
    # What bytecode may call it.
    places: tuple[Place, ...]
    old: Any
    new: Any
    # That of `Items` may be given the added items that are to stay.
    undo: Callable[..., object]
    # The kind of snapshot, if the change is to a whole container.
    within: type | None = None


class Snapshot(Protocol):
    def changes(self) -> Iterable[Change]: ...


class Entries:
    """Those of a dict. `name` is that of a variable or attribute that holds it."""

    def __init__(self, entries: Any, name: str | None) -> None:
        self._entries, self._name = entries, name
        self.before = self._copy()

    def changes(self) -> Iterable[Change]:
        before, now = self.before, self._copy()
        if _are_same(before, now) and _are_same(before.values(), now.values()):
            return
        for key in before | now:
            if (old := before.get(key, _ABSENT)) is not (new := now.get(key, _ABSENT)):
                was = self._default(key) if old is _ABSENT else old
                yield Change(*self._names_of(key), was, new, partial(self._put, key, old))

    def _default(self, key: Any) -> Any:
        return _ABSENT

    def _copy(self) -> dict[Any, Any]:
        return dict(dict.items(self._entries))  # It runs no method of a subclass.

    def _names_of(self, key: Any) -> tuple[str, tuple[Place, ...]]:
        # A subclass may offer its items as attributes.
        as_attribute = [] if type(self._entries) is dict else [Place(key)]
        name = f"{self._name}[{key!r}]" if self._name else f"the item {key!r}"
        return name, (Place(self._name), Place(key, is_key=True), *as_attribute)

    def _put(self, key: Any, value: Any) -> None:
        base = built_in_base(self._entries)
        if value is _ABSENT:
            base.pop(self._entries, key, None)
        else:
            base.__setitem__(self._entries, key, value)


class Attributes(Entries):
    """The variables of a module. `title` goes before their names."""

    def __init__(self, entries: Any, title: str) -> None:
        self._title = title
        super().__init__(entries, None)

    def _names_of(self, key: Any) -> tuple[str, tuple[Place, ...]]:
        return f"{self._title}{key}", (Place(key),)


class InstanceAttributes(Attributes):
    def __init__(self, owner: object, title: str) -> None:
        self._kind = type(owner)
        super().__init__(vars(owner), title)

    def _default(self, key: Any) -> Any:
        return inspect.getattr_static(self._kind, key, _ABSENT)


class ClassAttributes(Attributes):
    def _copy(self) -> dict[Any, Any]:
        return dict(vars(self._entries))

    def _put(self, key: Any, value: Any) -> None:
        delattr(self._entries, key) if value is _ABSENT else setattr(self._entries, key, value)


class Members(Attributes):
    """An object's slots or a function's cells: by name, each one's owner and its descriptor."""

    def _copy(self) -> dict[Any, Any]:
        values = {}
        for name, (owner, member) in self._entries.items():
            with contextlib.suppress(AttributeError, ValueError):  # It is not set.
                values[name] = member.__get__(owner)
        return values

    def _put(self, key: Any, value: Any) -> None:
        owner, member = self._entries[key]
        member.__delete__(owner) if value is _ABSENT else member.__set__(owner, value)


class Items:
    """Those of a list, a deque or a set. They change as one, since they may all have moved."""

    def __init__(self, items: Any, name: str | None) -> None:
        self._items, self._name, self._base = items, name, built_in_base(items)
        self.before = list(self._base.__iter__(items))

    def changes(self) -> Iterable[Change]:
        before, now = self.before, list(self._base.__iter__(self._items))
        if not _are_same(before, now):
            name = f"the items of {self._name or 'a list'}"
            yield Change(
                name, (Place(self._name),), before, now, partial(self._put_back, now), Items
            )

    def _put_back(self, seen: list[Any], staying: Iterable[Any] = ()) -> None:
        """What another thread has added since the items were `seen` stays too."""
        items, restored = self._items, [*self.before, *staying]
        if self._base is list:
            list.__setitem__(items, slice(len(seen)), restored)
        elif self._base is set:
            set.difference_update(items, set(seen).difference(restored))
            set.update(items, restored)
        else:
            with contextlib.suppress(IndexError):
                for _ in seen:
                    deque.popleft(items)
            deque.extendleft(items, reversed(restored))


class ArrayValues:
    def __init__(self, array: Any, name: str | None) -> None:
        self._array, self._name, self._before = array, name, array.copy()

    def changes(self) -> Iterable[Change]:
        array, before = self._array, self._before
        if array.shape != before.shape or array.tobytes() != before.tobytes():
            name = f"the values of {self._name or 'a NumPy array'}"
            yield Change(name, (Place(self._name),), before, array, self._restore, ArrayValues)

    def _restore(self) -> None:
        if self._array.shape == self._before.shape and self._array.flags.writeable:
            np.copyto(self._array, self._before)


class CachedResults:
    """Those of a function under `functools.cache` or `lru_cache`.

    Only the collector shows them. `cache_clear` would also drop the tensors of earlier calls.
    """

    def __init__(self, function: Any) -> None:
        self._function, own = function, vars(function)
        # Results may be dicts too, but the table of them comes later.
        self._by_key = [x for x in gc.get_referents(function) if type(x) is dict and x is not own][
            -1
        ]
        self._keys, self._before = set(self._by_key), self._contents()

    def changes(self) -> Iterable[Change]:
        if added := added_items(self._before, self._contents()):
            name = f"the cache of {getattr(self._function, '__name__', 'a function')}"
            yield Change(name, (), _ABSENT, tuple(added), self._forget_added)

    def _contents(self) -> list[Any]:
        return [*gc.get_referents(self._function), *self._by_key.values()]

    def _forget_added(self) -> None:
        for key in set(self._by_key) - self._keys:
            self._by_key.pop(key, None)


def built_in_base(container: Any) -> Any:
    """Its methods run none of a subclass's code, which might fail or do more."""
    bases = OrderedDict, dict, list, tuple, deque, set
    return next(filter(partial(issubclass, type(container)), bases))


def added_items(before: list[Any], now: list[Any]) -> list[Any]:
    unmatched, added = Counter(map(id, before)), []
    for item in now:
        unmatched[id(item)] -= 1
        if unmatched[id(item)] < 0:
            added.append(item)
    return added


def _are_same(these: Collection[Any], those: Collection[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))
