"""Matrix products: cuBLAS for floats, and a reduction for integers and bool, which it lacks."""

import math
from functools import partial

from tensact.backends.cuda.allocation import as_cupy, empty
from tensact.backends.cuda.array import DeviceArray
from tensact.backends.cuda.elementwise import converted, copier
from tensact.backends.cuda.provider import cupy
from tensact.backends.cuda.reduction import Reduction
from tensact.backends.cuda.sources import Formula
from tensact.tensors import dtypes
from tensact.tensors.dtypes import KINDS, DType
from tensact.tensors.errors import BackendError
from tensact.tensors.layout import Layout, broadcast, row_major
from tensact.tensors.plan import Kernel, Plan
from tensact.tensors.spec import WEAK_SPECS, Shape, spec_of

_PRODUCTS = Formula("matmul", "xy", "add(total, multiply(x, y))")
# CuPy casts lengths to a C int, unchecked.
_MAX_CUBLAS_LENGTH = 2**31 - 1


def bind_matmul(plan: Plan) -> Kernel:
    x, y = plan.inputs
    if not plan.result.size or not x.shape[-1]:
        zeros = partial(copier(WEAK_SPECS[int], plan.result).new, 0)
        return lambda left, right: zeros()
    # A vector is a matrix of one row on the left, and of one column on the right.
    rows = x.shape[-2] if len(x.shape) > 1 else 1
    columns = y.shape[-1] if len(y.shape) > 1 else 1
    batch = plan.result.shape[: max(len(x.shape), len(y.shape), 2) - 2]
    bind = _by_cublas if KINDS[plan.dtype] in "fc" else _by_reduction
    product = bind(plan, (*batch, rows, columns))
    return lambda left, right: product(
        left if len(x.shape) > 1 else _with_axis(left, 0),
        right if len(y.shape) > 1 else _with_axis(right, 1),
    )


def _with_axis(array: DeviceArray, at: int) -> DeviceArray:
    shape, strides, offset = array.layout
    layout = Layout((*shape[:at], 1, *shape[at:]), (*strides[:at], 0, *strides[at:]), offset)
    return DeviceArray(array.memory, array.dtype, layout)


def _for_cublas(array: DeviceArray, dtype: DType) -> DeviceArray:
    """`array` as `dtype`, compact or a compact matrix's transpose, under the usual strides."""
    shape, strides, offset = array.layout
    if array.dtype == dtype:
        if array.layout.is_compact:
            return DeviceArray(array.memory, dtype, row_major(shape)._replace(offset=offset))
        if strides == (1, shape[0]):
            return array
    return converted(array, dtype)


def _by_cublas(plan: Plan, shape: Shape) -> Kernel:
    x, y = plan.inputs
    if max(math.prod(shape[:-2]), *shape[-2:], x.shape[-1]) > _MAX_CUBLAS_LENGTH:
        raise BackendError(
            f"matmul: cuBLAS takes lengths and batches below 2**31, not {x} and {y}; split them"
        )
    dtype, working = plan.dtype, dtypes.working_dtype(plan.dtype)
    spec, layout = spec_of(plan.result.shape, working), row_major(shape)

    def product(left: DeviceArray, right: DeviceArray) -> DeviceArray:
        left, right, out = _for_cublas(left, working), _for_cublas(right, working), empty(spec)
        matrices = DeviceArray(out.memory, working, layout)
        cupy().matmul(as_cupy(left), as_cupy(right), out=as_cupy(matrices))
        return out if working == dtype else converted(out, dtype)

    return product


def _by_reduction(plan: Plan, shape: Shape) -> Kernel:
    x, y = plan.inputs
    *batch, rows, columns = shape
    inner, dtype = x.shape[-1], plan.dtype
    terms = (*batch, rows, inner, columns)
    reduction = Reduction(
        _PRODUCTS,
        (x.dtype, y.dtype),
        terms,
        (len(terms) - 2,),
        dtype=dtype,
        total=dtype,
        result=plan.result,
    )

    def spread(array: DeviceArray, missing: int) -> DeviceArray:
        """`array` over `terms`, repeated along the axis that it lacks."""
        layout = broadcast(array.layout, (*batch, *array.shape[-2:]))
        strides = (*layout.strides[:missing], 0, *layout.strides[missing:])
        return DeviceArray(array.memory, array.dtype, Layout(terms, strides, layout.offset))

    return lambda left, right: reduction(spread(left, len(shape)), spread(right, len(batch)))
