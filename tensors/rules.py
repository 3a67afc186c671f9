"""Pure rules from operand specs to a result. Each error names the op and the values at fault."""

import math
from functools import reduce
from typing import NamedTuple, TypeAlias

import numpy as np

from tensact.tensors import dtypes
from tensact.tensors.arguments import normalize_axes
from tensact.tensors.dtypes import KINDS, DType
from tensact.tensors.errors import DTypeMismatch, InvalidArgument, ShapeMismatch, Unsupported
from tensact.tensors.layout import broadcasts_to
from tensact.tensors.spec import Role, Shape, Spec

Specs: TypeAlias = tuple[Spec, ...]


class Outcome(NamedTuple):
    shape: Shape
    dtype: DType
    # What the operands are converted to first, where that is not the result's dtype.
    operand_dtype: DType | None = None


def _broadcast(op: str, *shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    result = tuple(next((n for n in column if n != 1), 1) for column in columns)
    if not all(broadcasts_to(shape, result) for shape in shapes):
        raise ShapeMismatch(f"{op}: shapes {' and '.join(map(str, shapes))} do not broadcast")
    return result


def _require_arithmetic(op: str, dtype: DType) -> None:
    if dtypes.NAMES[dtype] in dtypes.FLOAT8S:
        raise Unsupported(f"{op}: {dtype} is for storage; convert it with astype first")


def _promoted(op: str, specs: Specs) -> DType:
    for spec in specs:
        _require_arithmetic(op, spec.dtype)
    strong = [spec.dtype for spec in specs if spec.role is not Role.WEAK]
    weak = [spec.dtype for spec in specs if spec.role is Role.WEAK]
    return reduce(dtypes.promote_weak, weak, reduce(dtypes.promote, strong or weak))


def _require_tensors(op: str, *specs: Spec) -> None:
    if any(spec.is_number for spec in specs):
        raise InvalidArgument(f"{op}: takes a tensor where a scalar was given")


def arithmetic(op: str, specs: Specs) -> Outcome:
    return Outcome(_broadcast(op, *(spec.shape for spec in specs)), _promoted(op, specs))


def signed_arithmetic(op: str, specs: Specs) -> Outcome:
    outcome = arithmetic(op, specs)
    if outcome.dtype == dtypes.BOOL:
        raise Unsupported(f"{op}: bool is not supported; convert it with astype first")
    return outcome


def division(op: str, specs: Specs) -> Outcome:
    shape, dtype, _ = arithmetic(op, specs)
    return Outcome(shape, dtype if KINDS[dtype] in "fc" else dtypes.FLOAT64)


def analytic(op: str, specs: Specs) -> Outcome:
    shape, dtype, _ = arithmetic(op, specs)
    return Outcome(shape, dtype if KINDS[dtype] in "fc" else dtypes.promote(dtype, dtypes.FLOAT16))


def same(op: str, specs: Specs) -> Outcome:
    return Outcome(specs[0].shape, specs[0].dtype)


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


def astype(op: str, specs: Specs, dtype: DType) -> Outcome:
    (x,) = specs
    _require_tensors(op, x)
    dtypes.require_convertible(op, x.dtype, dtype)
    return Outcome(x.shape, dtype)


def assign(op: str, specs: Specs) -> Outcome:
    destination, value = specs
    if not broadcasts_to(value.shape, destination.shape):
        raise ShapeMismatch(f"{op}: shape {value.shape} does not broadcast to {destination.shape}")
    dtypes.require_convertible(op, value.dtype, destination.dtype)
    return Outcome(destination.shape, destination.dtype)


def get_element(op: str, specs: Specs) -> Outcome:
    return Outcome((), specs[0].dtype)


def set_element(op: str, specs: Specs) -> Outcome:
    destination, _, value = specs
    if value.shape:
        raise ShapeMismatch(f"{op}: a value of shape {value.shape} does not fit one element, ()")
    return assign(op, (destination, value))


def reduced_axes(op: str, shape: Shape, axis: tuple[int, ...] | None) -> tuple[int, ...]:
    return tuple(range(len(shape))) if axis is None else normalize_axes(op, axis, shape)


def summation(
    op: str, specs: Specs, axis: tuple[int, ...] | None, dtype: DType | None, keepdims: bool
) -> Outcome:
    (x,) = specs
    _require_tensors(op, x)
    if dtype is None:
        widened = {"b": dtypes.INT64, "i": dtypes.INT64, "u": dtypes.UINT64}
        dtype = widened.get(KINDS[x.dtype], x.dtype)
    _require_arithmetic(op, dtype)
    dtypes.require_convertible(op, x.dtype, dtype)
    axes = reduced_axes(op, x.shape, axis)
    kept = [1 if at in axes else n for at, n in enumerate(x.shape) if keepdims or at not in axes]
    return Outcome(tuple(kept), dtype)


def matmul(op: str, specs: Specs) -> Outcome:
    x, y = specs
    shapes = f"shapes {x.shape} and {y.shape}"
    if not x.shape or not y.shape:
        raise ShapeMismatch(f"{op}: {shapes} must both have an axis")
    inner, columns = (y.shape[0], ()) if len(y.shape) == 1 else (y.shape[-2], y.shape[-1:])
    if x.shape[-1] != inner:
        raise ShapeMismatch(f"{op}: {shapes} differ in the contracted axis")
    try:
        batch = np.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    except ValueError:
        raise ShapeMismatch(f"{op}: the batch axes of {shapes} do not broadcast") from None
    return Outcome(batch + x.shape[-2:-1] + columns, _promoted(op, specs))


def _vectors(op: str, *specs: Spec) -> Spec:
    _require_tensors(op, *specs)
    x, y = specs[0], specs[-1]
    if x.shape != y.shape:
        raise ShapeMismatch(f"{op}: shapes {x.shape} and {y.shape} must be equal")
    if x.dtype != y.dtype:
        raise DTypeMismatch(f"{op}: dtypes {x.dtype} and {y.dtype} must be equal")
    _require_arithmetic(op, x.dtype)
    if KINDS[x.dtype] not in "fc":
        raise Unsupported(f"{op}: takes float and complex dtypes, not {x.dtype}")
    return x


def vdot(op: str, specs: Specs) -> Outcome:
    return Outcome((), _vectors(op, *specs).dtype)


def norm_squared(op: str, specs: Specs) -> Outcome:
    dtype = _vectors(op, *specs).dtype
    return Outcome((), dtypes.real_dtype(dtype), dtype)


def axpby(op: str, specs: Specs) -> Outcome:
    alpha, x, beta, y = specs
    _vectors(op, x, y)
    for name, scalar in (("alpha", alpha), ("beta", beta)):
        if scalar.shape:
            raise ShapeMismatch(f"{op}: {name} has shape {scalar.shape}, but must have shape ()")
        weak = scalar.role is Role.WEAK
        if dtypes.kind_rank(scalar.dtype) > dtypes.kind_rank(y.dtype) or (
            not weak and scalar.dtype != y.dtype
        ):
            given = "complex" if weak else scalar.dtype
            raise DTypeMismatch(f"{op}: {name} is {given}, but the tensors are {y.dtype}")
    return Outcome(y.shape, y.dtype)
