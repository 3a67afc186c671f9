"""The ops that view or move elements. They compute nothing, and so take every dtype."""

from collections.abc import Sequence
from functools import partial
from operator import ge, le
from typing import Any

import numpy as np

from tensact.tensors import arguments, dtypes, layout
from tensact.tensors.arguments import normalize_axes
from tensact.tensors.dtypes import HostArray
from tensact.tensors.errors import InvalidArgument, ShapeMismatch
from tensact.tensors.host import host_array
from tensact.tensors.layout import broadcasts_to
from tensact.tensors.ops.checks import (
    Outcome,
    Specs,
    promoted,
    require_fitting_scalar,
    require_tensors,
)
from tensact.tensors.ops.definition import (
    OPS,
    VIEW_OPS,
    Dispatch,
    Kind,
    Op,
    Scalar,
    ShapeLike,
    T,
    ViewOp,
)
from tensact.tensors.rank_zero import RankZero
from tensact.tensors.spec import Shape


def same(op: str, specs: Specs) -> Outcome:
    require_tensors(op, *specs)
    return Outcome(specs[0].shape, specs[0].dtype)


def assign(op: str, specs: Specs) -> Outcome:
    destination, value = specs
    if not broadcasts_to(value.shape, destination.shape):
        raise ShapeMismatch(f"{op}: shape {value.shape} does not broadcast to {destination.shape}")
    dtypes.require_convertible(op, value.dtype, destination.dtype)
    return Outcome(destination.shape, destination.dtype)


def _diagonal(op: str, specs: Specs, offset: int, axis1: int, axis2: int) -> Outcome:
    shape, dtype, *_ = same(op, specs)
    rows, columns = normalize_axes(op, (axis1, axis2), shape)
    length = max(0, min(shape[rows] + min(offset, 0), shape[columns] - max(offset, 0)))
    kept = [n for axis, n in enumerate(shape) if axis not in (rows, columns)]
    return Outcome((*kept, length), dtype)


def _embed_diagonal(op: str, specs: Specs, offset: int, axis1: int, axis2: int) -> Outcome:
    shape, dtype, *_ = _of_rank(op, specs, 1)
    result, side = list(shape[:-1]), shape[-1] + abs(offset)
    for axis in sorted(normalize_axes(op, (axis1, axis2), (*result, side, side))):
        result.insert(axis, side)
    return Outcome(tuple(result), dtype)


def _triangle(op: str, specs: Specs, k: int) -> Outcome:
    return _of_rank(op, specs, 2)


def _of_rank(op: str, specs: Specs, least: int) -> Outcome:
    outcome = same(op, specs)
    if len(outcome.shape) < least:
        raise ShapeMismatch(f"{op}: shape {outcome.shape} must have rank {least} or more")
    return outcome


def _joined(op: str, specs: Specs) -> Outcome:
    if not specs:
        raise InvalidArgument(f"{op}: needs at least one tensor")
    shape, dtype, *_ = same(op, specs)
    return Outcome(shape, dtype if all(x.dtype == dtype for x in specs) else promoted(op, specs))


def _concat(op: str, specs: Specs, axis: int) -> Outcome:
    shape, dtype, *_ = _joined(op, specs)
    (axis,) = normalize_axes(op, (axis,), shape)
    before, after = shape[:axis], shape[axis + 1 :]
    for other in (spec.shape for spec in specs):
        if (len(other), other[:axis], other[axis + 1 :]) != (len(shape), before, after):
            raise ShapeMismatch(f"{op}: shapes {shape} and {other} may differ only in axis {axis}")
    return Outcome((*before, sum(spec.shape[axis] for spec in specs), *after), dtype)


def _stack(op: str, specs: Specs, axis: int) -> Outcome:
    shape, dtype, *_ = _joined(op, specs)
    for spec in specs:
        if spec.shape != shape:
            raise ShapeMismatch(f"{op}: shapes {shape} and {spec.shape} must be equal")
    (axis,) = normalize_axes(op, (axis,), (len(specs), *shape))
    return Outcome((*shape[:axis], len(specs), *shape[axis:]), dtype)


def _pad(op: str, specs: Specs, low: Shape, high: Shape, interior: Shape) -> Outcome:
    x, value = specs
    require_tensors(op, x)
    require_fitting_scalar(op, "value", value, x.dtype)
    interior = interior or (0,) * len(x.shape)
    given = f"low {low}, high {high} and interior {interior}"
    if not len(low) == len(high) == len(interior) == len(x.shape):
        raise InvalidArgument(f"{op}: {given} need one entry for each axis of shape {x.shape}")
    if min(interior, default=0) < 0:
        raise InvalidArgument(f"{op}: interior {interior} must not be negative")
    columns = zip(x.shape, low, high, interior, strict=True)
    shape = tuple(before + n + max(n - 1, 0) * gap + after for n, before, after, gap in columns)
    if min(shape, default=0) < 0:
        raise ShapeMismatch(f"{op}: {given} crop more than shape {x.shape} has")
    return Outcome(shape, x.dtype)


def _embedded(xp: Any, x: Any, offset: int, axis1: int, axis2: int) -> Any:
    *batch, length = x.shape
    side = length + abs(offset)
    flat = xp.zeros((*batch, side * side), x.dtype)
    flat[..., max(offset, -offset * side) :: side + 1][..., :length] = x
    result = flat.reshape(*batch, side, side)
    return result if (axis1, axis2) == (-2, -1) else xp.moveaxis(result, (-2, -1), (axis1, axis2))


def _triangle_of(keeps: Any, xp: Any, x: Any, k: int) -> Any:
    """NumPy's own tril and triu are slower, and keep a transposed operand's order."""
    rows, columns = x.shape[-2:]
    k = min(max(k, -rows), columns)  # It may be too large for a machine word.
    result = xp.zeros(x.shape, x.dtype)
    xp.copyto(result, x, where=keeps(xp.arange(columns), xp.arange(k, k + rows)[:, None]))
    return result


def _padded(xp: Any, x: Any, value: Any, low: Shape, high: Shape, interior: Shape) -> Any:
    shape, kept, places = [], [], []
    for n, before, after, gap in zip(x.shape, low, high, interior or (0,) * x.ndim, strict=True):
        length, step = before + n + max(n - 1, 0) * gap + after, gap + 1
        # Element i lands at before + i * step, unless that is cropped.
        first = max(0, -(before // step))
        count = max(0, min(n, (length - 1 - before) // step + 1) - first)
        start = before + first * step
        shape.append(length)
        kept.append(slice(first, first + count) if count else slice(0))
        # CuPy takes no bound beyond a machine word, and `step` may be one.
        stop = min(start + count * step, length)
        places.append(slice(start, stop, min(step, length)) if count else slice(0))
    result = xp.empty(shape, x.dtype)
    result[...] = value
    xp.copyto(result[(*places, ...)], x[(*kept, ...)])
    return result


def _numpy_diagonal(s: Any, a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    return s.diagonal(a, offset=offset, axis1=axis1, axis2=axis2)


_LIKE_OPERAND = RankZero.LIKE_OPERAND
_moves = partial(Op, kind=Kind.MOVEMENT)
_on_diagonal = partial(_moves, attributes=("offset", "axis1", "axis2"))
_triangular = partial(_moves, _triangle, attributes=("k",))
_joins = partial(_moves, attributes=("axis",), listed_from=0)

_moves(assign, name="assign", fusible=True, priced_as="add", destination=0, arity=2).register()


class Structure(Dispatch[T]):
    @ViewOp(layout.reshaped, _LIKE_OPERAND)
    def reshape(self, x: T, /, shape: ShapeLike) -> T:
        """x under a new shape, which may hold one -1. A view where NumPy's is, or else a copy."""
        return self._view(
            VIEW_OPS["reshape"], x, arguments.integers("reshape", "each dimension", shape)
        )

    @ViewOp(
        layout.permuted,
        _LIKE_OPERAND,
        numpy={
            "transpose": lambda s, a, axes=None: a.T if axes is None else s.permute_dims(a, axes)
        },
    )
    def permute_dims(self, x: T, /, axes: Sequence[int]) -> T:
        """A view with the axes in a new order."""
        return self._view(
            VIEW_OPS["permute_dims"], x, arguments.integers("permute_dims", "axes", axes)
        )

    @ViewOp(
        layout.broadcast,
        RankZero.ARRAY,
        numpy={"broadcast_to": lambda s, array, shape, subok=False: s.broadcast_to(array, shape)},
    )
    def broadcast_to(self, x: T, /, shape: ShapeLike) -> T:
        """A view that repeats x along new or length-1 axes. It is never a destination."""
        return self._view(
            VIEW_OPS["broadcast_to"], x, arguments.shape_argument("broadcast_to", shape)
        )

    @ViewOp(
        layout.flipped, RankZero.SCALAR, numpy={"flip": lambda s, m, axis=None: s.flip(m, axis)}
    )
    def flip(self, x: T, /, axis: ShapeLike | None = None) -> T:
        """A view that runs backwards along `axis`, or along all axes."""
        return self._view(VIEW_OPS["flip"], x, arguments.axes_argument("flip", axis))

    @_moves(same, rank_zero=_LIKE_OPERAND, priced_as="add", only_copies=True)
    def copy(self, x: T, /) -> T:
        """A compact copy."""
        return self._apply(OPS["copy"], (x,))

    @_on_diagonal(_diagonal, library="diagonal", numpy={"diagonal": _numpy_diagonal})
    def diagonal(self, x: T, /, *, offset: int = 0, axis1: int = -2, axis2: int = -1) -> T:
        """A copy of the diagonal of two axes, as a new last axis. A positive offset is above it."""
        return self._along_diagonal(OPS["diagonal"], x, offset=offset, axis1=axis1, axis2=axis2)

    @_on_diagonal(_embed_diagonal, library=_embedded)
    def embed_diagonal(self, x: T, /, *, offset: int = 0, axis1: int = -2, axis2: int = -1) -> T:
        """Zeros with one more axis, whose `diagonal` with the same arguments is x."""
        return self._along_diagonal(
            OPS["embed_diagonal"], x, offset=offset, axis1=axis1, axis2=axis2
        )

    def _along_diagonal(self, op: Op, x: T, **given: int) -> T:
        attributes = tuple(arguments.integer(op.name, *pair) for pair in given.items())
        return self._apply(op, (x,), attributes)

    @_triangular(library=partial(_triangle_of, le), numpy={"tril": lambda s, m, k=0: s.tril(m, k)})
    def tril(self, x: T, /, k: int = 0) -> T:
        """A copy with zeros above diagonal `k` of the last two axes."""
        return self._apply(OPS["tril"], (x,), (arguments.integer("tril", "k", k),))

    @_triangular(library=partial(_triangle_of, ge), numpy={"triu": lambda s, m, k=0: s.triu(m, k)})
    def triu(self, x: T, /, k: int = 0) -> T:
        """A copy with zeros below diagonal `k` of the last two axes."""
        return self._apply(OPS["triu"], (x,), (arguments.integer("triu", "k", k),))

    @_joins(
        _concat,
        library=lambda xp, *parts, axis: xp.concatenate(parts, axis),
        only_copies=True,
    )
    def concat(self, arrays: Sequence[T | HostArray], /, axis: int | None = 0) -> T:
        """The tensors joined along an axis that they have. With `axis=None`, flattened first."""
        parts = arguments.sequence("concat", "arrays", arrays)
        if axis is None:
            parts = [host_array("concat", x) if isinstance(x, list | tuple) else x for x in parts]
            parts = [x.ravel() if type(x) is np.ndarray else self.reshape(x, -1) for x in parts]
            axis = 0
        return self._apply(OPS["concat"], parts, (arguments.integer("concat", "axis", axis),))

    @_joins(
        _stack,
        library=lambda xp, *parts, axis: xp.stack(parts, axis),
    )
    def stack(self, arrays: Sequence[T | HostArray], /, axis: int = 0) -> T:
        """Tensors of one shape, joined along a new axis."""
        parts = arguments.sequence("stack", "arrays", arrays)
        return self._apply(OPS["stack"], parts, (arguments.integer("stack", "axis", axis),))

    @_moves(
        _pad,
        attributes=("low", "high", "interior"),
        library=_padded,
        rank_zero=RankZero.ARRAY,
        last_keyword="value",
    )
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
        return self._apply(OPS["pad"], (x, value), attributes)
