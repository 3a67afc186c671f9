"""Kernels on device arrays. They launch on the current stream and every result is new and compact.

None waits for the stream, but a take whose indices the host has not seen.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tensact.backends.cuda import formulas, launch, lookup, neural, sources, structure
from tensact.backends.cuda.allocation import empty
from tensact.backends.cuda.array import DeviceArray
from tensact.backends.cuda.elementwise import Map, copier
from tensact.backends.cuda.formulas import Fold, formula_of
from tensact.backends.cuda.matmul import bind_contraction
from tensact.backends.cuda.prelude import BLOCK
from tensact.backends.cuda.reduction import Reduction
from tensact.backends.cuda.scatter import bind_scatter_add
from tensact.tensors import dtypes, ops
from tensact.tensors.contraction import ContractionCache
from tensact.tensors.dtypes import KINDS, NAMES
from tensact.tensors.layout import Layout
from tensact.tensors.ops.creation import arange_spacing
from tensact.tensors.ops.reduction import reduced_axes
from tensact.tensors.plan import Kernel, Plan
from tensact.tensors.spec import WEAK_SPECS, spec_of


def _elementwise(plan: Plan) -> Kernel:
    compute = Map(formula_of(plan), plan.inputs, plan.dtype, plan.result, plan.op.disjoint)
    destination = plan.destination
    if destination is None:
        return compute.new
    count, into = len(plan.inputs), compute.into
    return lambda *operands: into(operands[destination], operands[:count])


def _copy(plan: Plan) -> Kernel:
    return copier(plan.inputs[0], plan.result).new


def _constant(value: int, plan: Plan) -> Kernel:
    return partial(copier(WEAK_SPECS[int], plan.result).new, value)


def _assign(plan: Plan) -> Kernel:
    into = copier(plan.inputs[1], plan.result).into
    return lambda destination, value: into(destination, (value,))


def _arange(plan: Plan) -> Kernel:
    start, _, step, dtype = plan.attributes
    spec = plan.result
    bounds: tuple[Any, Any]
    if KINDS[dtype] in "iu":  # Arithmetic modulo 2**64 is exact for every integer dtype.
        bounds = np.uint64(start % 2**64), np.uint64(step % 2**64)
    else:
        bounds = np.float64(start), np.float64(arange_spacing(start, step))
    program = sources.arange(NAMES[dtype], NAMES[bounds[0].dtype])
    grid, size = launch.grid_of(launch.ceil_div(spec.size, BLOCK)), np.int64(spec.size)

    def arange() -> DeviceArray:
        out = empty(spec)
        if spec.size:
            program.launch(grid, (np.uint64(out.address), size, *bounds))
        return out

    return arange


def _element(array: DeviceArray, position: int) -> DeviceArray:
    """The rank-0 view at a row-major position."""
    shape, strides, offset = array.layout
    return array.under(Layout((), (), offset + launch.offset_of(shape, strides, position)))


def _get_element(plan: Plan) -> Kernel:
    new = copier(plan.result, plan.result).new
    return lambda x, position: new(_element(x, position))


def _set_element(plan: Plan) -> Kernel:
    into = copier(plan.inputs[2], spec_of((), plan.dtype)).into
    return lambda destination, position, value: into(_element(destination, position), (value,))


def _reduction(plan: Plan) -> Kernel:
    (x,), dtype, fold = plan.inputs, plan.dtype, formulas.REDUCTIONS[plan.op]
    axes = reduced_axes(plan.op.name, x.shape, plan.attributes[0])
    total = fold.total_for(plan.result.dtype)
    return Reduction(fold, (x.dtype,), x.shape, axes, dtype=dtype, total=total, result=plan.result)


def _in_double(fold: Fold, plan: Plan) -> Kernel:
    shape = plan.inputs[0].shape
    return Reduction(
        fold,
        [spec.dtype for spec in plan.inputs],
        shape,
        range(len(shape)),
        dtype=plan.dtype,
        total=dtypes.COMPLEX128 if KINDS[plan.result.dtype] == "c" else dtypes.FLOAT64,
        result=plan.result,
        packs=True,
    )


_BINDERS: dict[ops.Op, Callable[[Plan], Kernel]] = {
    **dict.fromkeys(formulas.ELEMENTWISE, _elementwise),
    **dict.fromkeys(formulas.REDUCTIONS, _reduction),
    **structure.BINDERS,
    **lookup.BINDERS,
    **neural.BINDERS,
    ops.ZEROS: partial(_constant, 0),
    ops.ONES: partial(_constant, 1),
    ops.FULL: _copy,
    ops.ARANGE: _arange,
    ops.ASTYPE: _copy,
    ops.COPY: _copy,
    ops.ASSIGN: _assign,
    ops.GET_ELEMENT: _get_element,
    ops.SET_ELEMENT: _set_element,
    ops.SCATTER_ADD: bind_scatter_add,
    ops.VDOT: partial(_in_double, formulas.VDOT),
    ops.NORM_SQUARED: partial(_in_double, formulas.NORM_SQUARED),
}


def bind(plan: Plan, contractions: ContractionCache | None = None) -> Kernel:
    """For every op but upload. The kernel takes DeviceArrays and Python numbers."""
    if plan.op in (ops.MATMUL, ops.DOT_GENERAL):
        return bind_contraction(plan, contractions or ContractionCache())
    return _BINDERS[plan.op](plan)
