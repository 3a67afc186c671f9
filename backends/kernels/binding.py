"""Checks a call against its kernel, before anything is queued."""

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tensact.backends.kernels.invocation import KernelCall, members
from tensact.backends.kernels.registry import KernelDefinition, shape_function_of
from tensact.backends.kernels.signature import TensorParameter
from tensact.backends.kernels.specs import RuntimeTensorSpec, StaticTensorSpecList, require_fit
from tensact.tensors import arguments, dtypes
from tensact.tensors.aliasing import is_same_view, overlap
from tensact.tensors.errors import DTypeMismatch, InvalidArgument, ShapeMismatch, as_tensact_error
from tensact.tensors.rank_zero import RankZero
from tensact.tensors.storage import Ref, layout_of, new_storage, storage_of

MAX_TENSORS = 256
_MAX_NESTING = 4
_PYTHON_KINDS = {bool: "b", int: "biu", float: "biuf", complex: "biufc"}

# Takes the start of an error message and a caller's tensor, and gives its storage or view.
Own: TypeAlias = Callable[[str, Any], Ref]


def bind(
    kernel: KernelDefinition, tensors: Sequence[Any], out: Any, scalars: Mapping[str, Any], own: Own
) -> tuple[KernelCall, list[Any]]:
    """The checked call, and the caller's handle for each of its tensors (None for a new output)."""
    what, signature = f"kernel {kernel.name!r}", kernel.signature
    checked = _scalars(what, kernel, scalars)
    given_inputs = _grouped(what, "input", signature.inputs, tensors)
    inputs = _owned(what, signature.inputs, given_inputs, own)
    _require_declared(what, signature.inputs, inputs)
    wanted = _from_shape_function(what, kernel, inputs, checked)
    outputs: list[list[Ref]]
    if out is None:
        wanted = wanted or _like_first_input(what, signature.outputs, inputs)
        outputs = [
            [new_storage(RankZero.SCALAR.result(x.shape, x.dtype)) for x in group]
            for group in wanted
        ]
        given_outputs: list[list[Any]] = [[None] * len(group) for group in outputs]
    else:
        listed = out if isinstance(out, list | tuple) else [out]
        given_outputs = _grouped(what, "output", signature.outputs, listed)
        outputs = _owned(what, signature.outputs, given_outputs, own)
        for parameter, group, specs in zip(signature.outputs, outputs, wanted, strict=False):
            _require_shapes(what, parameter, group, specs)
    _require_declared(what, signature.outputs, outputs)
    counts = tuple(map(len, outputs + inputs))
    if sum(counts) > MAX_TENSORS:
        raise InvalidArgument(f"{what}: {sum(counts)} tensors are over the limit of {MAX_TENSORS}")
    named = members(signature, counts)
    call = KernelCall(
        kernel,
        list(itertools.chain(*outputs, *inputs)),
        counts,
        [parameter.io_spec for parameter, _, _ in named],
        sum(map(len, outputs)) if out is None else 0,
        checked,
    )
    if not kernel.is_view:
        _refuse_overlap(what, call, [name for _, name, _ in named])
    return call, list(itertools.chain(*given_outputs, *given_inputs))


def _scalars(what: str, kernel: KernelDefinition, given: Mapping[str, Any]) -> dict[str, Any]:
    declared, checked = kernel.signature.scalars, {}
    for name, value in given.items():
        if name not in declared and not kernel.signature.takes_any_scalar:
            raise InvalidArgument(f"{what} has no scalar {name!r}; it takes {list(declared)}")
        about = f"{what}: argument {name!r}"
        checked[name] = value = _immutable(about, value, _MAX_NESTING)
        kind = declared[name].kind if name in declared else None
        if kind is not None:
            scalar = arguments.as_scalar(about, value)
            if scalar is None or dtypes.KINDS[scalar[0].dtype] not in _PYTHON_KINDS[kind]:
                raise DTypeMismatch(f"{about} must be {kind.__name__}, not {value!r}")
            try:
                checked[name] = value if isinstance(value, np.generic) else kind(value)
            except OverflowError:
                raise InvalidArgument(f"{about} is out of range for {kind.__name__}") from None
    for name, parameter in declared.items():
        if parameter.default is inspect.Parameter.empty and name not in given:
            raise InvalidArgument(f"{what}: argument {name!r} is missing")
    return checked


def _immutable(about: str, value: Any, depth: int) -> Any:
    """A value that cannot change after the call, and that every placement can carry."""
    if value is None or type(value) is str:
        return value
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return dtypes.resolve_dtype(about, value)
    if isinstance(value, tuple | list) and depth:
        return tuple([_immutable(about, item, depth - 1) for item in value])
    scalar = arguments.as_scalar(about, value)
    if scalar is None:
        raise InvalidArgument(
            f"{about} must be a number, a string, a dtype, None, or tuples of those up to "
            f"{_MAX_NESTING} deep, not {type(value).__name__}; tensors are passed by position"
        )
    return value if isinstance(value, np.generic) else scalar[1]


def _grouped(
    what: str, role: str, parameters: Sequence[TensorParameter], given: Sequence[Any]
) -> list[list[Any]]:
    """A list of tensors for each parameter. A sole variadic one may take them without a list."""
    variadic = [at for at, parameter in enumerate(parameters) if parameter.is_variadic]
    if len(variadic) == 1 and not any(isinstance(x, list | tuple) for x in given):
        start = variadic[0]
        stop = max(start, len(given) - (len(parameters) - start - 1))
        given = [*given[:start], given[start:stop], *given[stop:]]
    if len(given) != len(parameters):
        names = [parameter.name for parameter in parameters]
        raise InvalidArgument(f"{what} has the {role}s {names}, but got {len(given)}")
    groups = []
    for parameter, value in zip(parameters, given, strict=True):
        about = f"argument {parameter.name!r}"
        group = list(arguments.sequence(what, about, value)) if parameter.is_variadic else [value]
        if not group:
            raise InvalidArgument(f"{what}: {about} needs at least one tensor")
        groups.append(group)
    return groups


def _owned(
    what: str, parameters: Sequence[TensorParameter], groups: list[list[Any]], own: Own
) -> list[list[Ref]]:
    return [
        [own(f"{what}: argument {parameter.name!r}", x) for x in group]
        for parameter, group in zip(parameters, groups, strict=True)
    ]


def _require_declared(
    what: str, parameters: Sequence[TensorParameter], groups: list[list[Ref]]
) -> None:
    for parameter, group in zip(parameters, groups, strict=True):
        declared, first = parameter.declared, group[0].spec
        if isinstance(declared, StaticTensorSpecList) and len(declared) != len(group):
            raise InvalidArgument(
                f"{what}: argument {parameter.name!r} must have length {len(declared)}, but has "
                f"{len(group)}"
            )
        for at, ref in enumerate(group):
            name, spec = parameter.member(at)
            about = f"{what}: argument {name!r}"
            require_fit(about, spec, ref.spec.dtype, layout_of(ref))
            if ref.spec.dtype != first.dtype:
                raise DTypeMismatch(f"{about} is {ref.spec}, but the first is {first}")
            if len(ref.spec.shape) != len(first.shape):
                raise ShapeMismatch(f"{about} is {ref.spec}, not of the rank of the first, {first}")


def _like_first_input(
    what: str, outputs: Sequence[TensorParameter], inputs: list[list[Ref]]
) -> list[list[RuntimeTensorSpec]]:
    """Specs for new outputs: the first input's, except for what their annotations fix."""
    groups = []
    for parameter in outputs:
        declared, first = parameter.declared, inputs[0] if inputs else []
        count = len(declared) if isinstance(declared, StaticTensorSpecList) else len(first) or 1
        group = []
        for at in range(count if parameter.is_variadic else 1):
            name, spec = parameter.member(at)
            like = first[min(at, len(first) - 1)].spec if first else None
            is_fixed = spec.shape is not None and None not in spec.shape
            shape: Any = spec.shape if is_fixed else like and like.shape
            dtype = (like and like.dtype) if spec.dtype is None else spec.dtype
            if shape is None or dtype is None:
                raise InvalidArgument(
                    f"{what} has no input for argument {name!r} to be like; pass out=, or give "
                    "the kernel a shape function"
                )
            group.append(RuntimeTensorSpec(dtype, shape))
        groups.append(group)
    return groups


def _from_shape_function(
    what: str, kernel: KernelDefinition, inputs: list[list[Ref]], scalars: Mapping[str, Any]
) -> list[list[RuntimeTensorSpec]]:
    """The specs that the shape function gives for each output, or [] if there is none."""
    function, (outputs, parameters, *_) = shape_function_of(kernel), kernel.signature
    if function is None or not outputs:
        return []
    specs = [[RuntimeTensorSpec(x.spec.dtype, x.spec.shape) for x in group] for group in inputs]
    given = [x if each.is_variadic else x[0] for each, x in zip(parameters, specs, strict=True)]
    defaults = {name: each.default for name, each in kernel.signature.scalars.items()}
    scalars = _scalars_taken_by(function, len(given), {**defaults, **scalars})
    about = f"{what}: the shape function"
    try:
        result = function(*given, **scalars)
    except ValueError as error:  # This is how a shape function refuses a call.
        kind = type(error) if isinstance(error, ShapeMismatch | DTypeMismatch) else InvalidArgument
        raise kind(f"{about}: {error}") from error
    except Exception as error:
        raise as_tensact_error(about, error) from error
    results = [result] if len(outputs) == 1 else arguments.sequence(about, "its result", result)
    if len(results) != len(outputs):
        raise InvalidArgument(f"{about} gave {len(results)} shapes for {len(outputs)} outputs")
    groups = []
    for parameter, entry in zip(outputs, results, strict=True):
        entries = (
            arguments.sequence(about, parameter.name, entry) if parameter.is_variadic else [entry]
        )
        declared = parameter.member(0)[1].dtype
        dtype = declared if declared is not None else specs[0][0].dtype if specs else dtypes.FLOAT64
        groups.append(
            [
                x
                if isinstance(x, RuntimeTensorSpec)
                else RuntimeTensorSpec(dtype, arguments.shape_argument(about, x))
                for x in entries
            ]
        )
        if not entries:
            raise InvalidArgument(f"{about} gave no shape for {parameter.name!r}")
    return groups


def _scalars_taken_by(
    function: Callable[..., Any], inputs: int, scalars: dict[str, Any]
) -> dict[str, Any]:
    """The scalars that `function` takes, after its `inputs` positional arguments."""
    try:
        listed = list(inspect.signature(function).parameters.values())
    except ValueError:  # A built-in callable.
        return {}
    taken = {each.name for each in listed[:inputs] if each.kind is each.POSITIONAL_OR_KEYWORD}
    takes_any = any(each.kind is each.VAR_KEYWORD for each in listed)
    names = {*(scalars if takes_any else [each.name for each in listed])} - taken
    return {name: value for name, value in scalars.items() if name in names}


def _require_shapes(
    what: str, parameter: TensorParameter, group: list[Ref], wanted: list[RuntimeTensorSpec]
) -> None:
    """Only shapes count: a value is converted as it is stored."""
    have, want = [ref.spec.shape for ref in group], [spec.shape for spec in wanted]
    if have != want:
        shown = [", ".join(map(str, shapes)) for shapes in (have, want)]
        raise ShapeMismatch(
            f"{what}: argument {parameter.name!r} has shape {shown[0]}, but the shape function "
            f"gives {shown[1]}"
        )


def _refuse_overlap(what: str, call: KernelCall, names: Sequence[str]) -> None:
    """The very same view may be both read and written: lowering checks that for races."""
    for at in range(call.made, len(names)):
        if not call.io_specs[at].mut:
            continue
        for other, ref in enumerate(call.refs):
            if other == at or storage_of(ref) is not storage_of(call.refs[at]):
                continue
            a, b = layout_of(call.refs[at]), layout_of(ref)
            if (call.io_specs[other].mut or not is_same_view(a, b)) and overlap(a, b):
                raise InvalidArgument(
                    f"{what}: argument {names[at]!r} is written and overlaps argument "
                    f"{names[other]!r}, which would race"
                )
