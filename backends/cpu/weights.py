"""Products with a weight matrix that is read where it lies: linear, and 16-bit contractions.

A few rows take one native pass over the weights. Many rows go to BLAS, a widened block at a time.
"""

from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np

from tensact.backends.cpu.conversion import convert, convert_into
from tensact.backends.cpu.crew import Job, run_job
from tensact.backends.cpu.generator.code_cache import ProductForm, address_of, double_bits
from tensact.backends.cpu.generator.job_shapes import MAX_BAND, MAX_KEPT, MAX_LANES, ProductGeometry
from tensact.backends.loops.array_checks import ArrayLayout
from tensact.backends.system.blas import call_blas
from tensact.backends.system.threads import ThreadPolicy
from tensact.tensors import dtypes
from tensact.tensors.dtypes import FLOAT32, HostArray
from tensact.tensors.plan import OpFunction, Plan

# np.matmul keeps the GIL for an output of up to this many elements, however large its inputs.
MATMUL_KEEPS_GIL_UP_TO = 500
# Multiply-adds from which a product is long enough to be worth releasing the GIL for.
LONG_PRODUCT = 1 << 14
# Smaller weights never wait for a compiler.
COMPILED_FROM = 1 << 15
# With more rows than this, BLAS is quicker. Where it would need the weights widened first, that
# holds only from the second count, for as long as x stays in a core's cache.
_FEW_ROWS, _FEW_ROWS_TO_WIDEN = 32, 128
_CACHED_INPUTS = 200_000
# The least weights in one item of a job, so that taking it costs far less than doing it.
_ITEM_WEIGHTS = 1 << 13
# The most weights that are widened at a time, and the most of them along one row.
_BLOCK = 1 << 20
_BLOCK_INPUTS = 2048
# The words of a bias of 0 and a scale of 1.
NO_TERMS = double_bits(0), double_bits(1)
_ARRAY = np.ndarray


@lru_cache(maxsize=4096)
def product_job(
    x: ArrayLayout,
    w: ArrayLayout,
    out: ArrayLayout,
    bias: ArrayLayout | None,
    scale: ArrayLayout | None,
) -> Job | None:
    """For x (batch, rows, inputs), w (batch, outputs, inputs) and out (batch, rows, outputs).

    None stands for a number. It gives None where BLAS has to compute it.
    """
    (_, rows, inputs), x_strides, x_dtype = x
    (batch, _, outputs), out_strides, out_dtype = out
    w_strides, w_dtype = w[1:]
    is_column_major = w_strides[2] != w_dtype.itemsize
    if not (batch and rows and outputs) or x_strides[2] != x_dtype.itemsize:
        return None
    if not _are_few(rows, inputs, w_dtype.itemsize < 4 and not is_column_major):
        return None
    if any(dtypes.KINDS[d] != "f" or d.itemsize > 4 for d in (x_dtype, w_dtype, out_dtype)):
        return None
    if is_column_major:
        if w_strides[1] != w_dtype.itemsize or outputs < 2 * MAX_LANES or not inputs:
            return None
        # Wide enough to stream, and yet an even number of equal bands for the threads.
        parts = -(-outputs // (2 * MAX_BAND)) * 2
        band = -(-outputs // (parts * 2 * MAX_LANES)) * 2 * MAX_LANES
    elif inputs < MAX_LANES:
        return None
    else:
        band = -(-_ITEM_WEIGHTS // (4 * inputs)) * 4
    bands = -(-outputs // band)
    (bias_dtype, bias_stride), (scale_dtype, scale_stride) = _term(bias), _term(scale)
    keeps = not is_column_major and w_dtype.itemsize == 1 and rows > 4 and inputs <= MAX_KEPT
    form = ProductForm(x_dtype, w_dtype, out_dtype, bias_dtype, scale_dtype, is_column_major, keeps)
    strides = *x_strides[:2], *w_strides, *out_strides, bias_stride, scale_stride
    geometry = ProductGeometry(rows, inputs, outputs, band, bands, *strides)
    return Job(form, batch * bands, batch * rows * inputs * outputs, geometry)


def _are_few(rows: int, inputs: int, is_narrow: bool) -> bool:
    is_cached = rows * inputs <= _CACHED_INPUTS
    return rows <= _FEW_ROWS or (is_narrow and is_cached and rows <= _FEW_ROWS_TO_WIDEN)


def _term(term: ArrayLayout | None) -> tuple[dtypes.DType | None, int]:
    """The dtype of a bias or a scale, and its stride from one output to the next."""
    if term is None:
        return None, 0
    shape, strides, dtype = term
    return dtype, strides[0] if shape[:1] > (1,) else 0


def layout_of(x: Any) -> ArrayLayout | None:
    return (x.shape, x.strides, x.dtype) if type(x) is _ARRAY else None


def multiply_into(
    x: HostArray, w: HostArray, out: HostArray, bias: Any, scale: Any, threads: ThreadPolicy
) -> None:
    """The arrays are as `product_job` takes them, and `out` overlaps no other."""
    _, rows, inputs = x.shape
    if w.size >= COMPILED_FROM and out.itemsize <= 4 and _are_few(rows, inputs, w.itemsize < 4):
        if x.dtype != FLOAT32 or x.strides[2] != 4:
            x = _widened_once(x, FLOAT32, threads)
        operands: tuple[Any, ...] = x, w, out, bias, scale
        if job := product_job(*map(layout_of, operands)):
            words = [address_of(a) if type(a) is _ARRAY else double_bits(a) for a in operands]
            run_job(job, words, threads)
            return
    working = dtypes.working_dtype(out.dtype)
    total = out if out.dtype == working else np.empty_like(out, working)
    x = x if x.dtype == working else _widened_once(x, working, threads)
    if w.dtype == working:
        call_blas(np.matmul, x, w.mT, total)
    else:
        _by_blocks(x, w, total, threads)
    if type(scale) is _ARRAY or scale != 1:
        total *= convert(scale, working).reshape(-1) if type(scale) is _ARRAY else scale
    if type(bias) is _ARRAY or bias != 0:
        total += convert(bias, working) if type(bias) is _ARRAY else bias
    if total is not out:
        convert_into(total, out, threads)


def _widened_once(x: HostArray, dtype: dtypes.DType, threads: ThreadPolicy) -> HostArray:
    """A matrix that the whole batch shares is not repeated."""
    if x.strides[0] or len(x) == 1:
        return convert(x, dtype, threads)
    return np.broadcast_to(convert(x[:1], dtype, threads), x.shape)


def _by_blocks(x: HostArray, w: HostArray, out: HostArray, threads: ThreadPolicy) -> None:
    if not w.size:
        out.fill(0)
        return
    batch, outputs, inputs = w.shape
    across = _even_part(inputs, max(_BLOCK_INPUTS, _BLOCK // outputs))
    down = _even_part(outputs, _BLOCK // across)
    deep = min(batch, _BLOCK // (across * down))
    buffer = np.empty(deep * down * across, out.dtype)
    # In the order of memory, because BLAS reads a transpose faster than a copy can undo it.
    is_turned = abs(w.strides[1]) < abs(w.strides[2])
    for b, n, k in product(*map(range, (0, 0, 0), w.shape, (deep, down, across))):
        stored = w[b : b + deep, n : n + down, k : k + across]
        stored = stored.mT if is_turned else stored
        block = buffer[: stored.size].reshape(stored.shape)
        convert_into(stored, block)
        factors = x[b : b + deep, :, k : k + across], block if is_turned else block.mT
        target = out[b : b + deep, :, n : n + down]
        if k:
            target += call_blas(np.matmul, *factors)
        else:
            call_blas(np.matmul, *factors, target)


def _even_part(length: int, most: int) -> int:
    return -(-length // -(-length // most))


def _bind_short(plan: Plan) -> OpFunction | None:
    """For operands that need no widening, and a product that is over before arranging would pay."""
    shape, dtype, size = plan.result.shape, plan.result.dtype, plan.result.size
    if size > MATMUL_KEEPS_GIL_UP_TO or size * plan.inputs[1].shape[1] >= LONG_PRODUCT:
        return None
    if {x.dtype for x in plan.inputs if not x.is_number} | {dtype} != {dtypes.working_dtype(dtype)}:
        return None
    matmul, empty = np.matmul, np.empty

    def linear(x: HostArray, weight: HostArray, bias: Any, scale: Any) -> HostArray:
        out: HostArray = matmul(x, weight.T, empty(shape, dtype))
        if type(scale) is _ARRAY:
            out *= scale.ravel()
        elif scale != 1:
            out *= scale
        if type(bias) is _ARRAY or bias != 0:
            out += bias
        return out

    return linear


def bind_linear(plan: Plan, threads: ThreadPolicy) -> OpFunction:
    shape, dtype = plan.result.shape, plan.result.dtype
    (outputs, inputs), empty = plan.inputs[1].shape, np.empty
    if not plan.result.size:
        return lambda *operands: empty(shape, dtype)
    if short := _bind_short(plan):
        return short
    rows = plan.result.size // outputs

    def linear(x: HostArray, weight: HostArray, bias: Any, scale: Any) -> HostArray:
        out = empty(shape, dtype)
        matrices = x.reshape(1, rows, inputs), weight[None], out.reshape(1, rows, outputs)
        multiply_into(*matrices, bias, scale, threads)
        return out

    return linear
