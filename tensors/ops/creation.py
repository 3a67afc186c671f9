"""The ops that make a tensor."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tensact.tensors import arguments, dtypes
from tensact.tensors.dtypes import KINDS, DType
from tensact.tensors.errors import (
    DTypeMismatch,
    InvalidArgument,
    Unsupported,
)
from tensact.tensors.memory import MemoryKind
from tensact.tensors.ops.checks import (
    Outcome,
    Specs,
)
from tensact.tensors.ops.definition import (
    OPS,
    Attributes,
    Dispatch,
    Kind,
    Op,
    Scalar,
    ShapeLike,
    T,
)
from tensact.tensors.ops.structure import same
from tensact.tensors.rank_zero import RankZero
from tensact.tensors.spec import WEAK_SPECS, Shape


def _uniform(op: str, specs: Specs, shape: Shape, dtype: DType) -> Outcome:
    for value in specs:
        dtypes.require_convertible(op, value.dtype, dtype)
    return Outcome(shape, dtype)


def _arange(op: str, specs: Specs, start: float, stop: float, step: float, dtype: DType) -> Outcome:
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


def spaced(length: int, xp: Any, start: Any, stop: Any, step: Any, dtype: DType) -> Any:
    """arange's values in 64 bits. Arithmetic modulo 2**64 is exact for every integer dtype."""
    if KINDS[dtype] in "iu":
        start, step = np.uint64(start % 2**64), np.uint64(step % 2**64)
    else:
        start, step = np.float64(start), np.float64(arange_spacing(start, step))
    values = xp.arange(length, dtype=start.dtype)
    values *= step
    values += start
    return values.view(dtype) if dtype == dtypes.INT64 else values


_created = partial(Op, rank_zero=RankZero.ARRAY)
_constant = partial(
    _created,
    _uniform,
    attributes=("shape", "dtype"),
    priced_as="full",
    example=lambda x: ((), (x.shape, x.dtype)),
)

_created(same, Kind.MOVEMENT, "upload", priced_as="upload").register()


class Creation(Dispatch[T]):
    """On a GPU, `memory` is "device" (the default), "pinned" or "managed". Elsewhere, "host"."""

    @_constant()
    def zeros(
        self, shape: ShapeLike, dtype: DTypeLike | None = None, *, memory: MemoryKind | None = None
    ) -> T:
        """A tensor of zeros, float64 by default."""
        return self._filled(OPS["zeros"], (), shape, dtype, dtypes.FLOAT64, memory)

    @_constant()
    def ones(
        self, shape: ShapeLike, dtype: DTypeLike | None = None, *, memory: MemoryKind | None = None
    ) -> T:
        """A tensor of ones, float64 by default."""
        return self._filled(OPS["ones"], (), shape, dtype, dtypes.FLOAT64, memory)

    @_constant(example=lambda x: ((WEAK_SPECS[int],), (x.shape, x.dtype)))
    def full(
        self,
        shape: ShapeLike,
        fill_value: Scalar,
        dtype: DTypeLike | None = None,
        *,
        memory: MemoryKind | None = None,
    ) -> T:
        """A tensor with `fill_value` everywhere, by default in that value's dtype."""
        spec, _ = arguments.require_scalar("full", "fill_value", fill_value)
        return self._filled(OPS["full"], (fill_value,), shape, dtype, spec.dtype, memory)

    def _filled(
        self,
        op: Op,
        operands: Sequence[Any],
        shape: Any,
        dtype: Any,
        default: dtypes.DType,
        memory: MemoryKind | None,
    ) -> T:
        attributes = (
            arguments.shape_argument(op.name, shape),
            arguments.dtype_argument(op.name, dtype, default),
        )
        return self._create(op, operands, attributes, memory)

    def _create(
        self, op: Op, operands: Sequence[Any], attributes: Attributes, memory: MemoryKind | None
    ) -> T:
        if memory is not None:
            raise Unsupported(f"{op.name}: only a Session takes memory=, not {type(self).__name__}")
        return self._apply(op, operands, attributes)

    @Op(
        _arange,
        attributes=("start", "stop", "step", "dtype"),
        priced_as="add",
        example=lambda x: ((), (0, x.size, 1, x.dtype)),
    )
    def arange(
        self,
        start: float,
        stop: float | None = None,
        step: float = 1,
        dtype: DTypeLike | None = None,
        *,
        memory: MemoryKind | None = None,
    ) -> T:
        """Evenly spaced values in [start, stop): int64 for integer bounds, or else float64."""
        given = (0, start, step) if stop is None else (start, stop, step)
        bounds: list[Any] = [arguments.require_scalar("arange", "a bound", x)[1] for x in given]
        whole = all(isinstance(bound, int) for bound in bounds)
        result = arguments.dtype_argument(
            "arange", dtype, dtypes.INT64 if whole else dtypes.FLOAT64
        )
        if KINDS[result] in "iu":
            if not whole:
                raise DTypeMismatch(f"arange: {result} needs integer bounds, not {given}")
            return self._create(OPS["arange"], (), (*map(int, bounds), result), memory)
        bounds = [arguments.real("arange", "a bound", bound) for bound in bounds]
        return self._create(OPS["arange"], (), (*bounds, result), memory)
