"""Refuses a function that leaves Python state for its next call, which a recording would not."""

import gc
import pickle
from collections import deque
from collections.abc import Callable, Collection, Iterable
from itertools import zip_longest
from typing import Any, TypeVar

import numpy as np

from tensact.recordings.changes import Change
from tensact.recordings.places import Place, joined
from tensact.recordings.reach import Reach, has_users_state
from tensact.sender import BaseTensor, ref_of
from tensact.tensors.errors import InvalidArgument
from tensact.tensors.failure import stand_in_failure
from tensact.tensors.input_numbers import InputNumber
from tensact.tensors.storage import Storage, layout_of, storage_of

R = TypeVar("R")

_NUMBERS = int, float, complex, np.number, np.bool_
# So many values are looked at within one that has changed.
_MAX_INNER_VALUES = 1000


class OuterState:
    """Made before `fn` runs. `others` are further functions and values that it uses."""

    def __init__(self, fn: Any, others: Iterable[Any], tensor_type: type[BaseTensor]) -> None:
        self._tensor_type = tensor_type
        self._reach = reach = Reach(fn, others)
        self._places = joined(reach.places)
        self._draws = list(map(pickle.dumps, reach.generators))

    def guard(self, work: Callable[[], R]) -> R:
        """If `work` raises, the user's objects are left fit for plain calls."""
        try:
            return work()
        except BaseException:
            self._undo(self._changes())
            raise

    def refuse_changes(self, what: str, used: Collection[Storage]) -> None:
        """`used` are the storages that the recorded ops read or write."""
        changes = self._changes()
        if (complaint := self._complaint(changes, used)) is not None:
            self._undo(changes)
            raise InvalidArgument(f"{what} {complaint}")

    def _changes(self) -> list[Change]:
        return [change for each in self._reach.snapshots for change in each.changes()]

    def _complaint(self, changes: list[Change], used: Collection[Storage]) -> str | None:
        known = self._storages_before(changes).union(used)
        for change in changes:
            if self._moves_tensor(change, used, known):
                return (
                    f"puts another tensor in {change.name}, which a call would not do; pass the "
                    "tensors and return them, or write into them with [...] ="
                )
        for change in filter(self._keeps_result, changes):
            return (
                f"keeps a result in {change.name} for the next call, which would not find it; "
                "make a tensor for it before you record, and write into that with [...] ="
            )
        for change in filter(self._advances, changes):
            return (
                f"reads and changes {change.name}, which would stay the same in every call; "
                "pass its value as an argument, or keep it in a tensor"
            )
        if list(map(pickle.dumps, self._reach.generators)) != self._draws:
            return (
                "draws from a generator of NumPy or Python, so every call would repeat those "
                "numbers; draw from s.xp.random, or pass the numbers as an argument"
            )
        return None

    def _moves_tensor(self, change: Change, used: Collection[Storage], known: set[Storage]) -> bool:
        """Whether another tensor has taken the place of one that the ops used."""
        for old, new in zip(*map(self._tensors_in, (change.old, change.new)), strict=False):
            is_same = _storage(old) is _storage(new) and _layout(old) == _layout(new)
            # Any other tensor may be another thread's work.
            is_ours = _storage(new) in known or self._is_stand_in(new)
            if _storage(old) in used and is_ours and not is_same:
                return True
        return False

    def _keeps_result(self, change: Change) -> bool:
        """Whether a result lies where no tensor did, in a place that the next call would read."""
        places = self._places
        pairs = zip_longest(*map(self._values_in, (change.old, change.new)))
        if not any(old is None and self._is_stand_in(new) for old, new in pairs):
            return False
        if not _is_among(change, places.written):  # A library has, as for a cached property.
            return _is_among(change, places.used)
        is_log = type(change.new) is list and not _is_among(change, places.used)
        return _is_among(change, places.carried) and not is_log

    def _advances(self, change: Change) -> bool:
        """Whether it is a counter or the like that is used, and no value that is cached."""
        old, new, places = change.old, change.new, self._places
        if not _is_among(change, places.used) or self._values_in(new):
            return False
        if isinstance(old, _NUMBERS) and isinstance(new, _NUMBERS):
            # A flag that is set before it is read, such as `training`, ends the same in each call.
            among = places.carried if type(old) is bool else places.written
            return bool(old != new) and _is_among(change, among)
        return _is_among(change, places.updated)

    def _undo(self, changes: list[Change]) -> None:
        """A count of calls stays, as does what only another thread can have changed."""
        older, places = self._storages_before(changes), self._places
        for change in changes:
            old, new = self._tensors_in(change.old), self._tensors_in(change.new)
            is_swap = len(old) == len(new) and not older.isdisjoint(map(_storage, new))
            is_state = _is_among(change, places.used) and _is_among(change, places.written)
            if is_swap or is_state or any(map(self._is_stand_in, self._values_in(change.new))):
                change.undo()

    def _storages_before(self, changes: list[Change]) -> set[Storage]:
        return {_storage(x) for change in changes for x in self._tensors_in(change.old)}

    def _is_stand_in(self, value: Any) -> bool:
        if type(value) is self._tensor_type:
            return _storage(value).failure is stand_in_failure()
        return isinstance(value, InputNumber)

    def _tensors_in(self, value: Any) -> list[Any]:
        return [each for each in self._values_in(value) if type(each) is self._tensor_type]

    def _values_in(self, value: Any) -> list[Any]:
        """The tensors and input numbers within it. Two that are alike give them in one order."""
        met = list(value) if type(value) is list else [value]
        for each in met:
            is_container = issubclass(type(each), dict | list | tuple | deque)
            if is_container or has_users_state(each, self._reach.user_code):
                parts = each if type(each) is list else gc.get_referents(each)
                met += parts[: max(0, _MAX_INNER_VALUES - len(met))]
        return [each for each in met if type(each) in (self._tensor_type, InputNumber)]


def _is_among(change: Change, places: frozenset[Place]) -> bool:
    return not places.isdisjoint(change.places)


def _storage(tensor: Any) -> Storage:
    return storage_of(ref_of(tensor))


def _layout(tensor: Any) -> object:
    return layout_of(ref_of(tensor))
