"""The geometry of a window that slides over the last axes of an array."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensact.tensors import arguments
from tensact.tensors.errors import InvalidArgument, ShapeMismatch
from tensact.tensors.spec import Shape, check_limits

# One number for all spatial axes, or one for each.
PerAxis: TypeAlias = int | tuple[int, ...]
Padding: TypeAlias = str | int | tuple[int | tuple[int, ...], ...]
PaddingLike: TypeAlias = str | int | Sequence[int | Sequence[int]]


class Slide(NamedTuple):
    """How the window moves along one axis of `length` elements, which gives `stops` results."""

    length: int
    size: int
    stride: int
    dilation: int
    low: int
    high: int
    stops: int

    @property
    def extent(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def reach(self, stops: slice) -> range:
        """The positions under these stops. Those outside the axis are padding."""
        first, last = stops.start * self.stride, (stops.stop - 1) * self.stride
        return range(first - self.low, last - self.low + self.extent)


def per_axis_argument(op: str, name: str, value: Any) -> PerAxis:
    return _at_least(op, name, value, 1)


def padding_argument(op: str, value: Any) -> Padding:
    if isinstance(value, str):
        if value not in ("same", "valid"):
            raise InvalidArgument(f"{op}: padding is 'same', 'valid' or numbers, not {value!r}")
        return str(value)
    if not np.iterable(value):
        return arguments.at_least(op, "padding", value, 0)
    items = value.tolist() if isinstance(value, np.ndarray) else value
    sides = tuple(_at_least(op, "padding", x, 0) for x in arguments.sequence(op, "padding", items))
    if any(isinstance(pair, tuple) and len(pair) != 2 for pair in sides):
        raise InvalidArgument(f"{op}: an axis's padding is a number or (low, high), not {value!r}")
    return sides


def _at_least(op: str, name: str, value: Any, minimum: int) -> PerAxis:
    numbers = [
        arguments.at_least(op, name, n, minimum) for n in arguments.integers(op, name, value)
    ]
    return tuple(numbers) if np.iterable(value) else numbers[0]


def slides(
    op: str,
    lengths: Shape,
    window: PerAxis,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    ceil_mode: bool = False,
) -> list[Slide]:
    """One for each of the spatial axes, whose sizes are `lengths`."""
    given = {"window": window, "stride": stride, "dilation": dilation, "padding": padding}
    for name, value in given.items():
        if isinstance(value, tuple) and len(value) != len(lengths):
            raise InvalidArgument(
                f"{op}: {name} {value} must have one entry for each spatial axis of {lengths}"
            )
    columns: list[Any] = [x if isinstance(x, tuple) else [x] * len(lengths) for x in given.values()]
    found = []
    for length, size, step, gap, sides in zip(lengths, *columns, strict=True):
        extent = (size - 1) * gap + 1
        if sides == "same":
            total = max((length - 1) // step * step + extent - length, 0)
            sides = (total // 2, total - total // 2)
        low, high = sides if isinstance(sides, tuple) else [0 if sides == "valid" else sides] * 2
        room = low + length + high - extent
        stops = (room + (step - 1) * ceil_mode) // step + 1
        if ceil_mode and (stops - 1) * step >= low + length:
            stops -= 1  # No window starts after the last element.
        if stops < 1 or not length:
            raise ShapeMismatch(
                f"{op}: a window that spans {extent} does not fit an axis of {length} "
                f"with padding {(low, high)}, among the spatial axes {lengths}"
            )
        # A step that is never taken may be too large for an array's strides.
        step, gap = step if stops > 1 else 1, gap if size > 1 else 1
        found.append(Slide(length, size, step, gap, low, high, stops))
    check_limits(op, tuple(each.low + each.length + each.high + each.extent for each in found))
    return found


def block_size(array: Any) -> int:
    """Elements to work on at once: they fit a CPU's cache, or repay a GPU's launch."""
    return 1 << 19 if isinstance(array, np.ndarray) else 1 << 24


def blocks(shape: Shape, most: int) -> Iterator[tuple[slice, ...]]:
    """Cuts `shape` into boxes of at most so many elements, each contiguous in row-major order."""
    cuts = []
    for length in reversed(shape):
        parts = -(-length // max(most, 1))
        cuts.append([slice(length * n // parts, length * (n + 1) // parts) for n in range(parts)])
        most //= length
    return itertools.product(*reversed(cuts))


def covered(xp: Any, x: Any, axes: Sequence[Slide], stops: Sequence[slice], fill: Any) -> Any:
    """The part of x under these stops, with `fill` for padding. A view, if it needs none."""
    spans = [each.reach(part) for each, part in zip(axes, stops, strict=True)]
    inside = x[(..., *(slice(max(span.start, 0), max(span.stop, 0)) for span in spans))]
    shape = (*x.shape[: -len(axes)], *map(len, spans))
    if inside.shape == shape:
        return inside
    padded = xp.full(shape, fill, x.dtype)
    pairs = zip(spans, inside.shape[-len(axes) :], strict=True)
    padded[(..., *(slice(max(-span.start, 0), max(-span.start, 0) + n) for span, n in pairs))] = (
        inside
    )
    return padded


def windows(xp: Any, x: Any, axes: Sequence[Slide]) -> Any:
    """A view of what `covered` gave, as (leading axes, place in the window, stop)."""
    lead = x.ndim - len(axes)
    spatial = list(zip(axes, x.shape[lead:], x.strides[lead:], strict=True))
    within = [(each.size, step * each.dilation) for each, _, step in spatial]
    stops = [
        ((n - each.extent) // each.stride + 1, step * each.stride) for each, n, step in spatial
    ]
    shape, strides = zip(*within, *stops, strict=True)
    return xp.lib.stride_tricks.as_strided(x, x.shape[:lead] + shape, x.strides[:lead] + strides)
