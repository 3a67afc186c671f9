"""What the bitwise ops and those on a float's parts must give, worked out in plain Python."""

import cmath
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tensact.tensors.dtypes import HostArray


def _each(function: Callable[..., Any], *arrays: HostArray, dtype: Any = None) -> HostArray:
    arrays = tuple(np.broadcast_arrays(*arrays))
    results = list(map(function, *(x.ravel().tolist() for x in arrays)))
    return np.array(results, dtype or arrays[0].dtype).reshape(arrays[0].shape)


def _invert(x: HostArray) -> HostArray:
    if x.dtype.kind == "b":
        return _each(operator.not_, x)
    all_ones = -1 if x.dtype.kind == "i" else 256**x.itemsize - 1
    return _each(lambda value: all_ones - value, x)


def _shift(shift: Callable[[int, int], int], x: HostArray, counts: HostArray) -> HostArray:
    width = 8 * x.itemsize
    low = -(2 ** (width - 1)) if x.dtype.kind == "i" else 0

    def shifted(value: int, count: int) -> int:
        return int((shift(value, count if 0 <= count < width else width) - low) % 2**width + low)

    return _each(shifted, x, counts)


def _whole(rounding: Callable[[float], int], x: Any) -> Any:
    if isinstance(x, complex):
        return complex(_whole(rounding, x.real), _whole(rounding, x.imag))
    return math.copysign(rounding(x), x) if isinstance(x, float) and math.isfinite(x) else x


# Each takes arrays of one dtype, which is the one that the op computes in.
EXACT: dict[str, Callable[..., HostArray]] = {
    "bitwise_and": partial(_each, operator.and_),
    "bitwise_or": partial(_each, operator.or_),
    "bitwise_xor": partial(_each, operator.xor),
    "bitwise_invert": _invert,
    "bitwise_left_shift": partial(_shift, operator.lshift),
    "bitwise_right_shift": partial(_shift, operator.rshift),
    "floor": partial(_each, partial(_whole, math.floor)),
    "ceil": partial(_each, partial(_whole, math.ceil)),
    "trunc": partial(_each, partial(_whole, math.trunc)),
    "rint": partial(_each, partial(_whole, round)),
    "isnan": partial(_each, cmath.isnan, dtype=bool),
    "isinf": partial(_each, cmath.isinf, dtype=bool),
    "isfinite": partial(_each, cmath.isfinite, dtype=bool),
    "signbit": partial(_each, lambda x: math.copysign(1, x) < 0, dtype=bool),
    "copysign": partial(_each, math.copysign),
}
