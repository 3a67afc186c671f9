"""Steps that a tape calls natively give NumPy's values, with no Python in between."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

import tensact as ta
from tensact.backends.programs import player
from tensact.backends.programs.player import Player


@pytest.fixture
def in_python(monkeypatch):
    """The stages that tapes have left to Python."""
    stages, original = [], Player._in_python
    monkeypatch.setattr(
        Player, "_in_python", lambda *call: (stages.append(call[1]), original(*call))[1]
    )
    return stages


def test_a_decoder_layer(native, in_python):
    rng, s = np.random.default_rng(0), native
    table, gain = rng.standard_normal((50, 64), np.float32), rng.random(64).astype(bfloat16)
    w = rng.standard_normal((4096, 64)).astype(float8_e4m3fn)
    scale = rng.random((4096, 1), np.float32) / 8
    cache = np.full((2, 2, 2, 9, 16), np.nan, np.float32)
    cache[:, :, :, :3] = rng.standard_normal((2, 2, 2, 3, 16))
    held = [s.tensor(x) for x in (table, gain, w, scale, cache, np.arange(2))]

    def step(tokens, positions, bias):
        table, gain, w, scale, cache, rows = held
        y = s.linear(s.rms_norm(table[tokens], gain), w, bias, scale=scale)
        cache[:, rows, :, positions] = y[:, 64:128].reshape(2, 2, 2, 16)
        q = y[:, :64].reshape(2, 4, 1, 16)
        return s.silu(s.attention(q, cache[0], cache[1], lengths=positions + 1)) * 2

    tokens, positions = np.array([7, -1]), np.array([3, 1])
    result = s.record(step, tokens, positions, 0.0)(tokens, positions, 0.25).get()

    x = table[tokens].astype(np.float64)
    x = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * gain.astype(np.float64)
    y = x @ (w.astype(np.float64) * scale).T + 0.25
    cache[:, [0, 1], :, positions] = y[:, 64:128].reshape(2, 2, 2, 16)
    for row, head in np.ndindex(2, 4):
        k, v = cache[:, row, head // 2, : positions[row] + 1]
        powers = np.exp(k @ y[row, 16 * head : 16 * head + 16] / 4)
        mixed = powers @ v / powers.sum()
        assert np.allclose(result[row, head, 0], 2 * mixed / (1 + np.exp(-mixed)), atol=1e-5)
    assert np.allclose(held[4].get(), cache, atol=1e-5, equal_nan=True)
    assert not in_python


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_norms_and_softmax(native, in_python, dtype):
    rng, s = np.random.default_rng(1), native
    x, gain, bias = (rng.standard_normal(shape).astype(dtype) for shape in ((3, 21), 21, 21))

    def norms(x, gain, bias, factor):
        return s.rms_norm(x, factor), s.layer_norm(x, gain, bias), s.softmax(x)

    results = s.record(norms, x, gain, bias, 1.0)(x, gain, bias, 3.0)
    centred, powers = x - x.mean(-1, keepdims=True), np.exp(x)
    expected = (
        3 * x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5),
        centred / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * gain + bias,
        powers / powers.sum(-1, keepdims=True),
    )
    for result, values in zip(results, expected, strict=True):
        assert np.allclose(result.get(), values, rtol=0, atol=50 * np.finfo(dtype).eps)
    assert not in_python


@pytest.mark.parametrize(
    "product",
    [
        lambda x, w: x @ w,
        lambda x, w: x[0] @ w.T,
        lambda x, w: w @ x[1],
        lambda x, w: x[:, None, :128] @ w.reshape(2, 128, 256),
        lambda x, w: np.dot(x[None], w[1:].T),
    ],
)
def test_products_with_16_bit_weights(native, in_python, product):
    rng = np.random.default_rng(2)
    x, w = rng.integers(-2, 3, (2, 256)), rng.integers(-2, 3, (256, 256))
    operands = x.astype(np.float16), w.astype(np.float16)
    result = native.record(product, *operands)(*operands).get()
    assert result.dtype == np.float16
    assert np.array_equal(result, product(x, w))
    assert not in_python


KEYS = [
    lambda i, j: (i,),
    lambda i, j: (slice(None), j),
    lambda i, j: (i, j),
    lambda i, j: (i, slice(None), j),
    lambda i, j: (slice(1, None), i, j),
    lambda i, j: (slice(None), i, slice(None, None, -2), j),
    lambda i, j: (..., i),
    lambda i, j: (slice(None), i, ..., j),
    lambda i, j: (slice(None), i, ..., j, slice(None)),
    lambda i, j: (i[:, None], j),
    lambda i, j: (1, ..., j),
    lambda i, j: (slice(None), -2, i, j),
]


@pytest.mark.parametrize("key", KEYS)
def test_reading_and_writing_at_indices(native, in_python, key):
    x = np.arange(4 * 5 * 4 * 6, dtype=np.int16).reshape(4, 5, 4, 6)
    i, j = np.array([-1, 0, 2]), np.array([3, 1, 0], np.uint8)

    def swap(x, i, j, row):
        picked = x[key(i, j)]
        x[key(i, j)] = -picked
        x[key(j, i)] = row
        return picked

    expected, held = x.copy(), native.tensor(x)
    row = np.arange(x[key(j, i)].shape[-1], dtype=np.int16)
    result = native.record(swap, held, i, j, row)(held, i, j, row)
    assert np.array_equal(result.get(), swap(expected, i, j, row))
    assert np.array_equal(held.get(), expected)
    assert not in_python


@pytest.mark.parametrize("bad", [4, -5, 2**62])
def test_an_index_out_of_range_fails_the_call_and_names_it(native, bad):
    def write(x, i):
        x[i] = x[:2] + 1

    for step in (lambda x, i: x[i] + 1, write):
        x, i = native.zeros((4, 3)), native.tensor([0, bad])
        result = native.record(step, x, i)(x, i)
        with pytest.raises(ta.InvalidArgument, match=str(bad)):
            (x if result is None else result).get()


@pytest.mark.parametrize("huge", [2**63, -(2**70), 10**400], ids=["2**63", "-2**70", "10**400"])
@pytest.mark.parametrize("is_view", [False, True])
def test_a_number_that_fits_no_word_acts_as_it_does_op_by_op(either, huge, is_view):
    s, values = either, np.arange(8, dtype=np.float32).reshape(1, 2, 4)
    x = s.tensor(values[:, ::-1])[:, ::-1] if is_view else s.tensor(values)
    take = s.record(lambda x, i: s.take(x, i, axis=1), x, 0)
    with pytest.raises(ta.InvalidArgument, match="out of range for axis 1"):
        take(x, huge).get()
    assert np.array_equal(take(x, 1).get(), values[:, 1])
    mean = s.record(lambda x, n: s.attention(x, x, x, lengths=n, scale=0), x, 1)
    assert np.allclose(mean(x, huge).get(), values.mean(1) if huge > 0 else 0)


@pytest.mark.parametrize(("keys", "releases"), [(8, 1), (1 << 16, 2)])
def test_a_brief_call_does_not_make_a_long_attention_keep_the_gil(
    native, monkeypatch, keys, releases
):
    s, without_gil, original = native, [], player.call_blas
    monkeypatch.setattr(player, "perf_counter", lambda: 0.0)  # Every call seems brief.
    monkeypatch.setattr(
        player, "call_blas", lambda *call: (without_gil.append(call), original(*call))[1]
    )
    q, cache = s.ones((1, 1, 8), np.float32), s.ones((1, keys, 8), np.float32)
    step = s.record(lambda n: s.attention(q, cache, cache, lengths=n), 1)
    for length in (1, keys):
        assert np.allclose(step(length).get(), 1)
    assert len(without_gil) == releases


def test_the_last_value_for_an_element_wins_whatever_the_strides(either):
    def write(x, i, j, values):
        x[i.T[::-1], j[::-1]] = values.T[::-1]

    rng = np.random.default_rng(3)
    for shapes in [((3, 4), (4, 3)), ((3, 1), (4, 1)), ((1, 3, 4), (4, 1, 2))] * 4:
        i, j = (rng.integers(0, 2, shape) for shape in shapes)
        rows, columns = np.broadcast_arrays(i.T[::-1], j[::-1])
        values = np.arange(rows.size).reshape(rows.shape[::-1])
        expected = np.zeros((2, 2), values.dtype)
        for at in np.ndindex(rows.shape):
            expected[rows[at], columns[at]] = values.T[::-1][at]
        x, *rest = map(either.tensor, (np.zeros_like(expected), i, j, values))
        either.record(write, x, *rest)(x, *rest)
        assert np.array_equal(x.get(), expected)
