"""What one run of a function has sent, and whether another run has sent the same."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensact.tensors.input_numbers import example_of
from tensact.tensors.program import KernelStep, Nested, Program
from tensact.tensors.storage import Storage

_MAX_SAMPLES = 1 << 14

_digests = weakref.WeakKeyDictionary[Storage, int]()


def note_constant(storage: Storage, array: Any) -> None:
    """Each run uploads its NumPy arrays anew, so they are compared by a sample of their values."""
    if isinstance(array, np.ndarray):
        _digests[storage] = hash(array.flat[:: 1 + array.size // _MAX_SAMPLES].tobytes())


class Trace(NamedTuple):
    program: Program
    # The program's inputs, but for the run's own arguments.
    closed_over: Sequence[Storage]
    numbers: Sequence[Any]
    # The session's last ticket before the run.
    start: int

    def is_like(self, other: "Trace") -> bool:
        pairs = zip(self.closed_over, other.closed_over, strict=False)
        return self._outline() == other._outline() and all(
            ours is theirs or self._identity(ours) == other._identity(theirs)
            for ours, theirs in pairs
        )

    def _outline(self) -> object:
        return _outline(self.program), tuple((type(x), repr(example_of(x))) for x in self.numbers)

    def _identity(self, storage: Storage) -> object:
        return _digests.get(storage) if storage.ticket > self.start else storage


def _outline(program: Program) -> object:
    actions = [step.action for step in program.steps]
    nested = tuple(_outline(x.program) for x in actions if isinstance(x, Nested))
    scalars = tuple(repr(x.call.scalars) for x in actions if isinstance(x, KernelStep))
    return program.outline(), nested, scalars
