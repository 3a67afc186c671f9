"""The ops that make a tensor."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import DTypeLike

from tensact.tensors import arguments, dtypes, ops
from tensact.tensors.dtypes import KINDS
from tensact.tensors.errors import DTypeMismatch, Unsupported
from tensact.tensors.memory import MemoryKind
from tensact.tensors.operations.base import Dispatch, Scalar, ShapeLike, T
from tensact.tensors.plan import Attributes


class Creation(Dispatch[T]):
    """On a GPU, `memory` is "device" (the default), "pinned" or "managed". Elsewhere, "host"."""

    def zeros(
        self, shape: ShapeLike, dtype: DTypeLike | None = None, *, memory: MemoryKind | None = None
    ) -> T:
        """A tensor of zeros, float64 by default."""
        return self._filled(ops.ZEROS, (), shape, dtype, dtypes.FLOAT64, memory)

    def ones(
        self, shape: ShapeLike, dtype: DTypeLike | None = None, *, memory: MemoryKind | None = None
    ) -> T:
        """A tensor of ones, float64 by default."""
        return self._filled(ops.ONES, (), shape, dtype, dtypes.FLOAT64, memory)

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
        return self._filled(ops.FULL, (fill_value,), shape, dtype, spec.dtype, memory)

    def _filled(
        self,
        op: ops.Op,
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
        self, op: ops.Op, operands: Sequence[Any], attributes: Attributes, memory: MemoryKind | None
    ) -> T:
        if memory is not None:
            raise Unsupported(f"{op.name}: only a Session takes memory=, not {type(self).__name__}")
        return self._apply(op, operands, attributes)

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
            return self._create(ops.ARANGE, (), (*map(int, bounds), result), memory)
        bounds = [arguments.real("arange", "a bound", bound) for bound in bounds]
        return self._create(ops.ARANGE, (), (*bounds, result), memory)
