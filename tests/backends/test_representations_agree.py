"""Real arithmetic and casts give the same bits on lists as on strided arrays."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import tensact as ta

INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = [np.dtype(kind) for kind in (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)]
FLOAT8S = [np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)]


@pytest.fixture(autouse=True)
def _quiet_signalling_nans():
    with np.errstate(all="ignore"):
        yield


def any_bits(dtype, seed):
    """Half from every magnitude, and half of like magnitude, where rounding is at its busiest."""
    rng = np.random.default_rng(seed)
    anything = np.frombuffer(rng.bytes(1024 * dtype.itemsize), dtype)
    return np.concatenate([anything, (rng.standard_normal(1024) * 40).astype(dtype)])


def assert_same_bits(op, *arrays):
    def run(session):
        return session.download(op(session, *map(session.upload, arrays)))

    as_list, strided = (b.with_backend_session(run) for b in (ta.ListBackend(), ta.CpuBackend(1)))
    assert as_list.dtype == strided.dtype
    # IEEE 754 leaves open which NaN an operation gives.
    numbers = strided == strided
    assert np.array_equal(as_list == as_list, numbers)
    assert as_list[numbers].tobytes() == strided[numbers].tobytes(), [a.dtype for a in arrays]


@pytest.mark.parametrize("name", ["add", "subtract", "multiply", "divide"])
def test_arithmetic(name):
    for left, right in itertools.product(INTEGERS + FLOATS, repeat=2):
        arrays = any_bits(left, 0), any_bits(right, 1)
        assert_same_bits(lambda session, x, y: getattr(session, name)(x, y), *arrays)


def test_sqrt():
    for dtype in INTEGERS + FLOATS:
        assert_same_bits(lambda session, x: session.sqrt(x), any_bits(dtype, 2))


def test_real_axpby():
    for dtype in FLOATS:
        arrays = any_bits(dtype, 3), any_bits(dtype, 4)
        assert_same_bits(lambda session, x, y: session.axpby(0.3, x, -1.7, y), *arrays)


@pytest.mark.parametrize("target", [bool, *INTEGERS, *FLOATS, *FLOAT8S, "complex64"], ids=str)
def test_casts(target):
    for source in INTEGERS + FLOATS + FLOAT8S:
        assert_same_bits(lambda session, x: session.astype(x, target), any_bits(source, 5))
