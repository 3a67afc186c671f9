"""matmul and dot_general, as batched matrix products that BLAS reads in place where it can."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from tensact.backends.cpu import weights
from tensact.backends.cpu.conversion import convert, convert_into
from tensact.backends.cpu.weights import LONG_PRODUCT, MATMUL_KEEPS_GIL_UP_TO
from tensact.backends.system.blas import call_blas
from tensact.backends.system.threads import ThreadPolicy
from tensact.tensors import dtypes, ops
from tensact.tensors.contraction import ContractionCache, Matrices, suits_blas
from tensact.tensors.dtypes import KINDS, HostArray
from tensact.tensors.ops.contraction import terms_of
from tensact.tensors.plan import OpFunction, Plan
from tensact.tensors.spec import Shape


def _arranged(array: HostArray, matrices: Matrices, threads: ThreadPolicy) -> HostArray:
    array = array.transpose(matrices.order)
    if matrices.needs_copy:
        array = convert(array, array.dtype, threads)
    return array.reshape(matrices.shape)


def _by_dot(left: HostArray, right: HostArray, into: HostArray) -> None:
    batch = into.shape[:-2]
    left = np.broadcast_to(left, batch + left.shape[-2:])
    right = np.broadcast_to(right, batch + right.shape[-2:])
    for index in np.ndindex(batch):
        into[index] = call_blas(np.dot, left[index], right[index])


def _product(plan: Plan, threads: ThreadPolicy, cache: ContractionCache) -> OpFunction:
    """Takes operands in the working dtype, and maybe an array that the result may be left in."""
    numbers = plan.attributes[0] if plan.op is ops.DOT_GENERAL else None
    shape, working = plan.result.shape, dtypes.working_dtype(plan.dtype)
    x_shape, y_shape = (spec.shape for spec in plan.inputs)
    size, width, planned = plan.result.size, working.itemsize, cache.product
    terms = size * terms_of(x_shape, numbers)
    if not terms:
        return lambda *operands: np.zeros(shape, working)
    holds_gil = size <= MATMUL_KEEPS_GIL_UP_TO and terms >= LONG_PRODUCT
    multiply: OpFunction = _by_dot if holds_gil else np.matmul
    if size > MATMUL_KEEPS_GIL_UP_TO:
        multiply = partial(call_blas, np.matmul)
    # Operands that need no arranging: matrices, and for np.matmul also vectors.
    ranks = {2} if holds_gil else {1, 2}
    is_direct = numbers is None and {len(x_shape), len(y_shape)} <= ranks

    def product(x: HostArray, y: HostArray, out: HostArray | None = None) -> HostArray:
        left, right, merged, _ = planned(numbers, x_shape, x.strides, y_shape, y.strides, width)
        if out is None or not _takes_product(out, merged):
            out = np.empty(shape, working)
        if is_direct and not (left.needs_copy or right.needs_copy):
            multiply(x, y, out)
        else:
            multiply(_arranged(x, left, threads), _arranged(y, right, threads), out.reshape(merged))
        return out

    return product


def weight_side(plan: Plan) -> int | None:
    """The operand that is a large 16-bit one, and so is read where it lies. None if neither is."""
    if dtypes.working_dtype(plan.dtype) != dtypes.FLOAT32 or not plan.result.size:
        return None
    x, y = (spec.size if dtypes.NAMES[spec.dtype] in dtypes.HALVES else 0 for spec in plan.inputs)
    return int(y >= x) if max(x, y) >= weights.COMPILED_FROM else None


def _product_with_weights(
    plan: Plan, side: int, threads: ThreadPolicy, cache: ContractionCache
) -> OpFunction:
    """As `_product`, for operands in their own dtypes. It ignores `out`."""
    numbers = plan.attributes[0] if plan.op is ops.DOT_GENERAL else None

    def product(x: HostArray, y: HostArray, out: HostArray | None = None) -> HostArray:
        own, other = (tuple(stride // a.itemsize for stride in a.strides) for a in (x, y))
        left, right, merged, _ = cache.product(numbers, x.shape, own, y.shape, other)
        out = np.empty(plan.result.shape, dtypes.FLOAT32)
        a, b, c = _arranged(x, left, threads), _arranged(y, right, threads).mT, out.reshape(merged)
        for matrices in _stacks(merged[:-2], *((a, b, c) if side else (b, a, c.mT))):
            weights.multiply_into(*matrices, 0, 1, threads)
        return out

    return product


def _stacks(
    batch: Shape, x: HostArray, w: HostArray, out: HostArray
) -> Iterator[tuple[HostArray, HostArray, HostArray]]:
    """The three with one batch axis, the longest, for each index of the others."""
    if not batch:
        yield x[None], w[None], out[None]
        return
    x, w = (np.broadcast_to(a, batch + a.shape[-2:]) for a in (x, w))
    x, w, out = (np.moveaxis(a, batch.index(max(batch)), -3) for a in (x, w, out))
    for index in np.ndindex(out.shape[:-3]):
        yield x[index], w[index], out[index]


def _loading_product(plan: Plan, threads: ThreadPolicy, cache: ContractionCache) -> OpFunction:
    """As `_product`, for operands in their own dtypes."""
    if (side := weight_side(plan)) is not None:
        return _product_with_weights(plan, side, threads, cache)
    product, load = _product(plan, threads, cache), _loader(plan, threads)
    if all(spec.dtype == dtypes.working_dtype(plan.dtype) for spec in plan.inputs):
        return product
    return lambda x, y, out=None: product(load(x), load(y), out)


def _takes_product(out: HostArray, shape: tuple[int, ...]) -> bool:
    strides = tuple(stride // out.itemsize for stride in out.strides)
    return out.flags.c_contiguous or (out.shape == shape and suits_blas(shape, strides))


def _loader(plan: Plan, threads: ThreadPolicy) -> Callable[[HostArray], HostArray]:
    working = dtypes.working_dtype(plan.dtype)

    def load(x: HostArray) -> HostArray:
        if x.dtype == working:
            return x
        if x.flags.c_contiguous:
            return convert(x, working, threads)
        # In the order of memory, because BLAS reads a transpose faster than a copy can undo it.
        order = np.argsort([-abs(stride) for stride in x.strides], kind="stable")
        return convert(x.transpose(order), working, threads).transpose(np.argsort(order))

    return load


def _bind_short(plan: Plan) -> OpFunction | None:
    """For vectors and matrices whose product is over before a copy for BLAS would pay."""
    (x, y), shape, dtype = plan.inputs, plan.result.shape, plan.dtype
    size = plan.result.size
    if len(x.shape) > 2 or len(y.shape) > 2 or size > MATMUL_KEEPS_GIL_UP_TO:
        return None
    if not 0 < size * x.shape[-1] < LONG_PRODUCT:
        return None
    if not x.dtype == y.dtype == dtypes.working_dtype(dtype):
        return None
    if not shape:
        matmul, empty = np.matmul, np.empty
        return lambda x, y: matmul(x, y, empty(shape, dtype))
    return np.matmul


def _matmul(plan: Plan, threads: ThreadPolicy, cache: ContractionCache) -> OpFunction:
    if short := _bind_short(plan):
        return short
    product, dtype = _loading_product(plan, threads, cache), plan.dtype
    if dtype == dtypes.working_dtype(dtype):
        return product
    return lambda x, y: convert(product(x, y), dtype, threads)


def _dot_general(plan: Plan, threads: ThreadPolicy, cache: ContractionCache) -> OpFunction:
    product, load = _loading_product(plan, threads, cache), _loader(plan, threads)
    dtype, working = plan.dtype, dtypes.working_dtype(plan.dtype)
    _, conj_x, conj_y, alpha, beta = plan.attributes
    conj_x = conj_x and KINDS[plan.inputs[0].dtype] == "c"
    conj_y = conj_y and KINDS[plan.inputs[1].dtype] == "c"
    scales, accumulates = alpha != 1, beta != 0
    alpha_array, beta_array = np.array(alpha, working), np.array(beta, working)
    may_write_out = dtype == working and not accumulates

    def dot_general(x: HostArray, y: HostArray, out: HostArray | None = None) -> HostArray:
        x = np.conjugate(x, np.empty_like(x)) if conj_x else x
        y = np.conjugate(y, np.empty_like(y)) if conj_y else y
        direct = may_write_out and out is not None and not _shares_memory(out, x, y)
        result: HostArray = product(x, y, out if direct else None)
        if scales:
            result *= alpha_array
        if out is None:
            return result if dtype == working else convert(result, dtype, threads)
        if accumulates:
            total = load(out)
            if beta != 1:
                total *= beta_array
            result = np.add(total, result, total)
        if result is not out:
            convert_into(result, out, threads)
        return out

    return dot_general


def _shares_memory(out: HostArray, x: HostArray, y: HostArray) -> bool:
    return np.may_share_memory(out, x) or np.may_share_memory(out, y)


BINDERS: dict[ops.Op, Callable[[Plan, ThreadPolicy, ContractionCache], OpFunction]] = {
    ops.MATMUL: _matmul,
    ops.DOT_GENERAL: _dot_general,
}
