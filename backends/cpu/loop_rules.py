"""Which loops the CPU generates, and how their reductions are carried. It needs no compiler."""

from tensact.backends.kernels.expression import Apply, Loop, Reduce
from tensact.tensors import dtypes, ops
from tensact.tensors.dtypes import KINDS, DType
from tensact.tensors.errors import Unsupported

# Compiling cannot be interrupted, so this bounds how long it may take.
MAX_STEPS = 1024

# NumPy's many special cases for the other complex functions are not reproduced.
_COMPLEX_OPS = {
    *(ops.ADD, ops.SUBTRACT, ops.MULTIPLY, ops.DIVIDE, ops.NEGATIVE, ops.CONJ, ops.REAL),
    *(ops.IMAG, ops.ABS, ops.EQUAL, ops.NOT_EQUAL, ops.WHERE, ops.ASTYPE),
}
# How each reduction joins two running totals.
JOINS: dict[ops.Op, ops.Op] = {
    **dict.fromkeys((ops.SUM, ops.MEAN, ops.SUM_SQUARES, ops.NORM_SQUARED), ops.ADD),
    ops.PROD: ops.MULTIPLY,
    ops.MAX: ops.MAXIMUM,
    ops.MIN: ops.MINIMUM,
}


def total_dtype(reduction: Reduce) -> DType:
    """What a reduction's running totals are carried in."""
    if reduction.op in (ops.MAX, ops.MIN):
        return dtypes.working_dtype(reduction.dtype)
    doubles = {"f": dtypes.FLOAT64, "c": dtypes.COMPLEX128}
    return doubles.get(KINDS[reduction.dtype], reduction.dtype)


def require_supported(loop: Loop) -> None:
    if len(loop.steps) > MAX_STEPS:
        raise Unsupported(f"run_loop: {len(loop.steps)} steps are more than {MAX_STEPS}")
    if loop.reduction and loop.reduction.op not in JOINS:
        raise Unsupported(f"run_loop: no loop closes with {loop.reduction.op.name}")
    for step in loop.steps:
        if not isinstance(step, Apply) or step.op in _COMPLEX_OPS:
            continue
        if KINDS[loop.steps[step.operands[0]].dtype] == "c":
            raise Unsupported(f"run_loop: no loop computes a complex {step.op.name}")
