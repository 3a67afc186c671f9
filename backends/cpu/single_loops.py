"""Large elementwise ops that run as a generated loop, where NumPy would need temporaries."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from tensact.backends.cpu.conversion import COMPILED_FROM
from tensact.backends.cpu.generator.generated import run_if_ready
from tensact.backends.cpu.generator.loop_rules import is_narrow_float
from tensact.backends.loops.builder import LoopBuilder
from tensact.backends.loops.expression import LoopCall
from tensact.backends.system.threads import ThreadPolicy
from tensact.tensors import ops
from tensact.tensors.dtypes import HostArray
from tensact.tensors.plan import OpFunction, Plan

_MAX_LOOPS = 256
# These do so little that converting a 16-bit float to float32 first would take most of the time.
_FLOAT_PARTS = {
    *(ops.FLOOR, ops.CEIL, ops.TRUNC, ops.RINT, ops.ISNAN, ops.ISINF, ops.ISFINITE),
    *(ops.SIGNBIT, ops.COPYSIGN),
}


def is_same_view(x: HostArray, y: HostArray) -> bool:
    if x is y:
        return True
    alike = (x.shape, x.strides, x.itemsize) == (y.shape, y.strides, y.itemsize)
    return alike and x.ctypes.data == y.ctypes.data


@lru_cache(_MAX_LOOPS)
def _template(plan: Plan, aliases: tuple[int, ...]) -> LoopCall:
    """The call, with operands' positions for its arrays and numbers. `aliases` are `out` itself."""
    build, out = LoopBuilder(plan.result.shape), len(plan.inputs)
    slots = [out if at in aliases else at for at in range(out)]
    values = [
        slot if spec.is_number else build.load(slot, spec.dtype, slot)
        for slot, spec in zip(slots, plan.inputs, strict=True)
    ]
    build.store(out, build.apply_plan(plan, values), out)
    return build.finish()


def _run(plan: Plan, inputs: Sequence[Any], out: HostArray, threads: ThreadPolicy) -> bool:
    operands: list[Any] = [*inputs, out]
    aliases = []
    for at, x in enumerate(inputs):
        if isinstance(x, np.ndarray) and np.may_share_memory(x, out):
            if x.dtype == out.dtype and is_same_view(x, out):
                aliases.append(at)
            else:
                operands[at] = x.copy()
    loop, shape, slots, numbers = _template(plan, tuple(aliases))
    arrays, scalars = [operands[at] for at in slots], [operands[int(at.real)] for at in numbers]
    return run_if_ready(LoopCall(loop, shape, arrays, scalars), threads)


def bind(plan: Plan, threads: ThreadPolicy, by_numpy: OpFunction) -> OpFunction:
    """The plan's loop if it should have one, or else `by_numpy`."""
    shape, dtype = plan.result.shape, plan.result.dtype
    if plan.result.size < COMPILED_FROM:
        return by_numpy
    if plan.op in _FLOAT_PARTS and is_narrow_float(plan.dtype):

        def float_part(*operands: Any) -> Any:
            out = operands[-1] if plan.has_out else np.empty(shape, dtype)
            has_run = _run(plan, operands[: len(plan.inputs)], out, threads)
            return out if has_run else by_numpy(*operands)

        return float_part
    if plan.op is not ops.WHERE or not plan.has_out or plan.inputs[1].size != 1:
        return by_numpy

    def where(mask: HostArray, value: Any, x: Any, out: HostArray) -> Any:
        is_masked_write = isinstance(x, np.ndarray) and is_same_view(x, out)
        if is_masked_write and _run(plan, (mask, value, x), out, threads):
            return out
        return by_numpy(mask, value, x, out)

    return where
