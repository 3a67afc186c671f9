"""The ops that view or move elements."""

from collections.abc import Sequence

import numpy as np

from tensact.tensors import arguments, ops
from tensact.tensors.dtypes import HostArray
from tensact.tensors.host import host_array
from tensact.tensors.operations.base import Dispatch, Scalar, ShapeLike, T


class Structure(Dispatch[T]):
    def reshape(self, x: T, /, shape: ShapeLike) -> T:
        """x under a new shape, which may hold one -1. A view where NumPy's is, or else a copy."""
        return self._view(ops.RESHAPE, x, arguments.integers("reshape", "each dimension", shape))

    def permute_dims(self, x: T, /, axes: Sequence[int]) -> T:
        """A view with the axes in a new order."""
        return self._view(ops.PERMUTE_DIMS, x, arguments.integers("permute_dims", "axes", axes))

    def broadcast_to(self, x: T, /, shape: ShapeLike) -> T:
        """A view that repeats x along new or length-1 axes. It is never a destination."""
        return self._view(ops.BROADCAST_TO, x, arguments.shape_argument("broadcast_to", shape))

    def flip(self, x: T, /, axis: ShapeLike | None = None) -> T:
        """A view that runs backwards along `axis`, or along all axes."""
        return self._view(ops.FLIP, x, arguments.axes_argument("flip", axis))

    def copy(self, x: T, /) -> T:
        """A compact copy."""
        return self._apply(ops.COPY, (x,))

    def diagonal(self, x: T, /, *, offset: int = 0, axis1: int = -2, axis2: int = -1) -> T:
        """A copy of the diagonal of two axes, as a new last axis. A positive offset is above it."""
        return self._diagonal(ops.DIAGONAL, x, offset=offset, axis1=axis1, axis2=axis2)

    def embed_diagonal(self, x: T, /, *, offset: int = 0, axis1: int = -2, axis2: int = -1) -> T:
        """Zeros with one more axis, whose `diagonal` with the same arguments is x."""
        return self._diagonal(ops.EMBED_DIAGONAL, x, offset=offset, axis1=axis1, axis2=axis2)

    def _diagonal(self, op: ops.Op, x: T, **given: int) -> T:
        attributes = tuple(arguments.integer(op.name, *pair) for pair in given.items())
        return self._apply(op, (x,), attributes)

    def tril(self, x: T, /, k: int = 0) -> T:
        """A copy with zeros above diagonal `k` of the last two axes."""
        return self._apply(ops.TRIL, (x,), (arguments.integer("tril", "k", k),))

    def triu(self, x: T, /, k: int = 0) -> T:
        """A copy with zeros below diagonal `k` of the last two axes."""
        return self._apply(ops.TRIU, (x,), (arguments.integer("triu", "k", k),))

    def concat(self, arrays: Sequence[T | HostArray], /, axis: int | None = 0) -> T:
        """The tensors joined along an axis that they have. With `axis=None`, flattened first."""
        parts = arguments.sequence("concat", "arrays", arrays)
        if axis is None:
            parts = [host_array("concat", x) if isinstance(x, list | tuple) else x for x in parts]
            parts = [x.ravel() if type(x) is np.ndarray else self.reshape(x, -1) for x in parts]
            axis = 0
        return self._apply(ops.CONCAT, parts, (arguments.integer("concat", "axis", axis),))

    def stack(self, arrays: Sequence[T | HostArray], /, axis: int = 0) -> T:
        """Tensors of one shape, joined along a new axis."""
        parts = arguments.sequence("stack", "arrays", arrays)
        return self._apply(ops.STACK, parts, (arguments.integer("stack", "axis", axis),))

    def pad(
        self,
        x: T,
        /,
        low: ShapeLike,
        high: ShapeLike,
        interior: ShapeLike = (),
        *,
        value: T | Scalar = False,
    ) -> T:
        """x with `value`, by default zero, before, after and between its elements on each axis.

        A negative `low` or `high` crops.
        """
        amounts = {"low": low, "high": high, "interior": interior}
        attributes = tuple(arguments.integers("pad", *pair) for pair in amounts.items())
        return self._apply(ops.PAD, (x, value), attributes)
