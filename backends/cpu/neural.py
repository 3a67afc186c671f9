"""softmax, norms, activations and erf on the CPU: NumPy when small, a compiled pass when large."""

import math
import struct
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tensact.backends.cpu import neural_numpy
from tensact.backends.cpu.conversion import convert, convert_into
from tensact.backends.cpu.generator.code_cache import RowForm, address_of, code_for, double_bits
from tensact.backends.cpu.generator.generated import run_loop
from tensact.backends.cpu.generator.loop_rules import GELU_BY_TANH
from tensact.backends.loops.expression import Apply, Load, Loop, LoopCall, Store
from tensact.backends.system.threads import ThreadPolicy
from tensact.tensors import dtypes, ops
from tensact.tensors.dtypes import DType, HostArray
from tensact.tensors.plan import OpFunction, Plan

# Smaller tensors never wait for a compiler. It is lower than for other ops, since NumPy needs so
# many passes for these.
COMPILED_FROM = 1 << 13
# Fewer columns than this are too few for a vector loop, so softmax transposes them into rows.
_FEWEST_COLUMNS = 32
# Columns that softmax takes together along any axis but the last.
_BAND = 256


def _in_working_dtype(kernel: OpFunction, plan: Plan, threads: ThreadPolicy) -> OpFunction:
    """Gives `kernel` only float32 or float64, and never an empty tensor."""
    dtype, working = plan.dtype, dtypes.working_dtype(plan.dtype)
    if not plan.result.size:
        return lambda *operands: np.empty(plan.result.shape, dtype)
    if plan.inputs[0].dtype == working and all(x.dtype == working for x in plan.inputs if x.shape):
        return kernel

    def widened(*operands: Any) -> HostArray:
        wide = [convert(x, working, threads) if type(x) is np.ndarray else x for x in operands]
        result: HostArray = kernel(*wide)
        return result if dtype == working else convert(result, dtype, threads)

    return widened


def _compact(x: HostArray, threads: ThreadPolicy) -> HostArray:
    return x if x.flags.c_contiguous else convert(x, x.dtype, threads)


def _run(form: RowForm, arrays: list[HostArray], *numbers: int) -> None:
    words = [*map(address_of, arrays), *numbers]
    code = code_for(form)  # Held while it runs, because the cache may drop it.
    code.function(struct.pack(f"={len(words)}q", *words))


def row_form(name: str, dtype: DType, length: int, weight: DType | None = None) -> RowForm:
    return RowForm(name, dtype, 16 if length >= 128 else 8 if length >= 8 else 1, weight)


def _over_rows(
    name: str, threads: ThreadPolicy, x: HostArray, terms: list[HostArray], *numbers: int
) -> HostArray:
    length, out = x.shape[-1], np.empty(x.shape, x.dtype)
    source, target = _compact(x, threads).reshape(-1), out.reshape(-1)
    form = row_form(name, x.dtype, length, x.dtype if name == "rms_norm" else None)

    def part(start: int, stop: int) -> None:
        start, stop = start - start % length, stop - stop % length
        _run(form, [source[start:], target[start:], *terms], stop - start, length, *numbers)

    threads.split(x.size, part)
    return out


def _large_softmax(threads: ThreadPolicy, x: HostArray, axis: int) -> HostArray:
    length, columns = x.shape[axis], math.prod(x.shape[axis + 1 :])
    if columns == 1:
        return _over_rows("softmax_rows", threads, x.reshape(-1, length), []).reshape(x.shape)
    if columns < _FEWEST_COLUMNS:
        rows = _over_rows("softmax_rows", threads, np.moveaxis(x, axis, -1), [])
        return convert(np.moveaxis(rows, -1, axis), x.dtype, threads)
    source, out = _compact(x, threads), np.empty(x.shape, x.dtype)
    bands = x.size // (length * columns) * math.ceil(columns / _BAND)

    def part(start: int, stop: int) -> None:
        arrays = [source, out, np.empty(_BAND, x.dtype), np.empty(_BAND)]
        own = start * bands // x.size, stop * bands // x.size
        _run(RowForm("softmax_columns", x.dtype, 1), arrays, length * columns, columns, _BAND, *own)

    threads.split(x.size, part)
    return out


def _large_norm(
    name: str, threads: ThreadPolicy, x: HostArray, *terms: Any, eps: float
) -> HostArray:
    rows = [
        _compact(term, threads) if type(term) is np.ndarray else np.full(x.shape[-1], term, x.dtype)
        for term in terms
    ]
    return _over_rows(name, threads, x, rows, double_bits(eps))


def _softmax(plan: Plan, threads: ThreadPolicy) -> OpFunction:
    axis = plan.attributes[0] % len(plan.result.shape)
    large = plan.result.size >= COMPILED_FROM
    kernel: OpFunction = partial(_large_softmax, threads) if large else neural_numpy.softmax
    return _in_working_dtype(partial(kernel, axis=axis), plan, threads)


def _norm(plan: Plan, threads: ThreadPolicy) -> OpFunction:
    name, large = plan.op.name, plan.result.size >= COMPILED_FROM
    kernel = partial(_large_norm, name, threads) if large else getattr(neural_numpy, name)
    return _in_working_dtype(partial(kernel, eps=plan.attributes[0]), plan, threads)


def _each(op: ops.Op, plan: Plan, threads: ThreadPolicy) -> OpFunction:
    (source,), shape, dtype = plan.inputs, plan.result.shape, plan.dtype
    if source.size < COMPILED_FROM:
        small = getattr(neural_numpy, op.name)
        flat = _in_working_dtype(lambda x: small(x.reshape(-1)).reshape(shape), plan, threads)
        compute: OpFunction = (lambda x: flat(np.array(x, dtype))) if source.is_number else flat
        return (lambda x, out: convert_into(compute(x), out)) if plan.has_out else compute
    steps = Load(0, source.dtype), Apply(ops.ASTYPE, (0,), dtype), Apply(op, (1,), dtype)
    loop = Loop(steps, (Store(1, 2),))

    def each(x: HostArray, out: HostArray | None = None) -> HostArray:
        out = np.empty(shape, dtype) if out is None else out
        x = x.copy() if np.may_share_memory(x, out) else x
        run_loop(LoopCall(loop, shape, (x, out), ()), threads)
        return out

    return each


def _gelu(plan: Plan, threads: ThreadPolicy) -> OpFunction:
    return _each(GELU_BY_TANH if plan.attributes == ("tanh",) else ops.GELU, plan, threads)


BINDERS: dict[ops.Op, Callable[[Plan, ThreadPolicy], OpFunction]] = {
    ops.SOFTMAX: _softmax,
    ops.LAYER_NORM: _norm,
    ops.RMS_NORM: _norm,
    ops.SILU: partial(_each, ops.SILU),
    ops.GELU: _gelu,
    ops.ERF: partial(_each, ops.ERF),
}
