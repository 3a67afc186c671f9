"""Turns what users pass into the plain, hashable values that the ops' rules take."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensact.tensors import dtypes
from tensact.tensors.dtypes import DType, Number
from tensact.tensors.errors import AxisOutOfRange, InvalidArgument
from tensact.tensors.input_numbers import InputNumber, applied
from tensact.tensors.spec import WEAK_SPECS, Role, Shape, Spec, spec_of

_SEQUENCES = (tuple, list, range)


def integer(what: str, name: str, value: Any) -> int:
    if type(value) is int:
        return value
    if not isinstance(value, bool):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise InvalidArgument(f"{what}: {name} must be an integer, not {value!r}")


def at_least(what: str, name: str, value: Any, minimum: int) -> int:
    number = integer(what, name, value)
    if number < minimum:
        raise InvalidArgument(f"{what}: {name} must be at least {minimum}, not {number}")
    return number


def integers(what: str, name: str, value: Any) -> tuple[int, ...]:
    """One integer or a sequence of them, as a tuple."""
    if type(value) is tuple:
        for item in value:
            if type(item) is not int:
                break
        else:
            return value
    if type(value) is int:
        return (value,)
    if isinstance(value, _SEQUENCES) or getattr(value, "ndim", 0) > 0:
        return tuple([integer(what, name, item) for item in value])
    return (integer(what, name, value),)


def flag(what: str, name: str, value: Any) -> bool:
    if isinstance(value, int | np.bool_ | np.integer):
        return bool(value)
    raise InvalidArgument(f"{what}: {name} must be a bool, not {value!r}")


def real(what: str, name: str, value: Any) -> float:
    number: Any = require_scalar(what, name, value)[1]
    try:
        return float(number)
    except (TypeError, OverflowError) as error:
        raise InvalidArgument(f"{what}: {name} is no real float: {error}") from None


def sequence(what: str, name: str, value: Any) -> Sequence[Any]:
    if not isinstance(value, (list, tuple)):
        raise InvalidArgument(f"{what}: {name} must be a list or tuple, not {type(value).__name__}")
    return value


def axes_argument(what: str, value: Any) -> tuple[int, ...] | None:
    return None if value is None else integers(what, "axis", value)


def shape_argument(what: str, value: Any) -> Shape:
    shape = integers(what, "each dimension", value)
    if shape and min(shape) < 0:
        raise InvalidArgument(f"{what}: shape {shape} has a negative dimension")
    return shape


def dtype_argument(what: str, value: Any, default: DType) -> DType:
    return default if value is None else dtypes.resolve_dtype(what, value)


def normalize_axes(what: str, axes: tuple[int, ...], shape: Shape) -> tuple[int, ...]:
    rank = len(shape)
    if len(axes) == 1 and -rank <= axes[0] < rank:
        return (axes[0] % rank,)
    for axis in axes:
        if not -rank <= axis < rank:
            raise AxisOutOfRange(f"{what}: axis {axis} is out of range for shape {shape}")
    normalized = tuple(axis % rank for axis in axes)
    if len(set(normalized)) != len(normalized):
        raise InvalidArgument(f"{what}: axes {axes} repeat an axis of shape {shape}")
    return normalized


def as_scalar(what: str, value: Any) -> tuple[Spec, Number] | None:
    """The spec and plain Python value of a scalar, or None for anything else."""
    spec = WEAK_SPECS.get(type(value))
    if spec is not None:
        return spec, value
    if isinstance(value, np.generic):
        item: Any = value.item()
        return spec_of((), dtypes.resolve_dtype(what, value.dtype), Role.SCALAR), item
    if isinstance(value, InputNumber):
        spec, _ = require_scalar(what, "an input", value.example)
        return spec, applied(np.generic.item, value) if spec.role is Role.SCALAR else value  # type: ignore[return-value]
    for kind, spec in WEAK_SPECS.items():
        if isinstance(value, kind):
            return spec, kind(value)
    return None


def require_scalar(what: str, name: str, value: Any) -> tuple[Spec, Number]:
    scalar = as_scalar(what, value)
    if scalar is None:
        raise InvalidArgument(f"{what}: {name} must be a number, not {type(value).__name__}")
    return scalar
