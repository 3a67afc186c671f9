"""How each kind of object that a kernel can capture is read, copied and written.

`copy` shares functions, classes and modules, and cloudpickle sends importable ones by name. Neither
can tell whether an object has changed, or carry a copy's changes back to the original.
"""

import collections
import dataclasses
import functools
import sys
import types
from collections.abc import Callable, Sequence
from operator import is_
from typing import Any, TypeAlias, get_origin

import numpy as np

from tensact.backends.kernels.registry import (
    Kernel,
    KernelDefinition,
    definition_of,
    with_definition,
)
from tensact.backends.kernels.stand_ins import ClassCopy, GlobalsCopy, ModuleCopy

# The keys of an object's changeable parts, which compare by value, and those parts.
Contents: TypeAlias = tuple[Any, Sequence[Any]]
# Gives an object's counterpart, or the object itself if it has none.
Translate: TypeAlias = Callable[[Any], Any]

# Stands for a key that has no value.
ABSENT: Any = object()


class Kind:
    """Copies in two phases, so that cycles work: `blank` makes a copy and `fill` completes it."""

    # Copies are filled in this order, so that whatever is hashed is complete by then.
    order = 0

    def fixed(self, value: Any) -> Sequence[Any]:
        """The parts that cannot be replaced once the object exists. `blank` needs them."""
        return ()

    def read(self, value: Any, keys: Any = None) -> Contents:
        """The parts that can be replaced. `keys` are those of an earlier read."""
        return (), ()

    def holds(self, value: Any, contents: Contents) -> bool:
        keys, parts = self.read(value, contents[0])
        return all(map(is_, parts, contents[1])) and keys == contents[0]

    def blank(self, value: Any, fixed: Sequence[Any], contents: Contents) -> Any:
        """A copy of `value` over these fixed parts, yet to be filled."""
        raise NotImplementedError

    def fill(self, target: Any, contents: Contents, translate: Translate) -> None:
        """Give a blank copy its changeable parts."""


class Immutable(Kind):
    def __init__(
        self, parts: Callable[[Any], Sequence[Any]], make: Callable[[Any, Sequence[Any]], Any]
    ) -> None:
        self._parts, self._make = parts, make

    def fixed(self, value: Any) -> Sequence[Any]:
        return self._parts(value)

    def blank(self, value: Any, fixed: Sequence[Any], contents: Contents) -> Any:
        return value if all(map(is_, fixed, self.fixed(value))) else self._make(value, fixed)


class Keyed(Kind):
    """An object whose parts have keys, so that a change is written back key by key."""

    def put(self, target: Any, key: Any, part: Any) -> None:
        if part is not ABSENT:
            setattr(target, key, part)
        elif hasattr(target, key):
            delattr(target, key)

    def fill(self, target: Any, contents: Contents, translate: Translate) -> None:
        for key, part in zip(*contents, strict=True):
            self.put(target, translate(key), translate(part))


class Whole(Kind):
    """An object whose parts have no lasting keys, so that a change affects all of it."""

    order = 4

    def merge(self, original: Any, before: Contents, changed: Any, translate: Translate) -> None:
        """Do to `original` what turned a copy that held `before` into `changed`."""
        raise NotImplementedError


class Class(Keyed):
    _DERIVED = frozenset(
        ["__dict__", "__weakref__", "__slotnames__", "_abc_impl", "__annotate_func__"]
    )
    _METHODS = (types.FunctionType, staticmethod, classmethod, property)

    def fixed(self, value: Any) -> Sequence[Any]:
        return tuple(value.__bases__)

    def _members(self, value: Any, *, changeable: bool) -> dict[str, Any]:
        """Special names that are not methods, such as `__slots__`, count as not changeable."""
        return {
            name: member
            for name, member in vars(value).copy().items()
            if changeable == (name[:2] != "__" or isinstance(member, self._METHODS))
            and name not in self._DERIVED
            and type(member) is not types.MemberDescriptorType
        }

    def read(self, value: Any, keys: Any = None) -> Contents:
        return _split(self._members(value, changeable=True))

    def blank(self, value: Any, fixed: Sequence[Any], contents: Contents) -> Any:
        members = {**self._members(value, changeable=False), "__qualname__": value.__qualname__}
        # Pickle rebuilds a class from these, so they must not lead back to the original bases.
        written = {get_origin(base): base for base in members.get("__orig_bases__", ())}
        members["__orig_bases__"] = tuple(written.get(base, base) for base in fixed)
        made = ClassCopy(value.__name__, tuple(fixed), members)
        if "__parameters__" in members:  # Generic has just worked these out from the bases.
            made.__parameters__ = members["__parameters__"]
        return made


class Function(Keyed):
    order = 1
    _KEYS = ("__code__", "__defaults__", "__kwdefaults__", "__dict__")

    def fixed(self, value: Any) -> Sequence[Any]:
        return value.__globals__, *(value.__closure__ or ())

    def read(self, value: Any, keys: Any = None) -> Contents:
        return self._KEYS, (value.__code__, value.__defaults__, value.__kwdefaults__, vars(value))

    def blank(self, value: Any, fixed: Sequence[Any], contents: Contents) -> Any:
        function = types.FunctionType(
            value.__code__, fixed[0], value.__name__, None, tuple(fixed[1:])
        )
        function.__qualname__, function.__module__ = value.__qualname__, value.__module__
        return function


class Instance(Keyed):
    order = 2

    def fixed(self, value: Any) -> Sequence[Any]:
        return (type(value),)

    def read(self, value: Any, keys: Any = None) -> Contents:
        state: Any = object.__getstate__(value)
        attributes, slots = state if type(state) is tuple else (state, {})
        return _split({**(attributes or {}), **slots})

    def blank(self, value: Any, fixed: Sequence[Any], contents: Contents) -> Any:
        return object.__new__(fixed[0])

    def put(self, target: Any, key: Any, part: Any) -> None:
        """Bypasses `__setattr__` and properties, which would run the user's code again."""
        slot = getattr(type(target), key, None)
        if type(slot) is not types.MemberDescriptorType:
            DICT.put(vars(target), key, part)
        elif part is ABSENT:
            slot.__delete__(target)
        else:
            slot.__set__(target, part)


class SimpleNamespace(Instance):
    def blank(self, value: Any, fixed: Sequence[Any], contents: Contents) -> Any:
        return type(value)()


class Cell(Keyed):
    order = 3

    def read(self, value: Any, keys: Any = None) -> Contents:
        try:
            return ("cell_contents",), (value.cell_contents,)
        except ValueError:
            return (), ()

    def blank(self, value: Any, fixed: Sequence[Any], contents: Contents) -> Any:
        return types.CellType()

    def put(self, target: Any, key: Any, part: Any) -> None:
        if part is ABSENT:
            del target.cell_contents
        else:
            target.cell_contents = part


class Dict(Keyed):
    order = 4

    def fixed(self, value: Any) -> Sequence[Any]:
        return (value.default_factory,) if type(value) is collections.defaultdict else ()

    def read(self, value: Any, keys: Any = None) -> Contents:
        return _split(value.copy()) if value else ((), ())

    def blank(self, value: Any, fixed: Sequence[Any], contents: Contents) -> Any:
        return type(value)(*fixed)

    def put(self, target: Any, key: Any, part: Any) -> None:
        if part is ABSENT:
            target.pop(key, None)
        else:
            target[key] = part


class Globals(Dict):
    order = 3

    def read(self, value: Any, keys: Any = None) -> Contents:
        return keys, [value.get(key, ABSENT) for key in keys]

    def blank(self, value: Any, fixed: Sequence[Any], contents: Contents) -> Any:
        return GlobalsCopy(value, contents[0])


class List(Whole):
    def read(self, value: Any, keys: Any = None) -> Contents:
        items = tuple(value)
        return range(len(items)), items

    def blank(self, value: Any, fixed: Sequence[Any], contents: Contents) -> Any:
        return type(value)((), value.maxlen) if type(value) is collections.deque else type(value)()

    def fill(self, target: Any, contents: Contents, translate: Translate) -> None:
        target.extend(map(translate, contents[1]))

    def merge(self, original: Any, before: Contents, changed: Any, translate: Translate) -> None:
        kept, items = len(before[1]), list(changed)
        if len(items) < kept or not all(map(is_, items, before[1])):
            kept = 0
            original.clear()
        original.extend(map(translate, items[kept:]))


class Set(List):
    def fill(self, target: Any, contents: Contents, translate: Translate) -> None:
        target.update(map(translate, contents[1]))

    def merge(self, original: Any, before: Contents, changed: Any, translate: Translate) -> None:
        original.difference_update(map(translate, set(before[1]) - changed))
        original.update(map(translate, changed - set(before[1])))


class Array(Whole):
    """Its keys are its layout and a copy of its bytes."""

    def read(self, value: Any, keys: Any = None) -> Contents:
        return (_layout(value), value.tobytes("A")), ()

    def holds(self, value: Any, contents: Contents) -> bool:
        layout, data = contents[0]
        # `startswith` compares in place, where `==` would need another copy.
        return bool(layout == _layout(value) and data.startswith(value.ravel("A").view(np.uint8)))

    def blank(self, value: Any, fixed: Sequence[Any], contents: Contents) -> Any:
        (shape, dtype, is_fortran, is_writeable), data = contents[0]
        buffer = bytearray(data) if is_writeable else data
        return np.ndarray(shape, dtype, buffer, order="F" if is_fortran else "C")

    def merge(self, original: Any, before: Contents, changed: Any, translate: Translate) -> None:
        if original.flags.writeable and original.shape == changed.shape:
            original[...] = changed


def _layout(array: Any) -> tuple[Any, ...]:
    return array.shape, array.dtype, array.flags.fnc, array.flags.writeable


def _split(mapping: Any) -> Contents:
    return tuple(mapping), tuple(mapping.values())


def _kernel_with(kernel: KernelDefinition, parts: Sequence[Any]) -> KernelDefinition:
    hooks = dict(zip(kernel.signature.hooks, parts[1:], strict=True))
    signature = kernel.signature._replace(hooks=hooks)
    return dataclasses.replace(kernel, function=parts[0], signature=signature)


def _cached_property_with(value: Any, parts: Sequence[Any]) -> Any:
    made = functools.cached_property(parts[0])
    made.attrname = value.attrname
    return made


def _partial_with(function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """A partial that shares `keywords` and does not copy it, since it may still be blank."""
    made: Any = functools.partial(function)
    made.__setstate__((function, arguments, keywords, None))
    return made


ARRAY, CELL, CLASS, DICT, FUNCTION = Array(), Cell(), Class(), Dict(), Function()
GLOBALS, INSTANCE, SIMPLE_NAMESPACE = Globals(), Instance(), SimpleNamespace()
MODULE = Immutable(lambda m: (vars(m),), lambda m, parts: ModuleCopy(m, parts[0]))
NAMED_TUPLE = Immutable(lambda t: (type(t), *t), lambda _, p: tuple.__new__(p[0], p[1:]))
BUILT_IN_METHOD = Immutable(lambda m: (m.__self__,), lambda m, p: getattr(p[0], m.__name__))
_COLLECTION = Immutable(tuple, lambda value, parts: type(value)(parts))
_WRAPPER = Immutable(lambda value: (value.__func__,), lambda value, parts: type(value)(*parts))

# The kinds that an object's exact type decides.
_BY_TYPE: dict[type, Kind] = {
    **dict.fromkeys(
        (dict, collections.OrderedDict, collections.defaultdict, collections.Counter), DICT
    ),
    **dict.fromkeys((list, collections.deque, bytearray), List()),
    set: Set(),
    tuple: _COLLECTION,
    frozenset: _COLLECTION,
    staticmethod: _WRAPPER,
    classmethod: _WRAPPER,
    property: Immutable(lambda p: (p.fget, p.fset, p.fdel), lambda _, parts: property(*parts)),
    functools.cached_property: Immutable(lambda p: (p.func,), _cached_property_with),
    functools.partial: Immutable(
        lambda p: (p.func, p.args, p.keywords), lambda _, parts: _partial_with(*parts)
    ),
    np.ndarray: ARRAY,
    types.BuiltinFunctionType: BUILT_IN_METHOD,
    types.CellType: CELL,
    types.FunctionType: FUNCTION,
    types.ModuleType: MODULE,
    types.MethodType: Immutable(
        lambda m: (m.__func__, m.__self__), lambda _, parts: types.MethodType(*parts)
    ),
    types.SimpleNamespace: SIMPLE_NAMESPACE,
    Kernel: Immutable(lambda k: (definition_of(k),), lambda k, parts: with_definition(k, *parts)),
    KernelDefinition: Immutable(lambda k: (k.function, *k.signature.hooks.values()), _kernel_with),
}


def kind_of(value: Any) -> Kind:
    """How to copy a value. Whether it is copied at all is decided in `captures`."""
    cls = type(value)
    if cls in _BY_TYPE:
        return _BY_TYPE[cls]
    if cls is getattr(sys.modules.get("argparse"), "Namespace", None):
        return SIMPLE_NAMESPACE
    return CLASS if issubclass(cls, type) else NAMED_TUPLE if issubclass(cls, tuple) else INSTANCE
