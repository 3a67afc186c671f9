"""Sends a NumPy function that is no op of ours: queued if its shapes are known, or else awaited."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, cast

import numpy as np

from tensact.backends.library.routines import Unshaped
from tensact.numpy_api.creation import as_tensor
from tensact.sender import BaseSession, BaseTensor, Sender, T, is_scalar, sender_of
from tensact.tensors import dtypes
from tensact.tensors.conversion import convert
from tensact.tensors.dtypes import FROM_ML_DTYPES, NAMES, DType
from tensact.tensors.errors import WrongType
from tensact.tensors.host import Handle
from tensact.tensors.input_numbers import example_of
from tensact.tensors.routines.definition import Results, function_named, routine_op
from tensact.tensors.routines.probes import Forecast, forecast, has_static_shapes, is_ufunc_routine
from tensact.tensors.routines.shapes import KEEP_LENGTHS
from tensact.tensors.routines.templates import NotPlain, Splitter, Template, with_results
from tensact.tensors.spec import Shape
from tensact.tensors.trees import map_leaves

_ARRAYS = (BaseTensor, np.ndarray)
_FLAGS = (int, bool, type(None))
_AXES = {"axes", "axis", "axis1", "axis2", "axisa", "axisb", "axisc", "keepdims"}


def send(
    s: BaseSession[T], name: str, shape: Shape, dtype: DType, /, *args: Any, **kwargs: Any
) -> T:
    """Queue a routine of our own, or one that writes `args[0]`, whose result the caller knows."""
    splitter = Splitter(name, integers_vary=True)
    template = splitter.split(args, kwargs)
    return sender_of(s).apply(routine_op(name), splitter.operands, (template, ((shape, dtype),)))


def send_several(s: BaseSession[T], name: str, results: Results, *args: Any) -> Sequence[T]:
    splitter = Splitter(name)
    attributes = splitter.split(args, {}), results
    return sender_of(s).apply_several(routine_op(name), splitter.operands, attributes)


def write(s: BaseSession[T], name: str, destination: T, *args: Any) -> None:
    """Queue one of NumPy's functions that write their first argument."""
    wide = _widened(s, destination)
    rest = map_leaves(lambda x: _widened(s, x), args)
    send(s, name, wide.shape, wide.dtype, wide, *rest)
    if wide is not destination:
        destination[...] = wide  # type: ignore[index]


def _call_on_tensors(
    s: BaseSession[T], name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """`call` by one look-up, for our own Tensors and for keywords that are integers or flags.

    Any other call gives None, and sends nothing.
    """
    sender = sender_of(s)
    key: list[Any] = [name, len(args)]
    for x in args:
        if (ref := sender.view_behind(x)) is None:
            return None
        key.append(ref.spec)
    for keyword, value in kwargs.items():
        if type(value) not in _FLAGS:
            return None
        key += keyword, value
    if (known := _known_call(*key)) is None:
        return None
    return _queued(sender, name, args, *known)


def _queued(
    sender: Sender[T], name: str, operands: Sequence[Any], template: Template, due: Forecast
) -> Any:
    op, attributes = routine_op(name), (template, due.results)
    if len(due.results) == 1:
        return with_results(due.slots, [sender.apply(op, operands, attributes)])
    return with_results(due.slots, sender.apply_several(op, operands, attributes))


@lru_cache(maxsize=4096, typed=True)
def _known_call(name: str, count: int, *key: Any) -> tuple[Template, Forecast] | None:
    """`key` holds so many specs, and then each keyword and its value."""
    specs, kwargs = key[:count], dict(zip(key[count::2], key[count + 1 :: 2], strict=True))
    if any(NAMES[x.dtype] in FROM_ML_DTYPES for x in specs):
        return None
    template = Splitter(name).split([Handle()] * count, kwargs)
    try:
        due = forecast(name, template, tuple([(x.shape, x.dtype) for x in specs]))
    except WrongType:  # `call` decides what that means.
        return None
    return None if due is None else (template, due)


def call(s: BaseSession[T], name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if not has_static_shapes(name):
        return call_and_wait(s, name, args, kwargs)
    if (outcome := _call_on_tensors(s, name, args, kwargs)) is not None:
        return outcome
    takes_data = name != "numpy.einsum" and (name in KEEP_LENGTHS or is_ufunc_routine(name))
    if takes_data and any(map(_is_listed, args)):
        # A list that holds data must be an operand, so that a probe can shrink it.
        data = args[:1] if name == "numpy.roll" else args
        args = [*(as_tensor(s, x) if _is_listed(x) else x for x in data), *args[len(data) :]]
    for key in _AXES.intersection(kwargs):  # A probe would make their values up.
        kwargs[key] = map_leaves(_as_numbers, kwargs[key])
    splitter = Splitter(name)
    try:
        template = splitter.split(args, kwargs)
    except NotPlain:
        return call_and_wait(s, name, args, kwargs)
    narrow, operands = _narrow_dtype(splitter.operands), splitter.operands
    if narrow is not None:
        operands = [_widened(s, x) for x in operands]
    described: list[Any] = [
        (x.shape, x.dtype) if isinstance(x, _ARRAYS) else type(example_of(x)) for x in operands
    ]
    try:
        due = forecast(name, template, tuple(described))
    except WrongType:
        if not any(map(_is_integer_scalar, operands)):
            raise
        due = None  # It may be a size, which a probe has only as an array.
    if due is None:
        return call_and_wait(s, name, args, kwargs)
    outcome = _queued(sender_of(s), name, operands, template, due)
    return outcome if narrow is None else _narrowed(s, outcome, narrow, splitter.operands)


def call_and_wait(
    s: BaseSession[T],
    name: str,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    function: Callable[..., Any] | None = None,
) -> Any:
    """`function` is for one that its name does not find."""
    splitter = Splitter(name, objects=True)
    template = splitter.split(args, kwargs)
    given = [as_tensor(s, x) for x in splitter.operands]
    narrow = None if name.startswith("tensact.") else _narrow_dtype(given)
    operands = given if narrow is None else [_widened(s, x) for x in given]
    is_users = splitter.has_functions or function is not None
    scalars = tuple(at for at, x in enumerate(operands) if _is_integer_scalar(x))
    outcome = sender_of(s).produce(Unshaped(name, function, template, is_users, scalars), operands)
    return outcome if narrow is None else _narrowed(s, outcome, narrow, given)


def is_found_by(name: str, function: Any) -> bool:
    try:
        return function_named(name) is function
    except (ImportError, AttributeError, ValueError):
        return False


def _as_numbers(x: Any) -> Any:
    return np.asarray(x).tolist() if isinstance(x, _ARRAYS) else x


def _is_integer_scalar(x: Any) -> bool:
    return isinstance(x, BaseTensor) and dtypes.KINDS[x.dtype] in "iu" and is_scalar(x)


def _is_listed(value: Any) -> bool:
    return isinstance(value, (list, tuple, range))


def _is_narrow(x: Any) -> bool:
    return isinstance(x, _ARRAYS) and NAMES[x.dtype] in FROM_ML_DTYPES


def _narrow_dtype(operands: Sequence[Any]) -> DType | None:
    """NumPy and CuPy lack bfloat16 and float8, so a routine computes those in float32."""
    for x in filter(_is_narrow, operands):
        return cast(DType, x.dtype)
    return None


def _widened(s: BaseSession[T], x: Any) -> Any:
    if not _is_narrow(x):
        return x
    return convert(x, dtypes.FLOAT32) if isinstance(x, np.ndarray) else s.astype(x, dtypes.FLOAT32)


def _narrowed(s: BaseSession[T], outcome: Any, narrow: DType, given: Sequence[Any]) -> Any:
    floats = {x.dtype for x in given if isinstance(x, _ARRAYS) and dtypes.KINDS[x.dtype] == "f"}
    if floats != {narrow}:
        return outcome

    def rounded(x: Any) -> Any:
        is_wide = isinstance(x, BaseTensor) and x.dtype == dtypes.FLOAT32
        return s.astype(x, narrow) if is_wide else x

    return map_leaves(rounded, outcome)
