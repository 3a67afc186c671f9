"""Trials of the ops that make tensors or move their elements."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from tensact.tensors.dtypes import DType, HostArray
from tensact.testing.conformance.elementwise_trials import converted
from tensact.testing.conformance.expected import exactly
from tensact.testing.conformance.layouts import (
    LAYOUTS,
    Placed,
    compact,
    laid_out,
    part,
    under_every_layout,
)
from tensact.testing.conformance.samples import (
    ARITHMETIC,
    BOOL,
    COMPLEXES,
    INEXACT,
    INTEGERS,
    edges,
    sample,
)
from tensact.testing.conformance.trial import Trial, Trials, different


def awkward(shape: tuple[int, ...], dtype: DType) -> HostArray:
    """Ordinary values with the dtype's edges among them, which an op that only moves must keep."""
    array = sample(shape, dtype)
    if dtype not in (BOOL, *COMPLEXES):
        thirds = array.reshape(-1)[1::3]
        thirds[...] = np.resize(np.roll(edges(dtype), 1), thirds.shape)
    return array


def operands(dtype: DType, shape: tuple[int, ...], *others: tuple[int, ...]) -> list[Placed]:
    """`shape` under every layout, and then the other shapes."""
    compacts = [compact(awkward(other, dtype)) for other in others]
    return under_every_layout(awkward(shape, dtype)) + compacts


def _filled(value: int, dtype: DType) -> Iterator[Trial]:
    for shape in [(2, 3), (), (0, 2)]:
        yield Trial(exactly(np.full(shape, value).astype(dtype)), shape, dtype)


def _full(dtype: DType) -> Iterator[Trial]:
    for value in awkward((9,), dtype):
        for shape in [(2, 3), (), (0, 2)]:
            yield Trial(exactly(np.full(shape, value, dtype)), shape, value.item(), dtype)


def _arange(dtype: DType) -> Iterator[Trial]:
    if dtype not in ARITHMETIC or dtype == BOOL:
        return
    bounds: list[tuple[Any, ...]] = [(0, 5, 1), (9, 1, -3), (4, 4, 1)]
    if dtype in INEXACT:
        bounds.append((-1, 1, 0.25))
    else:
        bounds.append((np.iinfo(dtype).max - 3, np.iinfo(dtype).max, 1))
    for each in bounds:
        values = np.array(range(*each), dtype) if dtype in INTEGERS else np.arange(*each)
        yield Trial(exactly(values.astype(dtype)), *each, dtype)


def _copy(dtype: DType) -> Iterator[Trial]:
    for x in operands(dtype, (3, 4), (), (0, 2)):
        yield Trial(exactly(x.values), x)


def _assign(dtype: DType) -> Iterator[Trial]:
    for turn, x in enumerate(operands(dtype, (3, 4), (), (0, 2))):
        yield Trial(exactly(x.values), laid_out(different(x.values), turn + 1), x)
    old, row, floats = sample((3, 4), dtype), sample(4, dtype, 1), awkward((3, 4), INEXACT[2])
    yield Trial(exactly(np.broadcast_to(row, (3, 4))), old, row)
    yield Trial(exactly(np.ones_like(old)), laid_out(old, 3), 1)
    yield Trial(exactly(converted(floats, dtype)), old, floats)
    whole = awkward((9,), dtype)
    for written, read in [np.s_[1:, :-1], np.s_[:-1, 1:], np.s_[:, ::-1]]:
        yield Trial(exactly(whole[read]), part(whole, written), part(whole, read))


_DIAGONALS = [(0, -2, -1), (1, 2, 0), (-1, 0, 1)]


def _diagonal(dtype: DType) -> Iterator[Trial]:
    for x in operands(dtype, (2, 3, 4), (2, 0, 3)):
        for offset, axis1, axis2 in [*_DIAGONALS, (9, 1, 2)]:
            due = np.diagonal(x.values, offset, axis1, axis2)
            yield Trial(exactly(due), x, offset=offset, axis1=axis1, axis2=axis2)


def _embed_diagonal(dtype: DType) -> Iterator[Trial]:
    for x in operands(dtype, (2, 3), (2, 0)):
        for offset, axis1, axis2 in _DIAGONALS:
            steps, side = np.arange(x.shape[-1]), x.shape[-1] + abs(offset)
            due = np.zeros((2, side, side), dtype)
            due[:, steps + max(-offset, 0), steps + max(offset, 0)] = x.values
            due = np.moveaxis(due, (1, 2), (axis1, axis2))
            yield Trial(exactly(due), x, offset=offset, axis1=axis1, axis2=axis2)


def _triangle(name: str, dtype: DType) -> Iterator[Trial]:
    for x in operands(dtype, (2, 3, 4), (0, 3)):
        for k in (0, -1, 2, 9):
            yield Trial(exactly(getattr(np, name)(x.values, k)), x, k=k)


def _joined(name: str, dtype: DType) -> Iterator[Trial]:
    join = np.stack if name == "stack" else np.concatenate
    for turn, x in enumerate(operands(dtype, (3, 4), (0, 2), () if name == "stack" else (1,))):
        other = laid_out(sample(x.shape, dtype, 1), turn + 1)
        for axis in (0, -1):
            yield Trial(
                exactly(join([x.values, other.values, x.values], axis)), [x, other, x], axis
            )
        yield Trial(exactly(join([x.values])), [x])
    if dtype in ARITHMETIC:
        a, flags = sample(3, dtype), sample(3, BOOL)
        yield Trial(exactly(join([flags.astype(dtype), a])), [flags, a])


def _padded(a: HostArray, value: Any, *amounts: tuple[int, ...]) -> HostArray:
    for axis, (low, high, gap) in enumerate(zip(*amounts, strict=True)):
        a = np.moveaxis(a, axis, 0)
        length = low + len(a) + max(len(a) - 1, 0) * gap + high
        result = np.full((length, *a.shape[1:]), value, a.dtype)
        for at, row in enumerate(a):
            if 0 <= (place := low + at * (gap + 1)) < length:
                result[place] = row
        a = np.moveaxis(result, 0, axis)
    return a


def _pad(dtype: DType) -> Iterator[Trial]:
    one = np.ones((), dtype)
    for x in operands(dtype, (3, 4), (0, 4)):
        for amounts in [((1, 0), (2, 1), (0, 0)), ((1, -2), (0, -1), (1, 2)), ((0, 0),) * 3]:
            yield Trial(exactly(_padded(x.values, 0, *amounts)), x, *amounts)
            yield Trial(exactly(_padded(x.values, 1, *amounts)), x, *amounts, value=one)
    yield Trial(exactly(one), one, (), ())


def _get_element(dtype: DType) -> Iterator[Trial]:
    for x in operands(dtype, (3, 4), ()):
        for position in {0, x.values.size // 2, x.values.size - 1}:
            yield Trial(exactly(x.values.ravel()[position]), x, position)


def _set_element(dtype: DType) -> Iterator[Trial]:
    for shape, position in [((3, 4), 6), ((), 0)]:
        for layout in LAYOUTS:
            old = awkward(shape, dtype)
            due = old.copy()
            due.reshape(-1)[position] = value = different(old).ravel()[position]
            yield Trial(exactly(due), layout(old), position, value.item())
            yield Trial(exactly(due), layout(old), position, np.asarray(value))


TRIALS: dict[str, Trials] = {
    "zeros": partial(_filled, 0),
    "ones": partial(_filled, 1),
    "full": _full,
    "arange": _arange,
    "copy": _copy,
    "assign": _assign,
    "diagonal": _diagonal,
    "embed_diagonal": _embed_diagonal,
    **{name: partial(_triangle, name) for name in ("tril", "triu")},
    **{name: partial(_joined, name) for name in ("concat", "stack")},
    "pad": _pad,
    "get_element": _get_element,
    "set_element": _set_element,
}
