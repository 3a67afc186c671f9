"""top_k against Python's sort and JAX."""

import itertools

import numpy as np
import pytest
from op_samples import assert_same, refused

import tensact as ta
from tensact.testing.conformance import window_oracle
from tensact.testing.conformance.samples import BFLOAT16, edges, sample

MODES = ("largest", "smallest")


def assert_ranked(s, a, k, axis, mode):
    result = s.top_k(s.tensor(a), k, axis=axis, mode=mode)
    values, indices = window_oracle.top_k(a, k, axis, mode)
    assert_same(result.indices, indices.values, (k, axis, mode))
    assert_same(result.values, values.values, (k, axis, mode))


def test_every_back_end_and_placement(s):
    for dtype, mode in itertools.product(["bool", "uint64", "int8", BFLOAT16], MODES):
        assert_ranked(s, np.tile(edges(np.dtype(dtype))[:, None], (2, 2)), 3, 0, mode)


@pytest.mark.parametrize("dtype", ["int64", "uint32", "float16", "float32", "float64"])
def test_long_rows_full_of_ties_and_extremes(local, dtype):
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    a = rng.choice(np.concatenate([edges(dtype), sample(30, dtype)]), (4, 700))
    a[1], a[2] = a[1, 0], sample(700, dtype)
    for k, mode in itertools.product([1, 3, 33, 400, 699, 700], MODES):
        assert_ranked(local, a, k, -1, mode)


def test_many_blocks_agree_with_jax(local):
    lax = pytest.importorskip("jax.lax")
    a = np.random.default_rng(0).integers(-999, 999, (1500, 800), np.int32)
    values, indices = lax.top_k(a, 40)
    result = local.top_k(local.tensor(a), 40)
    assert_same(result.values, values)
    assert_same(result.indices, np.asarray(indices, np.int64))


@pytest.mark.parametrize(
    ("x", "keywords", "error", "named"),
    [
        (np.ones(3), {"k": 4}, ta.InvalidArgument, "k is 4"),
        (np.ones(3), {"k": -1}, ta.InvalidArgument, "at least 0"),
        (np.ones(3), {"k": 1.0}, ta.InvalidArgument, "integer"),
        (np.ones(3), {"k": 1, "axis": 1}, ta.InvalidArgument, "axis 1"),
        (np.ones(()), {"k": 1}, ta.InvalidArgument, "shape ()"),
        (np.ones(3), {"k": 1, "mode": "max"}, ta.InvalidArgument, "'max'"),
        (np.ones(3, complex), {"k": 1}, ta.Unsupported, "complex128"),
    ],
)
def test_bad_input_is_refused_at_the_call(local, x, keywords, error, named):
    with refused(error, "top_k", named):
        local.top_k(local.tensor(x), **keywords)
