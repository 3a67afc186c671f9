"""Medians, quantiles and variances have their own forms, which must give what NumPy gives."""

import numpy as np
import pytest

SHAPES_AND_AXES = [((), None), ((1,), 0), ((8,), None), ((5, 6), 0), ((5, 6), -1), ((2, 3, 4), 1)]
CALLS = [
    ("median", ()),
    ("percentile", (30,)),
    ("percentile", ([0, 1, 50, 62.5, 100],)),
    ("percentile", (np.float32(12.5),)),
    ("quantile", (0.9,)),
    ("quantile", (np.float64(0.9),)),
    ("quantile", (1,)),
    ("quantile", ([[0.1], [0.5]],)),
]


def samples(shape, dtype):
    plain = np.random.default_rng(0).normal(size=shape).astype(dtype)
    yield plain
    for odd in np.nan, np.inf:
        yield np.where(np.arange(plain.size).reshape(shape) == 2, odd, plain)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("name", "args"), CALLS)
def test_ranks_are_numpys_to_the_bit(local, name, args, dtype):
    for shape, axis in SHAPES_AND_AXES:
        for x in samples(shape, dtype):
            for options in {"axis": axis}, {"axis": axis, "keepdims": True}:
                with np.errstate(invalid="ignore"):
                    due = getattr(np, name)(x, *args, **options)
                    got = getattr(np, name)(local.tensor(x), *args, **options).get()
                # The dtype of a lone NaN is the data's in NumPy, whatever q's is.
                np.testing.assert_array_equal(got, due, strict=not np.isnan(due).all())


@pytest.mark.parametrize("name", ["std", "var"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int16", "complex64"])
def test_spread_survives_a_large_mean(local, name, dtype):
    x = (np.random.default_rng(0).normal(size=(6, 50)) * 3 + 10_000).astype(dtype)
    for options in {}, {"axis": 0, "ddof": 1}, {"axis": (1,), "keepdims": True}, {"ddof": 0.5}:
        got, due = (getattr(np, name)(each, **options) for each in (local.tensor(x), x))
        np.testing.assert_allclose(got.get(), due, rtol=1e-5, strict=True)
