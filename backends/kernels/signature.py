"""What a kernel's annotations say of its parameters."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple, get_args, get_origin

from tensact.backends.kernels.hooks import Fusion
from tensact.backends.kernels.slices import ManagedTensorSlice
from tensact.backends.kernels.specs import (
    IOSpec,
    StaticTensorSpec,
    StaticTensorSpecList,
    require_fusible,
)
from tensact.backends.kernels.variadics import VariadicTensors
from tensact.tensors.errors import InvalidArgument

_NUMBER_TYPES = {kind.__name__: kind for kind in (bool, int, float, complex)}


class TensorParameter(NamedTuple):
    name: str
    # The class of what the kernel gets: a kind of slice, or of `VariadicTensors`.
    kind: Any
    declared: StaticTensorSpec | StaticTensorSpecList
    io_spec: IOSpec
    is_variadic: bool

    def member(self, at: int) -> tuple[str, StaticTensorSpec]:
        """The name and the spec of one of its tensors."""
        name = f"{self.name}[{at}]" if self.is_variadic else self.name
        is_list = isinstance(self.declared, StaticTensorSpecList)
        return name, self.declared[at] if is_list else self.declared  # type: ignore[index,return-value]


class ScalarParameter(NamedTuple):
    # bool, int, float or complex, if it is annotated as one.
    kind: type | None
    # `inspect.Parameter.empty` if it is required.
    default: Any


class Signature(NamedTuple):
    outputs: tuple[TensorParameter, ...]
    inputs: tuple[TensorParameter, ...]
    scalars: dict[str, ScalarParameter]
    takes_any_scalar: bool
    # By parameter. They are kept out of the specs, so that a call can capture them as user code.
    hooks: dict[str, Fusion]


def signature_of(what: str, function: Callable[..., Any], scope: Mapping[str, Any]) -> Signature:
    """`scope` holds the local names that postponed annotations may use."""
    outputs: list[TensorParameter] = []
    inputs: list[TensorParameter] = []
    hooks: dict[str, Fusion] = {}
    scalars, takes_any_scalar = {}, False
    for name, parameter in inspect.signature(function).parameters.items():
        annotation, about = parameter.annotation, f"{what}: parameter {name!r}"
        if parameter.kind is parameter.VAR_KEYWORD:
            takes_any_scalar = True
        elif parameter.kind is parameter.KEYWORD_ONLY:
            if name == "out":
                raise InvalidArgument(f"{about} cannot be a scalar, since `call` takes out=")
            spelled = annotation.__name__ if annotation in _NUMBER_TYPES.values() else annotation
            kind = _NUMBER_TYPES.get(spelled) if isinstance(spelled, str) else None
            scalars[name] = ScalarParameter(kind, parameter.default)
        elif parameter.kind is parameter.VAR_POSITIONAL:
            raise InvalidArgument(f"{about} has a *; annotate it as InputVariadicTensors instead")
        else:
            tensor, hook = _tensor(about, name, _evaluated(about, annotation, function, scope))
            if hook is not None:
                hooks[name] = hook
            if inputs and not tensor.io_spec.readable:
                raise InvalidArgument(f"{about} is an output, and outputs come first")
            (inputs if tensor.io_spec.readable else outputs).append(tensor)
    return Signature(tuple(outputs), tuple(inputs), scalars, takes_any_scalar, hooks)


def _evaluated(about: str, annotation: Any, function: Any, scope: Mapping[str, Any]) -> Any:
    if not isinstance(annotation, str):
        return annotation
    try:
        return eval(annotation, getattr(inspect.unwrap(function), "__globals__", {}), scope)
    except Exception as error:
        raise InvalidArgument(f"{about} has the annotation {annotation!r}: {error}") from error


def _tensor(about: str, name: str, annotation: Any) -> tuple[TensorParameter, Fusion | None]:
    kind, *extras = get_args(annotation) if get_origin(annotation) is Annotated else (annotation,)
    if not (isinstance(kind, type) and issubclass(kind, ManagedTensorSlice | VariadicTensors)):
        raise InvalidArgument(
            f"{about} needs an annotation such as InputTensor; scalars come after a bare *"
        )
    given = [each for each in extras if isinstance(each, StaticTensorSpec | StaticTensorSpecList)]
    declared, hook = given[-1] if given else StaticTensorSpec(), None
    for spec in declared if isinstance(declared, StaticTensorSpecList) else [declared]:
        if spec.fusion is not None:
            require_fusible(about, kind.io_spec, spec.fusion)
            declared, hook = dataclasses.replace(spec, fusion=None), spec.fusion
    is_variadic = issubclass(kind, VariadicTensors)
    return TensorParameter(name, kind, declared, kind.io_spec, is_variadic), hook
