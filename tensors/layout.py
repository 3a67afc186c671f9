"""Where a view's elements lie in its storage, and the rules that derive one view from another."""

import math
import operator
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from tensact.tensors.arguments import normalize_axes
from tensact.tensors.errors import InvalidArgument, ShapeMismatch
from tensact.tensors.spec import Shape, check_limits


class Layout(NamedTuple):
    """Strides and offset count elements, not bytes."""

    shape: Shape
    strides: tuple[int, ...]
    offset: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_compact(self) -> bool:
        if self.strides == (1,):
            return True
        runs = self.runs()
        return not runs or runs == [(self.size, 1)] or not self.size

    @property
    def is_injective(self) -> bool:
        return is_injective(self.shape, self.strides)

    def runs(self) -> list[tuple[int, int]]:
        """(length, stride) of the fewest axes that visit the same addresses in the same order."""
        runs: list[tuple[int, int]] = []
        for length, stride in zip(self.shape, self.strides, strict=True):
            if length == 1:
                continue
            if runs and runs[-1][1] == length * stride:
                length *= runs.pop()[0]
            runs.append((length, stride))
        return runs

    def span(self) -> "Layout":
        """The stretch of the storage from this view's lowest address to its highest."""
        if not self.size:
            return Layout((0,), (1,), self.offset)
        reaches = [(length - 1) * stride for length, stride in self.runs()]
        lowest = self.offset + sum(reach for reach in reaches if reach < 0)
        return Layout((sum(map(abs, reaches)) + 1,), (1,), lowest)

    def positions(self) -> list[int]:
        """Each element's place in the storage, in row-major order."""
        places = [self.offset]
        for length, stride in self.runs():
            places = [place + index * stride for place in places for index in range(length)]
        return places


def is_injective(shape: Shape, strides: tuple[int, ...]) -> bool:
    """Whether each stride exceeds the reach of the smaller ones, so no element comes twice."""
    if len(strides) == 1:
        return strides[0] != 0 or shape[0] < 2
    if len(strides) == 2 and 0 < shape[1] * strides[1] <= strides[0]:
        return True
    reach, runs = 0, Layout(shape, strides, 0).runs()
    for stride, length in sorted([(abs(stride), length) for length, stride in runs]):
        if stride <= reach:
            return 0 in shape
        reach += stride * (length - 1)
    return True


# A layout's fields. A plain tuple is several times quicker to make and to unpack.
LayoutFields: TypeAlias = tuple[Shape, tuple[int, ...], int]
# `new_tuple(Layout, fields)` takes half the time of `Layout(*fields)`.
new_tuple = tuple.__new__
_remembered = lru_cache(maxsize=1024)


@_remembered
def row_major(shape: Shape) -> Layout:
    strides: tuple[int, ...] = ()
    stride = 1
    for length in reversed(shape):
        strides, stride = (stride, *strides), stride * length
    return new_tuple(Layout, (shape, strides, 0))


def merged_axes(axes: Iterable[tuple[int, tuple[int, ...]]]) -> list[tuple[int, tuple[int, ...]]]:
    """`Layout.runs` for several arrays that are walked together.

    Each axis is its length and the stride of each array along it.
    """
    merged: list[tuple[int, tuple[int, ...]]] = []
    for length, strides in axes:
        if length == 1:
            continue
        if merged and merged[-1][1] == tuple([length * stride for stride in strides]):
            length *= merged.pop()[0]
        merged.append((length, strides))
    return merged


def permuted(layout: Layout, axes: tuple[int, ...] | None) -> Layout:
    """None reverses the axes."""
    if axes is not None:
        return _reordered(layout, axes)
    shape, strides, offset = layout
    return new_tuple(Layout, (shape[::-1], strides[::-1], offset))


@_remembered
def _reordered(layout: Layout, axes: tuple[int, ...]) -> Layout:
    if len(axes) != len(layout.shape):
        raise InvalidArgument(f"permute_dims: axes {axes} do not cover shape {layout.shape}")
    order = normalize_axes("permute_dims", axes, layout.shape)
    return Layout(
        tuple(layout.shape[axis] for axis in order),
        tuple(layout.strides[axis] for axis in order),
        layout.offset,
    )


@_remembered
def flipped(layout: Layout, axes: tuple[int, ...] | None) -> Layout:
    shape, strides, offset = layout
    chosen = range(len(shape)) if axes is None else normalize_axes("flip", axes, shape)
    if not layout.size:
        return layout
    offset += sum((shape[axis] - 1) * strides[axis] for axis in chosen)
    return Layout(shape, tuple(-s if at in chosen else s for at, s in enumerate(strides)), offset)


@_remembered
def broadcast(layout: Layout, shape: Shape) -> Layout:
    if not broadcasts_to(layout.shape, shape):
        raise ShapeMismatch(f"broadcast_to: shape {layout.shape} does not broadcast to {shape}")
    check_limits("broadcast_to", shape)
    return Layout(shape, broadcast_strides(layout.shape, layout.strides, len(shape)), layout.offset)


def broadcast_strides(shape: Shape, strides: tuple[int, ...], rank: int) -> tuple[int, ...]:
    own = (0 if n == 1 else stride for n, stride in zip(shape, strides, strict=True))
    return (0,) * (rank - len(shape)) + tuple(own)


def broadcasts_to(source: Shape, target: Shape) -> bool:
    if source == target or not source:
        return True
    pairs = zip(reversed(source), reversed(target), strict=False)
    return len(source) <= len(target) and all(have in (1, want) for have, want in pairs)


def resolve_reshape(source: Shape, wanted: Shape) -> Shape:
    """`wanted` with its -1 worked out."""
    if wanted.count(-1) > 1 or min(wanted, default=0) < -1:
        raise InvalidArgument(f"reshape: {wanted} may hold one -1 and no other negative number")
    size, known = math.prod(source), math.prod(n for n in wanted if n != -1)
    if -1 in wanted and known and size % known == 0:
        return tuple(size // known if n == -1 else n for n in wanted)
    if -1 in wanted or known != size:
        raise ShapeMismatch(f"reshape: shape {source} cannot become {wanted}")
    return wanted


@_remembered
def reshaped(layout: Layout, wanted: Shape) -> Layout | None:
    """The same elements under a new shape, or None where only a copy can give that."""
    shape = resolve_reshape(layout.shape, wanted)
    check_limits("reshape", shape)
    if not layout.size:
        return row_major(shape)
    # Each new axis must lie wholly within one of the merged axes.
    runs = layout.runs()
    strides = []
    left, stride = 1, 1
    for length in reversed(shape):
        if left == 1 and length != 1:
            left, stride = runs.pop()
        if left % length:
            return None
        strides.append(stride)
        left, stride = left // length, stride * length
    return Layout(shape, tuple(reversed(strides)), layout.offset)


def check_window(base: Layout, window: Layout) -> None:
    """Refuse a window, with its offset counted from the start of `base`, that leaves `base`."""
    if not base.is_compact:
        raise InvalidArgument(f"view: x must be compact, but is {base}")
    if len(window.shape) != len(window.strides) or min(window.shape, default=0) < 0:
        raise InvalidArgument(f"view: {window} needs one stride for each non-negative length")
    check_limits("view", window.shape)
    span = window.span()
    if span.size and (span.offset < 0 or span.offset + span.size > base.size):
        raise InvalidArgument(f"view: {window} reaches outside shape {base.shape}")


def _index_at(shape: Shape, position: int) -> list[int]:
    index = []
    for length in reversed(shape):
        position, at = divmod(position, length)
        index.append(at)
    return index[::-1]


def _address(layout: Layout, index: Iterable[int]) -> int:
    return layout.offset + sum(map(operator.mul, index, layout.strides))


def element_of(layout: Layout, position: int) -> Layout:
    """The rank-0 view at a row-major position."""
    return Layout((), (), _address(layout, _index_at(layout.shape, position)))


def composed(outer: Layout, inner: Layout) -> Layout | None:
    """`inner` lies over a compact copy of `outer`. This gives the same view of `outer` itself.

    None if an axis of `inner` runs from one of `outer`'s rows into the next, as after a reshape.
    """
    if not inner.size:
        return row_major(inner.shape)
    runs = outer.runs()
    outer = Layout(tuple(n for n, _ in runs), tuple(stride for _, stride in runs), outer.offset)
    first = _index_at(outer.shape, inner.offset)
    lowest, highest, strides = list(first), list(first), []
    for length, stride in zip(inner.shape, inner.strides, strict=True):
        second = _index_at(outer.shape, inner.offset + stride * (length > 1))
        strides.append(_address(outer, second) - _address(outer, first))
        for axis, move in enumerate(map(operator.sub, second, first)):
            (lowest if move < 0 else highest)[axis] += move * (length - 1)
    if min(lowest, default=0) < 0 or any(map(operator.ge, highest, outer.shape)):
        return None
    return Layout(inner.shape, tuple(strides), _address(outer, first))
