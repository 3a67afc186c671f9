"""How each kind of object that a kernel can capture is read, copied and written."""

import collections
import copy
import functools
import sys
import types
from collections.abc import Callable, Sequence
from operator import is_
from typing import Any, Protocol, TypeAlias, get_origin

import numpy as np

from tensact.backends.kernels.registry import Kernel
from tensact.backends.kernels.signature import TensorParameter
from tensact.backends.kernels.specs import StaticTensorSpec, StaticTensorSpecList

# The keys of an object's changeable parts, which compare by value, and those parts.
Contents: TypeAlias = tuple[Any, Sequence[Any]]
# Gives an object's counterpart, or the object itself if it has none.
Translate: TypeAlias = Callable[[Any], Any]

# Stands for a key that has no value.
ABSENT: Any = object()


class Kind:
    """An object that never changes, but whose parts may. Subclasses add changeable parts."""

    # Copies are filled in this order, so that whatever is hashed is complete by then.
    order = 0

    def fixed(self, value: Any) -> Sequence[Any]:
        """The parts that `blank` needs."""
        return ()

    def read(self, value: Any, keys: Any = None) -> Contents:
        """`keys` are those of an earlier read."""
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
    """An object whose parts change one by one."""

    def put(self, target: Any, key: Any, part: Any) -> None:
        if part is not ABSENT:
            setattr(target, key, part)
        elif hasattr(target, key):
            delattr(target, key)

    def fill(self, target: Any, contents: Contents, translate: Translate) -> None:
        for key, part in zip(*contents, strict=True):
            self.put(target, translate(key), translate(part))


class Whole(Kind):
    """An object whose parts have no lasting keys."""

    order = 4

    def merge(self, original: Any, before: Contents, changed: Any, translate: Translate) -> None:
        """Do to `original` what turned a copy that held `before` into `changed`."""
        raise NotImplementedError


class ClassCopy(type(Protocol)):  # type: ignore[misc]
    """A copied class counts the original's instances as its own, since a cache may hold some.

    This derives from Protocol's metaclass so that it suits plain, abstract and protocol bases.
    """

    def __instancecheck__(cls, value: Any) -> bool:
        names = [(base.__module__, base.__qualname__) for base in type(value).__mro__]
        return (cls.__module__, cls.__qualname__) in names or super().__instancecheck__(value)


class Class(Keyed):
    _DERIVED = frozenset(
        ["__dict__", "__weakref__", "__slotnames__", "_abc_impl", "__annotate_func__"]
    )
    _METHODS = (types.FunctionType, staticmethod, classmethod, property)

    def fixed(self, value: Any) -> Sequence[Any]:
        return tuple(value.__bases__)

    def _members(self, value: Any, *, changeable: bool) -> dict[str, Any]:
        """Special names that are not methods, such as `__slots__`, belong to making the class."""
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
        """Past `__setattr__` and properties, which would run the user's code again."""
        slot = getattr(type(target), key, None)
        if type(slot) is not types.MemberDescriptorType:
            DICT.put(vars(target), key, part)
        elif part is ABSENT:
            slot.__delete__(target)
        else:
            slot.__set__(target, part)


class SimpleNamespace(Instance):
    def read(self, value: Any, keys: Any = None) -> Contents:
        return _split(vars(value).copy())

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


class GlobalsCopy(dict[str, Any]):
    """The globals that some code names. Any other, as `eval` may ask for, is the module's own."""

    __slots__ = ("_named", "_original")

    def __init__(self, original: dict[str, Any], named: Sequence[str]) -> None:
        self._original = original
        self.reset()
        self._named = named

    def __missing__(self, name: str) -> Any:
        if name in self._named:
            raise KeyError(name)
        return self._original[name]

    def reset(self) -> None:
        """Drop all but what Python itself looks up here."""
        self._named = ()
        self.clear()
        for name in ("__name__", "__package__", "__spec__", "__file__", "__builtins__"):
            if name in self._original:
                self[name] = self._original[name]


class Globals(Dict):
    order = 3

    def read(self, value: Any, keys: Any = None) -> Contents:
        return keys, [value.get(key, ABSENT) for key in keys]

    def blank(self, value: Any, fixed: Sequence[Any], contents: Contents) -> Any:
        return GlobalsCopy(value, contents[0])


class ModuleCopy:
    """A module over a copy of its globals. Pickle would send a real module by its name alone."""

    __slots__ = ("__dict__", "__module")

    def __init__(self, module: types.ModuleType, namespace: dict[str, Any]) -> None:
        self.__module, self.__dict__ = module, namespace

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__module, name)

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: part for name, part in vars(self).items() if name[:2] != "__"}
        return ModuleCopy, (self.__module, {}), state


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


def _specs(parameter: TensorParameter) -> Sequence[StaticTensorSpec]:
    declared = parameter.declared
    return declared if isinstance(declared, StaticTensorSpecList) else (declared,)


def _kernel_parts(kernel: Kernel) -> Sequence[Any]:
    """Its function, and the hook in each of its annotations."""
    parameters = kernel._signature.outputs + kernel._signature.inputs
    return kernel._function, *(spec.fusion for each in parameters for spec in _specs(each))


def _kernel_with(kernel: Kernel, parts: Sequence[Any]) -> Kernel:
    hooks, signature, made = iter(parts[1:]), kernel._signature, copy.copy(kernel)

    def with_hooks(parameter: TensorParameter) -> TensorParameter:
        specs = [copy.copy(spec) for spec in _specs(parameter)]
        for spec in specs:
            vars(spec)["fusion"] = next(hooks)
        is_list = isinstance(parameter.declared, StaticTensorSpecList)
        return parameter._replace(declared=StaticTensorSpecList(specs) if is_list else specs[0])

    made._function = parts[0]
    if any(hook is not None for hook in parts[1:]):
        outputs = tuple(map(with_hooks, signature.outputs))
        inputs = tuple(map(with_hooks, signature.inputs))
        made._signature = signature._replace(outputs=outputs, inputs=inputs)
    return made


def _cached_property_with(value: Any, parts: Sequence[Any]) -> Any:
    made = functools.cached_property(parts[0])
    made.attrname = value.attrname
    return made


def _partial_with(function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Over `keywords` itself, which may be filled only later."""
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
    Kernel: Immutable(_kernel_parts, _kernel_with),
}


def kind_of(value: Any) -> Kind:
    """How it is copied, if it is. That depends on whose code it is."""
    cls = type(value)
    if cls in _BY_TYPE:
        return _BY_TYPE[cls]
    if cls is getattr(sys.modules.get("argparse"), "Namespace", None):
        return SIMPLE_NAMESPACE
    return CLASS if issubclass(cls, type) else NAMED_TUPLE if issubclass(cls, tuple) else INSTANCE
