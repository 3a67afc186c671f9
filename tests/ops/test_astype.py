import itertools
import math

import numpy as np
from op_samples import assert_same, refused

import tensact as ta
from tensact.testing.conformance.samples import (
    ALL,
    BFLOAT16,
    BOOL,
    COMPLEXES,
    E4M3,
    E5M2,
    FLOATS,
    INTEGERS,
    edges,
    sample,
    wide,
)

NARROW = [np.dtype("float16"), BFLOAT16, E4M3, E5M2]
ALL_FLOATS = [*FLOATS, E4M3, E5M2]


def finite_values(dtype):
    """Every value of a narrow float from 0 upwards, in the order of its bits."""
    bits = np.arange(2 ** (8 * dtype.itemsize - 1), dtype=f"u{dtype.itemsize}")
    values = wide(bits.view(dtype))
    return values[np.isfinite(values)]


def saturated(value, dtype):
    if math.isnan(value):
        return 0
    return int(max(np.iinfo(dtype).min, min(np.iinfo(dtype).max, value)))


def test_every_pair_of_dtypes_in_every_kind_of_shape(s):
    values = np.array([[0, 1, 2], [3, 6, 96]])
    for source, target in itertools.product(ALL, repeat=2):
        a = values.astype(source)
        x = s.tensor(a)
        if source in COMPLEXES and target not in COMPLEXES:
            with refused(ta.DTypeMismatch, "astype", source, target):
                s.astype(x, target)
            continue
        expected, note = wide(a).astype(target), (source, target)
        assert_same(x.astype(target), expected, note)
        assert_same(x[1, 1].astype(target), expected[1, 1], note)
        assert_same(x.T.astype(target), expected.T, note)
        assert_same(x[:0].astype(target), expected[:0], note)


def test_floats_round_to_nearest_and_ties_to_even(s):
    for dtype in NARROW:
        grid = finite_values(dtype)
        at = np.arange(0, len(grid) - 1, 1 if dtype.itemsize == 1 else 61)
        below, above = grid[at], grid[at + 1]
        tie = (below + (above - below) / 2).astype(np.float32)
        inputs = np.stack([np.nextafter(tie, -np.inf), tie, np.nextafter(tie, np.inf)])
        expected = np.stack([below, np.where(at % 2, above, below), above])
        assert_same(s.tensor(inputs).astype(dtype), expected.astype(dtype), dtype)
        assert_same(s.tensor(-inputs).astype(dtype), (-expected).astype(dtype), dtype)


def test_float64_reaches_the_narrow_floats_through_float32(s):
    for dtype, bits in zip(NARROW, (11, 8, 4, 3), strict=True):
        # Just above a tie. Rounding once would go up; float32 makes it a tie, which goes down.
        value = 1 + 2.0**-bits + 2.0**-40
        assert_same(s.tensor([value]).astype(dtype), np.ones(1, dtype), dtype)
        assert_same(s.tensor([value], dtype), np.ones(1, dtype), dtype)
        assert_same(s.full(1, value, dtype), np.ones(1, dtype), dtype)


def test_float8_e4m3fn_saturates_and_keeps_nan(s):
    expected = np.array([448, 448, 448, -448, -448, np.nan], E4M3)
    for source in [*FLOATS, E5M2]:
        x = s.tensor([448, 512, np.inf, -1024, -np.inf, np.nan], source)
        assert_same(x.astype(E4M3), expected, source)
    assert_same(s.tensor([2**62, -500]).astype(E4M3), np.array([448, -448], E4M3))


def test_the_other_floats_overflow_to_infinity(s):
    for dtype in ("float16", BFLOAT16, "float32", E5M2):
        x = s.tensor([1e300, -1e300, np.inf, np.nan, -1e-300])
        assert_same(x.astype(dtype), np.array([np.inf, -np.inf, np.inf, np.nan, -0.0], dtype))
    assert_same(s.tensor([65519, 65520]).astype("float16"), np.array([65504, np.inf], "float16"))
    assert_same(s.tensor([61439, 61440]).astype(E5M2), np.array([57344, np.inf], E5M2))
    assert_same(s.tensor([1e300 + 1j]).astype("complex64"), np.complex64([complex(np.inf, 1)]))


def test_widening_a_float_is_exact(s):
    for source, target in itertools.product(NARROW, ["float32", "float64"]):
        assert_same(s.tensor(edges(source)).astype(target), edges(source).astype(target), source)


def test_floats_truncate_and_saturate_into_integers(s):
    powers = [2.0**bits for bits in (7, 8, 15, 16, 31, 32, 63, 64)]
    near = [x for p in powers for x in (p - 1, p - 0.5, np.nextafter(p, 0), p, p + 1)]
    magnitudes = np.array([0, 0.9, 1.5, 2.5, *near, 1e300, np.inf, np.nan])
    for source, target in itertools.product(ALL_FLOATS, INTEGERS):
        a = np.concatenate([magnitudes, -magnitudes]).astype(source)
        expected = np.array([saturated(value, target) for value in wide(a).tolist()], target)
        assert_same(s.tensor(a).astype(target), expected, (source, target))


def test_integers_narrow_by_wrapping(s):
    for source, target in itertools.product(INTEGERS, repeat=2):
        assert_same(s.tensor(edges(source)).astype(target), edges(source).astype(target), target)


def test_large_integers_are_rounded_once(s):
    # Through float64, each would first become a tie for float32.
    for a in (np.array([2**60 + 2**36 + 1, -(2**60) - 2**36 - 1]), np.uint64([2**63 + 2**39 + 1])):
        for target in ("float32", "float64", "complex64"):
            assert_same(s.tensor(a).astype(target), a.astype(target), target)


def test_anything_but_zero_is_true(s):
    for source in INTEGERS + ALL_FLOATS:
        assert_same(s.tensor(edges(source)).astype(BOOL), wide(edges(source)) != 0, source)


def test_every_way_of_writing_converts_alike(s):
    values = [np.nan, np.inf, -1e10, 2.7, *sample(3, "float64")]
    expected = {
        "int16": np.array([0, 32767, -32768, 2, 0, 0, 0], np.int16),
        E4M3: np.clip(values, -448, 448).astype(np.float32).astype(E4M3),
    }
    for dtype, converted in expected.items():
        whole, numbers, elements = (s.zeros(len(values), dtype) for _ in range(3))
        whole[:] = s.tensor(values)
        for at, value in enumerate(values):
            numbers[at], elements[at] = value, s.tensor(value)
        for x in (whole, numbers, elements, s.tensor(values, dtype)):
            assert_same(x, converted, dtype)
