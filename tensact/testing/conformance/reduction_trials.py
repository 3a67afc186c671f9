"""Trials of the reductions, and of the composite ops that are built on them."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from tensact.tensors.dtypes import DType, HostArray
from tensact.testing.conformance.expected import exactly
from tensact.testing.conformance.layouts import Placed, compact, under_every_layout
from tensact.testing.conformance.neural_oracle import (
    near,
    plain_gelu,
    true_layer_norm,
    true_softmax,
)
from tensact.testing.conformance.reduction_oracle import PICKING, REDUCTIONS, reduced
from tensact.testing.conformance.samples import (
    ARITHMETIC,
    COMPLEXES,
    FLOATS,
    edges,
    sample,
)
from tensact.testing.conformance.trial import Trial, Trials


def edge_pairs(name: str, dtype: DType) -> HostArray:
    """Every pair of edge values, one a row."""
    values = edges(dtype)
    if name not in PICKING and dtype in FLOATS:  # Whether a sum overflows is left open.
        values = np.array([0, 1, -2.5, np.inf, -np.inf, np.nan], dtype)
    return np.array(list(itertools.product(values, repeat=2)), dtype)


def _reduction(name: str, dtype: DType) -> Iterator[Trial]:
    if dtype not in ARITHMETIC or (name in PICKING and dtype in COMPLEXES):
        return

    def trial(x: Placed, axis: Any, keepdims: bool = False) -> Trial:
        return Trial(reduced(name, x.values, axis, keepdims), x, axis=axis, keepdims=keepdims)

    a = sample((2, 3, 4), dtype)
    for turn, axis in enumerate([None, 0, -1, 1, (), (2, 0), None]):
        yield trial(compact(a), axis, turn > 2)
    for x, axis in itertools.product(under_every_layout(a)[1:], [None, 1]):
        yield trial(x, axis)
    yield trial(compact(sample((), dtype)), None)
    yield trial(compact(sample((0, 3), dtype)), 1)
    if name not in PICKING:
        yield trial(compact(sample((0, 3), dtype)), 0)
    if dtype not in COMPLEXES:
        yield trial(compact(edge_pairs(name, dtype)), 1)
    if name == "sum" and dtype in FLOATS[:2]:  # A 16-bit total would stall long before.
        yield Trial(exactly(np.full(2, 4096, dtype)), np.ones((4096, 2), dtype), axis=0)
    if name in ("sum", "prod") and dtype in FLOATS:  # Each term is converted first.
        due = np.int32(5 if name == "sum" else 6)
        yield Trial(exactly(due), np.array([2.75, 3.75], dtype), dtype=due.dtype)


def _cumulative_sum(dtype: DType) -> Iterator[Trial]:
    def trial(x: Placed, axis: int | None = None, include_initial: bool = False) -> Trial:
        """Each running sum is the plain sum of its terms, with zeros in place of the later ones."""
        terms = np.moveaxis(np.atleast_1d(x.values), axis or 0, -1)
        counts = np.arange(0 if include_initial else 1, terms.shape[-1] + 1)
        is_counted = np.arange(terms.shape[-1]) < counts[:, None]
        padded = np.where(is_counted, terms[..., None, :], np.zeros((), dtype))
        due = reduced("sum", np.moveaxis(padded, -2, (axis or 0) % terms.ndim), -1)
        return Trial(due, x, axis=axis, include_initial=include_initial)

    if dtype not in ARITHMETIC:
        return
    for turn, x in enumerate(under_every_layout(sample((2, 3, 4), dtype))):
        yield trial(x, turn % 3 - 1, bool(turn % 2))
    for shape, include_initial in itertools.product([(), (5,), (0,)], [False, True]):
        yield trial(compact(sample(shape, dtype)), None, include_initial)
    if dtype not in COMPLEXES:
        yield trial(compact(edge_pairs("sum", dtype)), 1)
    if dtype in FLOATS:  # Each term is converted first.
        due = np.array([2, 5], np.int32)
        yield Trial(exactly(due), np.array([2.75, 3.75], dtype), dtype=due.dtype)


def _rows(dtype: DType) -> list[Placed]:
    if dtype not in FLOATS:
        return []
    rows = [[1, -np.inf, 2], [-np.inf] * 3, [1, np.nan, 2], [1, np.inf, 2], [996, 1000, 1008]]
    special = [np.array(rows, dtype), sample((0, 3), dtype)]
    return [*under_every_layout(sample((2, 5, 3), dtype)), *map(compact, special)]


def _softmax(dtype: DType) -> Iterator[Trial]:
    for x, axis in itertools.product(_rows(dtype), [-1, 0]):
        yield Trial(near(true_softmax(x.values, axis), dtype), x, axis=axis)


def _layer_norm(dtype: DType) -> Iterator[Trial]:
    weight, bias = sample((2, 3), dtype, 1)
    for x in _rows(dtype):
        yield Trial(near(true_layer_norm(x.values), dtype), x)
        due = true_layer_norm(x.values, weight, bias, 0.25)
        yield Trial(near(due, dtype), x, weight, bias, eps=0.25)


def _gelu(dtype: DType) -> Iterator[Trial]:
    if dtype in FLOATS:
        for x, form in itertools.product([*_rows(dtype), compact(sample((), dtype))], _FORMS):
            yield Trial(near(plain_gelu(x.values, form), dtype), x, approximate=form)


_FORMS = ("none", "tanh")

TRIALS: dict[str, Trials] = {
    **{name: partial(_reduction, name) for name in REDUCTIONS},
    "cumulative_sum": _cumulative_sum,
    "softmax": _softmax,
    "layer_norm": _layer_norm,
    "gelu": _gelu,
}
