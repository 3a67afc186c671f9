"""A recording's arguments and results, as their leaves and the way that those are nested."""

from collections.abc import Iterator
from typing import Any, TypeAlias

from tensact.sparse import SparseMatrix, parts_of
from tensact.tensors.errors import InvalidArgument

MAX_DEPTH = 32

# None for a leaf. Otherwise a container's type, what it needs besides its items, and their forms.
Form: TypeAlias = tuple[Any, Any, tuple[Any, ...]] | None


def _items(value: Any) -> tuple[Any, Any] | None:
    if isinstance(value, list | tuple):
        return None, value
    if isinstance(value, dict):
        return tuple(value), value.values()
    return parts_of(value) if isinstance(value, SparseMatrix) else None


def flatten(value: Any, leaves: list[Any], depth: int = 0) -> Form:
    if (found := _items(value)) is None:
        leaves.append(value)
        return None
    if depth > MAX_DEPTH:
        raise InvalidArgument(f"a recording's values are nested over {MAX_DEPTH} deep")
    return type(value), found[0], tuple([flatten(x, leaves, depth + 1) for x in found[1]])


def flatten_as(form: Form, value: Any, leaves: list[Any]) -> bool:
    """False if `value` is nested otherwise. Lists and tuples are alike, and dicts have no order."""
    if form is None:
        leaves.append(value)
        return _items(value) is None
    _, detail, forms = form
    if isinstance(value, dict) and issubclass(form[0], dict) and value.keys() == set(detail):
        value = {key: value[key] for key in detail}
    found = _items(value)
    if found is None or found[0] != detail or len(found[1]) != len(forms):
        return False
    return all(flatten_as(each, x, leaves) for each, x in zip(forms, found[1], strict=True))


def rebuild(form: Form, leaves: Iterator[Any]) -> Any:
    if form is None:
        return next(leaves)
    kind, detail, forms = form
    items = [next(leaves) if each is None else rebuild(each, leaves) for each in forms]
    if issubclass(kind, dict):
        return dict(zip(detail, items, strict=True))
    if kind is SparseMatrix:
        return kind(*items, *detail)
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def leaf_names(form: Form, name: str) -> list[str]:
    """As in `args[0]['w']`."""
    if form is None:
        return [name]
    keys = form[1] if issubclass(form[0], dict) else range(len(form[2]))
    pairs = zip(keys, form[2], strict=True)
    return [leaf for key, each in pairs for leaf in leaf_names(each, f"{name}[{key!r}]")]


def outline(form: Form) -> str:
    """As in `(_, {'w': _})`."""
    if form is None or form[0] is SparseMatrix:
        return "_" if form is None else f"a sparse matrix with {form[1][0]} columns"
    if issubclass(form[0], dict):
        pairs = zip(form[1], form[2], strict=True)
        return "{" + ", ".join(f"{key!r}: {outline(each)}" for key, each in pairs) + "}"
    return f"({', '.join(map(outline, form[2]))})"
