"""The ops that reduce `axis`: one axis, several, or by default all."""

from typing import Any

from numpy.typing import DTypeLike

from tensact.tensors import arguments, dtypes, ops
from tensact.tensors.operations.base import Dispatch, ShapeLike, T


class Reduction(Dispatch[T]):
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
        return self._accumulate(ops.SUM, x, axis, dtype, keepdims)

    def prod(
        self,
        x: T,
        /,
        axis: ShapeLike | None = None,
        *,
        dtype: DTypeLike | None = None,
        keepdims: bool = False,
    ) -> T:
        """The product. Integers widen to 64 bits by default."""
        return self._accumulate(ops.PROD, x, axis, dtype, keepdims)

    def max(self, x: T, /, axis: ShapeLike | None = None, *, keepdims: bool = False) -> T:
        """The greatest value, or NaN if there is one."""
        return self._reduce(ops.MAX, x, axis, keepdims)

    def min(self, x: T, /, axis: ShapeLike | None = None, *, keepdims: bool = False) -> T:
        """The least value, or NaN if there is one."""
        return self._reduce(ops.MIN, x, axis, keepdims)

    def mean(self, x: T, /, axis: ShapeLike | None = None, *, keepdims: bool = False) -> T:
        """The mean. Integers give float64, and no elements give NaN."""
        return self._reduce(ops.MEAN, x, axis, keepdims)

    def sum_squares(self, x: T, /, axis: ShapeLike | None = None, *, keepdims: bool = False) -> T:
        """The sum of squared magnitudes. Integers widen to 64 bits."""
        return self._reduce(ops.SUM_SQUARES, x, axis, keepdims)

    def argmax(self, x: T, /, axis: ShapeLike | None = None, *, keepdims: bool = False) -> T:
        """The row-major position, within the reduced axes, of the first NaN or greatest value."""
        return self._reduce(ops.ARGMAX, x, axis, keepdims)

    def argmin(self, x: T, /, axis: ShapeLike | None = None, *, keepdims: bool = False) -> T:
        """The row-major position, within the reduced axes, of the first NaN or least value."""
        return self._reduce(ops.ARGMIN, x, axis, keepdims)

    def _reduce(self, op: ops.Op, x: T, axis: Any, keepdims: Any) -> T:
        if keepdims is not False and keepdims is not True:  # Spelled out to save a call.
            keepdims = arguments.flag(op.name, "keepdims", keepdims)
        return self._apply(op, (x,), (arguments.axes_argument(op.name, axis), keepdims))

    def _accumulate(self, op: ops.Op, x: T, axis: Any, dtype: Any, keepdims: Any) -> T:
        if keepdims is not False and keepdims is not True:
            keepdims = arguments.flag(op.name, "keepdims", keepdims)
        result = None if dtype is None else dtypes.resolve_dtype(op.name, dtype)
        return self._apply(op, (x,), (arguments.axes_argument(op.name, axis), result, keepdims))
