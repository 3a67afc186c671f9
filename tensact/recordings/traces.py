"""What one run of a function has sent, and whether another run has sent the same."""

import weakref
import zlib
from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from tensact.tensors.input_numbers import NUMBER_TYPES, Formulas
from tensact.tensors.program import KernelStep, Nested, Program
from tensact.tensors.storage import Storage

_digests = weakref.WeakKeyDictionary[Storage, int]()


def note_constant(storage: Storage, array: Any) -> None:
    """Each run uploads its NumPy arrays anew, so they are compared by their values."""
    if isinstance(array, np.ndarray):
        _digests[storage] = _digest(array)


def outline_of_value(value: Any) -> object:
    """For what a function returns besides tensors. Other objects may be new in each run."""
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.shape, _digest(value)
    return repr(value) if isinstance(value, (str, bytes, Enum, *NUMBER_TYPES)) else type(value)


def _digest(array: Any) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


class Trace(NamedTuple):
    program: Program
    # The program's inputs, but for the run's own arguments.
    closed_over: Sequence[Storage]
    numbers: Sequence[Any]
    formulas: Formulas
    # The session's last ticket before the run.
    start: int
    # An outline of what the run has returned.
    returned: object = None

    def is_like(self, other: "Trace") -> bool:
        pairs = zip(self.closed_over, other.closed_over, strict=False)
        return self._outline() == other._outline() and all(
            ours is theirs or self._identity(ours) == other._identity(theirs)
            for ours, theirs in pairs
        )

    def _outline(self) -> object:
        return _outline(self.program), self.formulas.outline(), self.returned

    def _identity(self, storage: Storage) -> object:
        return _digests.get(storage) if storage.ticket > self.start else storage


def _outline(program: Program) -> object:
    actions = [step.action for step in program.steps]
    nested = tuple(_outline(x.program) for x in actions if isinstance(x, Nested))
    calls = [x.call for x in actions if isinstance(x, KernelStep)]
    return program.outline(), nested, [(x.kernel.name, repr(x.scalars)) for x in calls]
