"""Copies of what containers and objects hold, which later tell what has changed in them."""

import contextlib
import inspect
import operator
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any, NamedTuple, Protocol

from tensact.recordings.places import Place

_ABSENT: Any = object()


class Change(NamedTuple):
    name: str
    # What bytecode may call it.
    places: tuple[Place, ...]
    old: Any
    new: Any
    undo: Callable[[], object]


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
        if value is _ABSENT:
            self._entries.pop(key, None)
        else:
            self._entries[key] = value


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
        self._items, self._name, self.before = items, name, list(items)

    def changes(self) -> Iterable[Change]:
        before, now = self.before, list(self._items)
        if not _are_same(before, now):
            name = f"the items of {self._name or 'a list'}"
            yield Change(name, (Place(self._name),), before, now, self._refill)

    def _refill(self) -> None:
        self._items.clear()
        (self._items.update if isinstance(self._items, set) else self._items.extend)(self.before)


def _are_same(these: Collection[Any], those: Collection[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))
