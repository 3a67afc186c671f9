"""The trials of linear, attention, rms_norm and silu catch the slips that a kernel invites."""

from functools import partial

import numpy as np
import pytest

import tensact as ta
from tensact.testing import ConformanceError, check_backend
from tensact.testing.conformance.samples import E4M3


def flushes_float8_subnormals(s, x, weight, bias, scale):
    if weight.dtype == E4M3:
        weight = np.where(np.abs(weight.astype("f")) < 2**-6, np.zeros((), E4M3), weight)
    return s.linear(x, weight, bias, scale=scale)


def reads_float8_nan_as_a_number(s, x, weight, bias, scale):
    if weight.dtype == E4M3:
        weight = np.nan_to_num(weight.astype("f"), nan=448).astype(E4M3)
    return s.linear(x, weight, bias, scale=scale)


def rounds_the_scale(s, x, weight, bias, scale):
    return s.linear(x, weight, bias, scale=np.asarray(scale).astype(x.dtype))


def rounds_before_the_bias(s, x, weight, bias, scale):
    return s.add(s.linear(x, weight, scale=scale), bias)


def interleaves_heads(s, q, k, v, **keywords):
    heads = np.arange(q.shape[-3]) % k.shape[-3]
    return s.attention(q, k.take(heads, -3), v.take(heads, -3), **keywords)


def puts_the_queries_first(s, q, k, v, causal, lengths, scale):
    lengths = q.shape[-2] if causal and isinstance(lengths, int) and lengths == 2**62 else lengths
    return s.attention(q, k, v, causal=causal, lengths=lengths, scale=scale)


def wraps_lengths(s, q, k, v, lengths, **keywords):
    lengths = lengths.astype(np.int64) if isinstance(lengths, np.ndarray) else lengths
    return s.attention(q, k, v, lengths=lengths, **keywords)


def masks_values_by_a_zero_weight(s, q, k, v, **keywords):
    result = s.attention(q, k, v, **keywords)
    unseen = np.repeat((0 * v).sum(-2, keepdims=True), q.shape[-3] // v.shape[-3], -3)
    return np.where(np.isfinite(result), result + unseen.astype(result.dtype), result)


def squares_in_16_bits(s, x, weight, eps):
    result = s.rms_norm(x, weight, eps=eps)
    return np.where(np.isinf(x * x).any(-1, keepdims=True) & np.isfinite(result), 0, result)


def loses_the_negative_tail(s, x):
    return np.where(x < -30, 0, s.silu(x))


@pytest.mark.parametrize(
    ("name", "dtype", "bug"),
    [
        ("linear", "float32", flushes_float8_subnormals),
        ("linear", "float32", reads_float8_nan_as_a_number),
        ("linear", "float16", rounds_the_scale),
        ("linear", "bfloat16", rounds_before_the_bias),
        ("attention", "bfloat16", interleaves_heads),
        ("attention", "float32", puts_the_queries_first),
        ("attention", "float32", wraps_lengths),
        ("attention", "float32", masks_values_by_a_zero_weight),
        ("rms_norm", "float16", squares_in_16_bits),
        ("silu", "float32", loses_the_negative_tail),
    ],
)
def test_a_slip_shows_as_a_wrong_element(name, dtype, bug):
    with ta.CpuBackend().scope() as cpu:
        session = ta.BackendSession(cpu)
        setattr(session, name, partial(bug, cpu))
        with pytest.raises(ConformanceError) as caught:
            check_backend(session, name, dtypes=[dtype])
    assert any("are wrong" in failure for failure in caught.value.report.failed[name])
