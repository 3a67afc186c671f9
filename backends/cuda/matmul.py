"""matmul and dot_general: cuBLAS for floats, and a reduction for integers, bool or one output.

A large matrix of 16-bit floats goes the way of `linear`'s weight, so it is never widened whole.
"""

import math
from functools import partial
from operator import mul

import numpy as np

from tensact.backends.cuda import linear
from tensact.backends.cuda.allocation import empty
from tensact.backends.cuda.array import DeviceArray
from tensact.backends.cuda.formulas import ACCUMULATE
from tensact.backends.cuda.single_ops import SingleOp, converted, copier
from tensact.tensors import dtypes, ops
from tensact.tensors.contraction import ContractionCache, Matrices, Product, product_of
from tensact.tensors.dtypes import HALVES, KINDS, NAMES, DType
from tensact.tensors.errors import BackendError
from tensact.tensors.layout import Layout, broadcast_strides, permuted, row_major
from tensact.tensors.ops.contraction import DimensionNumbers, terms_of
from tensact.tensors.plan import OpFunction, Plan
from tensact.tensors.rounding import scalar_converter
from tensact.tensors.spec import WEAK_SPECS, Shape, Spec, spec_of

# CuPy casts lengths to a C int, unchecked.
_MAX_CUBLAS_LENGTH = 2**31 - 1
# The elements from which a 16-bit matrix is large. In a batch each takes launches of its own.
LARGE_MATRIX, LARGE_MATRIX_IN_BATCH = 1 << 16, 1 << 20


def bind_contraction(plan: Plan, cache: ContractionCache) -> OpFunction:
    working = spec_of(plan.result.shape, dtypes.working_dtype(plan.dtype))
    factors = plan.attributes[3:] or (1, 0)
    is_plain = factors == (1, 0) and not plan.has_out
    if not _suits_linear(plan):
        product = _product(plan, working, cache)
    elif is_plain:
        return _by_linear(plan, plan.result, cache)
    else:
        product = _by_linear(plan, working, cache)
    if is_plain:
        dtype = plan.dtype
        return product if dtype == working.dtype else lambda x, y: converted(product(x, y), dtype)
    alpha, beta = (
        scalar_converter(WEAK_SPECS[type(factor)].dtype, working.dtype, False)(factor)
        for factor in factors
    )
    number = WEAK_SPECS[int]
    terms = (number, working, number, plan.result if beta else number)
    finish = SingleOp(ACCUMULATE, terms, working.dtype, plan.result)
    if not plan.has_out:
        return lambda x, y: finish.new(alpha, product(x, y), 0, 0)
    return lambda x, y, out: finish.into(out, (alpha, product(x, y), beta, out if beta else 0))


def only_launches(plan: Plan) -> bool:
    if not _suits_linear(plan):
        return not _suits_cublas(plan)
    planned = _compact_product(plan)
    rows, outputs = sorted(planned.shape[-2:])
    return linear.is_one_launch(rows, outputs, planned.inner)


def weight_position(plan: Plan) -> int | None:
    """Which operand is read as `linear` reads its weight, if one is."""
    if not _suits_linear(plan):
        return None
    rows, columns = _compact_product(plan).shape[-2:]
    return int(rows <= columns)


def _numbers(plan: Plan) -> DimensionNumbers | None:
    return plan.attributes[0] if plan.attributes else None


def _compact_product(plan: Plan) -> Product:
    """For its shapes, which are the same under any strides."""
    x, y = plan.inputs
    return product_of(_numbers(plan), *row_major(x.shape)[:2], *row_major(y.shape)[:2])


def _suits_linear(plan: Plan) -> bool:
    halves = [NAMES[spec.dtype] in HALVES for spec in plan.inputs]
    if not any(halves) or KINDS[plan.dtype] != "f" or plan.result.size <= 1:
        return False
    planned = _compact_product(plan)
    large = LARGE_MATRIX if math.prod(planned.shape[:-2]) == 1 else LARGE_MATRIX_IN_BATCH
    sides = zip(halves, planned.shape[-2:], strict=True)
    return any(is_half and length * planned.inner >= large for is_half, length in sides)


def _by_linear(plan: Plan, spec: Spec, cache: ContractionCache) -> OpFunction:
    """The larger matrix is the weight. If that is the left one, the product is transposed."""
    numbers = _numbers(plan)

    def product(left: DeviceArray, right: DeviceArray) -> DeviceArray:
        planned, out = cache.product(numbers, *left.layout[:2], *right.layout[:2]), empty(spec)
        *batch, rows, columns = planned.shape
        batches = [
            linear.with_shape(array.under(permuted(array.layout, matrices.order)), matrices.shape)
            for array, matrices in ((left, planned.left), (right, planned.right))
        ]
        batches.append(out.under(row_major(planned.shape)))
        for index in np.ndindex(*batch):
            a, b, c = (_matrix_at(each, index) for each in batches)
            if rows <= columns:
                linear.multiply_into(c, a, linear.transposed(b))
            else:
                linear.multiply_into(linear.transposed(c), linear.transposed(b), a)
        return out

    return product


def _matrix_at(batch: DeviceArray, index: Shape) -> DeviceArray:
    shape, strides, offset = batch.layout
    offset += sum(map(mul, index, broadcast_strides(shape, strides, len(shape))))
    return batch.under(Layout(shape[-2:], strides[-2:], offset))


def _suits_cublas(plan: Plan) -> bool:
    # For one output CuPy calls no cuBLAS: it stores every term, and then adds them up.
    return KINDS[dtypes.working_dtype(plan.dtype)] in "fc" and plan.result.size > 1


def _product(plan: Plan, spec: Spec, cache: ContractionCache) -> OpFunction:
    """A function of the two operands, which gives their product as a new array of `spec`."""
    numbers, conjugates = _numbers(plan), plan.attributes[1:3] or (False, False)
    if not spec.size or not terms_of(plan.inputs[0].shape, numbers):
        zeros = partial(copier(WEAK_SPECS[int], spec).new, 0)
        return lambda left, right: zeros()
    if _suits_cublas(plan):
        multiply, read_as = _by_cublas(plan, _compact_product(plan), spec), [spec.dtype] * 2
    else:  # A reduction widens 16-bit floats as it reads them.
        read_as = [x.dtype if NAMES[x.dtype] in HALVES else spec.dtype for x in plan.inputs]
        multiply = _by_reduction(read_as, _compact_product(plan), spec)
    first, second = (
        ops.CONJ if conjugated and KINDS[operand.dtype] == "c" else ops.COPY
        for operand, conjugated in zip(plan.inputs, conjugates, strict=True)
    )

    def product(left: DeviceArray, right: DeviceArray) -> DeviceArray:
        planned = cache.product(numbers, *left.layout[:2], *right.layout[:2])
        result: DeviceArray = multiply(
            _arranged(left, planned.left, first, read_as[0]),
            _arranged(right, planned.right, second, read_as[1]),
        )
        return result

    return product


def _arranged(array: DeviceArray, matrices: Matrices, op: ops.Op, dtype: DType) -> DeviceArray:
    """`op(array)` as a batch of matrices of `dtype`, uncopied where it already is one."""
    if op is ops.COPY and array.dtype == dtype and not matrices.needs_copy:
        return array.under(Layout(matrices.shape, matrices.strides, array.layout.offset))
    ordered = array.under(permuted(array.layout, matrices.order))
    copy = copier(spec_of(ordered.shape, array.dtype), spec_of(ordered.shape, dtype), op)
    return copy.new(ordered).under(row_major(matrices.shape))


def _for_cublas(array: DeviceArray) -> DeviceArray:
    """`array` as cuBLAS reads it: compact, or the transpose of a compact matrix."""
    shape, strides, offset = array.layout
    if array.layout.is_compact:
        return array.under(row_major(shape)._replace(offset=offset))
    return array if strides == (1, shape[0]) else converted(array, array.dtype)


def _by_cublas(plan: Plan, planned: Product, spec: Spec) -> OpFunction:
    (x, y), shape = plan.inputs, planned.shape
    if max(math.prod(shape[:-2]), *shape[-2:], planned.inner) > _MAX_CUBLAS_LENGTH:
        raise BackendError(
            f"{plan.op.name}: cuBLAS takes lengths and batches below 2**31, not {x} and {y}; "
            "split them"
        )

    def multiply(left: DeviceArray, right: DeviceArray) -> DeviceArray:
        left, right, out = _for_cublas(left), _for_cublas(right), empty(spec)
        linear.by_cublas(left, right, out.under(row_major(shape)))
        return out

    return multiply


def _by_reduction(read_as: list[DType], planned: Product, spec: Spec) -> OpFunction:
    *batch, rows, columns = planned.shape
    terms, factors = (*batch, rows, planned.inner, columns), [spec_of((), x) for x in read_as]
    reduce = ops.SUM, terms, (len(terms) - 2,)
    total = SingleOp(ops.MULTIPLY, factors, spec.dtype, spec, reduce=reduce).new

    def spread(array: DeviceArray, missing: int) -> DeviceArray:
        """`array` with an axis of length 1 for the one of `terms` that it lacks."""
        shape, strides, offset = array.layout
        shape = (*shape[:missing], 1, *shape[missing:])
        return array.under(Layout(shape, (*strides[:missing], 0, *strides[missing:]), offset))

    return lambda left, right: total(spread(left, len(terms) - 1), spread(right, len(batch)))
