"""Turns what a kernel writes between a slice's brackets into the indices of an element."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensact.backends.loops.traced import Indices, SoleIndex, Traced, as_dtype
from tensact.tensors.dtypes import INT64, KINDS
from tensact.tensors.errors import DTypeMismatch, IndexOutOfRange, InvalidArgument, ShapeMismatch
from tensact.tensors.spec import Shape


def element(name: str, shape: Shape, key: Any) -> tuple[Any, ...] | None:
    """One integer, plain or traced, for each axis; or None if the key selects a slice."""
    if isinstance(key, tuple) and len(key) == len(shape) and all(map(_is_traced_integer, key)):
        return key
    parts = key if isinstance(key, tuple | list) else (key,)
    indices = tuple(x for part in parts for x in (part if isinstance(part, tuple) else (part,)))
    is_traced = any(isinstance(x, Traced) for x in indices)
    if isinstance(key, list) and not is_traced:  # NumPy would pick rows by it.
        raise InvalidArgument(f"argument {name!r} takes no list of numbers; use a tuple or a slice")
    selects = any(x is None or x is Ellipsis or isinstance(x, slice) for x in indices)
    if not is_traced and (selects or len(indices) < len(shape)):
        return None
    if selects or len(indices) != len(shape):
        raise ShapeMismatch(
            f"argument {name!r} of shape {shape} takes {len(shape)} integer indices, not {indices}"
        )
    for x in indices:
        if _is_traced_integer(x):
            continue
        if isinstance(x, bool) or not isinstance(x, int | np.integer):
            raise DTypeMismatch(f"argument {name!r} takes integer indices, not {x!r}")
        if abs(int(x)) >> 63:
            raise IndexOutOfRange(f"an index is out of range for argument {name!r}")
    return tuple([x if isinstance(x, Traced) else int(x) for x in indices])


def _is_traced_integer(x: Any) -> bool:
    return isinstance(x, Traced) and KINDS[x.dtype] in "iu"


def traced(indices: Sequence[Any]) -> tuple[Traced, ...]:
    return tuple(x[0] if isinstance(x, SoleIndex) else as_dtype("index", x, INT64) for x in indices)


def as_index(indices: tuple[Traced, ...]) -> Any:
    """An index in the form that a user's function or hook gets."""
    return SoleIndex(indices[0]) if len(indices) == 1 else Indices(indices)


def first_of_strip(name: str, shape: Shape, index: Any) -> tuple[Any, ...]:
    """The element at which `load` or `store` starts."""
    first = element(name, shape, tuple(index) if isinstance(index, list) else index)
    if not first:
        raise InvalidArgument(
            f"argument {name!r} of shape {shape} has no elements along a last axis at {index!r}"
        )
    *outer, last = first  # Offsets are added to the last index, which could wrap a narrow dtype.
    return (*outer, as_dtype("index", last, INT64) if isinstance(last, Traced) else last)
