"""softmax, layer_norm, gelu and erf on the CPU: NumPy when small, one compiled pass when large."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tensact.backends.cpu import neural_numpy
from tensact.backends.cpu.conversion import convert, convert_into
from tensact.backends.threads import ThreadPolicy
from tensact.tensors import dtypes, ops
from tensact.tensors.dtypes import HostArray
from tensact.tensors.plan import Kernel, Plan


def _in_working_dtype(kernel: Kernel, plan: Plan, threads: ThreadPolicy) -> Kernel:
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


def _softmax(plan: Plan, threads: ThreadPolicy) -> Kernel:
    axis = plan.attributes[0] % len(plan.result.shape)
    return _in_working_dtype(partial(neural_numpy.softmax, axis=axis), plan, threads)


def _layer_norm(plan: Plan, threads: ThreadPolicy) -> Kernel:
    return _in_working_dtype(
        partial(neural_numpy.layer_norm, eps=plan.attributes[0]), plan, threads
    )


def _each(name: str, plan: Plan, threads: ThreadPolicy) -> Kernel:
    small, shape = getattr(neural_numpy, name), plan.result.shape
    return _in_working_dtype(lambda x: small(x.reshape(-1)).reshape(shape), plan, threads)


def _gelu(plan: Plan, threads: ThreadPolicy) -> Kernel:
    return _each("gelu_tanh" if plan.attributes == ("tanh",) else "gelu", plan, threads)


def _erf(plan: Plan, threads: ThreadPolicy) -> Kernel:
    on_array = _each("erf", plan, threads)
    erf = (lambda x: on_array(np.array(x, plan.dtype))) if plan.inputs[0].is_number else on_array
    return (lambda x, out: convert_into(erf(x), out, threads)) if plan.has_out else erf


BINDERS: dict[ops.Op, Callable[[Plan, ThreadPolicy], Kernel]] = {
    ops.SOFTMAX: _softmax,
    ops.LAYER_NORM: _layer_norm,
    ops.GELU: _gelu,
    ops.ERF: _erf,
}
