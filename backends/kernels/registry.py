"""Kernels, and the names that they are registered under."""

import inspect
import sys
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from typing import Any, TypeVar

from tensact.backends.kernels.signature import signature_of
from tensact.backends.kernels.slices import ManagedTensorSlice
from tensact.backends.kernels.variadics import VariadicTensors
from tensact.tensors.errors import InvalidArgument, Unsupported

F = TypeVar("F", bound=Callable[..., Any])

TARGETS = ("cpu", "cuda")


class Kernel:
    """What `register` makes of a function. Another kernel may call it on its own slices."""

    def __init__(
        self, name: str, function: Callable[..., Any], target: str | None, scope: Mapping[str, Any]
    ) -> None:
        self.name = self.__name__ = name
        self.__doc__ = function.__doc__
        self.target = target
        self._function = function
        self._signature = signature_of(f"kernel {name!r}", function, scope)
        self._shape_function: Callable[..., Any] | None = None
        self._is_view = False
        # What it captured at its last call, for this process and for workers.
        self._latest: dict[type, Any] = {}

    def __repr__(self) -> str:
        return f"Kernel({self.name!r}, target={self.target!r})"

    def __call__(self, *slices: Any, **scalars: Any) -> Any:
        if not all(isinstance(x, ManagedTensorSlice | VariadicTensors) for x in slices):
            raise InvalidArgument(f"kernel {self.name!r}: run it with session.call(kernel, ...)")
        return self._function(*slices, **scalars)

    def shape_function(self, function: F) -> F:
        """Decorates the function that gives the outputs' shapes, or their `RuntimeTensorSpec`s.

        It gets a `RuntimeTensorSpec` for each input, and those of the scalars that it names.
        """
        if not callable(function):
            raise InvalidArgument(f"kernel {self.name!r}: {function!r} is no shape function")
        self._shape_function = function
        return function

    def __getstate__(self) -> dict[str, Any]:
        # These are used only where the call is made.
        return {**vars(self), "_shape_function": None, "_latest": {}}

    def _loaded(self) -> "Kernel":
        return self


_registered: dict[tuple[str, str | None], Kernel] = {}


def register(
    name: str, target: str | None = None, *, shape: Callable[..., Any] | None = None
) -> Callable[[Callable[..., Any]], Kernel]:
    """Decorates a kernel, for one device type ("cpu" or "cuda") or for all.

    It replaces any with that name and target. `shape` is its shape function.
    """
    if not isinstance(name, str) or not name:
        raise InvalidArgument(f'register: takes a name, as in @register("scale"), not {name!r}')
    if target is not None and target not in TARGETS:
        raise InvalidArgument(f"register: target is 'cpu', 'cuda' or None, not {target!r}")

    def decorate(function: Callable[..., Any]) -> Kernel:
        if isinstance(function, Kernel):
            kernel = Kernel(name, function._function, target, sys._getframe(1).f_locals)
            kernel._is_view, kernel._shape_function = function._is_view, function._shape_function
        else:
            kernel = Kernel(
                name, _callable("register", function), target, sys._getframe(1).f_locals
            )
        if shape is not None:
            kernel.shape_function(shape)
        _registered[name, target] = kernel
        return kernel

    return decorate


def view_kernel(function: Callable[..., Any]) -> Kernel:
    """Decorates a kernel that returns a slice of an input. Its result is a view, and no data moves.

    It has no output parameter, and runs at the call. It may stand above or below `register`.
    """
    if isinstance(function, Kernel):
        kernel = function
    else:
        name = _name_of(_callable("view_kernel", function))
        kernel = Kernel(name, function, None, sys._getframe(1).f_locals)
    if kernel._signature.outputs:
        raise InvalidArgument(
            f"kernel {kernel.name!r}: a view kernel returns its view, so it cannot have the "
            f"output {kernel._signature.outputs[0].name!r}"
        )
    kernel._is_view = True
    return kernel


def resolve(given: Any, device_type: str) -> Kernel:
    """A user's kernel before a built-in one, and then the one for this device type."""
    if isinstance(given, Kernel):
        if given.target == device_type:
            return given
        name = given.name
        is_registered = (name, given.target) in _registered
        found = [_registered.get((name, device_type)) if is_registered else None]
        found.append(given if given.target is None else _registered.get((name, None)))
    elif isinstance(given, str):
        name = given
        found = [_registered.get((name, target)) for target in (device_type, None)]
        found.append(_built_in().get(name))
    else:
        return _unregistered(_callable("call", given))
    for kernel in found:
        if kernel is not None:
            return kernel
    if targets := [target for target in TARGETS if (name, target) in _registered]:
        raise Unsupported(f"kernel {name!r} is for {targets[0]}, and has no form for {device_type}")
    raise InvalidArgument(f"call: no kernel is registered as {name!r}")


def shape_function_of(kernel: Kernel) -> Callable[..., Any] | None:
    """A kernel for one device type shares that of the kernel for all, unless it has its own."""
    general = _registered.get((kernel.name, None)) if kernel.target else None
    return kernel._shape_function or (general and general._shape_function)


@lru_cache(maxsize=256)
def _unregistered(function: Callable[..., Any]) -> Kernel:
    return Kernel(_name_of(function), function, None, {})


@cache
def _built_in() -> dict[str, Kernel]:
    from tensact.backends.kernels.built_in import FUNCTIONS

    return {each.__name__: _unregistered(each) for each in FUNCTIONS}


def _callable(what: str, function: Any) -> Callable[..., Any]:
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        raise InvalidArgument(f"{what}: a kernel is a function, not a {type(function).__name__}")
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise InvalidArgument(f"{what}: kernel {_name_of(function)!r} must be a plain function")
    checked: Callable[..., Any] = function
    return checked


def _name_of(function: Callable[..., Any]) -> str:
    return function.__name__
