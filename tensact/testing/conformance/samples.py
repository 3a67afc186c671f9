"""The dtypes, and sample values of each."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from tensact.tensors import dtypes
from tensact.tensors.dtypes import DType, HostArray

_finfo: Any = ml_dtypes.finfo

BFLOAT16 = dtypes.by_name("bfloat16")
E4M3 = dtypes.by_name("float8_e4m3fn")
E5M2 = dtypes.by_name("float8_e5m2")

BOOL = np.dtype(bool)
INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS: list[DType] = [np.dtype("float16"), BFLOAT16, np.dtype("float32"), np.dtype("float64")]
COMPLEXES: list[DType] = [np.dtype("complex64"), np.dtype("complex128")]
INEXACT = FLOATS + COMPLEXES
ARITHMETIC: list[DType] = [BOOL, *INTEGERS, *INEXACT]
ALL: list[DType] = [*ARITHMETIC, E4M3, E5M2]


def sample(shape: int | tuple[int, ...], dtype: DTypeLike, seed: int = 0) -> HostArray:
    """Ordinary values: integers over their whole range, and floats near 1."""
    rng = np.random.default_rng(seed)
    kind: DType = np.dtype(dtype)
    if kind == BOOL:
        return np.asarray(rng.random(shape) < 0.5)
    if kind in INTEGERS:
        info = np.iinfo(kind)
        return np.asarray(rng.integers(info.min, info.max, shape, kind, endpoint=True))
    values: HostArray = rng.standard_normal(shape)
    if kind in COMPLEXES:
        values = values + 1j * rng.standard_normal(shape)
    return np.asarray(values).astype(kind)


def edges(dtype: DType) -> HostArray:
    """The values at which a real dtype's arithmetic is most likely to go wrong."""
    if dtype == BOOL:
        return np.array([False, True])
    if dtype in INTEGERS:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.array([low, low + 1, low // 3, 0, 1, 7, high // 3, high - 1, high], dtype)
    info = _finfo(dtype)
    limits = [info.smallest_subnormal, info.smallest_normal, info.eps, info.max]
    positive = [0, 0.1, 1, 2.5, 3, *map(float, limits), np.inf]
    return np.array([*positive, *(-float(x) for x in positive), np.nan]).astype(dtype)


def with_extremes(shape: tuple[int, ...], dtype: DType) -> HostArray:
    """A sample with NaN or the least integer in one place, so most of a product stays ordinary."""
    array = sample(shape, dtype)
    if dtype in FLOATS or dtype in INTEGERS:
        array.reshape(-1)[:1] = np.nan if dtype in FLOATS else np.iinfo(dtype).min
    return array


def wide(array: HostArray) -> HostArray:
    return array.astype(np.complex128 if array.dtype in COMPLEXES else np.float64)


def epsilon(dtype: DTypeLike) -> float:
    return float(_finfo(dtype).eps)


def tiny(dtype: DTypeLike) -> float:
    return float(_finfo(dtype).tiny)
