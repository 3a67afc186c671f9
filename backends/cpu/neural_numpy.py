"""softmax, the norms, the activations and erf in NumPy, for small float32 and float64 arrays."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensact.backends.cpu import gelu_math
from tensact.backends.cpu.polynomials import FITS
from tensact.tensors.dtypes import HostArray
from tensact.tensors.ops import neural

# Up to here, a Python call for each element costs less than a NumPy call for each coefficient.
_ONE_BY_ONE_UP_TO = 128


def softmax(x: HostArray, axis: int) -> HostArray:
    result: HostArray = np.subtract(x, np.maximum.reduce(x, axis, keepdims=True), order="C")
    np.exp(result, result)
    result /= np.add.reduce(result, axis, np.float64, keepdims=True).astype(x.dtype)
    return result


def layer_norm(x: HostArray, weight: Any, bias: Any, eps: float) -> HostArray:
    length = x.shape[-1]
    centred = x.astype(np.float64, order="C")
    # The second round removes the first mean's rounding error, which float32 is too coarse to see.
    for _ in range(x.itemsize // 4):
        centred -= np.add.reduce(centred, -1, keepdims=True) / length
    variance = np.vecdot(centred, centred)[..., None] / length
    centred *= 1 / np.sqrt(variance + eps)
    result: HostArray = centred.astype(x.dtype, copy=False)
    result *= weight
    result += bias
    return result


def rms_norm(x: HostArray, weight: Any, eps: float) -> HostArray:
    wide = x.astype(np.float64, copy=False)
    square = np.vecdot(wide, wide)[..., None] / x.shape[-1]
    result: HostArray = np.multiply(x, (1 / np.sqrt(square + eps)).astype(x.dtype), order="C")
    result *= weight
    return result


def _one_by_one(function: Callable[[float], float], x: HostArray) -> HostArray:
    return np.array(list(map(function, x.tolist())), x.dtype)


def _polynomial(x: HostArray, coefficients: Sequence[float]) -> HostArray:
    total = x * coefficients[0]
    for coefficient in coefficients[1:-1]:
        total += coefficient
        total *= x
    total += coefficients[-1]
    return total


def _tail_ratio(a: HostArray) -> HostArray:
    """The normal distribution's upper tail at `a`, over exp(-a**2 / 2)."""
    fits = FITS[a.itemsize]
    shifted = a + fits.tail_centre
    ratio = _polynomial((a - fits.tail_centre) / shifted, fits.tail)
    ratio /= shifted
    return ratio


def erf(x: HostArray) -> HostArray:
    """For flat `x`, like those below."""
    if x.size <= _ONE_BY_ONE_UP_TO:
        return _one_by_one(math.erf, x)
    a = np.minimum(np.abs(x), 6)
    square = a * a
    near = a * _polynomial(square, FITS[x.itemsize].erf)
    far = 1 - 2 * _tail_ratio(a * math.sqrt(2)) * np.exp(-square)
    result: HostArray = np.copysign(np.where(a < 1, near, far), x)
    return result


def gelu(x: HostArray) -> HostArray:
    if x.size <= _ONE_BY_ONE_UP_TO:
        return _one_by_one(gelu_math.gelu, x)
    a = np.minimum(np.abs(x), FITS[x.itemsize].tail_end)
    loss = _tail_ratio(a)
    loss *= a
    # exp would magnify the rounding of a**2, so take it in two parts, of which the first is exact.
    high = np.rint(a * 256)
    high *= 1 / 256
    loss *= np.exp((high - a) * (high + a) * 0.5)
    loss *= np.exp(high * high * -0.5)
    result: HostArray = np.copysign(np.maximum(x, 0) - loss, x)
    return result


def gelu_tanh(x: HostArray) -> HostArray:
    x = np.maximum(x, neural.GELU_FLOOR)
    divisor = np.exp((x * x * neural.GELU_CUBIC + neural.GELU_LINEAR) * x)
    divisor += 1
    x /= divisor
    return x


def silu(x: HostArray) -> HostArray:
    x = np.maximum(x, neural.SILU_FLOOR)
    divisor = np.exp(-x)
    divisor += 1
    x /= divisor
    return x
