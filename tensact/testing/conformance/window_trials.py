"""Trials of top_k, convolution and pooling."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensact.tensors.dtypes import DType
from tensact.testing.conformance import window_oracle as oracle
from tensact.testing.conformance.layouts import Placed, compact, laid_out, under_every_layout
from tensact.testing.conformance.samples import (
    ARITHMETIC,
    BOOL,
    COMPLEXES,
    edges,
    sample,
    with_extremes,
)
from tensact.testing.conformance.trial import Trial, Trials
from tensact.testing.conformance.window_oracle import Axis


def _top_k(dtype: DType) -> Iterator[Trial]:
    def trial(x: Placed, k: int, axis: int, mode: str) -> Trial:
        due = oracle.top_k(x.values, k, axis, mode)
        return Trial(lambda *_: due, x, k, axis=axis, mode=mode)

    if dtype not in ARITHMETIC or dtype in COMPLEXES:
        return
    modes = ("largest", "smallest")
    for turn, x in enumerate(under_every_layout(sample((3, 4, 5), dtype))):
        yield trial(x, 2, turn % 3 - 1, modes[turn % 2])
    ties = np.tile(edges(dtype), 3)
    for k, mode in itertools.product([0, 1, 2, 5, len(ties) - 1], modes):
        yield trial(compact(np.stack([ties, ties[::-1]])), k, -1, mode)
    yield trial(compact(sample((0, 3), dtype)), 2, 1, "largest")


def _cases(dtype: DType) -> Iterator[tuple[Placed, list[Axis]]]:
    """Operands of four channels, and how a window moves over each."""
    for x in under_every_layout(sample((2, 4, 3, 4), dtype)):
        yield x, [(2, 1, 1, 0, 0), (3, 2, 1, 1, 2)]
    yield compact(with_extremes((1, 4, 9), dtype)), [(3, 1, 2, 2, 1)]
    yield compact(sample((1, 4, 9), dtype)), [(7, 1, 1, 0, 0)]
    yield compact(sample((1, 4, 2, 3), dtype)), [(1, 1, 1, 0, 0)] * 2
    yield compact(sample((1, 4, 2, 2, 3), dtype)), [(2, 2, 1, 0, 0)] * 3
    yield compact(sample((0, 4, 3), dtype)), [(2, 1, 1, 0, 0)]


def _keywords(axes: list[Axis]) -> dict[str, Any]:
    window, stride, dilation, low, high = zip(*axes, strict=True)
    padding = tuple(zip(low, high, strict=True))
    return {"window": window, "stride": stride, "dilation": dilation, "padding": padding}


def _conv(dtype: DType) -> Iterator[Trial]:
    if dtype not in ARITHMETIC or dtype == BOOL:
        return
    for turn, (x, axes) in enumerate(_cases(dtype)):
        keywords, groups = _keywords(axes), (1, 2, 4)[turn % 3]
        weight = sample((4, 4 // groups, *keywords.pop("window")), dtype, 1)
        bias = sample(4, dtype, 2) if turn % 2 else None
        due = oracle.conv(x.values, weight, np.zeros(4, dtype) if bias is None else bias, axes)
        yield Trial(due, x, laid_out(weight, turn), bias, groups=groups, **keywords)


def _max_pool(dtype: DType) -> Iterator[Trial]:
    if dtype in ARITHMETIC and dtype not in COMPLEXES:
        extremes: tuple[Placed, list[Axis]] = compact(edges(dtype)[None, None]), [(2, 1, 1, 1, 1)]
        for x, axes in [*_cases(dtype), extremes]:
            yield Trial(oracle.max_pool(x.values, axes), x, **_keywords(axes))


def _avg_pool(dtype: DType) -> Iterator[Trial]:
    if dtype in ARITHMETIC:
        for turn, (x, dilated) in enumerate(_cases(dtype)):
            axes = [(size, stride, 1, low, high) for size, stride, _, low, high in dilated]
            keywords, counted = _keywords(axes), bool(turn % 2)
            del keywords["dilation"]
            due = oracle.avg_pool(x.values, axes, counted)
            yield Trial(due, x, count_include_pad=counted, **keywords)


TRIALS: dict[str, Trials] = {
    "top_k": _top_k,
    "conv": _conv,
    "max_pool": _max_pool,
    "avg_pool": _avg_pool,
}
