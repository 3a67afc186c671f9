"""softmax, layer_norm, gelu and erf on the CPU: NumPy when small, one compiled pass when large."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tensact.backends.cpu import neural_numpy
from tensact.backends.cpu.conversion import convert, convert_into
from tensact.backends.system.threads import ThreadPolicy
from tensact.tensors import dtypes, ops
from tensact.tensors.dtypes import HostArray
from tensact.tensors.plan import OpFunction, Plan
from tensact.tensors.spec import Shape

# Smaller tensors never wait for Numba. It is lower than for other ops, since NumPy needs so many
# passes for these.
COMPILED_FROM = 1 << 13
# Fewer columns than this are too few for a vector loop, so softmax transposes them into rows.
_FEWEST_COLUMNS = 32


def _in_working_dtype(kernel: OpFunction, plan: Plan, threads: ThreadPolicy) -> OpFunction:
    """Gives `kernel` only float32 or float64, and never an empty tensor."""
    dtype, working = plan.dtype, dtypes.working_dtype(plan.dtype)
    if not plan.result.size:
        return lambda *operands: np.empty(plan.result.shape, dtype)
    if plan.inputs[0].dtype == working:
        return kernel

    def widened(*operands: Any) -> HostArray:
        wide = [convert(x, working, threads) if type(x) is np.ndarray else x for x in operands]
        result: HostArray = kernel(*wide)
        return result if dtype == working else convert(result, dtype, threads)

    return widened


def _readable(x: HostArray, threads: ThreadPolicy, shape: Shape = (-1,)) -> HostArray:
    """Compact, and read-only so that Numba does not compile again for frozen input."""
    if not x.flags.c_contiguous:
        x = convert(x, x.dtype, threads)
    view = x.reshape(shape)
    view.flags.writeable = False
    return view


def _over_rows(
    threads: ThreadPolicy, loop: OpFunction, x: HostArray, out: HostArray, length: int, *rest: Any
) -> HostArray:
    source, target = _readable(x, threads), out.reshape(-1)

    def part(start: int, stop: int) -> None:
        rows = slice(start - start % length, stop - stop % length)
        loop(source[rows], target[rows], *rest)

    threads.split(x.size, part)
    return out


def _like(x: HostArray) -> HostArray:
    return np.empty(x.shape, x.dtype)


def _large_softmax(threads: ThreadPolicy, x: HostArray, axis: int) -> HostArray:
    from tensact.backends.cpu import neural_loops as loops

    length, columns = x.shape[axis], math.prod(x.shape[axis + 1 :])
    if columns == 1:
        return _over_rows(threads, loops.softmax_rows, x, _like(x), length, length)
    if columns < _FEWEST_COLUMNS:
        rows = _large_softmax(threads, np.moveaxis(x, axis, -1), x.ndim - 1)
        return convert(np.moveaxis(rows, -1, axis), x.dtype, threads)
    source = _readable(x, threads, (-1, length, columns))
    out, bands = _like(source), len(source) * math.ceil(columns / loops.BAND)

    def part(start: int, stop: int) -> None:
        own = start * bands // x.size, stop * bands // x.size
        loops.softmax_columns(source, out, own, np.empty(loops.BAND, x.dtype), np.empty(loops.BAND))

    threads.split(x.size, part)
    return out.reshape(x.shape)


def _large_layer_norm(threads: ThreadPolicy, x: HostArray, *terms: Any, eps: float) -> HostArray:
    from tensact.backends.cpu import neural_loops as loops

    length = x.shape[-1]
    weight, bias = (
        _readable(term if type(term) is np.ndarray else np.full(length, term, x.dtype), threads)
        for term in terms
    )
    return _over_rows(threads, loops.layer_norm, x, _like(x), length, weight, bias, eps)


def _large_each(
    name: str, threads: ThreadPolicy, x: HostArray, out: HostArray | None = None
) -> HostArray:
    from tensact.backends.cpu import neural_loops as loops

    return _over_rows(threads, getattr(loops, name), x, _like(x) if out is None else out, 1)


def _softmax(plan: Plan, threads: ThreadPolicy) -> OpFunction:
    axis = plan.attributes[0] % len(plan.result.shape)
    large = plan.result.size >= COMPILED_FROM
    kernel: OpFunction = partial(_large_softmax, threads) if large else neural_numpy.softmax
    return _in_working_dtype(partial(kernel, axis=axis), plan, threads)


def _layer_norm(plan: Plan, threads: ThreadPolicy) -> OpFunction:
    large = plan.result.size >= COMPILED_FROM
    kernel: OpFunction = partial(_large_layer_norm, threads) if large else neural_numpy.layer_norm
    return _in_working_dtype(partial(kernel, eps=plan.attributes[0]), plan, threads)


def _each(name: str, plan: Plan, threads: ThreadPolicy) -> OpFunction:
    if plan.result.size >= COMPILED_FROM:
        return _in_working_dtype(partial(_large_each, name, threads), plan, threads)
    small, shape = getattr(neural_numpy, name), plan.result.shape
    return _in_working_dtype(lambda x: small(x.reshape(-1)).reshape(shape), plan, threads)


def _gelu(plan: Plan, threads: ThreadPolicy) -> OpFunction:
    return _each("gelu_tanh" if plan.attributes == ("tanh",) else "gelu", plan, threads)


def _erf(plan: Plan, threads: ThreadPolicy) -> OpFunction:
    on_array, (source,) = _each("erf", plan, threads), plan.inputs
    erf: OpFunction = (
        (lambda x: on_array(np.array(x, plan.dtype))) if source.is_number else on_array
    )
    direct = source.size >= COMPILED_FROM and source.dtype == dtypes.working_dtype(plan.dtype)

    def erf_into(x: Any, out: HostArray) -> None:
        if direct and out.flags.c_contiguous and not np.may_share_memory(x, out):
            _large_each("erf", threads, x, out)
        else:
            convert_into(erf(x), out, threads)

    return erf_into if plan.has_out else erf


BINDERS: dict[ops.Op, Callable[[Plan, ThreadPolicy], OpFunction]] = {
    ops.SOFTMAX: _softmax,
    ops.LAYER_NORM: _layer_norm,
    ops.GELU: _gelu,
    ops.ERF: _erf,
}
