"""Trials of the elementwise and analytic ops, and of conversion."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from tensact.tensors.dtypes import DType, HostArray
from tensact.testing.conformance.elementwise_oracle import ARITY, expected, is_defined
from tensact.testing.conformance.exact_oracle import EXACT
from tensact.testing.conformance.expected import exactly
from tensact.testing.conformance.layouts import (
    LAYOUTS,
    Placed,
    compact,
    laid_out,
    part,
    repeated,
    under_every_layout,
)
from tensact.testing.conformance.samples import (
    ALL,
    ARITHMETIC,
    BOOL,
    COMPLEXES,
    E4M3,
    FLOATS,
    INTEGERS,
    edges,
    epsilon,
    sample,
    wide,
)
from tensact.testing.conformance.trial import Trial, Trials, different

_SHAPES: list[list[tuple[int, ...]]] = [[()], [(0, 3), (1,)], [(2, 1), (3,), ()], [(), (2, 0)]]


def samples(name: str, dtype: DType, *shapes: Any) -> list[HostArray]:
    """The op's operands, which take these shapes in turn."""
    kinds = [BOOL if name == "where" else dtype, dtype, dtype][: ARITY[name]]
    return [sample(shapes[at % len(shapes)], kind, at) for at, kind in enumerate(kinds)]


def every_combination(name: str, values: HostArray) -> list[HostArray]:
    first = np.array([False, True]) if name == "where" else values
    return list(np.meshgrid(*[first, values, values][: ARITY[name]]))


def edge_operands(name: str, dtype: DType) -> list[HostArray]:
    values = edges(dtype)[:: 2 if ARITY[name] == 3 else 1]
    if dtype in INTEGERS[:4]:
        values = np.append(values, np.array([-1, -2, -7, 2], dtype))
    if dtype in INTEGERS and name.endswith("_shift"):
        values = np.append(values, np.array([8 * dtype.itemsize + n for n in (-1, 0, 1)], dtype))
    if dtype in FLOATS and name in EXACT:  # Ties, a near tie, and the last float with a fraction.
        more = [0.5, 1.5, 0.5 - epsilon(dtype) / 4, 1 / epsilon(dtype) - 0.5, np.nan]
        values = np.append(values, np.array([*more, *(-x for x in more)]).astype(dtype))
    return every_combination(name, values)


def _trial(name: str, *operands: Any, out: Placed | int | None = None) -> Trial:
    """A number as `out` picks the layout of a new destination."""
    due = expected(name, *(x.values if isinstance(x, Placed) else x for x in operands))
    if out is None:
        return Trial(due, *operands)
    if isinstance(out, int):
        out = laid_out(different(due.values), out)
    return Trial(due, *operands, out=out)


def _elementwise(name: str, dtype: DType) -> Iterator[Trial]:
    if dtype not in ARITHMETIC or not is_defined(name, dtype):
        return
    arrays = samples(name, dtype, (3, 4))
    yield _trial(name, *arrays)
    if dtype not in COMPLEXES:
        yield _trial(name, *edge_operands(name, dtype))
    for shapes in _SHAPES:
        yield _trial(name, *samples(name, dtype, *shapes))
    for turn in range(1, len(LAYOUTS)):
        views = [laid_out(x, turn + at) for at, x in enumerate(arrays)]
        yield _trial(name, *views, out=turn if turn > 2 else None)
    yield _trial(name, *arrays[:-1], repeated(arrays[-1][:1], (3, 4)))
    yield _trial(name, *arrays, out=0)
    for shapes in _SHAPES[:2]:
        yield _trial(name, *samples(name, dtype, *shapes), out=0)
    if expected(name, *arrays).values.dtype == dtype:
        last = compact(arrays[-1])
        yield _trial(name, *arrays[:-1], last, out=last)
        *others, whole = samples(name, dtype, *[8] * (ARITY[name] - 1), 9)
        yield _trial(name, *others, part(whole, np.s_[:-1]), out=part(whole, np.s_[1:]))
    if ARITY[name] > 1:
        yield _trial(name, *arrays[:-1], True if dtype == BOOL else 2)
    if name in ("subtract", "less") and dtype not in (BOOL, *COMPLEXES):
        yield _trial(name, 3, arrays[1])
        yield _trial(name, arrays[0], np.float64(0.1))
        yield _trial(name, arrays[0], sample((3, 4), "float64" if dtype in INTEGERS else "int32"))


def converted(a: HostArray, target: DType) -> HostArray:
    """`a` under the rules of conversion, which NumPy's casts leave open or settle otherwise."""
    if a.dtype.kind not in "biuc":
        a = wide(a)
    if target in INTEGERS and a.dtype.kind == "f":
        low, high = np.iinfo(target).min, np.iinfo(target).max
        whole = [0 if math.isnan(x) else int(max(low, min(high, x))) for x in a.ravel().tolist()]
        return np.array(whole, target).reshape(a.shape)
    if target.kind not in "biuc" and target.itemsize <= 2:
        a = a.astype(np.float32)
    return np.asarray(np.clip(a, -448, 448) if target == E4M3 else a).astype(target)


def _astype(dtype: DType) -> Iterator[Trial]:
    for target in COMPLEXES if dtype in COMPLEXES else ALL:
        values = sample(8, dtype) if dtype in COMPLEXES else np.r_[edges(dtype), sample(8, dtype)]
        if dtype in FLOATS:  # Ties, and the ends of the narrow types.
            values = np.r_[values, np.array([-0.9, 1.0625, 1.1875, 255.5, 465, 65520], dtype)]
        yield Trial(exactly(converted(values, target)), values, target)
    for target in (dtype, COMPLEXES[1] if dtype in COMPLEXES else FLOATS[3]):
        small = [compact(sample(shape, dtype)) for shape in [(), (0, 2)]]
        for x in [*under_every_layout(sample((3, 4), dtype)), *small]:
            yield Trial(exactly(converted(x.values, target)), x, target)


TRIALS: dict[str, Trials] = {
    **{name: partial(_elementwise, name) for name in ARITY},
    "astype": _astype,
}
