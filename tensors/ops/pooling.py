"""The maximum or the mean of each window, over any number of spatial axes."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from tensact.tensors import arguments, dtypes
from tensact.tensors.dtypes import KINDS
from tensact.tensors.errors import InvalidArgument, ShapeMismatch
from tensact.tensors.ops.checks import (
    Outcome,
    Specs,
    require_arithmetic,
    require_real,
    require_tensors,
)
from tensact.tensors.ops.definition import OPS, Attributes, Dispatch, Op, ShapeLike, T
from tensact.tensors.spec import Shape, Spec
from tensact.tensors.windows import (
    Padding,
    PaddingLike,
    PerAxis,
    Slide,
    block_size,
    blocks,
    covered,
    padding_argument,
    per_axis_argument,
    slides,
    windows,
)

# From these sizes one reduction over each window beats one pass for each of its elements: along
# the axis whose elements are adjacent, and along any other.
_LONG_INNER_WINDOW, _LONG_OUTER_WINDOW = 32, 8


def _axes(
    op: str,
    shape: Shape,
    window: PerAxis,
    stride: PerAxis,
    padding: Padding,
    ceil_mode: bool,
    dilation: PerAxis = 1,
) -> list[Slide]:
    rank = len(window) if isinstance(window, tuple) else len(shape) - 2
    if rank < 1 or len(shape) - rank not in (1, 2):
        raise ShapeMismatch(
            f"{op}: x has shape {shape}, but window {window} needs (batch, channels, *spatial)"
        )
    axes = slides(op, shape[-rank:], window, stride, padding, dilation, ceil_mode)
    if any(max(each.low, each.high) >= each.extent for each in axes):
        raise InvalidArgument(f"{op}: padding {padding} must be less than the window {window}")
    return axes


def _pooled_shape(op: str, x: Spec, *geometry: Any) -> Shape:
    require_tensors(op, x)
    require_arithmetic(op, x.dtype)
    axes = _axes(op, x.shape, *geometry)
    return (*x.shape[: -len(axes)], *(each.stops for each in axes))


def _max_pool(op: str, specs: Specs, *geometry: Any) -> Outcome:
    (x,) = specs
    require_real(op, x.dtype)
    return Outcome(_pooled_shape(op, x, *geometry), x.dtype)


def _avg_pool(op: str, specs: Specs, *attributes: Any) -> Outcome:
    (x,), (*geometry, _count_include_pad) = specs, attributes
    dtype = x.dtype if KINDS[x.dtype] in "fc" else dtypes.FLOAT64
    return Outcome(_pooled_shape(op, x, *geometry), dtype)


def _maxima(xp: Any, x: Any, **geometry: Any) -> Any:
    kind = x.dtype.kind
    least = -math.inf if kind == "f" else dtypes.integer_range(x.dtype)[0] if kind == "i" else 0
    return _pooled(xp, x, _axes("max_pool", x.shape, **geometry), least, xp.maximum, xp.max)


def _means(xp: Any, x: Any, count_include_pad: bool, **geometry: Any) -> Any:
    axes = _axes("avg_pool", x.shape, **geometry)
    sums = _pooled(xp, x, axes, 0, xp.add, partial(_sum, xp))
    counts: Any = 1
    for at, each in enumerate(axes):
        low, high = (each.low, each.high) if count_include_pad else (0, 0)
        reach = each.reach(slice(0, each.stops))
        if -low <= reach.start and reach.stop <= each.length + high:
            counts = counts * each.size
        else:
            starts = xp.arange(each.stops) * each.stride - each.low
            inside = xp.minimum(starts + each.size, each.length + high) - xp.maximum(starts, -low)
            counts = counts * inside.astype(x.real.dtype).reshape(-1, *[1] * (len(axes) - at - 1))
    sums /= counts
    return sums


def _sum(xp: Any, x: Any, axis: tuple[int, ...]) -> Any:
    """Over negative axes. einsum is quicker on short sums, and `sum` more accurate on long ones."""
    if math.prod(x.shape[at] for at in axis) > 256:
        return xp.sum(x, axis=axis)
    labels = list(range(-min(axis)))
    return xp.einsum(x, [..., *labels], [..., *(n for n in labels if n - len(labels) not in axis)])


def _pooled(xp: Any, x: Any, axes: Sequence[Slide], fill: Any, combine: Any, reduce: Any) -> Any:
    """Pools a few channels at a time, and one axis after another."""
    rank, stops = len(axes), [each.stops for each in axes]
    result = xp.empty((*x.shape[:-rank], *stops), x.dtype)
    whole = [slice(0, n) for n in stops]
    for channels in blocks(x.shape[:-rank], block_size(x) // math.prod(x.shape[-rank:])):
        part = covered(xp, x[channels], axes, whole, fill)
        if math.prod(stops) == 1:
            part = reduce(windows(xp, part, axes), axis=tuple(range(-2 * rank, -rank)))
        else:
            for axis, each in enumerate(axes, -rank):
                part = _along(xp, part.swapaxes(axis, -1), each, combine, reduce).swapaxes(axis, -1)
        result[channels] = part
    return result


def _along(xp: Any, x: Any, slide: Slide, combine: Any, reduce: Any) -> Any:
    """Pools the last axis, whose padding is in place."""
    size, gap, span = slide.size, slide.dilation, (slide.stops - 1) * slide.stride + 1
    long = _LONG_INNER_WINDOW if x.strides[-1] == x.itemsize else _LONG_OUTER_WINDOW
    if long <= size <= 4 * slide.stride:
        return reduce(windows(xp, x, [slide]), axis=(-2,))
    terms = []
    # Windows that overlap much share their pairs, so each pass halves their size.
    while size > 3 * slide.stride:
        if size % 2:
            terms.append(x[..., (size - 1) * gap :])
        x, size, gap = combine(x[..., :-gap], x[..., gap:]), size // 2, 2 * gap
    terms += [x[..., at * gap :] for at in range(size)]
    first, *rest = (term[..., : span : slide.stride] for term in terms)
    total = combine(first, rest.pop()) if rest else first
    for term in rest:
        combine(total, term, out=total)
    return total


def _geometry(op: str, window: Any, stride: Any, padding: Any, ceil_mode: Any) -> Attributes:
    return (
        per_axis_argument(op, "window", window),
        per_axis_argument(op, "stride", window if stride is None else stride),
        padding_argument(op, padding),
        arguments.flag(op, "ceil_mode", ceil_mode),
    )


_GEOMETRY = ("window", "stride", "padding", "ceil_mode")


class Pooling(Dispatch[T]):
    @Op(_max_pool, attributes=(*_GEOMETRY, "dilation"), library=_maxima)
    def max_pool(
        self,
        x: T,
        /,
        window: ShapeLike,
        *,
        stride: ShapeLike | None = None,
        padding: PaddingLike = 0,
        dilation: ShapeLike = 1,
        ceil_mode: bool = False,
    ) -> T:
        """The greatest value in each window of x, (batch, channels, *spatial). NaN spreads.

        `stride` is the window's size by default. `ceil_mode` keeps a last window that sticks out.
        """
        geometry = _geometry("max_pool", window, stride, padding, ceil_mode)
        gaps = per_axis_argument("max_pool", "dilation", dilation)
        return self._apply(OPS["max_pool"], (x,), (*geometry, gaps))

    @Op(_avg_pool, attributes=(*_GEOMETRY, "count_include_pad"), library=_means)
    def avg_pool(
        self,
        x: T,
        /,
        window: ShapeLike,
        *,
        stride: ShapeLike | None = None,
        padding: PaddingLike = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> T:
        """The mean of each window, placed as in `max_pool`. Integers give float64.

        Padding counts as zeros, or with `count_include_pad=False` not at all.
        """
        geometry = _geometry("avg_pool", window, stride, padding, ceil_mode)
        counted = arguments.flag("avg_pool", "count_include_pad", count_include_pad)
        return self._apply(OPS["avg_pool"], (x,), (*geometry, counted))
