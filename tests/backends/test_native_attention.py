"""The CPU's one-pass attention, against a float64 loop over each query."""

import tracemalloc

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tensact.backends.cpu.backend import CpuBackend


@pytest.fixture
def cpu():
    with CpuBackend(threads=3).scope() as session:
        yield session


def by_queries(q, k, v, lengths, causal):
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    out = np.zeros((*q.shape[:-1], v.shape[-1]))
    for row, head, at in np.ndindex(q.shape[:-1]):
        seen = min(int(lengths[row]), k.shape[2]) - causal * (q.shape[2] - 1 - at)
        if seen > 0:
            group = head * k.shape[1] // q.shape[1]
            scores = k[row, group, :seen] @ q[row, head, at] / np.sqrt(q.shape[-1])
            powers = np.exp(scores - scores.max())
            out[row, head, at] = powers @ v[row, group, :seen] / powers.sum()
    return out


def operands(heads, groups, queries, features, value_features, dtype, lengths, spread=1):
    """The cache has its positions before its heads in memory, and NaN past each length."""
    rng, batch = np.random.default_rng(queries), len(lengths)
    q = spread * rng.standard_normal((batch, heads, queries, features), np.float32)
    k, v = (
        rng.standard_normal((batch, 300, groups, width)).astype(dtype).swapaxes(1, 2)
        for width in (features, value_features)
    )
    for row, length in enumerate(lengths):
        k[row, :, max(length, 0) :] = v[row, :, max(length, 0) :] = np.nan
    return q, k, v


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "form",
    [
        (9, 3, 1, 64, 64, np.float32),
        (2, 2, 1, 24, 100, bfloat16),
        (2, 1, 37, 7, 5, np.float16),
        (1, 1, 141, 16, 16, np.float32),
    ],
)
def test_lengths_on_each_side_of_a_block(cpu, form, causal):
    lengths = np.array([-1, 0, 1, 2, 127, 128, 129, 299, 300, 1000], np.int16)
    q, k, v = operands(*form, lengths)
    result = cpu.attention(q, k, v, causal=causal, lengths=lengths)
    assert np.allclose(result, by_queries(q, k, v, lengths, causal), rtol=0, atol=3e-6)


def test_scores_far_apart_on_each_kind_of_processor(cpu, processor):
    lengths = [300, 150]
    q, k, v = operands(4, 2, 3, 40, 24, np.float16, lengths, spread=200)
    result = cpu.attention(q, k, v, causal=True, lengths=np.array(lengths))
    assert np.allclose(result, by_queries(q, k, v, lengths, True), rtol=0, atol=1e-3)


def test_nan_reaches_only_the_queries_that_meet_it(cpu):
    q, k, v = operands(2, 2, 9, 8, 8, np.float32, [300])
    q[0, 0, 2, 0] = k[0, 1, 296, 3] = np.nan
    is_nan = np.isnan(cpu.attention(q, k, v, causal=True)).all(-1)[0]
    assert [np.flatnonzero(head).tolist() for head in is_nan] == [[2], [5, 6, 7, 8]]


def test_a_query_has_the_same_bits_alone_and_in_a_prompt(cpu):
    q, k, v = operands(6, 2, 10, 32, 32, np.float32, [300])
    together = cpu.attention(q, k, v, causal=True, lengths=200)
    for at in (0, 5, 9):
        alone = cpu.attention(q[:, :, at : at + 1], k, v, lengths=191 + at)
        assert np.array_equal(alone[:, :, 0], together[:, :, at])


def test_the_scores_are_never_all_stored(cpu):
    x = np.ones((1, 2048, 16), np.float32)
    cpu.attention(x, x, x)
    tracemalloc.start()
    try:
        assert np.all(cpu.attention(x, x, x) == 1)
        assert tracemalloc.get_traced_memory()[1] < 4 * x.nbytes
    finally:
        tracemalloc.stop()
