"""Where a view's elements lie in its storage, and the rules that derive one view from another."""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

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
        runs = self.runs()
        return not runs or runs == [(self.size, 1)] or not self.size

    @property
    def is_injective(self) -> bool:
        """No two indices share an address. Only broadcasting makes views where some do."""
        return not self.size or all(stride for _, stride in self.runs())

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


@lru_cache(maxsize=1024)
def row_major(shape: Shape) -> Layout:
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return Layout(shape, strides, 0)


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


def permuted(layout: Layout, axes: tuple[int, ...]) -> Layout:
    if len(axes) != len(layout.shape):
        raise InvalidArgument(f"permute_dims: axes {axes} do not cover shape {layout.shape}")
    order = normalize_axes("permute_dims", axes, layout.shape)
    return Layout(
        tuple(layout.shape[axis] for axis in order),
        tuple(layout.strides[axis] for axis in order),
        layout.offset,
    )


def flipped(layout: Layout, axes: tuple[int, ...] | None) -> Layout:
    shape, strides, offset = layout
    chosen = range(len(shape)) if axes is None else normalize_axes("flip", axes, shape)
    if not layout.size:
        return layout
    offset += sum((shape[axis] - 1) * strides[axis] for axis in chosen)
    return Layout(shape, tuple(-s if at in chosen else s for at, s in enumerate(strides)), offset)


def broadcast(layout: Layout, shape: Shape) -> Layout:
    if not broadcasts_to(layout.shape, shape):
        raise ShapeMismatch(f"broadcast_to: shape {layout.shape} does not broadcast to {shape}")
    check_limits("broadcast_to", shape)
    own = (0 if n == 1 else stride for n, stride in zip(layout.shape, layout.strides, strict=True))
    return Layout(shape, (0,) * (len(shape) - len(layout.shape)) + tuple(own), layout.offset)


def broadcasts_to(source: Shape, target: Shape) -> bool:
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


def overlaps_compact(layout: Layout, compact: Layout) -> bool:
    """Whether two views of one storage, the second of them compact, share an element."""
    if not layout.size or not compact.size:
        return False
    axes = sorted(((abs(stride), n) for n, stride in layout.runs() if stride), reverse=True)
    first = compact.offset - layout.span().offset
    return _reaches(axes, first, first + compact.size - 1)


def _reaches(axes: list[tuple[int, int]], first: int, last: int) -> bool:
    """Whether axes of (stride, length), widest first, address any of `first` to `last`."""
    if not axes:
        return first <= 0 <= last
    (stride, length), inner = axes[0], axes[1:]
    span = sum(each * (n - 1) for each, n in inner)
    indices = range(max(0, -((span - first) // stride)), min(length, last // stride + 1))
    return any(_reaches(inner, first - at * stride, last - at * stride) for at in indices)
