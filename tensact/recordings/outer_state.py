"""Refuses the effects that a function has only as it is recorded, where each call needs them.

They are to give another tensor the name of one that it used, as a swap of buffers does, to change
a number that it computes with, and to draw from one of NumPy's or Python's random generators.
"""

import pickle
from collections.abc import Collection, Iterable
from typing import Any

from tensact.recordings.reach import NUMBERS, Binding, Reach
from tensact.sender import BaseTensor, ref_of
from tensact.tensors.errors import InvalidArgument
from tensact.tensors.failure import stand_in_failure
from tensact.tensors.storage import Storage, layout_of, storage_of


class OuterState:
    """Made before `fn` runs."""

    def __init__(self, fn: Any, arguments: Iterable[Any], tensor_type: type[BaseTensor]) -> None:
        self._tensor_type = tensor_type
        self._reach = reach = Reach(fn, arguments, tensor_type)
        self._draws = [pickle.dumps(generator) for generator in reach.generators]

    def refuse_changes(self, what: str, used: Collection[Storage]) -> None:
        """`used` are the storages that the recorded ops read or write. A refusal undoes changes."""
        reach = self._reach
        known = {storage_of(ref_of(each.value)) for each in reach.tensors}
        rebound = [each for each in reach.tensors if self._is_rebound(each, known)]
        carried = [each for each in reach.numbers if not reach.carried.isdisjoint(each.places)]
        changed = list(filter(_is_another_number, carried))
        if lost := [each for each in rebound if storage_of(ref_of(each.value)) in used]:
            complaint = (
                f"makes {lost[0].name} another tensor, which a call would not do; pass the "
                "tensors and return them, or write into them with [...] ="
            )
        elif lost := list(filter(self._is_more_than_a_count, changed)):
            complaint = (
                f"uses and changes {lost[0].name}, which would stay the same in every call; "
                "pass that number as an argument, or keep it in a tensor"
            )
        elif list(map(pickle.dumps, reach.generators)) != self._draws:
            complaint = (
                "draws from a generator of NumPy or Python, so every call would repeat those "
                "numbers; draw from s.xp.random, or pass the numbers as an argument"
            )
        else:
            return
        for restore in dict.fromkeys(each.restore for each in (*rebound, *changed)):
            restore()
        raise InvalidArgument(f"{what} {complaint}")

    def _is_more_than_a_count(self, number: Binding) -> bool:
        """One that has been computed from the inputs is now a stand-in."""
        is_used = not self._reach.used.isdisjoint(number.places)
        return is_used or not isinstance(number.current(), NUMBERS)

    def _is_rebound(self, binding: Binding, known: set[Storage]) -> bool:
        if type(now := binding.current()) is not self._tensor_type:
            return False
        old, new = ref_of(binding.value), ref_of(now)
        storage = storage_of(new)
        is_same = storage is storage_of(old) and layout_of(new) == layout_of(old)
        # Any other tensor may be another thread's work.
        return not is_same and (storage in known or storage.failure is stand_in_failure())


def _is_another_number(binding: Binding) -> bool:
    now = binding.current()
    return now is not binding.value and not (isinstance(now, NUMBERS) and now == binding.value)
