"""attention, rms_norm and silu, alone and in a recorded decoding step, against float64 NumPy."""

import ml_dtypes
import numpy as np
import pytest
from stream_control import launched

from tensact.backends.cuda import attention, graphs, launch
from tensact.backends.system import process_role

BF16 = ml_dtypes.bfloat16


@pytest.fixture
def s(cuda, rt):
    return rt.spawn(cuda).session()


@pytest.fixture
def captures(monkeypatch):
    found, capture = [], graphs._captured
    monkeypatch.setattr(process_role, "is_worker", True)
    monkeypatch.setattr(graphs, "_captured", lambda x: found.append(capture(x)) or found[-1])
    return found


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng((seed, *shape)).standard_normal(shape).astype(dtype)


def assert_close(got, exact, within=1e-5):
    np.testing.assert_allclose(got.get().astype(np.float64), exact, within, within)


class Oracle:
    """The ops in float64, one query at a time."""

    take = staticmethod(np.take)

    @staticmethod
    def linear(x, weight, bias=0, scale=1):
        return x @ weight.astype(np.float64).T * scale + bias

    @staticmethod
    def rms_norm(x, weight=1, eps=1e-5):
        x = x.astype(np.float64)
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + eps) * np.float64(weight)

    @staticmethod
    def silu(x):
        return x * np.exp(-np.logaddexp(0, -x))

    @staticmethod
    def attention(q, k, v, lengths, causal=False, scale=None):
        q, k, v = (x.astype(np.float64) for x in (q, k, v))
        out = np.zeros((*q.shape[:-1], v.shape[-1]))
        for *row, head, query in np.ndindex(q.shape[:-1]):
            length = min(int(np.broadcast_to(lengths, q.shape[:-3])[*row]), k.shape[-2])
            seen = length - causal * (q.shape[-2] - 1 - query)
            if seen > 0:
                own = (*row, head // (q.shape[-3] // k.shape[-3]), slice(seen))
                scores = k[own] @ q[*row, head, query] * (scale or q.shape[-1] ** -0.5)
                weights = np.exp(scores - scores.max())
                out[*row, head, query] = weights @ v[own] / weights.sum()
        return out


@pytest.mark.parametrize("busy_blocks", [1, 512], ids=["whole", "split"])
@pytest.mark.parametrize(("queries", "causal"), [(1, False), (3, True)])
def test_nothing_past_a_length_matters(s, monkeypatch, busy_blocks, queries, causal):
    monkeypatch.setattr(attention, "BUSY_BLOCKS", busy_blocks)
    monkeypatch.setattr(launch, "MAX_BLOCKS", 7)
    lengths = np.array([-(2**63), 0, 2, 32, 33, 2**63 - 1])
    q, k, v = normal(6, 6, queries, 11), 3 * normal(6, 2, 70, 11), normal(6, 2, 70, 5)
    for row, length in enumerate(lengths.clip(0, 70)):
        k[row, :, length:], v[row, :, length:] = np.nan, np.inf
    got = s.attention(*map(s.tensor, (q, k, v)), causal=causal, lengths=s.tensor(lengths))
    assert_close(got, Oracle.attention(q, k, v, lengths, causal))


def test_a_long_prompt_with_wide_values_and_large_scores(s):
    q, k, v = normal(1, 37, 4), normal(1, 37, 4, seed=1), normal(1, 37, 260)
    v[0, -3, 3] = np.nan  # Only the last three queries may see it.
    got = s.attention(*map(s.tensor, (q, k, v)), causal=True, scale=64.0)
    assert_close(got, Oracle.attention(q, k, v, 37, True, 64.0), 1e-4)


def test_keys_that_score_minus_infinity_are_left_out_and_nan_is_kept(s):
    q, k, v = np.ones((2, 1, 1), np.float32), normal(2, 40, 1), normal(2, 40, 2)
    k[0, :35], k[1, 36] = -np.inf, np.nan
    assert_close(s.attention(*map(s.tensor, (q, k, v))), Oracle.attention(q, k, v, 40))


@pytest.mark.parametrize(
    ("dtype", "stored", "lengths", "within"),
    [
        (BF16, BF16, np.array([[3, 2**64 - 1]] * 3, np.uint64), 2**-8),
        (np.float64, np.float16, np.array([[-1, 9], [5, 127], [1, 2]], np.int8), 1e-13),
    ],
)
def test_attention_of_other_dtypes_and_strides(s, dtype, stored, lengths, within):
    q, cache = normal(2, 3, 2, 4, 8, dtype=dtype), normal(2, 2, 3, 40, 2, 16, dtype=stored)

    def operands(xp, q, cache):
        cut = q, cache[0, ..., ::2], cache[1, :, :, ::-1]
        return [xp.permute_dims(x, (1, 0, 3, 2, 4)) for x in cut]

    got = s.attention(*operands(s, s.tensor(q), s.tensor(cache)), lengths=s.tensor(lengths.T).T)
    assert got.dtype == dtype
    assert_close(got, Oracle.attention(*operands(np, q, cache), lengths), within)


def test_rms_norm(s):
    for x in normal(9001), normal(3, 2, 70), normal(3, 0):
        weight = normal(x.shape[-1], dtype=BF16)
        exact = Oracle.rms_norm(x, weight, 0.5) if x.size else x
        assert_close(s.rms_norm(s.tensor(x), s.tensor(weight), eps=0.5), exact)
    x = 1000 * normal(70, 3, dtype=np.float16)  # Its squares overflow float16.
    assert_close(s.rms_norm(s.tensor(x).T, 2), Oracle.rms_norm(x.T, 2), 2**-11)


def test_silu(s):
    x = np.linspace(-80, 80, 321)
    np.testing.assert_allclose(s.silu(s.tensor(x, dtype="float32")).get(), Oracle.silu(x), 1e-6)
    ends = s.silu(s.tensor(np.array([-np.inf, np.inf, np.nan], np.float32)))
    np.testing.assert_array_equal(ends.get(), [0, np.inf, np.nan])


WEIGHT = normal(16, 16, dtype=BF16)


def layers(xp, x, weight, cache, length, scale):
    for _ in range(2):
        q = xp.linear(xp.rms_norm(x), weight, scale=scale).reshape(3, 2, 1, 8)
        x = x + xp.silu(xp.attention(q, cache, cache, lengths=length).reshape(3, 16))
    return x


def test_layers_are_one_graph_whose_numbers_may_change(s, captures):
    given = normal(3, 16), WEIGHT, normal(3, 1, 40, 8)
    tensors = [s.tensor(x) for x in given]
    recorded = s.record(lambda *x: layers(s, *x), *tensors, 1, 1.0)
    for length, scale in (7, 0.25), (39, -0.5), (2**70, 0.125), (-3, 1.0):
        assert_close(recorded(*tensors, length, scale), layers(Oracle, *given, length, scale))
    assert len(captures) == 1


def test_a_graph_uses_weights_and_caches_where_they_lie(s, captures, monkeypatch):
    given = [normal(3, 16), WEIGHT, normal(3, 1, 40, 8)]
    monkeypatch.setattr(graphs, "MAX_GRAPH_BYTES", given[2].nbytes)

    def step(xp, x, weight, cache):
        cache[:, 0, 0] = x[:, :8]
        return layers(xp, x, weight, cache, 9, 0.25)

    def check():
        assert_close(recorded(*tensors), step(Oracle, *given))
        assert_close(tensors[2], given[2])

    tensors = [s.tensor(x) for x in given]
    recorded = s.record(lambda *x: step(s, *x), *tensors)
    check()
    tensors[1][0], given[1] = 0, WEIGHT * (np.arange(16) > 0)[:, None].astype(BF16)
    check()
    first_cache, left_as = tensors[2], given[2]  # Held, so that no new one takes its address.
    for at in 0, 2, 1:
        given[at] = normal(*given[at].shape, dtype=given[at].dtype, seed=1)
        tensors[at] = s.tensor(given[at])
        check()
    assert_close(first_cache, left_as)
    assert len(captures) == 1


def test_a_loop_over_a_large_half_is_a_graph_that_holds_no_copy_of_it(s, captures, monkeypatch):
    stored, start = normal(256, 256, dtype=BF16), normal(256)
    monkeypatch.setattr(graphs, "MAX_GRAPH_BYTES", stored.nbytes)
    weight, exact = s.tensor(stored), stored.astype(np.float64) / 16
    _, x = s.while_loop(lambda x: x[0] < 2, lambda x: (x[0] + 1, weight @ x[1] / 16), (0, start))
    assert_close(x, exact @ exact @ start)
    assert len(captures) == 1


@pytest.mark.parametrize("is_recorded", [False, True])
def test_layers_neither_wait_nor_upload(double, rt, is_recorded):
    s = rt.spawn("cuda:0").session()
    given = normal(3, 16), WEIGHT, normal(3, 1, 40, 8), np.array([1, 40, 7])
    tensors = [s.tensor(x) for x in given]

    def step(*x):
        return layers(s, *x, 0.25)

    step = s.record(step, *tensors) if is_recorded else step
    step(*tensors).get()
    double.hold()
    before = double.copies.copy()
    result = step(*tensors)
    launched(s)
    assert double.copies == before
    double.release()
    assert_close(result, layers(Oracle, *given, 0.25))


def test_a_recorded_decoding_step_updates_its_cache_in_place(s):
    def step(xp, table, cache, rows, tokens, positions):
        x = xp.take(table, tokens, 0)
        q = xp.linear(xp.rms_norm(x), table, scale=0.25).reshape(3, 2, 1, 8)
        cache[rows, :, positions] = q[:, :1, 0] * 2
        mixed = xp.attention(q, cache, cache, lengths=positions + 1, causal=True)
        return xp.linear(xp.silu(mixed.reshape(3, 16)) + x, table)

    cache, rows = np.full((3, 1, 40, 8), np.nan), np.arange(3)
    kept = s.tensor(WEIGHT, dtype="float32"), s.tensor(cache, dtype="float32"), s.tensor(rows)
    recorded = s.record(lambda *x: step(s, *kept, *x), rows, rows)
    for positions in np.array([[0, 0, 0], [1, 1, 0], [2, 0, 1], [3, 1, 2]]):
        tokens = 5 * rows + positions
        exact = step(Oracle, WEIGHT.astype(np.float64), cache, rows, tokens, positions)
        assert_close(recorded(tokens, positions), exact, 1e-4)
    assert_close(kept[1], cache)
