"""Refuses a function whose next call would differ because of the Python state that it leaves."""

import gc
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile
from types import FrameType
from typing import Any

import numpy as np

from tensact.recordings.changes import ArrayValues, Change, Items, added_items
from tensact.recordings.places import Place, joined
from tensact.recordings.reach import Reach, has_users_state
from tensact.recordings.sources import Source
from tensact.recordings.traces import Trace
from tensact.sender import BaseTensor, ref_of
from tensact.tensors.errors import InvalidArgument, RuntimeStateError
from tensact.tensors.failure import stand_in_failure
from tensact.tensors.input_numbers import InputNumber, is_computed_from
from tensact.tensors.storage import Storage, storage_of

_NUMBERS = int, float, complex, np.number, np.bool_
# So many values are looked at within one that has changed.
_MAX_INNER_VALUES = 1000
_MAX_NAMED = 3


def checked_trace(
    what: str, run: Callable[[], Trace], roots: Sequence[Any], tensor_type: type[BaseTensor]
) -> Trace:
    """`run` calls the function that is first in `roots`. The other roots are what it is given.

    If it may use a source of new values, or changes state that it reads, it is run again and must
    send the same ops.
    """
    state = _OuterState(roots, tensor_type)
    try:
        trace = run()
        if source := state.used_source():
            raise InvalidArgument(f"{what} {source.complaint}")
        changes = list(filter(state.may_matter, state.changes()))
        if not (changes or state.suspect):
            return trace
        between = _OuterState(roots, tensor_type)
        try:
            second = run()
        except RuntimeStateError:  # Such as a lost device, which is not the function's doing.
            raise
        except Exception as error:
            raise _refusal(what, state.likeliest_first(changes), state.suspect) from error
        again = between.changes()
        if lasting := [x for x in again if between.builds_up(x, trace.closed_over)]:
            raise _refusal(what, lasting)
        is_its_doing = state.own_among(changes) or any(map(between.may_matter, again))
        if (is_its_doing or state.suspect) and not second.is_like(trace):
            raise _refusal(what, state.likeliest_first(changes), state.suspect)
    except BaseException:
        state.undo()
        raise
    return second


def _refusal(
    what: str, changes: Iterable[Change], suspect: Source | None = None
) -> InvalidArgument:
    names = [*dict.fromkeys(change.name for change in changes)]
    if suspect and not names:
        return InvalidArgument(f"{what} {suspect.complaint}")
    shown = " and ".join(names[:_MAX_NAMED]) + " and more" * (len(names) > _MAX_NAMED)
    return InvalidArgument(
        f"{what} changes {shown} for its next call, but a recording repeats only the ops. Keep "
        "such state in tensors and write them in place, or pass it in and return it. If only the "
        "first call is different, make that call before you record"
    )


class _OuterState:
    def __init__(self, roots: Sequence[Any], tensor_type: type[BaseTensor]) -> None:
        self._tensor_type = tensor_type
        self._reach = reach = Reach(roots)
        self._places = joined(reach.places)
        self.suspect = next((each for each in reach.sources if each.may_hide_use), None)
        self._positions = [(each, each.position()) for each in reach.sources]
        self._running_at_first = _modules_on_other_threads()

    def _is_alone(self) -> bool:
        """Whether no other thread was seen in the user's code, which might change this state."""
        modules = self._running_at_first | _modules_on_other_threads()
        return not any(map(self._reach.user_code.has_module, modules))

    def changes(self) -> list[Change]:
        return [change for each in self._reach.snapshots for change in each.changes()]

    def used_source(self) -> Source | None:
        return next((each for each, before in self._positions if each.position() != before), None)

    def may_matter(self, change: Change) -> bool:
        """A count of calls does not, nor a log."""
        places = self._places
        if _is_among(change, places.used):
            return True
        is_only_stored = _is_among(change, places.written) and not _is_among(change, places.updated)
        return not is_only_stored and any(map(self._values_in, (change.old, change.new)))

    def likeliest_first(self, changes: list[Change]) -> list[Change]:
        return sorted(changes, key=lambda change: not _is_among(change, self._places.updated))

    def builds_up(self, change: Change, closed_over: Sequence[Storage]) -> bool:
        """Whether a second run's change may show only in some later call.

        A count may be used as `t // 100`, and a result may wait in a queue for several calls.
        """
        old, new, is_used = change.old, change.new, _is_among(change, self._places.used)
        if isinstance(old, InputNumber):
            return is_computed_from(new, old)
        if isinstance(old, _NUMBERS) and isinstance(new, _NUMBERS):
            return is_used and _is_among(change, self._places.updated) and bool(old != new)
        if change.within is ArrayValues:
            return is_used and bool(self.own_among([change]))
        earlier = set(map(id, self._values_in(old)))
        kept = [x for x in self._values_in(new) if id(x) in earlier and self._is_stand_in(x)]
        # Those of an outer recording are the same in every run.
        inputs = set(self._storages_in(kept)).intersection(closed_over)
        return is_used and any(inputs.isdisjoint(self._storages_in(x)) for x in kept)

    def undo(self) -> None:
        """Counts and logs stay."""
        for change in self.own_among(self.changes()):
            is_replaced = self._has_stand_in(change.new) and not isinstance(change.old, list)
            if is_replaced or self.may_matter(change):
                change.undo(self._others_items(change)) if change.within is Items else change.undo()

    def _others_items(self, change: Change) -> list[Any]:
        """Those that another thread may have added to a list which the function has changed."""
        if self._is_alone():
            return []
        added = added_items(change.old, change.new)
        plain = {id(item) for item in added if not self._has_stand_in([item])}
        if _is_among(change, self._places.filled) and all(id(item) in plain for item in added):
            return []
        return [*takewhile(lambda item: id(item) in plain, reversed(change.new))][::-1]

    def own_among(self, changes: list[Change]) -> list[Change]:
        """Those that the function seems to have made. The others may be another thread's."""
        older = {storage for change in changes for storage in self._storages_in(change.old)}

        def is_swap(change: Change) -> bool:
            old, new = self._storages_in(change.old), self._storages_in(change.new)
            return len(old) == len(new) and not older.isdisjoint(new)

        def is_own(change: Change) -> bool:
            if _is_among(change, self._places.written):
                return True
            if change.within is ArrayValues:  # It is often written under another name.
                return _is_private(change.new) and self._is_alone()
            return self._has_stand_in(change.new) or is_swap(change)

        return list(filter(is_own, changes))

    def _has_stand_in(self, value: Any) -> bool:
        return any(map(self._is_stand_in, self._values_in(value)))

    def _is_stand_in(self, value: Any) -> bool:
        if isinstance(value, InputNumber):
            return True
        return storage_of(ref_of(value)).failure is stand_in_failure()

    def _storages_in(self, value: Any) -> list[Storage]:
        return [storage_of(ref_of(x)) for x in self._values_in(value) if type(x) is not InputNumber]

    def _values_in(self, value: Any) -> list[Any]:
        """The tensors and input numbers within it."""
        met = list(value) if type(value) is list else [value]
        for each in met:
            is_container = issubclass(type(each), dict | list | tuple | deque)
            if is_container or has_users_state(each, self._reach.user_code):
                met += gc.get_referents(each)[: max(0, _MAX_INNER_VALUES - len(met))]
        return [each for each in met if type(each) in (self._tensor_type, InputNumber)]


def _modules_on_other_threads() -> set[str | None]:
    modules, stacks = set(), sys._current_frames()
    del stacks[threading.get_ident()]  # It would make a cycle with this frame.
    for innermost in stacks.values():
        frame: FrameType | None = innermost
        while frame is not None:
            modules.add(frame.f_globals.get("__name__"))
            frame = frame.f_back
    return modules


def _is_private(array: Any) -> bool:
    """Another process or a driver may write memory that NumPy does not own."""
    while isinstance(array, np.ndarray):
        array = array.base
    return array is None


def _is_among(change: Change, places: frozenset[Place]) -> bool:
    return not places.isdisjoint(change.places)
