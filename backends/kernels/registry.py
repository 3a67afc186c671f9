"""Kernels, and the names that they are registered under."""

import copy
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, TypeVar

from tensact.backends.kernels import built_in
from tensact.backends.kernels.signature import Signature, signature_of
from tensact.backends.kernels.slices import ManagedTensorSlice
from tensact.backends.kernels.variadics import VariadicTensors
from tensact.tensors.errors import InvalidArgument, Unsupported

F = TypeVar("F", bound=Callable[..., Any])

TARGETS = ("cpu", "cuda")


@dataclass(eq=False)
class KernelDefinition:
    """All that is known of a kernel. Users see only the `Kernel` that wraps it."""

    name: str
    target: str | None
    function: Callable[..., Any]
    signature: Signature
    is_view: bool = False
    shape_function: Callable[..., Any] | None = None
    # What its last call captured, by the class of the version: for this process or for workers.
    latest: dict[type, Any] = field(default_factory=dict, init=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        # These are used only where the call is made.
        return {**vars(self), "shape_function": None, "latest": {}}

    def loaded(self) -> "KernelDefinition":
        return self


class Kernel:
    """What `register` makes of a function. Another kernel may call it on its own slices."""

    def __init__(self, definition: KernelDefinition) -> None:
        self.name = self.__name__ = definition.name
        self.__doc__ = definition.function.__doc__
        self.target = definition.target
        self._definition = definition

    def __repr__(self) -> str:
        return f"Kernel({self.name!r}, target={self.target!r})"

    def __call__(self, *slices: Any, **scalars: Any) -> Any:
        if not all(isinstance(x, ManagedTensorSlice | VariadicTensors) for x in slices):
            raise InvalidArgument(f"kernel {self.name!r}: run it with session.call(kernel, ...)")
        return self._definition.function(*slices, **scalars)

    def shape_function(self, function: F) -> F:
        """Decorates the function that gives the outputs' shapes, or their `RuntimeTensorSpec`s.

        It gets a `RuntimeTensorSpec` for each input, and those of the scalars that it names.
        """
        if not callable(function):
            raise InvalidArgument(f"kernel {self.name!r}: {function!r} is no shape function")
        self._definition.shape_function = function
        return function


def definition_of(kernel: Kernel) -> KernelDefinition:
    return kernel._definition


def with_definition(kernel: Kernel, definition: KernelDefinition) -> Kernel:
    """A copy that runs `definition`. It keeps any attribute that the user has set on `kernel`."""
    made = copy.copy(kernel)
    made._definition = definition
    return made


_registered: dict[tuple[str, str | None], KernelDefinition] = {}
_BUILT_IN = {function.__name__: function for function in built_in.FUNCTIONS}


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
            kernel = Kernel(replace(function._definition, name=name, target=target))
        else:
            _require_plain_function("register", function)
            kernel = Kernel(_define(name, target, function, sys._getframe(1).f_locals))
        if shape is not None:
            kernel.shape_function(shape)
        _registered[name, target] = kernel._definition
        return kernel

    return decorate


def view_kernel(function: Callable[..., Any]) -> Kernel:
    """Decorates a kernel that returns a slice of an input. Its result is a view, and no data moves.

    It has no output parameter, and runs at the call. It may stand above or below `register`.
    """
    if isinstance(function, Kernel):
        kernel = function
    else:
        _require_plain_function("view_kernel", function)
        kernel = Kernel(_define(function.__name__, None, function, sys._getframe(1).f_locals))
    if outputs := kernel._definition.signature.outputs:
        raise InvalidArgument(
            f"kernel {kernel.name!r}: a view kernel returns its view, so it cannot have the "
            f"output {outputs[0].name!r}"
        )
    kernel._definition.is_view = True
    return kernel


def resolve(given: Any, device_type: str) -> KernelDefinition:
    """The kernel to run. One for this device type beats one for all, and a user's a built-in."""
    if isinstance(given, Kernel):
        if given.target == device_type:
            return given._definition
        name = given.name
        is_registered = (name, given.target) in _registered
        found = [_registered.get((name, device_type)) if is_registered else None]
        found.append(given._definition if given.target is None else _registered.get((name, None)))
    elif isinstance(given, str):
        name = given
        found = [_registered.get((name, target)) for target in (device_type, None)]
        found.append(_unregistered(_BUILT_IN[name]) if name in _BUILT_IN else None)
    else:
        _require_plain_function("call", given)
        return _unregistered(given)
    for kernel in found:
        if kernel is not None:
            return kernel
    if targets := [target for target in TARGETS if (name, target) in _registered]:
        raise Unsupported(f"kernel {name!r} is for {targets[0]}, and has no form for {device_type}")
    raise InvalidArgument(f"call: no kernel is registered as {name!r}")


def shape_function_of(kernel: KernelDefinition) -> Callable[..., Any] | None:
    """A kernel for one device type shares that of the kernel for all, unless it has its own."""
    general = _registered.get((kernel.name, None)) if kernel.target else None
    return kernel.shape_function or (general.shape_function if general else None)


@lru_cache(maxsize=256)
def _unregistered(function: Callable[..., Any]) -> KernelDefinition:
    return _define(function.__name__, None, function, {})


def _define(
    name: str, target: str | None, function: Callable[..., Any], scope: Mapping[str, Any]
) -> KernelDefinition:
    signature = signature_of(f"kernel {name!r}", function, scope)
    return KernelDefinition(name, target, function, signature)


def _require_plain_function(what: str, function: Any) -> None:
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        raise InvalidArgument(f"{what}: a kernel is a function, not a {type(function).__name__}")
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise InvalidArgument(f"{what}: kernel {function.__name__!r} must be a plain function")
