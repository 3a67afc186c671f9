"""Kernels in plain Python, on flat lists of numbers in row-major order."""

import cmath
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from tensact.backends.lists import neural
from tensact.tensors import dtypes, ops
from tensact.tensors.dtypes import KINDS, DType
from tensact.tensors.layout import Layout, broadcast, permuted, row_major
from tensact.tensors.plan import Kernel, Plan
from tensact.tensors.rounding import ListMap, Values, caster, rounder
from tensact.tensors.rules.creation import arange_spacing
from tensact.tensors.rules.reduction import reduced_axes
from tensact.tensors.spec import Shape, Spec

Loader: TypeAlias = Callable[[Any], Values]

# The NaN that this processor's invalid operations give; math.nan can differ in its sign bit.
_INVALID = math.inf - math.inf


def _unchanged(values: Values) -> Values:
    return values


def _rounding(dtype: DType) -> ListMap:
    return rounder(dtype) or _unchanged


def _zero(dtype: DType) -> Any:
    return caster(dtypes.BOOL, dtype)([False])[0]


def gather(values: Values, layout: Layout) -> Values:
    return [values[position] for position in layout.positions()]


def _loader(spec: Spec, dtype: DType, shape: Shape) -> Loader:
    """Gives an operand as a list of `dtype` that fills `shape`."""
    size = math.prod(shape)
    if spec.is_number:
        return lambda number: [number] * size
    cast = _unchanged if spec.dtype == dtype else caster(spec.dtype, dtype)
    if spec.size == size:
        return cast
    if spec.size == 1:
        return lambda values: cast(values) * size
    layout = broadcast(row_major(spec.shape), shape)
    return lambda values: gather(cast(values), layout)


def _divide(a: Any, b: Any) -> Any:
    if b:
        return a / b
    if isinstance(a, complex):
        return complex(_divide(a.real, 0.0), _divide(a.imag, 0.0))
    return a * math.copysign(math.inf, b)


def _sqrt(x: Any) -> Any:
    if isinstance(x, complex):
        return cmath.sqrt(x)
    return _INVALID if x < 0 else math.sqrt(x)


def _elementwise(function: Callable[..., Any], plan: Plan) -> Kernel:
    loaders = [_loader(spec, plan.dtype, plan.result.shape) for spec in plan.inputs]
    finish = _rounding(plan.result.dtype)
    if len(loaders) == 1:
        (load,) = loaders
        return lambda x: finish(list(map(function, load(x))))
    left, right = loaders
    if left is right is finish is _unchanged:
        return lambda x, y: list(map(function, x, y))
    return lambda x, y: finish(list(map(function, left(x), right(y))))


def _constant(value: int, plan: Plan) -> Kernel:
    element, size = caster(dtypes.INT64, plan.dtype)([value]), plan.result.size
    return lambda: element * size


def _full(plan: Plan) -> Kernel:
    return _loader(plan.inputs[0], plan.dtype, plan.result.shape)


def _arange(plan: Plan) -> Kernel:
    start, stop, step, dtype = plan.attributes
    if KINDS[dtype] in "iu":
        return lambda: list(range(start, stop, step))
    cast, delta, size = caster(dtypes.FLOAT64, dtype), arange_spacing(start, step), plan.result.size
    # Listing the range first makes an impossible size fail at once.
    return lambda: cast([start + index * delta for index in list(range(size))])


def _astype(plan: Plan) -> Kernel:
    return caster(plan.inputs[0].dtype, plan.dtype)


def _assign(plan: Plan) -> Kernel:
    load = _loader(plan.inputs[1], plan.dtype, plan.result.shape)

    def assign(destination: Values, value: Any) -> None:
        destination[:] = load(value)

    return assign


def _set_element(plan: Plan) -> Kernel:
    if plan.inputs[2].is_number:
        return operator.setitem
    cast = caster(plan.inputs[2].dtype, plan.dtype)
    return lambda destination, at, value: operator.setitem(destination, at, cast(value)[0])


def _sum(plan: Plan) -> Kernel:
    (x,) = plan.inputs
    load, finish, zero = _loader(x, plan.dtype, x.shape), _rounding(plan.dtype), _zero(plan.dtype)
    if plan.result.size == 1:
        return lambda values: finish([sum(load(values), zero)])
    axes = reduced_axes("sum", x.shape, plan.attributes[0])
    kept = tuple(axis for axis in range(len(x.shape)) if axis not in axes)
    layout = permuted(row_major(x.shape), kept + axes)
    run, count = math.prod(x.shape[axis] for axis in axes), plan.result.size

    def sum_runs(values: Values) -> Values:
        ordered = gather(load(values), layout)
        return finish([sum(ordered[at * run : (at + 1) * run], zero) for at in range(count)])

    return sum_runs


def _matmul(plan: Plan) -> Kernel:
    x, y = plan.inputs
    rows, inner = (1, *x.shape)[-2:]
    columns = y.shape[-1] if len(y.shape) > 1 else 1
    batch = plan.result.shape[: max(len(x.shape), len(y.shape), 2) - 2]
    load_x = _loader(x, plan.dtype, batch + x.shape[-2:])
    load_y = _loader(y, plan.dtype, batch + y.shape[-2:])
    finish, zero, multiply = _rounding(plan.dtype), _zero(plan.dtype), operator.mul

    def matmul(left: Values, right: Values) -> Values:
        left, right = load_x(left), load_y(right)
        result: Values = []
        for matrix in range(math.prod(batch)):
            block = right[matrix * inner * columns : (matrix + 1) * inner * columns]
            by_column = [block[column::columns] for column in range(columns)]
            for at in range(matrix * rows, (matrix + 1) * rows):
                row = left[at * inner : (at + 1) * inner]
                result += [sum(map(multiply, row, column), zero) for column in by_column]
        return finish(result)

    return matmul


def _vdot(plan: Plan) -> Kernel:
    finish, multiply = _rounding(plan.dtype), operator.mul
    if KINDS[plan.dtype] == "c":
        return lambda x, y: finish([sum(map(multiply, map(complex.conjugate, x), y), 0j)])
    return lambda x, y: finish([sum(map(multiply, x, y), 0.0)])


def _norm_squared(plan: Plan) -> Kernel:
    finish, multiply = _rounding(plan.result.dtype), operator.mul
    if KINDS[plan.dtype] == "c":
        return lambda x: finish([sum([z.real * z.real + z.imag * z.imag for z in x], 0.0)])
    return lambda x: finish([sum(map(multiply, x, x), 0.0)])


def _axpby(plan: Plan) -> Kernel:
    working = dtypes.working_dtype(plan.dtype)
    step = _rounding(working)
    finish = step if working == plan.dtype else _rounding(plan.dtype)

    def axpby(alpha: Any, x: Values, beta: Any, y: Values) -> None:
        a = alpha[0] if type(alpha) is list else alpha
        b = beta[0] if type(beta) is list else beta
        y[:] = finish(list(map(operator.add, step([a * v for v in x]), step([b * v for v in y]))))

    return axpby


_BINDERS: dict[ops.Op, Callable[[Plan], Kernel]] = {
    ops.UPLOAD: lambda plan: _unchanged,
    ops.ZEROS: partial(_constant, 0),
    ops.ONES: partial(_constant, 1),
    ops.FULL: _full,
    ops.ARANGE: _arange,
    ops.ADD: partial(_elementwise, operator.add),
    ops.SUBTRACT: partial(_elementwise, operator.sub),
    ops.MULTIPLY: partial(_elementwise, operator.mul),
    ops.DIVIDE: partial(_elementwise, _divide),
    ops.NEGATIVE: partial(_elementwise, operator.neg),
    ops.SQRT: partial(_elementwise, _sqrt),
    ops.ASTYPE: _astype,
    ops.ASSIGN: _assign,
    ops.GET_ELEMENT: lambda plan: lambda values, position: [values[position]],
    ops.SET_ELEMENT: _set_element,
    ops.SUM: _sum,
    ops.MATMUL: _matmul,
    ops.VDOT: _vdot,
    ops.NORM_SQUARED: _norm_squared,
    ops.AXPBY: _axpby,
    **neural.BINDERS,
}


def bind(plan: Plan) -> Kernel:
    kernel = _BINDERS[plan.op](plan)
    if not plan.has_out:
        return kernel

    def into_out(*operands: Any) -> None:
        operands[-1][:] = kernel(*operands[:-1])

    return into_out
