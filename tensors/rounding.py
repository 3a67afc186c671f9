"""Dtype conversion for plain Python numbers, which lists hold and scalars are."""

import math
from array import array
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np

from tensact.tensors import dtypes
from tensact.tensors.conversion import convert
from tensact.tensors.dtypes import KINDS, DType, Number

Values: TypeAlias = list[Any]
ListMap: TypeAlias = Callable[[Values], Values]

_PYTHON_TYPES: dict[str, type] = {"b": bool, "i": int, "u": int, "f": float, "c": complex}


def _round_float32(values: Values) -> Values:
    return array("f", values).tolist()


def _round_complex64(values: Values) -> Values:
    real = array("f", [value.real for value in values])
    imag = array("f", [value.imag for value in values])
    return list(map(complex, real, imag))


def _round_narrow(dtype: DType, values: Values) -> Values:
    narrow = convert(np.frombuffer(array("f", values), np.float32), dtype)
    return list(narrow.astype(np.float32).tolist())


def _wrap(low: int, high: int) -> ListMap:
    mask = high - low
    return lambda values: [((value - low) & mask) + low for value in values]


def _saturate(low: int, high: int) -> ListMap:
    return lambda values: [
        int(x) if low <= x <= high else high if x > high else low if x < low else 0 for x in values
    ]


def _to_odd_double(integer: int) -> float:
    """Keeps a sticky bit, so that a second rounding to float32 equals a direct one."""
    excess = abs(integer).bit_length() - 53
    if excess <= 0:
        return float(integer)
    kept, lost = divmod(abs(integer), 1 << excess)
    return math.copysign((kept | bool(lost)) << excess, integer)


def _each(function: Callable[[Any], Any]) -> ListMap:
    return lambda values: list(map(function, values))


@cache
def rounder(dtype: DType) -> ListMap | None:
    """Brings results of Python arithmetic back into `dtype`; None where they already are."""
    if dtype == dtypes.BOOL:
        return _each(bool)
    if KINDS[dtype] in "iu":
        return _wrap(*dtypes.integer_range(dtype))
    if KINDS[dtype] == "f" and dtype.itemsize < 4:
        return partial(_round_narrow, dtype)
    return {dtypes.FLOAT32: _round_float32, dtypes.COMPLEX64: _round_complex64}.get(dtype)


@cache
def caster(source: DType, target: DType) -> ListMap:
    """Converts values of `source` into a new list of `target`."""
    if source == target:
        return list
    if KINDS[source] == "f" and KINDS[target] in "iu":
        return _saturate(*dtypes.integer_range(target))
    retype = _each(_PYTHON_TYPES[KINDS[target]])
    finish = rounder(target)
    if finish is None:
        return retype
    if source in (dtypes.INT64, dtypes.UINT64) and KINDS[target] in "fc":
        retype = _each(_to_odd_double)
    return lambda values: finish(retype(values))


@cache
def scalar_converter(source: DType, target: DType, weak: bool) -> Callable[[Any], Number]:
    """Converts one scalar. A Python integer that `target` cannot hold is an OverflowError."""
    if weak and KINDS[source] == "i" and KINDS[target] in "iu":
        low, high = dtypes.integer_range(target)

        def checked(value: int) -> int:
            if not low <= value <= high:
                raise OverflowError
            return value

        return checked
    if target in (dtypes.FLOAT64, dtypes.COMPLEX128):
        return _PYTHON_TYPES[KINDS[target]]
    if weak and target == dtypes.FLOAT32:
        return lambda value: array("f", (value,))[0]
    cast = caster(source, target)
    return lambda value: cast([value])[0]
