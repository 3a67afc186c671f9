"""Trials of the products that sum over axes, of the vector ops, and of factorizations."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from tensact.tensors.dtypes import DType, HostArray
from tensact.testing.conformance.expected import Expected, summed
from tensact.testing.conformance.layouts import Placed, compact, laid_out, part, under_every_layout
from tensact.testing.conformance.reduction_oracle import reduced
from tensact.testing.conformance.samples import (
    ARITHMETIC,
    BOOL,
    COMPLEXES,
    INEXACT,
    INTEGERS,
    epsilon,
    sample,
    wide,
    with_extremes,
)
from tensact.testing.conformance.trial import Trial, Trials


def _product(formula: str, a: HostArray, b: HostArray, alpha: Any = 1, added: Any = 0) -> Expected:
    """alpha * einsum(formula, a, b) + added."""
    dtype, count = a.dtype, max(a.shape, default=1) + 2
    if dtype == BOOL:
        return summed(np.einsum(formula, a, b), dtype, count, 0)
    a, b = (wide(x) if dtype in INEXACT else x for x in (a, b))
    magnitude = abs(alpha) * np.einsum(formula, abs(a), abs(b)) + abs(added)
    return summed(alpha * np.einsum(formula, a, b) + added, dtype, count, magnitude)


def _left_operands(shape: tuple[int, ...], dtype: DType) -> list[Placed]:
    return [*under_every_layout(sample(shape, dtype)), compact(with_extremes(shape, dtype))]


_MATMULS = [
    ("k,k->", (4,), (4,)),
    ("k,kn->n", (4,), (4, 2)),
    ("mk,k->m", (3, 4), (4,)),
    ("...mk,...kn->...mn", (2, 1, 3, 4), (3, 4, 2)),
    ("mk,kn->mn", (3, 0), (0, 2)),
    ("mk,kn->mn", (0, 4), (4, 2)),
]


def _matmul(dtype: DType) -> Iterator[Trial]:
    if dtype not in ARITHMETIC:
        return
    for turn, x in enumerate(_left_operands((3, 4), dtype)):
        b = sample((4, 2), dtype, 1)
        yield Trial(_product("mk,kn->mn", x.values, b), x, laid_out(b, 2 * turn))
    for formula, left, right in _MATMULS:
        a, b = sample(left, dtype), sample(right, dtype, 1)
        yield Trial(_product(formula, a, b), a, b)


_CONTRACTIONS: list[tuple[str, tuple[int, ...], tuple[int, ...], Any]] = [
    ("mbk,kbn->bmn", (3, 2, 4), (4, 2, 5), ((2, 0), (1, 1))),
    ("jmk,kj->m", (2, 3, 2), (2, 2), (((0, 2), (1, 0)), ((), ()))),
    ("m,n->mn", (3,), (2,), (((), ()), ((), ()))),
    (",->", (), (), (((), ()), ((), ()))),
    ("mk,kn->mn", (3, 0), (0, 2), ((1, 0), ((), ()))),
]


def _dot_general(dtype: DType) -> Iterator[Trial]:
    if dtype not in ARITHMETIC:
        return
    for formula, left, right, numbers in _CONTRACTIONS:
        b = sample(right, dtype, 1)
        for turn, x in enumerate(_left_operands(left, dtype)):
            yield Trial(_product(formula, x.values, b), x, laid_out(b, 2 * turn), numbers)
    if dtype == BOOL:
        return
    formula, numbers = "mk,kn->mn", ((1, 0), ((), ()))
    a, b, old = sample((3, 3, 3), dtype)
    if dtype in COMPLEXES:
        yield Trial(_product(formula, a.conj(), b), a, b, numbers, conj_lhs=True)
        yield Trial(_product(formula, a, b.conj(), 2j), a, b, numbers, conj_rhs=True, alpha=2j)
    added = 3 * (wide(old) if dtype in INEXACT else old)
    for turn in (0, 3):
        due = _product(formula, a, b, 2, added)
        yield Trial(due, a, b, numbers, alpha=2, beta=3, out=laid_out(old, turn))
    yield Trial(_product(formula, a, b), a, b, numbers, out=with_extremes((3, 3), dtype))
    x = compact(a)
    yield Trial(_product(formula, a, b), x, b, numbers, out=x)


def _vectors(dtype: DType) -> list[Placed]:
    if dtype not in INEXACT:
        return []
    others = [sample((), dtype), sample((0, 2), dtype), with_extremes((5,), dtype)]
    return [*under_every_layout(sample((3, 4), dtype)), *map(compact, others)]


def _vdot(dtype: DType) -> Iterator[Trial]:
    for turn, x in enumerate(_vectors(dtype)):
        b = sample(x.shape, dtype, 1)
        due = _product("k,k->", x.values.ravel().conj(), b.ravel())
        yield Trial(due, x, laid_out(b, 2 * turn))
    if dtype in ("float32", "complex64"):  # Single precision accumulates in double.
        a = np.array([2**25, *[1] * 62, -(2**25)], dtype)
        yield Trial(Expected(np.array(62, dtype)), a, np.ones_like(a))


def _norm_squared(dtype: DType) -> Iterator[Trial]:
    for x in _vectors(dtype):
        yield Trial(reduced("sum_squares", x.values), x)


def _axpby(dtype: DType) -> Iterator[Trial]:
    def trial(alpha: Any, x: Placed, beta: Any, y: Placed) -> Trial:
        terms = [np.asarray(k).item() * wide(v.values) for k, v in ((alpha, x), (beta, y))]
        exact = np.asarray(terms[0] + terms[1])
        bound = 4 * epsilon(dtype) * (np.abs(terms[0]) + np.abs(terms[1]))
        return Trial(Expected(exact.astype(dtype), exact, bound, False), alpha, x, beta, y)

    if dtype not in INEXACT:
        return
    for x in _vectors(dtype):
        yield trial(0.5, x, -2j if dtype in COMPLEXES else -2, compact(sample(x.shape, dtype, 1)))
    rows = sample((2, 4), dtype)
    yield trial(np.array(3, dtype), part(rows, 0), dtype.type(0.25), part(rows, 1))
    # NaN survives beta = 0.
    yield trial(2, compact(rows), 0, compact(with_extremes((2, 4), dtype)))


def _factors(a: HostArray, inner: int, q: HostArray, r: HostArray) -> list[Expected]:
    """Signs are the back end's choice, so each factor is worked out from the other one."""
    dtype = a.dtype if a.dtype in INEXACT else np.dtype(np.float64)
    shapes = (*a.shape[:-1], inner), (*a.shape[:-2], inner, a.shape[-1])
    if (q.shape, r.shape) != shapes:
        return [Expected(np.zeros(shape, dtype)) for shape in shapes]
    a, q, slack = wide(a), np.nan_to_num(wide(q)), 16 * epsilon(dtype)
    adjoint = q.conj().swapaxes(-1, -2)
    # These leave Q as it is only if its columns are orthonormal, and they span those of x.
    true_q = q + np.abs(adjoint @ q - np.eye(inner)).max(initial=0)
    true_r = np.triu(adjoint @ a)
    true_r = true_r + np.abs(q @ true_r - a).max(initial=0)
    scale = np.abs(a).max(initial=0)
    return [
        Expected(true_q.astype(dtype), true_q, slack, signed_zeros=False),
        Expected(true_r.astype(dtype), true_r, 2 * slack * scale, signed_zeros=False),
    ]


def _qr(dtype: DType) -> Iterator[Trial]:
    if dtype not in ARITHMETIC:
        return
    others = [sample(shape, dtype) for shape in [(2, 5), (2, 3, 3), (3, 0), (0, 2, 2)]]
    if dtype in INTEGERS:
        others.append(with_extremes((3, 3), dtype))
    for x in [*under_every_layout(sample((4, 3), dtype)), *map(compact, others)]:
        yield Trial(partial(_factors, x.values, min(x.shape[-2:])), x)
        yield Trial(partial(_factors, x.values, x.shape[-2]), x, mode="complete")


TRIALS: dict[str, Trials] = {
    "matmul": _matmul,
    "dot_general": _dot_general,
    "qr": _qr,
    "vdot": _vdot,
    "norm_squared": _norm_squared,
    "axpby": _axpby,
}
