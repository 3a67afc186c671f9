"""NumPy's functions, as work on the session of their Tensor arguments.

A call takes the first of these that accepts it:

1. Its form: a function of the session and of NumPy's arguments, which sends our own ops. A form
   declines by lacking a parameter, or by raising `Unsupported` or `DTypeMismatch`.
2. The function itself as a routine, which the session's library runs.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache, reduce
from typing import Any

from tensact.numpy_api import callbacks, composed, creation, on_the_caller, routines, views, writes
from tensact.numpy_api.creation import as_tensor, holds_tensors
from tensact.sender import BaseSession, BaseTensor, T
from tensact.tensors import dtypes
from tensact.tensors.dtypes import KINDS, DType
from tensact.tensors.errors import (
    AxisOutOfRange,
    DTypeMismatch,
    InvalidArgument,
    ShapeMismatch,
    Unsupported,
)
from tensact.tensors.ops.definition import NUMPY_FUNCTIONS
from tensact.tensors.routines.definition import parameters_of

_DECLINING = {**NUMPY_FUNCTIONS, **composed.FORMS, "einsum": views.FORMS["einsum"]}
# Whatever these raise stands, since a routine would copy or could not write.
_FINAL = {**views.FORMS, **creation.FORMS, **writes.FORMS, **on_the_caller.FORMS, **callbacks.FORMS}
FORMS: dict[str, Callable[..., Any]] = {
    f"numpy.{name}": form for name, form in (_DECLINING | _FINAL).items()
}
_MAY_DECLINE = {f"numpy.{name}" for name in _DECLINING if name == "einsum" or name not in _FINAL}
# These hand their arguments to ops, which refuse a list that holds Tensors.
_TAKE_NO_LISTS = {f"numpy.{name}" for name in (*NUMPY_FUNCTIONS, "linalg.matmul", "vdot")}
# These are dealt with here, and reach no form.
_HANDLED = {"device", "like", "out", "overwrite_input"}
_ACCUMULATE = ("accumulate", "mean", "prod", "reduce", "reduceat", "sum")
_BROADCAST_TO_OUT = ("numpy.clip", "numpy.fix", "numpy.isneginf", "numpy.isposinf")
_DECLINED = object()
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


@lru_cache(maxsize=4096)
def name_of(function: Any) -> str:
    return f"{function.__module__}.{function.__name__}"


@cache
def _takes(name: str, count: int, keywords: tuple[str, ...]) -> bool:
    """Whether the function has a form for so many positional arguments and these keywords."""
    if name not in FORMS or _HANDLED.intersection(keywords):
        return False
    try:
        inspect.signature(FORMS[name]).bind(None, *range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


@lru_cache(maxsize=4096)
def _route(function: Any, count: int, *keywords: str) -> tuple[str, bool, bool]:
    """Its name, whether a form takes the call, and whether the call is a routine's as it stands."""
    name = name_of(function)
    is_routine = name not in FORMS and routines.is_found_by(name, function)
    is_as_sent = is_routine and not keywords and count == _required_count(function)
    return name, _takes(name, count, keywords), is_as_sent


def plain_forms(name: str) -> dict[int, Callable[..., Any]]:
    """The function's form, by each number of positional arguments that it takes with no keyword.

    Whatever it refuses, `call_function` may still take.
    """
    counts = range(1, 4) if name in _MAY_DECLINE else ()
    return {count: FORMS[name] for count in counts if _takes(name, count, ())}


def call_function(
    s: BaseSession[T], function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    name, has_form, is_plain_routine = _route(function, len(args), *kwargs)
    if is_plain_routine:
        return routines.call(s, name, list(args), {})
    if has_form:
        if (outcome := _by_form(s, name, args, kwargs)) is not _DECLINED:
            return outcome
        return _as_routine(s, name, function, *_by_name(function, args, kwargs))
    args, options = _by_name(function, args, kwargs)
    if name.startswith("numpy."):
        s = session_named(s, options.pop("device", None))
        options.pop("like", None)
        options.pop("overwrite_input", None)  # An argument is never scratch space.
    return call_named(s, name, function, args, options)


def call_named(
    s: BaseSession[T], name: str, function: Any, args: Sequence[Any], options: dict[str, Any]
) -> Any:
    """For a call whose optional arguments are all keywords."""
    if (out := options.pop("out", None)) is not None:
        return _call_into(s, name, function, args, options, out)
    if _takes(name, len(args), tuple(options)):
        if (outcome := _by_form(s, name, args, options)) is not _DECLINED:
            return outcome
    elif name in FORMS and name not in _MAY_DECLINE:
        return FORMS[name](s, *args, **options)  # Python names the argument that is wrong.
    return _as_routine(s, name, function, args, options)


def _by_form(s: BaseSession[T], name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    try:
        return FORMS[name](s, *args, **kwargs)
    except (Unsupported, DTypeMismatch):
        if not _may_decline(name, args):
            raise
    except AxisOutOfRange:  # NumPy lets a reduction of rank 0 name an axis.
        if not _may_decline(name, args) or not args or getattr(args[0], "shape", None) != ():
            raise
    except InvalidArgument:
        if name not in _TAKE_NO_LISTS or not any(map(holds_tensors, (*args, *kwargs.values()))):
            raise
        args = [as_tensor(s, x) if holds_tensors(x) else x for x in args]
        kwargs = {key: as_tensor(s, x) if holds_tensors(x) else x for key, x in kwargs.items()}
        return _by_form(s, name, args, kwargs)
    return _DECLINED


def _call_into(
    s: BaseSession[T],
    name: str,
    function: Any,
    args: Sequence[Any],
    options: dict[str, Any],
    out: Any,
) -> Any:
    writes.require_tensor_out(name, out)
    if name.endswith(_ACCUMULATE) and (dtype := _wider_dtype(name, args, out)) is not None:
        options.setdefault("dtype", dtype)
    # `clip` is a ufunc within, so its `where` picks what is written.
    is_clip = name == "numpy.clip"
    casting = "unsafe" if options.get("casting") == "unsafe" else "same_kind"
    where = options.pop("where", True) if is_clip else True
    result = call_named(s, name, function, args, options)
    if name not in _BROADCAST_TO_OUT and result.shape != out.shape:
        raise ShapeMismatch(f"{name}: out has shape {out.shape}, the result {result.shape}")
    return writes.into_out(name, result, out, casting, where)


def _as_routine(
    s: BaseSession[T], name: str, function: Any, args: Sequence[Any], options: dict[str, Any]
) -> Any:
    if function is None or routines.is_found_by(name, function):
        return routines.call(s, name, args, options)
    return routines.call_and_wait(s, name, args, options, function)


def _may_decline(name: str, args: Sequence[Any]) -> bool:
    return name in _MAY_DECLINE and (name == "numpy.einsum" or not has_float8(args))


def has_float8(operands: Sequence[Any]) -> bool:
    """Those dtypes are for storage, so what our ops refuse for them stays refused."""
    tensors = (x for x in operands if isinstance(x, BaseTensor))
    return any(dtypes.NAMES[x.dtype] in dtypes.FLOAT8S for x in tensors)


def session_named(default: BaseSession[T], device: Any) -> BaseSession[T]:
    """What a `device=` argument means. NumPy's code passes "cpu" for its only device."""
    if device is None or (isinstance(device, str) and device == "cpu"):
        return default
    if not isinstance(device, BaseSession):
        raise InvalidArgument(f"device: expected a Session, not {device!r}")
    return device


@lru_cache(maxsize=4096)
def _required_count(function: Any) -> int:
    return sum(p.kind in _POSITIONAL and p.default is p.empty for p in parameters_of(function))


def _by_name(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The required arguments by position, and by keyword the others that are not their defaults."""
    if not kwargs and len(args) == _required_count(function):
        return list(args), {}
    parameters, positional, named = parameters_of(function), list(args), dict(kwargs)
    leading = [p for p in parameters if p.kind in _POSITIONAL]
    if len(args) <= len(leading) and not any(p.kind is p.VAR_POSITIONAL for p in parameters):
        positional.clear()
        for at, p in enumerate(leading):
            if at < len(args) and p.name in named:
                raise TypeError(f"{function.__name__}() got multiple values for {p.name!r}")
            if at < len(args) and (p.default is p.empty or p.kind is p.POSITIONAL_ONLY):
                positional.append(args[at])
            elif at < len(args):
                named[p.name] = args[at]
            elif p.default is p.empty and p.name in named and len(positional) == at:
                positional.append(named.pop(p.name))
    for p in parameters:
        if p.name in named and named[p.name] is p.default:
            del named[p.name]
    return positional, named


def _wider_dtype(name: str, args: Sequence[Any], out: BaseTensor) -> DType | None:
    """NumPy accumulates in the dtype of a wider `out`, where the operands' might overflow."""
    is_einsum = name == "numpy.einsum"
    arrays = [x for x in (args if is_einsum else args[:1]) if hasattr(x, "dtype")]
    if not arrays or has_float8((*arrays, out)) or "logical_" in name:
        return None
    own = reduce(dtypes.promote, [dtypes.resolve_dtype(name, x.dtype) for x in arrays])
    if name.endswith("mean") and KINDS[own] not in "fc":  # That is in float64 already.
        return None
    dtype = dtypes.promote(own, out.dtype)
    return None if dtype == own or KINDS[dtype] != KINDS[out.dtype] else dtype
