"""What gives a function a new value in each call: random generators, iterators and clocks."""

import ctypes
import gc
import io
import itertools
import pickle
import random
import sys
import time
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import numpy as np

_CLOCKS = [
    getattr(time, name + unit)
    for name in ("time", "monotonic", "perf_counter", "process_time")
    for unit in ("", "_ns")
]
_DRAWING = ("numpy.random", "default_rng"), ("os", "urandom"), ("uuid", "uuid4")
_DRAWS = (
    "draws from a generator of NumPy or Python, so every call would repeat those numbers; "
    "draw from s.xp.random, or pass the numbers as an argument"
)
_READS_TIME = "reads the time, so every call would repeat that time; pass it as an argument"
# So many iterators are looked at within one, such as a generator.
_MAX_INNER_ITERATORS = 100


class Source(NamedTuple):
    # What the function does, and what it should do instead.
    complaint: str
    # Gives a value that differs once the source has been used.
    position: Callable[[], object] = lambda: None
    # It can be used and keep its position, so only a second run tells.
    may_hide_use: bool = True


def source_in(value: Any, name: str | None) -> Source | None:
    """`value` is not of the user's own classes, whose attributes show their state."""
    kind = type(value)
    if issubclass(kind, random.SystemRandom):
        return Source(_DRAWS)
    if issubclass(kind, _generator_types()):
        return Source(_DRAWS, partial(pickle.dumps, value), may_hide_use=False)
    if any(value is getattr(sys.modules.get(module), x, None) for module, x in _DRAWING):
        return Source(_DRAWS)
    if any(value is each for each in _CLOCKS):
        return Source(_READS_TIME)
    if _is_iterator(value):
        complaint = (
            f"takes items from {name or 'an iterator'}, so every call would repeat those items; "
            "take them before the call, and pass them as arguments"
        )
        return Source(complaint, partial(_position_of, value))
    return None


def sources_named(attributes: Collection[str]) -> list[Source]:
    """SciPy draws by the method `rvs`, and `datetime` reads the time by `now` or `today`."""
    known = {"rvs": _DRAWS, "now": _READS_TIME, "today": _READS_TIME}
    return [Source(complaint) for name, complaint in known.items() if name in attributes]


def _generator_types() -> tuple[type, ...]:
    if "numpy.random" not in sys.modules:
        return (random.Random,)
    return random.Random, np.random.Generator, np.random.RandomState


def _is_iterator(value: Any) -> bool:
    """A file is left out, because a function that reaches one is most likely logging."""
    return hasattr(type(value), "__next__") and io.IOBase not in type(value).__mro__


def _position_of(iterator: Any) -> object:
    """What it holds and where it stands, and the same for the iterators within it."""
    met, position = [iterator], []
    for each in itertools.islice(met, _MAX_INNER_ITERATORS):
        held = gc.get_referents(each)
        is_built_in = type(each).__module__ in ("builtins", "itertools")
        fields = _fields_of(each) if is_built_in else None
        position.append((fields, [x if type(x) is int else id(x) for x in held]))
        # `map` and `zip` hold theirs in a tuple.
        met += [x for x in held if _is_iterator(x) or (type(x) is tuple and _is_iterator(each))]
    return position


def _fields_of(iterator: Any) -> bytes:
    """Its index is among them. Python shows that of `itertools.cycle` in no other way."""
    return ctypes.string_at(id(iterator), type(iterator).__basicsize__)[object.__basicsize__ :]
