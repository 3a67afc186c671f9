"""The reductions in plain Python. Floats accumulate in double and are rounded once."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, TypeAlias

from tensact.backends.lists import ieee
from tensact.backends.lists.loading import gather, loader, rounding, unchanged, zero_of
from tensact.tensors import ops
from tensact.tensors.dtypes import KINDS, DType
from tensact.tensors.layout import permuted, row_major
from tensact.tensors.ops.reduction import reduced_axes
from tensact.tensors.plan import OpFunction, Plan
from tensact.tensors.rounding import Values

# Makes one result from its terms.
Fold: TypeAlias = Callable[[Values], Any]


def _sum(dtype: DType) -> Fold:
    zero = zero_of(dtype)
    return lambda terms: sum(terms, zero)


def _prod(dtype: DType) -> Fold:
    if KINDS[dtype] in "fc":
        return partial(math.prod, start=zero_of(dtype) + 1)
    return lambda terms: reduce(lambda a, b: a * b % 2**64, terms, 1)


def _mean(dtype: DType) -> Fold:
    total = _sum(dtype)
    divide = ieee.divide_complex if KINDS[dtype] == "c" else ieee.divide
    return lambda terms: divide(total(terms), len(terms))


def _sum_squares(dtype: DType) -> Fold:
    if KINDS[dtype] == "c":
        return lambda terms: sum([z.real * z.real + z.imag * z.imag for z in terms], 0.0)
    zero = zero_of(dtype)
    return lambda terms: sum(map(operator.mul, terms, terms), zero)


def _extreme(pick: Fold, dtype: DType) -> Fold:
    if KINDS[dtype] != "f":
        return pick
    return lambda terms: next(filter(math.isnan, terms), None) or pick(terms)


def _position(pick: Fold, dtype: DType) -> Fold:
    extreme = _extreme(pick, dtype)
    # `index` finds a NaN too, because it tries identity before equality.
    return lambda terms: terms.index(extreme(terms))


def _bind(fold_for: Callable[[DType], Fold], plan: Plan) -> OpFunction:
    (x,) = plan.inputs
    fold, load = fold_for(plan.dtype), loader(x, plan.dtype, x.shape)
    finish = rounding(plan.result.dtype)
    if plan.result.size == 1:
        if load is finish is unchanged:
            return lambda values: [fold(values)]
        return lambda values: finish([fold(load(values))])
    axes = tuple(sorted(reduced_axes(plan.op.name, x.shape, plan.attributes[0])))
    kept = tuple(axis for axis in range(len(x.shape)) if axis not in axes)
    layout = permuted(row_major(x.shape), kept + axes)
    length, count = math.prod(x.shape[axis] for axis in axes), plan.result.size

    def fold_each(values: Values) -> Values:
        ordered = gather(load(values), layout)
        return finish([fold(ordered[at * length : (at + 1) * length]) for at in range(count)])

    return fold_each


BINDERS: dict[ops.Op, Callable[[Plan], OpFunction]] = {
    ops.SUM: partial(_bind, _sum),
    ops.PROD: partial(_bind, _prod),
    ops.MEAN: partial(_bind, _mean),
    ops.SUM_SQUARES: partial(_bind, _sum_squares),
    ops.NORM_SQUARED: partial(_bind, _sum_squares),
    ops.MAX: partial(_bind, partial(_extreme, max)),
    ops.MIN: partial(_bind, partial(_extreme, min)),
    ops.ARGMAX: partial(_bind, partial(_position, max)),
    ops.ARGMIN: partial(_bind, partial(_position, min)),
}
