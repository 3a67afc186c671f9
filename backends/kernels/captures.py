"""A record of all that a kernel's code can reach, as it stood at one moment."""

import enum
import functools
import types
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensact.backends.kernels import capture_kinds as kinds
from tensact.backends.kernels.capture_kinds import Contents, Keyed, Kind
from tensact.backends.kernels.registry import KernelDefinition
from tensact.backends.kernels.user_code import UserCode, names_in

_PLAIN = {type(None), bool, int, float, complex, str, bytes, range, types.CodeType}
# These have no state of their own to change, or are a library's code.
_CONSTANT = (
    *(type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType),
    *(enum.Enum, np.dtype, np.generic, np.ufunc),
)
_POINTER_BYTES = 8


class Written:
    """What kernels have changed in one object. From then on they use that part of it in place.

    A copy taken at the call would miss what the calls still queued before it are going to write.
    """

    __slots__ = ("__weakref__", "is_whole", "keys")

    def __init__(self) -> None:
        self.is_whole = False
        self.keys: set[Any] = set()


# By the object's id. A record that holds the `Written` holds the object too, so no id is reused.
_written: dict[int, weakref.ref[Written]] = {}


def _written_in(value: object) -> Written:
    known = _written.get(id(value))
    if known is not None and (written := known()) is not None:
        return written
    written = Written()
    # A built-in callback runs no Python code, so it swallows no Ctrl-C.
    _written[id(value)] = weakref.ref(written, functools.partial(_written.pop, id(value)))
    return written


class Record(NamedTuple):
    original: Any
    kind: Kind
    fixed: Sequence[Any]
    contents: Contents
    written: Written

    def is_current(self) -> bool:
        return self.written.is_whole or self.kind.holds(self.original, self.contents)


class Captures:
    """Follows the kernel's function through globals, closures, defaults, classes and containers.

    With `is_shared`, the kernel runs in this process, and may write to what it captures.
    An object that has not changed since `earlier` is not copied again.
    """

    def __init__(
        self, kernel: KernelDefinition, is_shared: bool, earlier: "Captures | None"
    ) -> None:
        self.kernel = kernel
        self.records: dict[int, Record] = {}
        # The objects that may have state, but that cannot be copied.
        self.opaque: dict[int, Any] = {}
        # The size of what was copied for this record alone.
        self.nbytes = 0
        _Walk(self, is_shared, {} if earlier is None else earlier.records).run()
        changeable = [x for x in self.records.values() if not isinstance(x.kind, kinds.Immutable)]
        self.changeable = sorted(changeable, key=lambda record: record.kind.order)

    def is_current(self) -> bool:
        return all(map(Record.is_current, self.changeable))


class _Walk:
    def __init__(self, captures: Captures, is_shared: bool, earlier: dict[int, Record]) -> None:
        self._captures = captures
        self._is_shared = is_shared
        self._earlier = earlier
        self._user_code = UserCode(captures.kernel.function.__module__)
        self._pending: list[Any] = [captures.kernel]
        # A module's globals are recorded only as far as some code names them.
        self._globals: dict[int, tuple[dict[str, Any], set[str]]] = {}
        self._modules: list[dict[str, Any]] = []
        self._attributes: set[str] = set()

    def run(self) -> None:
        records = self._captures.records
        while self._pending:
            while self._pending:
                value = self._pending.pop()
                if id(value) not in records and id(value) not in self._globals:
                    self._visit(value)
            for namespace in self._modules:
                named = [
                    name
                    for name, part in namespace.copy().items()
                    if name[:2] != "__" and (name in self._attributes or type(part) in _PLAIN)
                ]
                self._name(namespace, named)
        for key, (namespace, names) in self._globals.items():
            contents = kinds.GLOBALS.read(namespace, sorted(names))
            records[key] = Record(namespace, kinds.GLOBALS, (), contents, self._writes(namespace))

    def _visit(self, value: Any) -> None:
        kind = kinds.kind_of(value)
        if not self._is_copied(value, kind):
            if not issubclass(type(value), _CONSTANT) and not _is_sealed(value):
                self._captures.opaque[id(value)] = value
            return
        written, fixed = self._writes(value), kind.fixed(value)
        contents = ((), ()) if written.is_whole else self._read(kind, value)
        self._captures.records[id(value)] = Record(value, kind, fixed, contents, written)
        if kind is kinds.FUNCTION:
            self._follow_function(value)
        elif kind is kinds.MODULE:
            self._modules.append(vars(value))
            self._name(vars(value), ())
        else:
            self._follow(fixed)
        keys, parts = contents
        if isinstance(kind, Keyed):
            self._follow(keys)
            parts = [part for key, part in zip(keys, parts, strict=True) if key not in written.keys]
        self._follow(parts)

    def _read(self, kind: Kind, value: Any) -> Contents:
        earlier = self._earlier.get(id(value))
        if earlier and not earlier.written.is_whole and kind.holds(value, earlier.contents):
            return earlier.contents
        contents = kind.read(value)
        is_array = kind is kinds.ARRAY
        self._captures.nbytes += value.nbytes if is_array else _POINTER_BYTES * len(contents[1])
        return contents

    def _writes(self, value: Any) -> Written:
        return _written_in(value) if self._is_shared else Written()

    def _follow(self, parts: Iterable[Any]) -> None:
        self._pending += [x for x in parts if type(x) not in _PLAIN and x is not kinds.ABSENT]

    def _follow_function(self, function: types.FunctionType) -> None:
        if self._user_code.has_globals(function.__globals__):
            names = names_in(function.__code__)
            self._attributes |= names.attributes
            self._name(function.__globals__, names.globals)
            self._follow(function.__closure__ or ())
        else:
            self._follow(self._wrapped_by(function))

    def _wrapped_by(self, function: types.FunctionType) -> list[types.CellType]:
        """The cells in which a library's function, such as a decorator's, holds the user's."""
        return [
            cell
            for cell in function.__closure__ or ()
            for part in kinds.CELL.read(cell)[1]
            if type(part) is types.FunctionType and self._user_code.has_module(part.__module__)
        ]

    def _name(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        _, known = self._globals.setdefault(id(namespace), (namespace, set()))
        fresh = set(names) - known
        known |= fresh
        self._follow(namespace.get(name) for name in fresh - self._writes(namespace).keys)

    def _is_copied(self, value: Any, kind: Kind) -> bool:
        user_code = self._user_code
        match kind:
            case kinds.FUNCTION:
                return user_code.has_globals(value.__globals__) or bool(self._wrapped_by(value))
            case kinds.MODULE:
                return user_code.has_globals(vars(value))
            case kinds.CLASS:
                return user_code.has_class(value)
            case kinds.INSTANCE | kinds.NAMED_TUPLE:
                return user_code.has_class(type(value))
            case kinds.ARRAY:
                return not value.dtype.hasobject and not _is_sealed(value)
            case kinds.BUILT_IN_METHOD:
                return type(value.__self__) in (dict, list, set, np.ndarray)
        return True


def _is_sealed(value: Any) -> bool:
    """Whether it is a read-only array, and no view of a writable one."""
    if not issubclass(type(value), np.ndarray):
        return False
    while isinstance(value, np.ndarray) and not value.flags.writeable:
        value = value.base
    return not isinstance(value, np.ndarray | bytearray | memoryview)
