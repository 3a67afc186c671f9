"""The fusion protocols: what a hook on a fused slice can take over.

Hooks are traced, as `foreach`'s function is, so indices and values are traced values.
"""

import inspect
from types import FunctionType
from typing import Any, Protocol, TypeAlias

from tensact.tensors.errors import InvalidArgument


class InputFusion(Protocol):
    def load(self, index: Any) -> Any:
        """Replaces the read."""


class OutputFusion(Protocol):
    def store(self, index: Any, value: Any) -> None:
        """Takes over the write."""


class ComputeOutputFusion(Protocol):
    def compute(self, index: Any, value: Any) -> Any:
        """Changes the value before it is stored."""


class ElementwiseFusion(Protocol):
    def compute(self, index: Any) -> Any:
        """Produces the element, in place of the one that is read or given."""


Fusion: TypeAlias = InputFusion | OutputFusion | ComputeOutputFusion | ElementwiseFusion

FOR_INPUTS = (InputFusion, ElementwiseFusion)
FOR_OUTPUTS = (OutputFusion, ComputeOutputFusion, ElementwiseFusion)


def protocol_of(hook: Any) -> type:
    """The protocol is told from the hook's method, and for `compute` from its arguments."""
    methods = [name for name in ("load", "store", "compute") if callable(getattr(hook, name, None))]
    if len(methods) != 1 or isinstance(hook, type):
        raise InvalidArgument(
            f"a fusion is an object with exactly one of load, store and compute, not {hook!r}"
        )
    if methods != ["compute"]:
        return InputFusion if methods == ["load"] else OutputFusion
    return ComputeOutputFusion if required_arguments(hook.compute) == 2 else ElementwiseFusion


def required_arguments(function: Any) -> int | None:
    """How many positional arguments it needs, or None if it takes any number."""
    if type(function) is FunctionType and not vars(function):  # Far quicker than `inspect`.
        code = function.__code__
        count = code.co_argcount - len(function.__defaults__ or ())
        return None if code.co_flags & inspect.CO_VARARGS else count
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # A built-in function.
        return 1
    if any(each.kind is each.VAR_POSITIONAL for each in parameters):
        return None
    return sum(each.kind < each.KEYWORD_ONLY and each.default is each.empty for each in parameters)
