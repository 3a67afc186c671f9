"""Values that are nested in lists, tuples and dicts."""

from collections.abc import Callable
from typing import Any

# Containers that are nested deeper count as leaves.
MAX_DEPTH = 8


def map_leaves(change: Callable[[Any], Any], tree: Any, depth: int = MAX_DEPTH) -> Any:
    """`tree` with each leaf changed. A container in which nothing changes is not copied."""
    kind = type(tree)
    if not depth or not (kind in (dict, list, tuple) or _is_named_tuple(tree)):
        return change(tree)
    old = list(tree.values() if kind is dict else tree)
    new = [map_leaves(change, item, depth - 1) for item in old]
    if all(before is after for before, after in zip(old, new, strict=True)):
        return tree
    if kind is dict:
        return dict(zip(tree, new, strict=True))
    return getattr(kind, "_make", kind)(new)


def _is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_make")
