"""The reductions on NumPy arrays. Every result is new and compact."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tensact.backends.cpu import scans, vectors
from tensact.backends.cpu.conversion import COMPILED_FROM, WARM_FROM, convert
from tensact.backends.cpu.library import NumpyLibrary
from tensact.backends.cpu.slabs import outlasts_waking, over_slabs, slab_axis
from tensact.backends.system.threads import ThreadPolicy
from tensact.tensors import dtypes, ops
from tensact.tensors.dtypes import KINDS, HostArray
from tensact.tensors.ops.reduction import reduced_axes
from tensact.tensors.plan import OpFunction, Plan

# Reduces an array, or a slab of it, into `out`, which has only the kept axes.
Reducer: TypeAlias = Callable[[HostArray, HostArray], Any]

# The most terms that are added one by one in single precision. A longer sum would lose digits.
_SINGLE_TERMS = 1 << 10


class _Axes:
    """How a plan divides its operand's axes."""

    def __init__(self, plan: Plan) -> None:
        self.shape = shape = plan.inputs[0].shape
        self.reduced = tuple(sorted(reduced_axes(plan.op.name, shape, plan.attributes[0])))
        self.kept = tuple(axis for axis in range(len(shape)) if axis not in self.reduced)
        self.kept_shape = tuple(shape[axis] for axis in self.kept)
        self.terms = math.prod(shape[axis] for axis in self.reduced)

    def are_pairwise(self, x: HostArray) -> bool:
        """Whether each result's terms lie side by side, so that NumPy sums them in pairs."""
        return x.flags.c_contiguous and max(self.kept, default=-1) < self.reduced[0]


def _widened(plan: Plan, threads: ThreadPolicy) -> Callable[[HostArray], HostArray] | None:
    """Brings the terms into a dtype that NumPy can take them from, if they are not in one."""
    source, dtype = plan.inputs[0].dtype, plan.dtype
    working = dtypes.working_dtype(dtype)
    casts_alike = source == dtype or KINDS[source] in "biu"
    if working == dtype and casts_alike and (source == dtype or dtype not in dtypes.DOUBLES):
        return None
    if source == dtype or working == dtype:
        return partial(convert, dtype=working, threads=threads)
    return lambda x: convert(convert(x, dtype, threads), working, threads)


def _in_slabs(
    reduce: Reducer, axes: _Axes, threads: ThreadPolicy, combine: np.ufunc | None
) -> Reducer:
    """Each thread takes some of the results or, where they are few, some terms of each."""
    shape, size = axes.shape, math.prod(axes.shape)
    axis = slab_axis(shape, axes.kept if combine is None else range(len(shape)))

    def some_results(x: HostArray, out: HostArray) -> None:
        at = axes.kept.index(axis)
        over_slabs(threads, size, shape, axis, lambda slab: reduce(x[slab], out[slab[-1 - at :]]))

    def some_terms(x: HostArray, out: HostArray) -> None:
        def partial_result(slab: tuple[slice, ...]) -> HostArray:
            reduce(x[slab], part := np.empty_like(out))
            return part

        assert combine is not None
        combine.reduce(over_slabs(threads, size, shape, axis, partial_result), 0, out.dtype, out)

    return some_results if axis in axes.kept else some_terms


def _gains_from_threads(plan: Plan, threads: ThreadPolicy, axes: _Axes) -> bool:
    if plan.size < COMPILED_FROM or threads.threads == 1:
        return False
    # A full reduction goes at the speed of memory, but `prod` waits for each multiplication.
    is_quick = not axes.kept and plan.op is not ops.PROD
    return not is_quick or outlasts_waking(plan.size * dtypes.working_dtype(plan.dtype).itemsize)


def _kernel(
    plan: Plan, threads: ThreadPolicy, axes: _Axes, reduce: Reducer, combine: np.ufunc | None
) -> OpFunction:
    """Wraps `reduce` in the conversions and threads that the plan calls for."""
    shape, dtype, kept_shape = plan.result.shape, plan.result.dtype, axes.kept_shape
    computed, load = dtypes.working_dtype(dtype), _widened(plan, threads)
    if (combine or axes.kept) and _gains_from_threads(plan, threads, axes):
        reduce = _in_slabs(reduce, axes, threads, combine)
    divisor = np.array(axes.terms, computed) if plan.op is ops.MEAN else None

    def kernel(x: HostArray) -> HostArray:
        result = np.empty(shape, computed)
        out = result if shape == kept_shape else result.reshape(kept_shape)
        reduce(x if load is None else load(x), out)
        if divisor is not None:
            np.divide(result, divisor, result)
        return result if computed is dtype else convert(result, dtype, threads)

    return kernel


def _sums_short_rows(plan: Plan) -> bool:
    """Whether it reduces the leading axes of many elements, and keeps only a few."""
    if plan.size < WARM_FROM or not 1 < plan.result.size <= scans.SHORT_ROW:
        return False
    axes = _Axes(plan)
    return axes.reduced[-1] < axes.kept[0]


def _fold(ufunc: np.ufunc, plan: Plan, threads: ThreadPolicy) -> OpFunction:
    working, shape = dtypes.working_dtype(plan.dtype), plan.result.shape
    reduce: Callable[..., HostArray] = ufunc.reduce
    terms = plan.size // (plan.result.size or 1)
    needs_double = ufunc is np.add and working in dtypes.DOUBLES and terms > _SINGLE_TERMS
    sums_short_rows = ufunc is np.add and _sums_short_rows(plan)
    is_small = plan.size < COMPILED_FROM and not sums_short_rows
    if is_small and not (needs_double or _widened(plan, threads)):
        axis, keepdims, empty = plan.attributes[0], plan.attributes[-1], np.empty
        if plan.op is not ops.MEAN:
            return lambda x: reduce(x, axis, working, empty(shape, working), keepdims)
        divisor, divide = np.array(terms, working), np.divide

        def mean(x: HostArray) -> HostArray:
            total = reduce(x, axis, working, empty(shape, working), keepdims)
            divide(total, divisor, total)
            return total

        return mean
    axes = _Axes(plan)
    reduced = axes.reduced

    def fold(x: HostArray, out: HostArray) -> None:
        is_scan = sums_short_rows and out.size > 1 and x.dtype == working
        if is_scan and (totals := scans.column_sums(x, out.size, needs_double)) is not None:
            out[...] = totals.reshape(out.shape)
        elif needs_double and not axes.are_pairwise(x):
            out[...] = reduce(x, reduced, dtypes.DOUBLES[working])
        else:
            reduce(x, reduced, working, out)

    return _kernel(plan, threads, axes, fold, ufunc)


def _sum_squares(plan: Plan, threads: ThreadPolicy) -> OpFunction:
    axes, shape = _Axes(plan), plan.result.shape
    if not axes.kept and KINDS[plan.dtype] in "fc":
        norm_squared = vectors.bind_norm_squared(plan, threads)
        return (lambda x: norm_squared(x).reshape(shape)) if shape else norm_squared
    working = dtypes.working_dtype(plan.result.dtype)
    if axes.terms > _SINGLE_TERMS:
        working = dtypes.DOUBLES.get(working, working)
    every, kept = list(range(len(axes.shape))), list(axes.kept)

    def squares(x: HostArray) -> Any:  # einsum needs no temporary.
        return np.einsum(x, every, x, every, kept, dtype=working, casting="unsafe")

    def sum_squares(x: HostArray, out: HostArray) -> None:
        out[...] = squares(x.real) + squares(x.imag) if KINDS[x.dtype] == "c" else squares(x)

    return _kernel(plan, threads, axes, sum_squares, np.add)


def _position(find: Callable[..., Any], plan: Plan, threads: ThreadPolicy) -> OpFunction:
    axes = _Axes(plan)
    order, terms = axes.kept + axes.reduced, axes.terms
    has_short_rows = terms <= scans.SHORT_ROW and plan.size >= WARM_FROM

    def position(x: HostArray, out: HostArray) -> None:
        rows = x.transpose(order).reshape((*out.shape, terms))
        places = scans.best_places(plan.op.name, rows) if has_short_rows else None
        out[...] = find(rows, -1) if places is None else places

    def best_of_parts(x: HostArray, out: HostArray) -> None:
        flat = x.reshape(-1)
        places = threads.split(terms, lambda start, stop: start + find(flat[start:stop]))
        out[...] = places[find(flat[places])]

    is_split = not axes.kept and _gains_from_threads(plan, threads, axes)
    return _kernel(plan, threads, axes, best_of_parts if is_split else position, None)


def _running_sums(plan: Plan, threads: ThreadPolicy) -> OpFunction:
    by_numpy = NumpyLibrary(threads, plan.result.size).bind(plan)
    if plan.size < WARM_FROM or not scans.runs_along_rows(plan):
        return by_numpy
    return lambda x: by_numpy(x) if (sums := scans.running_sums(x)) is None else sums


BINDERS: dict[ops.Op, Callable[[Plan, ThreadPolicy], OpFunction]] = {
    ops.SUM: partial(_fold, np.add),
    ops.MEAN: partial(_fold, np.add),
    ops.PROD: partial(_fold, np.multiply),
    ops.MAX: partial(_fold, np.maximum),
    ops.MIN: partial(_fold, np.minimum),
    ops.CUMULATIVE_SUM: _running_sums,
    ops.SUM_SQUARES: _sum_squares,
    ops.ARGMAX: partial(_position, np.ndarray.argmax),
    ops.ARGMIN: partial(_position, np.ndarray.argmin),
}
