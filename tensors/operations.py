"""One method an op. Sessions and back-end sessions share these spellings."""

from collections.abc import Sequence
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from tensact.tensors import arguments, dtypes, ops
from tensact.tensors.dtypes import KINDS, HostArray, Number
from tensact.tensors.errors import DTypeMismatch, InvalidArgument
from tensact.tensors.plan import Attributes

T = TypeVar("T")
Scalar: TypeAlias = Number | np.generic
Value: TypeAlias = Scalar | HostArray
ShapeLike: TypeAlias = int | Sequence[int]


class Operations(Generic[T]):
    """Broadcasting and promotion follow NumPy 2. `out` must match the result's shape and dtype."""

    def _apply(
        self, op: ops.Op, operands: Sequence[Any], attributes: Attributes = (), out: T | None = None
    ) -> T:
        raise NotImplementedError

    def _binary(self, op: ops.Op, x: Any, y: Any, out: T | None = None) -> T:
        return self._apply(op, (x, y), (), out)

    def _view(self, op: ops.ViewOp, x: T, argument: Any) -> T:
        raise NotImplementedError

    def zeros(self, shape: ShapeLike, dtype: DTypeLike | None = None) -> T:
        """A tensor of zeros, float64 by default."""
        return self._filled(ops.ZEROS, (), shape, dtype, dtypes.FLOAT64)

    def ones(self, shape: ShapeLike, dtype: DTypeLike | None = None) -> T:
        """A tensor of ones, float64 by default."""
        return self._filled(ops.ONES, (), shape, dtype, dtypes.FLOAT64)

    def full(self, shape: ShapeLike, fill_value: Scalar, dtype: DTypeLike | None = None) -> T:
        """A tensor with `fill_value` everywhere, by default in that value's dtype."""
        spec, _ = arguments.require_scalar("full", "fill_value", fill_value)
        return self._filled(ops.FULL, (fill_value,), shape, dtype, spec.dtype)

    def _filled(
        self, op: ops.Op, operands: Sequence[Any], shape: Any, dtype: Any, default: dtypes.DType
    ) -> T:
        attributes = (
            arguments.shape_argument(op.name, shape),
            arguments.dtype_argument(op.name, dtype, default),
        )
        return self._apply(op, operands, attributes)

    def arange(
        self,
        start: float,
        stop: float | None = None,
        step: float = 1,
        dtype: DTypeLike | None = None,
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
            return self._apply(ops.ARANGE, (), (*map(int, bounds), result))
        try:
            bounds = [float(bound) for bound in bounds]
        except (TypeError, OverflowError) as error:
            raise InvalidArgument(f"arange: a bound is no real float: {error}") from None
        return self._apply(ops.ARANGE, (), (*bounds, result))

    def add(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """x1 + x2."""
        return self._binary(ops.ADD, x1, x2, out)

    def subtract(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """x1 - x2."""
        return self._binary(ops.SUBTRACT, x1, x2, out)

    def multiply(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """x1 * x2."""
        return self._binary(ops.MULTIPLY, x1, x2, out)

    def divide(self, x1: T | Value, x2: T | Value, /, *, out: T | None = None) -> T:
        """x1 / x2. Integers give float64, and dividing by zero gives infinity or NaN."""
        return self._binary(ops.DIVIDE, x1, x2, out)

    def negative(self, x: T | Value, /, *, out: T | None = None) -> T:
        """-x."""
        return self._apply(ops.NEGATIVE, (x,), (), out)

    def sqrt(self, x: T | Value, /, *, out: T | None = None) -> T:
        """The square root. A negative real gives NaN."""
        return self._apply(ops.SQRT, (x,), (), out)

    def astype(self, x: T, /, dtype: DTypeLike) -> T:
        """A compact copy in `dtype`. Floats saturate into integers, and integers wrap."""
        return self._apply(ops.ASTYPE, (x,), (dtypes.resolve_dtype("astype", dtype),))

    def sum(
        self,
        x: T,
        /,
        axis: ShapeLike | None = None,
        *,
        dtype: DTypeLike | None = None,
        keepdims: bool = False,
    ) -> T:
        """The sum over `axis`, or over all axes. Integers widen to 64 bits by default."""
        axes = None if axis is None else arguments.integers("sum", "axis", axis)
        result = None if dtype is None else dtypes.resolve_dtype("sum", dtype)
        return self._apply(ops.SUM, (x,), (axes, result, bool(keepdims)))

    def matmul(self, x1: T | HostArray, x2: T | HostArray, /) -> T:
        """The matrix product, with NumPy's rules for vectors and batches."""
        return self._binary(ops.MATMUL, x1, x2)

    def vdot(self, x: T, y: T, /) -> T:
        """sum(conj(x) * y) over all axes, as rank 0. Shapes and dtypes must be equal."""
        return self._binary(ops.VDOT, x, y)

    def norm_squared(self, x: T, /) -> T:
        """The sum of squared magnitudes, as rank 0 in the real dtype that matches x's."""
        return self._apply(ops.NORM_SQUARED, (x,))

    def axpby(self, alpha: T | Scalar, x: T, beta: T | Scalar, y: T, /) -> T:
        """y ← alpha * x + beta * y, in one pass. y must be compact, and apart from x."""
        return self._apply(ops.AXPBY, (alpha, x, beta, y))

    def reshape(self, x: T, /, shape: ShapeLike) -> T:
        """x under a new shape, which may hold one -1. A view where NumPy's is, or else a copy."""
        return self._view(ops.RESHAPE, x, arguments.integers("reshape", "each dimension", shape))

    def permute_dims(self, x: T, /, axes: Sequence[int]) -> T:
        """A view with the axes in a new order."""
        return self._view(ops.PERMUTE_DIMS, x, arguments.integers("permute_dims", "axes", axes))

    def broadcast_to(self, x: T, /, shape: ShapeLike) -> T:
        """A view that repeats x along new or length-1 axes. It is never a destination."""
        return self._view(ops.BROADCAST_TO, x, arguments.shape_argument("broadcast_to", shape))
