"""Native kernels in plain Python, on flat lists of numbers in row-major order."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from tensact.backends.lists import contraction, elementwise, reduction
from tensact.backends.lists.loading import loader, rounding, unchanged
from tensact.tensors import dtypes, ops
from tensact.tensors.dtypes import KINDS
from tensact.tensors.ops.creation import arange_spacing
from tensact.tensors.plan import OpFunction, Plan
from tensact.tensors.rounding import Values, caster


def _constant(value: int, plan: Plan) -> OpFunction:
    element, size = caster(dtypes.INT64, plan.dtype)([value]), plan.result.size
    return lambda: element * size


def _full(plan: Plan) -> OpFunction:
    return loader(plan.inputs[0], plan.dtype, plan.result.shape)


def _arange(plan: Plan) -> OpFunction:
    start, stop, step, dtype = plan.attributes
    if KINDS[dtype] in "iu":
        return lambda: list(range(start, stop, step))
    cast, delta, size = caster(dtypes.FLOAT64, dtype), arange_spacing(start, step), plan.result.size
    # Listing the range first makes an impossible size fail at once.
    return lambda: cast([start + index * delta for index in list(range(size))])


def _astype(plan: Plan) -> OpFunction:
    return caster(plan.inputs[0].dtype, plan.dtype)


def _assign(plan: Plan) -> OpFunction:
    load = loader(plan.inputs[1], plan.dtype, plan.result.shape)

    def assign(destination: Values, value: Any) -> None:
        destination[:] = load(value)

    return assign


def _set_element(plan: Plan) -> OpFunction:
    if plan.inputs[2].is_number:
        return operator.setitem
    cast = caster(plan.inputs[2].dtype, plan.dtype)
    return lambda destination, at, value: operator.setitem(destination, at, cast(value)[0])


def _vdot(plan: Plan) -> OpFunction:
    finish, multiply = rounding(plan.dtype), operator.mul
    if KINDS[plan.dtype] == "c":
        return lambda x, y: finish([sum(map(multiply, map(complex.conjugate, x), y), 0j)])
    return lambda x, y: finish([sum(map(multiply, x, y), 0.0)])


def _axpby(plan: Plan) -> OpFunction:
    working = dtypes.working_dtype(plan.dtype)
    rounded = rounding(working)
    finish = rounded if working == plan.dtype else rounding(plan.dtype)

    def axpby(alpha: Any, x: Values, beta: Any, y: Values) -> None:
        a = alpha[0] if type(alpha) is list else alpha
        b = beta[0] if type(beta) is list else beta
        terms = rounded([a * v for v in x]), rounded([b * v for v in y])
        y[:] = finish(list(map(operator.add, *terms)))

    return axpby


_BINDERS: dict[ops.Op, Callable[[Plan], OpFunction]] = {
    ops.UPLOAD: lambda plan: unchanged,
    ops.ZEROS: partial(_constant, 0),
    ops.ONES: partial(_constant, 1),
    ops.FULL: _full,
    ops.ARANGE: _arange,
    ops.ASTYPE: _astype,
    ops.ASSIGN: _assign,
    ops.GET_ELEMENT: lambda plan: lambda values, position: [values[position]],
    ops.SET_ELEMENT: _set_element,
    ops.COPY: lambda plan: list,
    ops.MATMUL: contraction.bind_matmul,
    ops.VDOT: _vdot,
    ops.AXPBY: _axpby,
    **elementwise.BINDERS,
    **reduction.BINDERS,
}


def has_kernel(op: ops.Op) -> bool:
    """Whether the op can run on lists. Any other op runs strided, under any config."""
    return op in _BINDERS


def bind(plan: Plan) -> OpFunction:
    kernel = _BINDERS[plan.op](plan)
    if not plan.has_out:
        return kernel

    def into_out(*operands: Any) -> None:
        operands[-1][:] = kernel(*operands[:-1])

    return into_out
