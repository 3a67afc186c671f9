"""vdot, norm_squared and axpby on the CPU: NumPy when small, one compiled pass when large."""

from functools import partial
from typing import Any

import numpy as np

from tensact.backends.cpu.conversion import COMPILED_FROM, STAND_INS
from tensact.backends.system.blas import call_blas
from tensact.backends.system.threads import ThreadPolicy
from tensact.tensors import dtypes
from tensact.tensors.conversion import convert
from tensact.tensors.dtypes import KINDS, DType, HostArray
from tensact.tensors.layout import merged_axes
from tensact.tensors.plan import OpFunction, Plan
from tensact.tensors.storage import flat_span

# At these lengths np.vdot releases the GIL, and getting it back takes longer than the sum. So
# np.vecdot, which keeps the GIL, is used instead.
_BRIEF_SUMS = range(500, 1 << 14)


def _double(dtype: DType) -> DType:
    return dtypes.COMPLEX128 if KINDS[dtype] == "c" else dtypes.FLOAT64


def _rank_zero(total: Any, dtype: DType) -> HostArray:
    return convert(np.array(total), dtype) if dtype.itemsize == 2 else np.array(total, dtype)


def _flat(array: HostArray, *, reading: bool = True) -> HostArray:
    flat = array.reshape(-1)
    if flat.itemsize == 2:
        flat = flat.view(STAND_INS[dtypes.NAMES[flat.dtype]])
    if reading:  # Numba would otherwise compile once for frozen input and once for the rest.
        flat.flags.writeable = False
    return flat


def _walks(*arrays: HostArray) -> tuple[Any, ...]:
    """The arrays' shape with the fewest axes, then (flat memory, strides, offset) for each."""
    spans = [flat_span(array) for array in arrays]
    by_axis = zip(*(layout.strides for _, layout in spans), strict=True)
    axes = merged_axes(zip(arrays[0].shape, by_axis, strict=True))
    walks = [
        (_flat(flat), np.array([strides[at] for _, strides in axes]), layout.offset)
        for at, (flat, layout) in enumerate(spans)
    ]
    return np.array([length for length, _ in axes]), *walks


def _large_vdot(threads: ThreadPolicy, x: HostArray, y: HostArray) -> Any:
    from tensact.backends.cpu import vector_loops as loops

    zero = _double(x.dtype).type(0)
    # A sum may take its terms in any order, so take them in x's memory order.
    order = sorted(range(x.ndim), key=lambda axis: -abs(x.strides[axis]))
    x, y = x.transpose(order), y.transpose(order)
    if x.flags.c_contiguous and y.flags.c_contiguous:
        left, right = _flat(x), _flat(y)
        return sum(threads.split(x.size, lambda a, b: loops.vdot(left[a:b], right[a:b], zero)))
    shape, *pair = _walks(x, y)
    return sum(
        threads.split(x.size, lambda a, b: loops.vdot_strided(pair[0], pair[1], shape, a, b, zero))
    )


def _large_norm_squared(threads: ThreadPolicy, x: HostArray) -> Any:
    from tensact.backends.cpu import vector_loops as loops

    if not x.flags.c_contiguous:
        return _large_vdot(threads, x, x).real
    parts = _flat(x.reshape(-1).view(dtypes.real_dtype(x.dtype)))
    return sum(threads.split(parts.size, lambda a, b: loops.sum_squares(parts[a:b])))


def _large_axpby(threads: ThreadPolicy, alpha: Any, x: HostArray, beta: Any, y: HostArray) -> None:
    from tensact.backends.cpu import vector_loops as loops

    scalar = dtypes.working_dtype(y.dtype).type
    alpha, beta, out = scalar(alpha), scalar(beta), _flat(y, reading=False)
    if x.flags.c_contiguous:
        flat = _flat(x)
        threads.split(y.size, lambda a, b: loops.axpby(alpha, flat[a:b], beta, out[a:b]))
        return
    shape, walk = _walks(x)
    threads.split(y.size, lambda a, b: loops.axpby_strided(alpha, walk, beta, out, shape, a, b))


def _is_brief_sum(plan: Plan) -> bool:
    return plan.size in _BRIEF_SUMS and len(plan.inputs[0].shape) == 1


def _vdot_for(plan: Plan) -> OpFunction:
    # A short sum keeps the GIL, and stays on one thread.
    is_short = plan.size < _BRIEF_SUMS.start // 2
    return np.vdot if is_short else partial(call_blas, np.vdot)


def bind_vdot(plan: Plan, threads: ThreadPolicy) -> OpFunction:
    dtype, double, vdot = plan.dtype, _double(plan.dtype), _vdot_for(plan)
    if plan.size >= COMPILED_FROM:
        return lambda x, y: _rank_zero(_large_vdot(threads, x, y), dtype)
    if dtype == double and _is_brief_sum(plan):
        return lambda x, y: np.vecdot(x, y, np.empty((), dtype))
    if dtype == double:
        return lambda x, y: np.array(vdot(x, y))
    return lambda x, y: _rank_zero(vdot(x.astype(double), y.astype(double)), dtype)


def bind_norm_squared(plan: Plan, threads: ThreadPolicy) -> OpFunction:
    dtype, double, vdot = plan.result.dtype, _double(plan.dtype), _vdot_for(plan)
    if plan.size >= COMPILED_FROM:
        return lambda x: _rank_zero(_large_norm_squared(threads, x), dtype)
    if plan.dtype == dtypes.FLOAT64 and _is_brief_sum(plan):
        return lambda x: np.vecdot(x, x, np.empty((), dtype))
    if plan.dtype == dtypes.FLOAT64:
        return lambda x: np.array(vdot(x, x))

    def norm_squared(x: HostArray) -> HostArray:
        parts = x.astype(double, copy=False).ravel().view(np.float64)
        return _rank_zero(vdot(parts, parts), dtype)

    return norm_squared


def bind_axpby(plan: Plan, threads: ThreadPolicy) -> OpFunction:
    if plan.size >= COMPILED_FROM:
        return lambda alpha, x, beta, y: _large_axpby(threads, alpha, x, beta, y)
    multiply, add, subtract = np.multiply, np.add, np.subtract
    working = dtypes.working_dtype(plan.dtype)

    # Multiplying a real by 1 or -1 is exact. A complex one can turn infinity into NaN.
    one, minus_one = (1.0, -1.0) if KINDS[working] == "f" else (None, None)

    def axpby(alpha: Any, x: HostArray, beta: Any, y: HostArray) -> None:
        subtracts = type(alpha) is float and alpha == minus_one
        if not subtracts and (type(alpha) is not float or alpha != one):
            x = multiply(x, alpha)
        if type(beta) is not float or beta != one:
            multiply(y, beta, y)
        if subtracts:
            subtract(y, x, y)
        else:
            add(x, y, y)

    def widened_axpby(alpha: Any, x: HostArray, beta: Any, y: HostArray) -> None:
        wide = y.astype(working)
        axpby(working.type(alpha), x.astype(working), working.type(beta), wide)
        y[...] = wide

    return axpby if working == plan.dtype else widened_axpby
