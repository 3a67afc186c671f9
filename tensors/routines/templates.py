"""A routine's arguments, split into operands and a template of all the rest.

A template is hashable and crosses a link as msgpack, so it can be an op's attribute. None, integers
and strings stand for themselves. Anything else is a tuple that starts with its kind, so that 1, 1.0
and True never find each other's plans.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tensact.tensors import dtypes, foreign
from tensact.tensors.errors import InvalidArgument
from tensact.tensors.host import Handle, first_of, host_array
from tensact.tensors.input_numbers import InputNumber
from tensact.tensors.spec import MAX_RANK
from tensact.tensors.trees import map_leaves

Template: TypeAlias = Any

OPERAND = ("operand",)
_NUMBERS = {bool, int, float, complex}


class NotPlain(Exception):
    """An argument, such as a function, that only a template with objects can hold."""


class Splitter:
    """Collects the operands of one call. Floats are among them, since they vary between calls."""

    def __init__(self, what: str, *, integers_vary: bool = False, objects: bool = False) -> None:
        """With `objects`, only arrays are operands, and the template is no longer plain."""
        self.operands: list[Any] = []
        self.has_functions = False
        self._what, self._integers_vary, self._objects = what, integers_vary, objects

    def split(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Template:
        positional = tuple(map(self._template, args))
        if not kwargs:
            return positional, ()
        return positional, tuple([(name, self._template(x)) for name, x in kwargs.items()])

    def _operand(self, value: Any) -> Template:
        self.operands.append(value)
        return OPERAND

    def _template(self, value: Any, depth: int = 0) -> Template:
        kind = type(value)
        if isinstance(value, (Handle, InputNumber)) or (kind is int and self._integers_vary):
            return self._operand(value)
        if value is None or kind is int or kind is str:
            return value
        if isinstance(value, (list, tuple, range)):
            return self._sequence(value, depth)
        if _is_array(value):
            return self._operand(host_array(self._what, value))
        if self._objects:
            self.has_functions |= callable(value) and not isinstance(value, type)
            return "same", value
        return self._plain(value)

    def _sequence(self, items: Any, depth: int) -> Template:
        if depth > MAX_RANK:
            raise InvalidArgument(f"{self._what}: lists are nested over {MAX_RANK} deep")
        if self._objects and first_of((Handle, np.ndarray), items) is None:
            self.has_functions |= any(map(callable, items))
            return "same", items
        if len(items) > MAX_RANK and set(map(type, items)) <= _NUMBERS:  # Data, and not axes.
            return self._operand(host_array(self._what, items))
        kind = "tuple" if isinstance(items, tuple) else "list"
        return kind, *[self._template(item, depth + 1) for item in items]

    def _plain(self, value: Any) -> Template:
        if isinstance(value, (np.integer, np.bool_)):
            return "scalar", dtypes.resolve_dtype(self._what, value.dtype), value.item()
        if isinstance(value, (float, complex, np.generic)):
            if isinstance(value, np.generic) and not is_supported(value.dtype):
                raise NotPlain
            return self._operand(value)
        if type(value) is bool:
            return "same", value
        if value is Ellipsis:
            return ("ellipsis",)
        if type(value) is slice:
            return "slice", *map(self._template, (value.start, value.stop, value.step))
        if isinstance(value, (np.dtype, type)) and is_supported(dtype := np.dtype(value)):
            return "same", dtypes.resolve_dtype(self._what, dtype)
        raise NotPlain


def is_supported(dtype: dtypes.DType) -> bool:
    return dtype in dtypes.NAMES or dtype.name in dtypes.ALL_NAMES


def _is_array(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return is_supported(value.dtype)
    if isinstance(value, (np.generic, type)):
        return False
    return hasattr(value, "__array__") or foreign.is_torch_tensor(value)


def filled(template: Template, operands: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    """The arguments that were split into this template, with these operands in their places."""
    positional, named = template
    rest = iter(operands)
    args = [_value(x, rest) for x in positional]
    return args, {name: _value(x, rest) for name, x in named} if named else {}


def _value(template: Template, operands: Iterator[Any]) -> Any:
    if type(template) is not tuple:
        return template
    kind = template[0]
    if kind == "operand":
        return next(operands)
    if kind == "same":
        return template[1]
    return _BUILDERS[kind]([_value(part, operands) for part in template[1:]])


_BUILDERS: dict[str, Callable[[list[Any]], Any]] = {
    "list": list,
    "tuple": tuple,
    "slice": lambda bounds: slice(*bounds),
    "ellipsis": lambda _: ...,
    "scalar": lambda parts: parts[0].type(parts[1]),
}


@dataclass(frozen=True)
class Slot:
    """Where one of its results lies within what a routine returns, such as a named tuple."""

    number: int


_ONLY_SLOT = Slot(0)


def with_slots(outcome: Any, is_result: Callable[[Any], bool]) -> tuple[Any, list[Any]]:
    """What a routine returned, with a Slot for each result; and those results."""
    if type(outcome) is np.ndarray and is_result(outcome):
        return _ONLY_SLOT, [outcome]
    results: list[Any] = []

    def slot_for(leaf: Any) -> Any:
        if not is_result(leaf):
            return leaf
        results.append(leaf)
        return Slot(len(results) - 1)

    return map_leaves(slot_for, outcome), results


def with_results(slots: Any, results: Sequence[Any]) -> Any:
    if type(slots) is Slot:
        return results[slots.number]
    return map_leaves(lambda leaf: results[leaf.number] if type(leaf) is Slot else leaf, slots)
