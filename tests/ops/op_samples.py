"""Dtypes, sample values and comparisons that the op tests share."""

from contextlib import contextmanager

import ml_dtypes
import numpy as np
import pytest

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)
E5M2 = np.dtype(ml_dtypes.float8_e5m2)

BOOL = np.dtype(bool)
INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = [np.dtype("float16"), BFLOAT16, np.dtype("float32"), np.dtype("float64")]
COMPLEXES = [np.dtype("complex64"), np.dtype("complex128")]
INEXACT = FLOATS + COMPLEXES
ARITHMETIC = [BOOL, *INTEGERS, *INEXACT]
# Those whose promotion NumPy itself defines.
STANDARD = [dtype for dtype in ARITHMETIC if dtype != BFLOAT16]
ALL = [*ARITHMETIC, E4M3, E5M2]


def sample(shape, dtype, seed=0):
    """Ordinary values: integers over their whole range, and floats near 1."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype == BOOL:
        return np.asarray(rng.random(shape) < 0.5)
    if dtype in INTEGERS:
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    values = rng.standard_normal(shape)
    if dtype in COMPLEXES:
        values = values + 1j * rng.standard_normal(shape)
    return np.asarray(values).astype(dtype)


def edges(dtype):
    """The values at which a real dtype's arithmetic is most likely to go wrong."""
    if dtype == BOOL:
        return np.array([False, True])
    if dtype in INTEGERS:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.array([low, low + 1, low // 3, 0, 1, 7, high // 3, high - 1, high], dtype)
    info = ml_dtypes.finfo(dtype)
    limits = [info.smallest_subnormal, info.smallest_normal, info.eps, info.max]
    positive = [0, 0.1, 1, 2.5, 3, *map(float, limits), np.inf]
    return np.array([*positive, *(-float(x) for x in positive), np.nan]).astype(dtype)


def wide(array):
    return array.astype(np.complex128 if array.dtype in COMPLEXES else np.float64)


def epsilon(dtype):
    return float(ml_dtypes.finfo(dtype).eps)


def assert_same(tensor, expected, note=""):
    """Equal in shape, dtype, value and the sign of zero. Any NaN equals any other."""
    actual, expected = tensor.get(timeout=30), np.asarray(expected)
    assert type(actual) is np.ndarray
    assert tensor.shape == actual.shape == expected.shape, note
    assert tensor.dtype == actual.dtype == expected.dtype, note
    if expected.dtype.kind not in "biuc":
        actual, expected = wide(actual), wide(expected)
        zeros = expected == 0
        assert np.array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros])), note
    if not np.array_equal(actual, expected, equal_nan=True):
        np.testing.assert_array_equal(actual, expected, err_msg=str(note))


def assert_within(tensor, exact, dtype, bound, note=""):
    actual = tensor.get(timeout=30)
    assert tensor.shape == actual.shape == np.shape(exact), note
    assert tensor.dtype == actual.dtype == dtype, note
    assert np.all(np.abs(wide(actual) - exact) <= bound), (note, actual, exact)


def assert_like_numpy(tensor, expected, note=""):
    """Real results are exact. Complex ones are within 8 epsilons."""
    if expected.dtype in COMPLEXES:
        exact = wide(expected)
        bound = 8 * epsilon(expected.dtype) * np.abs(exact)
        assert_within(tensor, exact, expected.dtype, bound, note)
    else:
        assert_same(tensor, expected, note)


@contextmanager
def refused(error, *named):
    """The block raises `error`, and its message holds each of `named`."""
    with pytest.raises(error) as caught:
        yield
    for part in named:
        assert str(part) in str(caught.value)


def is_double(request):
    """Whether `s` is on CUDA's double, where each op and dtype costs a run of the compiler."""
    return request.node.callspec.params.get("s") == "cuda-double"
