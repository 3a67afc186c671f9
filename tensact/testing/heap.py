"""Finds objects by their type, among all that the collector tracks."""

import gc
import operator
from collections.abc import Container
from functools import partial
from itertools import chain, compress
from typing import Any


def instances_of(kinds: Container[type], generation: int | None = None) -> list[Any]:
    """Subclasses do not count.

    The whole search is one C call. If another thread ran while this held every object, a tuple
    that it was building could not grow, and it would get a SystemError.
    """
    everything: list[Any] = []
    found: list[Any] = []
    is_wanted = map(kinds.__contains__, map(type, everything))
    steps: tuple[Any, ...] = (
        partial(everything.extend, chain.from_iterable(map(gc.get_objects, [generation]))),
        partial(found.extend, compress(everything, is_wanted)),
        everything.clear,
    )
    list(map(operator.call, steps))
    return found
