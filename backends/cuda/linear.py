"""x @ weight.T * scale + bias, with no full-size copy of the weight.

A few rows take one kernel of ours. More go to cuBLAS, in blocks that are widened one at a time.
"""

import math
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from tensact.backends.cuda import launch
from tensact.backends.cuda.allocation import allocate, as_cupy, empty
from tensact.backends.cuda.array import DeviceArray
from tensact.backends.cuda.launch import Strides, ceil_div, power_of_two_from
from tensact.backends.cuda.linear_source import OUTPUTS, Form, linear_program
from tensact.backends.cuda.prelude import BLOCK, PACK_BYTES
from tensact.backends.cuda.provider import cupy
from tensact.backends.cuda.single_ops import SingleOp, converted
from tensact.tensors import ops
from tensact.tensors.dtypes import DType, Number, working_dtype
from tensact.tensors.layout import Layout, permuted, reshaped, row_major
from tensact.tensors.plan import OpFunction, Plan
from tensact.tensors.spec import WEAK_SPECS, Shape, Spec, spec_of

# The elements of x, of the weight and of the result that one cuBLAS call is given.
MAX_BLOCK_SIZE = 1 << 23
# Rather than make blocks thinner than this, which cuBLAS is slow at, the inputs are cut too.
LEAST_BLOCK_SIDE = 512

_ROWS_A_PASS = 8
# Two passes move fewer bytes than widening does.
_FEW_ROWS = 2 * _ROWS_A_PASS
# One block of threads adds all of an output's terms, so few long sums would leave the GPU idle.
_LONG_SUM, _FEW_OUTPUTS = 1 << 16, 256
_LOADS_A_THREAD = 4
# Threads that read neighbouring outputs: enough to fill a sector of 32 bytes with float8.
_NEIGHBOURS = 8

# A bias or a scale: one number, or an array with one value or with one for each output.
Term: TypeAlias = DeviceArray | Number


def is_one_launch(rows: int, outputs: int, inputs: int) -> bool:
    is_narrow = inputs > _LONG_SUM and outputs < _FEW_OUTPUTS
    return not inputs or (rows <= _FEW_ROWS and not is_narrow)


def only_launches(plan: Plan) -> bool:
    x, weight = plan.inputs[:2]
    return is_one_launch(math.prod(x.shape[:-1]), *weight.shape)


def bind_linear(plan: Plan) -> OpFunction:
    rows, (outputs, inputs) = math.prod(plan.inputs[0].shape[:-1]), plan.inputs[1].shape
    matrix = row_major((rows, outputs))

    def linear(x: DeviceArray, weight: DeviceArray, bias: Term, scale: Term) -> DeviceArray:
        out = empty(plan.result)
        if plan.result.size:
            multiply_into(out.under(matrix), with_shape(x, (rows, inputs)), weight, bias, scale)
        return out

    return linear


def with_shape(array: DeviceArray, shape: Shape) -> DeviceArray:
    """A view, or a copy in the same dtype if its axes do not merge."""
    if layout := reshaped(array.layout, shape):
        return array.under(layout)
    return converted(array, array.dtype).under(row_major(shape))


def transposed(matrix: DeviceArray) -> DeviceArray:
    return matrix.under(permuted(matrix.layout, None))


def multiply_into(
    out: DeviceArray, x: DeviceArray, weight: DeviceArray, bias: Term = 0, scale: Term = 1
) -> None:
    """The matrices may have any strides. `out` is not empty, and overlaps no operand."""
    multiply = _by_kernel if is_one_launch(x.shape[0], *weight.shape) else _by_blocks
    multiply(out, x, weight, bias, scale)


def _stride(term: Term) -> int:
    """From one output's value to the next."""
    return term.layout.strides[0] if isinstance(term, DeviceArray) and term.layout.size > 1 else 0


def _by_kernel(
    out: DeviceArray, x: DeviceArray, weight: DeviceArray, bias: Term, scale: Term
) -> None:
    real, form = working_dtype(out.dtype), _form(x, weight)
    strides = _stride(bias), _stride(scale), *out.layout.strides, *x.layout.strides
    rows, grid, geometry = _geometry(form, x.shape[0], *weight.layout[:2], weight.dtype, strides)
    bias_dtype, bias_address, bias_number = launch.array_or_number(bias, real)
    scale_dtype, scale_address, scale_number = launch.array_or_number(scale, real)
    program = linear_program(form, rows, out.dtype, x.dtype, weight.dtype, bias_dtype, scale_dtype)
    addresses = map(np.uint64, (out.address, x.address, weight.address))
    program.launch(
        grid, (*addresses, bias_address, scale_address, bias_number, scale_number, *geometry)
    )


def _form(x: DeviceArray, weight: DeviceArray) -> Form:
    pack = PACK_BYTES // weight.dtype.itemsize
    if _lies_in_packs(weight, 1, pack) and _lies_in_packs(x, 1, pack):
        return Form.INPUTS
    return Form.OUTPUTS if _lies_in_packs(weight, 0, OUTPUTS) else Form.NONE


def _lies_in_packs(matrix: DeviceArray, axis: int, pack: int) -> bool:
    """Whether each line along `axis` is a whole number of aligned packs."""
    shape, strides, _ = matrix.layout
    between = strides[1 - axis] if shape[1 - axis] > 1 else 0
    is_aligned = not (between % pack or matrix.address % (pack * matrix.dtype.itemsize))
    return strides[axis] == 1 and not shape[axis] % pack and is_aligned


@lru_cache(maxsize=1024)
def _geometry(
    form: Form, rows: int, shape: Shape, strides: Strides, dtype: DType, others: Strides
) -> tuple[int, tuple[int], tuple[Any, ...]]:
    """The rows of a pass, the grid, and the kernel's integer arguments, for such a weight.

    The team does not depend on `rows`, so a row's sums do not depend on its company.
    """
    outputs, inputs = shape
    loads = inputs * dtype.itemsize // PACK_BYTES if form is Form.INPUTS else inputs
    team, gap = min(BLOCK, power_of_two_from(loads // _LOADS_A_THREAD)), 1
    if outputs > 1 and abs(strides[0]) < abs(strides[1]):
        team = min(team, BLOCK // _NEIGHBOURS)
        gap = BLOCK // team
    each = min(power_of_two_from(rows), _ROWS_A_PASS)
    grid = launch.grid_of(ceil_div(outputs, BLOCK // team * OUTPUTS) * ceil_div(rows, each))
    counts = (*others[:2], rows, outputs, inputs, *others[2:], *strides)
    return each, grid, (*map(np.int64, counts), np.int32(team), np.int32(gap))


def _by_blocks(
    out: DeviceArray, x: DeviceArray, weight: DeviceArray, bias: Term, scale: Term
) -> None:
    (rows, outputs), inputs, real = out.shape, x.shape[1], working_dtype(out.dtype)
    depth = min(inputs, MAX_BLOCK_SIZE // min(max(rows, outputs), LEAST_BLOCK_SIDE))
    width = min(outputs, MAX_BLOCK_SIZE // depth)
    height = MAX_BLOCK_SIZE // max(depth, width)
    for down in _cuts(rows, height):
        left = _part(x, down, range(inputs))
        if depth == inputs:  # Then every block of the weight meets the same block of x.
            left = _widened(left, real)
        for across in _cuts(outputs, width):
            total = _product(left, _part(weight, across, range(inputs)), depth, real)
            terms: list[Term] = [_values_for(scale, across), total, 1, _values_for(bias, across)]
            block = _part(out, down, across)
            _axpby(spec_of(block.shape, out.dtype), *map(_spec, terms)).into(block, terms)


def _product(x: DeviceArray, weight: DeviceArray, depth: int, real: DType) -> DeviceArray:
    """x @ weight.T, as the sum of products that take `depth` inputs each."""
    spec = spec_of((x.shape[0], weight.shape[0]), real)

    def partial_product(inputs: range) -> DeviceArray:
        left, right = (_widened(_part(m, range(m.shape[0]), inputs), real) for m in (x, weight))
        return by_cublas(left, transposed(right), empty(spec))

    first, *others = _cuts(x.shape[1], depth)
    total = partial_product(first)
    for inputs in others:
        terms: list[Term] = [1, total, 1, partial_product(inputs)]
        _axpby(spec, *map(_spec, terms)).into(total, terms)
    return total


def by_cublas(left: DeviceArray, right: DeviceArray, out: DeviceArray) -> DeviceArray:
    """Each operand is compact, or the transpose of a compact matrix."""
    a, b, c = as_cupy(left), as_cupy(right), as_cupy(out)
    allocate(lambda: cupy().matmul(a, b, out=c))  # cuBLAS takes memory of its own.
    return out


def _cuts(length: int, each: int) -> list[range]:
    return [range(start, min(start + each, length)) for start in range(0, length, each)]


def _part(matrix: DeviceArray, rows: range, columns: range) -> DeviceArray:
    _, (down, across), offset = matrix.layout
    start = offset + rows.start * down + columns.start * across
    return matrix.under(Layout((len(rows), len(columns)), (down, across), start))


def _widened(matrix: DeviceArray, real: DType) -> DeviceArray:
    """As cuBLAS takes it. A copy keeps the matrix's orientation, so that its reads coalesce."""
    shape, (down, across), offset = matrix.layout
    if abs(down) < abs(across):
        return transposed(_widened(transposed(matrix), real))
    if matrix.dtype == real and matrix.layout.is_compact:
        return matrix.under(row_major(shape)._replace(offset=offset))
    return converted(matrix, real)


def _values_for(term: Term, outputs: range) -> Term:
    if not isinstance(term, DeviceArray):
        return term
    stride = _stride(term)
    return term.under(Layout((len(outputs),), (stride,), term.layout.offset + outputs[0] * stride))


def _spec(term: Term) -> Spec:
    return spec_of(term.shape, term.dtype) if isinstance(term, DeviceArray) else WEAK_SPECS[int]


@lru_cache(maxsize=1024)
def _axpby(result: Spec, *terms: Spec) -> SingleOp:
    return SingleOp(ops.AXPBY, terms, working_dtype(result.dtype), result)
