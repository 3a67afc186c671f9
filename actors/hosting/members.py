"""What a hosted object offers, as its callers' handles need to know it."""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

from tensact.actors.session.batches import BatchRule

# The kinds of member. SETTER is no member, but a call that sets an attribute.
ATTRIBUTE, METHOD, STREAM, BATCHED, SETTER = range(5)
Members: TypeAlias = dict[str, int]

_RULE = "__tensact_batch_rule__"


def mark_batched(method: Callable[..., Any], rule: BatchRule) -> None:
    setattr(method, _RULE, tuple(rule))


def batch_rule(method: Any) -> BatchRule | None:
    rule = getattr(method, _RULE, None)
    return BatchRule(*rule) if type(rule) is tuple else None


def is_generator(function: Any) -> bool:
    tests = inspect.isgeneratorfunction, inspect.isasyncgenfunction
    return any(test(each) for each in (function, inspect.unwrap(function)) for test in tests)


def members_of(hosted: Any) -> Members:
    """It runs no property."""
    members = {name: _kind(hosted, name) for name in dir(hosted) if not name.startswith("_")}
    if callable(hosted):
        members["__call__"] = _kind_of(hosted if inspect.isroutine(hosted) else hosted.__call__)
    return members


def _kind(hosted: Any, name: str) -> int:
    static = inspect.getattr_static(hosted, name, None)
    is_bound_later = isinstance(static, staticmethod | classmethod) or hasattr(static, "func")
    if inspect.isdatadescriptor(static) or hasattr(static, "attrname"):  # A cached property too.
        return ATTRIBUTE
    if static is None or is_bound_later:  # Some come from `__getattr__`, as PyTorch's layers do.
        static = getattr(hosted, name, None)
    return _kind_of(static) if callable(static) else ATTRIBUTE


def _kind_of(function: Any) -> int:
    if batch_rule(function) is not None:
        return BATCHED
    return STREAM if inspect.isroutine(function) and is_generator(function) else METHOD
