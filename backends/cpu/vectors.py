"""vdot, norm_squared and axpby on the CPU: NumPy when small, one compiled pass when large."""

from functools import partial
from typing import Any

import numpy as np

from tensact.backends.cpu.conversion import COMPILED_FROM
from tensact.backends.cpu.generator.generated import run_if_ready, run_loop
from tensact.backends.loops.builder import LoopBuilder
from tensact.backends.loops.expression import Loop, LoopCall, Reduce
from tensact.backends.system.blas import call_blas
from tensact.backends.system.threads import ThreadPolicy
from tensact.tensors import dtypes, ops
from tensact.tensors.conversion import convert
from tensact.tensors.dtypes import KINDS, DType, HostArray
from tensact.tensors.plan import OpFunction, Plan

# At these lengths np.vdot releases the GIL, and getting it back takes longer than the sum. So
# np.vecdot, which keeps the GIL, is used instead.
_BRIEF_SUMS = range(500, 1 << 14)


def _double(dtype: DType) -> DType:
    return dtypes.COMPLEX128 if KINDS[dtype] == "c" else dtypes.FLOAT64


def _rank_zero(total: Any, dtype: DType) -> HostArray:
    return convert(np.array(total), dtype) if dtype.itemsize == 2 else np.array(total, dtype)


def _large_sum(plan: Plan, threads: ThreadPolicy) -> OpFunction:
    """vdot, or the norm_squared of one operand."""
    shape, dtype, count = plan.inputs[0].shape, plan.result.dtype, len(plan.inputs)
    build, total = LoopBuilder(shape), ops.NORM_SQUARED if count == 1 else ops.SUM
    term = build.load("x", plan.dtype)
    if count == 2:
        x, y = (build.cast(each, _double(dtype)) for each in (term, build.load("y", plan.dtype)))
        term = build.apply(ops.MULTIPLY, [build.apply(ops.CONJ, [x]), y])
    loop = Loop(build.steps, (), Reduce(count, total, term.step, tuple(range(len(shape))), dtype))

    def large_sum(*operands: HostArray) -> HostArray:
        result = np.empty((), dtype)
        run_loop(LoopCall(loop, shape, (*operands, result), ()), threads)
        return result

    return large_sum


def _large_axpby(plan: Plan, threads: ThreadPolicy) -> OpFunction:
    build, working = LoopBuilder(plan.result.shape), dtypes.working_dtype(plan.dtype)
    factors = [
        [build.scalar(0, working), build.cast(build.load(name, plan.dtype, name), working)]
        for name in "xy"
    ]
    total = build.apply(ops.ADD, [build.apply(ops.MULTIPLY, pair) for pair in factors])
    build.store("y", build.cast(total, plan.dtype), "y")
    loop, shape, *_ = build.finish()
    # NumPy's complex products may differ in their last bits.
    by_numpy = _axpby_by_numpy(plan) if plan.dtype in (dtypes.FLOAT32, dtypes.FLOAT64) else None

    def axpby(alpha: Any, x: HostArray, beta: Any, y: HostArray) -> None:
        numbers = [working.type(factor).item() for factor in (alpha, beta)]
        call = LoopCall(loop, shape, (x, y), numbers)
        if by_numpy is None:
            run_loop(call, threads)
        elif not run_if_ready(call, threads):
            by_numpy(alpha, x, beta, y)

    return axpby


def _is_brief_sum(plan: Plan) -> bool:
    return plan.size in _BRIEF_SUMS and len(plan.inputs[0].shape) == 1


def _vdot_for(plan: Plan) -> OpFunction:
    # A short sum keeps the GIL, and stays on one thread.
    is_short = plan.size < _BRIEF_SUMS.start // 2
    return np.vdot if is_short else partial(call_blas, np.vdot)


def bind_vdot(plan: Plan, threads: ThreadPolicy) -> OpFunction:
    dtype, double, vdot = plan.dtype, _double(plan.dtype), _vdot_for(plan)
    if plan.size >= COMPILED_FROM:
        return _large_sum(plan, threads)
    if dtype == double and _is_brief_sum(plan):
        return lambda x, y: np.vecdot(x, y, np.empty((), dtype))
    if dtype == double:
        return lambda x, y: np.array(vdot(x, y))
    return lambda x, y: _rank_zero(vdot(x.astype(double), y.astype(double)), dtype)


def bind_norm_squared(plan: Plan, threads: ThreadPolicy) -> OpFunction:
    dtype, double, vdot = plan.result.dtype, _double(plan.dtype), _vdot_for(plan)
    if plan.size >= COMPILED_FROM:
        return _large_sum(plan, threads)
    if plan.dtype == dtypes.FLOAT64 and _is_brief_sum(plan):
        return lambda x: np.vecdot(x, x, np.empty((), dtype))
    if plan.dtype == dtypes.FLOAT64:
        return lambda x: np.array(vdot(x, x))

    def norm_squared(x: HostArray) -> HostArray:
        parts = x.astype(double, copy=False).ravel().view(np.float64)
        return _rank_zero(vdot(parts, parts), dtype)

    return norm_squared


def bind_axpby(plan: Plan, threads: ThreadPolicy) -> OpFunction:
    return _large_axpby(plan, threads) if plan.size >= COMPILED_FROM else _axpby_by_numpy(plan)


def _axpby_by_numpy(plan: Plan) -> OpFunction:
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
