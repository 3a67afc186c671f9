"""Which loops the CPU generates, and how their reductions are carried. It needs no compiler."""

from dataclasses import replace

from tensact.backends.loops.expression import Apply, Load, Loop, Reduce, Step
from tensact.tensors import dtypes, ops
from tensact.tensors.dtypes import KINDS, DType
from tensact.tensors.errors import Unsupported

# Compiling cannot be interrupted, so this bounds how long it may take: a few seconds.
MAX_STEPS = 2048
# A masked write's mask, x, value, cast of that value, and where. Its vectors are too wide for more.
_MASKED_STEPS = 5
# A step has no attributes, so gelu's other form is a step of its own.
GELU_BY_TANH = replace(ops.GELU, name="gelu_tanh")
# What a step counts as, if it is one of these ops or works on a 16- or 8-bit float.
_LONG_STEP = 16
_LONG_OPS = {
    *(ops.EXP, ops.EXPM1, ops.LOG, ops.LOG1P, ops.SIN, ops.COS, ops.TANH, ops.ERF),
    *(ops.LOG2, ops.LOG10, ops.POW, ops.FLOOR_DIVIDE, ops.REMAINDER),
    *(ops.GELU, GELU_BY_TANH, ops.SILU),
}

# NumPy's many special cases for the other complex functions are not reproduced.
_COMPLEX_OPS = {
    *(ops.ADD, ops.SUBTRACT, ops.MULTIPLY, ops.DIVIDE, ops.NEGATIVE, ops.CONJ, ops.REAL),
    *(ops.IMAG, ops.ABS, ops.EQUAL, ops.NOT_EQUAL, ops.WHERE, ops.ASTYPE),
    *(ops.RINT, ops.ISNAN, ops.ISINF, ops.ISFINITE),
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


def is_masked_write(loop: Loop) -> bool:
    """Whether the loop is `x = where(mask, value, x)`, and its first step loads that mask.

    Such a loop need not touch `x` where the mask is false.
    """
    if len(loop.stores) != 1 or loop.reduction or loop.checks or len(loop.steps) > _MASKED_STEPS:
        return False
    ((array, value),) = loop.stores
    step = loop.steps[value]
    if not isinstance(step, Apply) or step.op is not ops.WHERE or step.operands[0] != 0:
        return False
    return isinstance(loop.steps[0], Load) and loop.steps[step.operands[2]] == Load(
        array, step.dtype
    )


def is_narrow_float(dtype: DType) -> bool:
    return KINDS[dtype] == "f" and dtype.itemsize < 4


def _length(step: Step) -> int:
    is_long = isinstance(step, Apply) and (step.op in _LONG_OPS or is_narrow_float(step.dtype))
    return _LONG_STEP if is_long else 1


def length_of(loop: Loop) -> int:
    return sum(map(_length, loop.steps))


def require_supported(loop: Loop) -> None:
    for dtype in {step.dtype for step in loop.steps}:  # This also enters it in KINDS.
        dtypes.resolve_dtype("run_loop", dtype)
    if (length := length_of(loop)) > MAX_STEPS:
        raise Unsupported(f"run_loop: the loop counts as {length} steps, more than {MAX_STEPS}")
    if loop.reduction and loop.reduction.op not in JOINS:
        raise Unsupported(f"run_loop: no loop closes with {loop.reduction.op.name}")
    for step in loop.steps:
        if not isinstance(step, Apply) or step.op in _COMPLEX_OPS:
            continue
        if KINDS[loop.steps[step.operands[0]].dtype] == "c":
            raise Unsupported(f"run_loop: no loop computes a complex {step.op.name}")
