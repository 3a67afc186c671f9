"""matmul and dot_general: cuBLAS for floats, and a reduction for integers, bool or one output."""

import math
from functools import partial

from tensact.backends.cuda.allocation import allocate, as_cupy, empty
from tensact.backends.cuda.array import DeviceArray
from tensact.backends.cuda.formulas import ACCUMULATE
from tensact.backends.cuda.provider import cupy
from tensact.backends.cuda.single_ops import SingleOp, converted, copier
from tensact.tensors import dtypes, ops
from tensact.tensors.contraction import ContractionCache, Matrices, Product, product_of
from tensact.tensors.dtypes import KINDS, DType
from tensact.tensors.errors import BackendError
from tensact.tensors.layout import Layout, permuted, row_major
from tensact.tensors.ops.contraction import terms_of
from tensact.tensors.plan import OpFunction, Plan
from tensact.tensors.rounding import scalar_converter
from tensact.tensors.spec import WEAK_SPECS, Spec, spec_of

# CuPy casts lengths to a C int, unchecked.
_MAX_CUBLAS_LENGTH = 2**31 - 1


def bind_contraction(plan: Plan, cache: ContractionCache) -> OpFunction:
    working = spec_of(plan.result.shape, dtypes.working_dtype(plan.dtype))
    product, dtype = _product(plan, working, cache), plan.dtype
    factors = plan.attributes[3:] or (1, 0)
    if factors == (1, 0) and not plan.has_out:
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


def suits_cublas(plan: Plan) -> bool:
    # For one output CuPy calls no cuBLAS: it stores every term, and then adds them up.
    return KINDS[dtypes.working_dtype(plan.dtype)] in "fc" and plan.result.size > 1


def _product(plan: Plan, spec: Spec, cache: ContractionCache) -> OpFunction:
    """A function of the two operands, which gives their product as a new array of `spec`."""
    (x, y), (numbers, *conjugates) = plan.inputs, plan.attributes[:3] or (None, False, False)
    if not spec.size or not terms_of(x.shape, numbers):
        zeros = partial(copier(WEAK_SPECS[int], spec).new, 0)
        return lambda left, right: zeros()
    # Only its shapes are used, and those are the same under any strides.
    compact = product_of(numbers, *row_major(x.shape)[:2], *row_major(y.shape)[:2])
    multiply = (_by_cublas if suits_cublas(plan) else _by_reduction)(plan, compact, spec)
    first, second = (
        ops.CONJ if conjugated and KINDS[operand.dtype] == "c" else ops.COPY
        for operand, conjugated in zip(plan.inputs, conjugates, strict=True)
    )

    def product(left: DeviceArray, right: DeviceArray) -> DeviceArray:
        planned = cache.product(numbers, *left.layout[:2], *right.layout[:2])
        result: DeviceArray = multiply(
            _arranged(left, planned.left, first, spec.dtype),
            _arranged(right, planned.right, second, spec.dtype),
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
        a, b, c = as_cupy(left), as_cupy(right), as_cupy(out.under(row_major(shape)))
        allocate(lambda: cupy().matmul(a, b, out=c))  # cuBLAS takes memory of its own.
        return out

    return multiply


def _by_reduction(plan: Plan, planned: Product, spec: Spec) -> OpFunction:
    *batch, rows, columns = planned.shape
    terms, factor = (*batch, rows, planned.inner, columns), spec_of((), spec.dtype)
    reduce = ops.SUM, terms, (len(terms) - 2,)
    total = SingleOp(ops.MULTIPLY, (factor, factor), spec.dtype, spec, reduce=reduce).new

    def spread(array: DeviceArray, missing: int) -> DeviceArray:
        """`array` with an axis of length 1 for the one of `terms` that it lacks."""
        shape, strides, offset = array.layout
        shape = (*shape[:missing], 1, *shape[missing:])
        return array.under(Layout(shape, (*strides[:missing], 0, *strides[missing:]), offset))

    return lambda left, right: total(spread(left, len(terms) - 1), spread(right, len(batch)))
