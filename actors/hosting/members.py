"""What a hosted object offers, as its callers' handles need to know it."""

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial, partialmethod, singledispatchmethod
from typing import Any, TypeAlias

from tensact.actors.session.batches import BatchRule

# The kinds of member. SETTER is no member, but a call that sets an attribute.
# An UNKNOWN one is an attribute or a method, and only looking it up on the actor tells which.
ATTRIBUTE, METHOD, STREAM, BATCHED, SETTER, UNKNOWN = range(6)
Members: TypeAlias = dict[str, int]
# Among the members if the object may have more than are listed.
ANY_NAME = "__getattr__"

_RULE = "__tensact_batch_rule__"
_BOUND_LATER = (staticmethod, classmethod, partialmethod, singledispatchmethod)
# An outline is made after each call, so past this many attributes it only counts them.
_MAX_OUTLINED = 256


def mark_batched(method: Callable[..., Any], rule: BatchRule) -> None:
    setattr(method, _RULE, tuple(rule))


def batch_rule(method: Any) -> BatchRule | None:
    try:
        rule = getattr(method, _RULE, None)
    except Exception:  # A dict whose keys are attributes may raise KeyError.
        return None
    return BatchRule(*rule) if type(rule) is tuple else None


def is_generator(function: Any) -> bool:
    tests = inspect.isgeneratorfunction, inspect.isasyncgenfunction
    return any(test(each) for each in (function, inspect.unwrap(function)) for test in tests)


def member(hosted: Any, name: str) -> Any:
    return hosted if name == "__call__" and _is_function(hosted) else getattr(hosted, name)


def closer_of(hosted: Any) -> Callable[[], Any] | None:
    """Its `close` or `aclose` method. A table of prices has a `close` that is a column."""
    for name in ("close", "aclose"):
        with suppress(AttributeError, KeyError):
            if callable(found := getattr(hosted, name)):
                return found  # type: ignore[no-any-return]
    return None


def rule_of(hosted: Any, name: str) -> BatchRule | None:
    return batch_rule(_marked(hosted, name))


def members_of(hosted: Any) -> Members:
    """It runs no property."""
    members = {name: _kind(hosted, name) for name in dir(hosted) if not name.startswith("_")}
    if callable(hosted):
        members["__call__"] = _kind_of(_marked(hosted, "__call__"))
    if _hides_names(type(hosted)):
        members[ANY_NAME] = UNKNOWN
    return members


def outline_of(hosted: Any) -> object:
    """A quick summary of the object's attributes, which changes when `members_of` would."""
    if not type(hosted).__dictoffset__:
        return None
    attributes = vars(hosted)
    if len(attributes) > _MAX_OUTLINED:
        return len(attributes)
    outline = [*attributes, *map(callable, attributes.values())]
    if "_modules" in attributes and _is_torch_module(hosted):
        outline += [len(attributes[name]) for name in ("_parameters", "_buffers", "_modules")]
    return outline


def _hides_names(kind: type) -> bool:
    """Whether it has a `__getattr__` whose names `dir` does not list, as a wrapper has."""
    owner = next((each for each in kind.__mro__ if "__getattr__" in vars(each)), None)
    return owner is not None and "__dir__" not in vars(owner)


def _is_function(value: Any) -> bool:
    return inspect.isroutine(value) or isinstance(value, partial)


def _is_torch_module(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.nn"), "Module", ()))


def _marked(hosted: Any, name: str) -> Any:
    """The function that shows a member's kind. Calling a PyTorch module calls its `forward`."""
    found = member(hosted, name)
    if name == "__call__" and _is_torch_module(hosted) and _kind_of(found) == METHOD:
        return getattr(hosted, "forward", found)
    return found


def _kind(hosted: Any, name: str) -> int:
    static = inspect.getattr_static(hosted, name, None)
    if inspect.isdatadescriptor(static) or isinstance(static, cached_property):
        return ATTRIBUTE
    # Some come from `__getattr__`, as PyTorch's layers do.
    if static is None or isinstance(static, _BOUND_LATER):
        try:
            static = getattr(hosted, name)
        except Exception:  # Whoever reads it gets that error.
            return ATTRIBUTE
    if callable(static):
        return _kind_of(static)
    # Only running another kind of descriptor tells a conditional method from a lazy value.
    return UNKNOWN if hasattr(type(static), "__get__") else ATTRIBUTE


def _kind_of(function: Any) -> int:
    if batch_rule(function) is not None:
        return BATCHED
    return STREAM if _is_function(function) and is_generator(function) else METHOD
