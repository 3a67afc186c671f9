"""Cuts large NumPy work into slabs along one axis, one for each of a session's threads."""

from collections.abc import Callable, Iterable
from typing import TypeAlias, TypeVar

import numpy as np

from tensact.backends.system.threads import ThreadPolicy
from tensact.tensors.spec import Shape

R = TypeVar("R")
Slab: TypeAlias = tuple[slice, ...]

# A shorter axis would share the work out unevenly.
_EVEN_LENGTH = 8
# Quick work on fewer bytes than this is over before a second thread has woken.
_SPLIT_FROM_BYTES = 8 << 20


def outlasts_waking(nbytes: int) -> bool:
    """Whether quick work that reads and writes so many bytes gains from more threads."""
    return nbytes >= _SPLIT_FROM_BYTES


def slab_axis(shape: Shape, axes: Iterable[int]) -> int:
    """The first of `axes` that is long enough to cut, or else the longest."""
    return max(axes, key=lambda axis: min(shape[axis], _EVEN_LENGTH))


def over_slabs(
    threads: ThreadPolicy, size: int, shape: Shape, axis: int, work: Callable[[Slab], R]
) -> list[R]:
    """Gives `work` the index of each slab of an array of `size` elements. Results are in order."""
    each = size // shape[axis]

    def part(start: int, stop: int) -> list[R]:
        first, last = start // each, stop // each
        if first == last:
            return []
        with np.errstate(all="ignore"):  # The pool's threads do not inherit the session's.
            return [work((slice(None),) * axis + (slice(first, last),))]

    return [result for results in threads.split(size, part) for result in results]
