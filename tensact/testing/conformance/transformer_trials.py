"""Trials of `linear`, `attention`, `rms_norm` and `silu`."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensact.tensors.dtypes import DType, HostArray
from tensact.testing.conformance.expected import exactly
from tensact.testing.conformance.layouts import Placed, laid_out, repeated, under_every_layout
from tensact.testing.conformance.samples import E4M3, E5M2, FLOATS, edges, sample, wide
from tensact.testing.conformance.transformer_oracle import ORACLES
from tensact.testing.conformance.trial import Trial, Trials

_FLOAT8S = [E4M3, E5M2]
# Longer than the widest vector of bytes, and no multiple of any.
_LONG = 67


def _trial(name: str, *given: Any, **keywords: Any) -> Trial:
    def values(x: Any) -> Any:
        return x.values if isinstance(x, Placed) else x

    due = ORACLES[name](*map(values, given), **{key: values(x) for key, x in keywords.items()})
    return Trial(due, *given, **keywords)


def _times(array: HostArray, factor: float) -> HostArray:
    return (wide(array) * factor).astype(array.dtype)


def _with(array: HostArray, key: Any, value: Any) -> HostArray:
    changed = array.copy()
    changed[key] = value
    return changed


def _linear(dtype: DType) -> Iterator[Trial]:
    if dtype in _FLOAT8S:
        yield from _products(np.dtype(np.float32), dtype)
        for of_x in FLOATS:
            yield from _stored_weights(of_x, dtype)
    elif dtype in FLOATS:
        yield from _products(dtype, dtype)
        for of_weight in (*FLOATS, E4M3):
            yield from _stored_weights(dtype, of_weight)
        yield from _biases_and_scales(dtype)


def _products(dtype: DType, of_weight: DType) -> Iterator[Trial]:
    x, weight = sample((3, 4), dtype), sample((5, 4), of_weight, 1)
    bias, scale = sample(5, dtype, 2), sample((5, 1), "float32", 3)
    for turn, placed in enumerate(under_every_layout(x)):
        others = laid_out(weight, 2 * turn), laid_out(bias, turn + 2)
        yield _trial("linear", placed, *others, scale=laid_out(scale, turn + 3))
    yield _trial("linear", x, repeated(weight[:1], (5, 4)), repeated(bias[:1], (5,)))
    shapes = [(_LONG,), (2, _LONG), (2, 1, 3, 4), (18, 4), (0, 4), (3, 0), (0,)]
    for shape, outputs in [*((shape, 5) for shape in shapes), ((3, 4), 1), ((3, 4), 0)]:
        operands = sample(shape, dtype), sample((outputs, shape[-1]), of_weight, 1), bias[:outputs]
        yield _trial("linear", *operands, scale=scale[:outputs])
    # Each reaches its own row or column alone.
    yield _trial("linear", _with(x, np.s_[:2, 1], [np.nan, np.inf]), _with(weight, (0, 1), 0))
    yield _trial("linear", x, weight, _with(bias, 0, -np.inf), scale=_with(scale, 1, np.nan))
    if dtype.itemsize == 2:  # A 16-bit total would stall long before.
        ones = np.ones((1, 4096), dtype)
        yield Trial(exactly(np.full((1, 1), 4096, dtype)), ones, ones)


def _stored_weights(dtype: DType, of_weight: DType) -> Iterator[Trial]:
    x, weight = sample((2, _LONG), dtype), sample((3, _LONG), of_weight, 1)
    yield _trial("linear", x, weight)
    # As `quantize` scales them, by tensor and by row. These scales are no normal float16.
    large, scales = _times(weight, 100), np.abs(sample((3, 1), "float32", 2)) / 50_000
    for scale in np.array(scales[0, 0]), scales:
        yield _trial("linear", x, large, sample(3, dtype, 3) / dtype.type(64), scale=scale)
    # One special value in each row, so that none hides another: for float8, all that there are.
    is_float8 = of_weight in _FLOAT8S
    special = np.arange(256, dtype=np.uint8).view(of_weight) if is_float8 else edges(of_weight)
    rows = np.arange(len(special))
    weight = _with(np.zeros((len(rows), _LONG), of_weight), (rows, 7 * rows % _LONG), special)
    yield _trial("linear", np.ones(_LONG, dtype), weight)
    if is_float8 and dtype != np.float16:  # A shortcut in widening must not narrow x's range.
        for factor in 1e-25, 1e25:
            yield _trial("linear", _times(x, factor), large)


def _biases_and_scales(dtype: DType) -> Iterator[Trial]:
    x, weight = sample((2, 4), dtype), sample((3, 4), dtype, 1)
    yield _trial("linear", x, weight, 0.1, scale=-3)
    yield _trial("linear", x, weight, np.array(0.5, dtype), scale=np.full(1, 0.1, dtype))
    for other in FLOATS:  # A bias promotes the result, and a scale never does.
        yield _trial("linear", x, weight, sample(3, other, 2))
        yield _trial("linear", x, weight, scale=sample((1, 1), other, 2))
        yield _trial("linear", x, weight, other.type(0.1), scale=np.float64(0.3))


def _heads(dtype: DType, q: tuple[int, ...], k: tuple[int, ...], features: int) -> list[HostArray]:
    """q, k and v. `k` is the shape of its last three axes, and `features` is v's."""
    k = (*q[:-3], *k)
    return [sample(shape, dtype, at) for at, shape in enumerate([q, k, (*k[:-1], features)])]


_ATTENTION_SHAPES = [
    ((3, 1, _LONG), (1, 5, _LONG), _LONG),  # One step of decoding.
    ((1, 2, 2), (1, _LONG, 2), 1),
    ((2, 1, 2, 5, 1), (2, 3, 1), 2),  # More queries than keys.
    ((2, 2, 3), (1, 0, 3), 2),
    ((2, 0, 3), (1, 4, 3), 2),
    ((0, 2, 3), (1, 4, 3), 2),
    ((2, 2, 3), (1, 4, 3), 0),
    ((0, 2, 2, 3), (1, 4, 3), 2),
]


def _attention(dtype: DType) -> Iterator[Trial]:
    if dtype not in FLOATS:
        return
    q, k, v = _heads(dtype, (2, 4, 3, 4), (2, 5, 4), 3)
    for turn, placed in enumerate(under_every_layout(q)):
        others = laid_out(k, turn + 1), laid_out(v, turn + 3)
        lengths = laid_out(np.array([4, 2]), turn)
        yield _trial("attention", placed, *others, causal=bool(turn % 2), lengths=lengths)
    yield _trial("attention", q, repeated(k[:1], k.shape), repeated(v[:1], v.shape), scale=-0.3)
    yield _trial("attention", q, k, v, scale=0.0)
    for shapes, causal in itertools.product(_ATTENTION_SHAPES, [False, True]):
        yield _trial("attention", *_heads(dtype, *shapes), causal=causal)
    for at, other in enumerate(x for x in FLOATS if x != dtype):
        mixed = [x.astype(other) if place == at else x for place, x in enumerate([q, k, v])]
        yield _trial("attention", *mixed, causal=True)
    yield from _lengths(q, k, v)
    yield from _extreme_scores(q, k, v)


def _lengths(q: HostArray, k: HostArray, v: HostArray) -> Iterator[Trial]:
    numbers = [3, 0, -1, 2**70, -(2**70), np.uint8(4), np.array(2, np.int32)]
    arrays = [
        np.array([-128, 127], np.int8),
        np.array([1, 2**64 - 1], np.uint64),
        np.array([-(2**63), 2**32 + 1]),
        np.array([0, 4], np.uint8),
        repeated(np.array([3]), (2,)),
    ]
    for turn, lengths in enumerate([*numbers, *arrays]):
        yield _trial("attention", q, k, v, causal=turn % 3 != 2, lengths=lengths)
    for junk, causal in itertools.product([np.nan, np.inf], [False, True]):
        cache = [_with(_with(x, np.s_[0, :, 4:], junk), 1, junk) for x in (k, v)]
        yield _trial(
            "attention", _with(q, 1, junk), *cache, causal=causal, lengths=np.array([4, 0])
        )


def _extreme_scores(q: HostArray, k: HostArray, v: HostArray) -> Iterator[Trial]:
    # exp of these overflows, or underflows for every key, unless the greatest is subtracted.
    for scale in 200.0, -200.0:
        yield _trial("attention", np.abs(q), np.abs(k), v, causal=True, scale=scale)
    yield _trial("attention", _with(q, (0, 1, 1, 2), np.nan), k, v)
    yield _trial("attention", q, _with(k, (0, 1, 3, 2), np.nan), v, causal=True)
    yield _trial("attention", q, _with(k, (0, 1, 0, 2), np.inf), v)
    # Not causal, because whether these reach a query that they are hidden from is left open.
    yield _trial("attention", q, k, _with(v, np.s_[1, 0, 2, :2], [np.nan, -np.inf]))


def _rms_norm(dtype: DType) -> Iterator[Trial]:
    if dtype not in FLOATS:
        return
    x, weight = sample((2, 5, 3), dtype), sample(3, dtype, 1)
    for turn, placed in enumerate(under_every_layout(x)):
        yield _trial("rms_norm", placed, laid_out(weight, turn + 2), eps=0.25)
    for shape in [(_LONG,), (3, 1), (0, 3), (3, 0)]:
        yield _trial("rms_norm", sample(shape, dtype), sample(shape[-1], dtype, 1))
    yield _trial("rms_norm", x, -2.5)
    for other in FLOATS:
        yield _trial("rms_norm", x, sample(3, other, 1))
        yield _trial("rms_norm", x, other.type(0.1))
    # The squares of the last two rows are beyond float16.
    rows = [[0, 0, 0], [1, np.nan, 2], [1, -np.inf, 2], [996, -1000, 6e4], [1e-4, 2e-4, 0]]
    for eps in 1e-5, 0.0:
        yield _trial("rms_norm", np.array(rows, dtype), eps=eps)


def _silu(dtype: DType) -> Iterator[Trial]:
    if dtype not in FLOATS:
        return
    tails = np.geomspace(0.01, 2000, _LONG)
    others = [sample((), dtype), sample((0, 3), dtype), edges(dtype), np.r_[tails, -tails]]
    for x in [*under_every_layout(sample((3, 4), dtype)), *(x.astype(dtype) for x in others)]:
        yield _trial("silu", x)


TRIALS: dict[str, Trials] = {
    "linear": _linear,
    "attention": _attention,
    "rms_norm": _rms_norm,
    "silu": _silu,
}
