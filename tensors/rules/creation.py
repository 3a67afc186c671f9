"""Rules of the ops that make a tensor."""

import math

from tensact.tensors import dtypes
from tensact.tensors.dtypes import KINDS, DType
from tensact.tensors.errors import (
    InvalidArgument,
    Unsupported,
)
from tensact.tensors.rules.basics import (
    Outcome,
    Specs,
)
from tensact.tensors.spec import Shape


def filled(op: str, specs: Specs, shape: Shape, dtype: DType) -> Outcome:
    for value in specs:
        dtypes.require_convertible(op, value.dtype, dtype)
    return Outcome(shape, dtype)


def arange(op: str, specs: Specs, start: float, stop: float, step: float, dtype: DType) -> Outcome:
    bounds = f"start {start}, stop {stop} and step {step}"
    if step == 0:
        raise InvalidArgument(f"{op}: step must not be 0")
    if dtype == dtypes.BOOL:
        raise Unsupported(f"{op}: bool is not supported")
    if KINDS[dtype] not in "iu":
        span = (stop - start) / step
        if not math.isfinite(span) or not math.isfinite(step):
            raise InvalidArgument(f"{op}: {bounds} must give a finite length")
        holds_start = start < stop if step > 0 else start > stop  # The span can underflow to 0.
        return Outcome((max(int(holds_start), math.ceil(span)),), dtype)
    length = max(0, -(int(start - stop) // int(step)))
    low, high = dtypes.integer_range(dtype)
    if length and not (low <= start <= high and low <= start + (length - 1) * step <= high):
        raise InvalidArgument(f"{op}: {bounds} leave the range of {dtype}")
    return Outcome((length,), dtype)


def arange_spacing(start: float, step: float) -> float:
    """NumPy spaces floats by the difference of the first two, which is not always `step`."""
    spacing = (start + step) - start
    return spacing if math.isfinite(spacing) else step
