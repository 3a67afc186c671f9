"""Kernels on device arrays. They launch on the current stream and never wait for it.

Every result is new and compact.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tensact.backends.cuda import launch, sources
from tensact.backends.cuda.allocation import as_cupy, empty
from tensact.backends.cuda.array import DeviceArray
from tensact.backends.cuda.elementwise import Map, copier
from tensact.backends.cuda.matmul import bind_matmul
from tensact.backends.cuda.prelude import BLOCK
from tensact.backends.cuda.reduction import SUM, Reduction
from tensact.backends.cuda.sources import Formula
from tensact.tensors import dtypes, ops
from tensact.tensors.dtypes import KINDS, NAMES
from tensact.tensors.layout import Layout
from tensact.tensors.plan import Kernel, Plan
from tensact.tensors.rules.creation import arange_spacing
from tensact.tensors.rules.reduction import reduced_axes
from tensact.tensors.spec import WEAK_SPECS, spec_of

__all__ = ["as_cupy", "bind", "empty"]

# Each op's operands and its C++. They arrive in the plan's dtype, with 16-bit floats as float32.
_ELEMENTWISE: dict[ops.Op, tuple[str, str]] = {
    ops.ADD: ("xy", "add(x, y)"),
    ops.SUBTRACT: ("xy", "subtract(x, y)"),
    ops.MULTIPLY: ("xy", "multiply(x, y)"),
    ops.DIVIDE: ("xy", "divide(x, y)"),
    ops.NEGATIVE: ("x", "negative(x)"),
    ops.SQRT: ("x", "root(x)"),
    ops.AXPBY: ("axby", "add(multiply(a, x), multiply(b, y))"),
}
_VDOT = Formula("vdot", "xy", "add_dot(total, x, y)")
_NORM_SQUARED = Formula("norm_squared", "x", "add_square(total, x)")


def _elementwise(plan: Plan) -> Kernel:
    formula = Formula(plan.op.name, *_ELEMENTWISE[plan.op])
    compute = Map(formula, plan.inputs, plan.dtype, plan.result, plan.op.disjoint)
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
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        position, index = divmod(position, length)
        offset += index * stride
    return DeviceArray(array.memory, array.dtype, Layout((), (), offset))


def _get_element(plan: Plan) -> Kernel:
    new = copier(plan.result, plan.result).new
    return lambda x, position: new(_element(x, position))


def _set_element(plan: Plan) -> Kernel:
    into = copier(plan.inputs[2], spec_of((), plan.dtype)).into
    return lambda destination, position, value: into(_element(destination, position), (value,))


def _sum(plan: Plan) -> Kernel:
    (x,), dtype = plan.inputs, plan.dtype
    axes = reduced_axes(plan.op.name, x.shape, plan.attributes[0])
    total = dtypes.working_dtype(dtype)
    return Reduction(SUM, (x.dtype,), x.shape, axes, dtype=dtype, total=total, result=plan.result)


def _in_double(formula: Formula, plan: Plan) -> Kernel:
    shape = plan.inputs[0].shape
    return Reduction(
        formula,
        [spec.dtype for spec in plan.inputs],
        shape,
        range(len(shape)),
        dtype=plan.dtype,
        total=dtypes.COMPLEX128 if KINDS[plan.result.dtype] == "c" else dtypes.FLOAT64,
        result=plan.result,
        packs=True,
    )


_BINDERS: dict[ops.Op, Callable[[Plan], Kernel]] = {
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    ops.ZEROS: partial(_constant, 0),
    ops.ONES: partial(_constant, 1),
    ops.FULL: _copy,
    ops.ARANGE: _arange,
    ops.ASTYPE: _copy,
    ops.ASSIGN: _assign,
    ops.GET_ELEMENT: _get_element,
    ops.SET_ELEMENT: _set_element,
    ops.SUM: _sum,
    ops.MATMUL: bind_matmul,
    ops.VDOT: partial(_in_double, _VDOT),
    ops.NORM_SQUARED: partial(_in_double, _NORM_SQUARED),
}


def bind(plan: Plan) -> Kernel:
    """For every op but upload. The kernel takes DeviceArrays and Python numbers."""
    return _BINDERS[plan.op](plan)
