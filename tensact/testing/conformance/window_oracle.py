"""What top_k, convolution and pooling must give, worked out one element at a time."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tensact.tensors.dtypes import HostArray
from tensact.testing.conformance.expected import Expected, exactly, summed
from tensact.testing.conformance.samples import INEXACT, wide

# For one spatial axis: the window's size, the stride, the dilation, and the low and high padding.
Axis = tuple[int, int, int, int, int]
_Index = tuple[int, ...]


def _numbers(x: HostArray) -> HostArray:
    return (wide(x) if x.dtype in INEXACT else x).astype(object)


def _nan_last(value: Any) -> tuple[bool, Any]:
    return (True, 0) if math.isnan(value) else (False, value)


def top_k(x: HostArray, k: int, axis: int, mode: str) -> list[Expected]:
    rows = np.moveaxis(_numbers(x), axis, -1)
    indices = np.empty((*rows.shape[:-1], k), np.int64)
    for at in np.ndindex(rows.shape[:-1]):
        keys = [_nan_last(value) for value in rows[at]]
        # Python's sort keeps equal keys in order, in reverse too.
        indices[at] = sorted(range(len(keys)), key=keys.__getitem__, reverse=mode == "largest")[:k]
    indices = np.moveaxis(indices, -1, axis)
    return [exactly(np.take_along_axis(x, indices, axis)), exactly(indices)]


def _stops(x: HostArray, axes: Sequence[Axis]) -> _Index:
    return tuple(
        len(range(-low, length + high - (size - 1) * gap, stride))
        for length, (size, stride, gap, low, high) in zip(x.shape[2:], axes, strict=True)
    )


def _window(x: HostArray, axes: Sequence[Axis], stop: Any) -> Iterator[tuple[_Index, _Index]]:
    """Each place in the window that is not over padding, and the place of x under it."""
    for tap in itertools.product(*(range(size) for size, *_ in axes)):
        each = zip(stop, tap, axes, strict=True)
        place = tuple(n * stride + t * gap - low for n, t, (_, stride, gap, low, _) in each)
        if all(0 <= at < length for at, length in zip(place, x.shape[2:], strict=True)):
            yield tap, place


def conv(x: HostArray, weight: HostArray, bias: HostArray, axes: Sequence[Axis]) -> Expected:
    """The operands share a dtype, and their shapes imply the groups."""
    outputs, channels = weight.shape[:2]
    a, w, b = _numbers(x), _numbers(weight), _numbers(bias)
    shape = (len(x), outputs, *_stops(x, axes))
    exact, magnitude = np.empty(shape, object), np.empty(shape)
    for at in np.ndindex(shape):
        image, output, *stop = at
        first = output * x.shape[1] // max(channels, 1) // outputs * channels
        terms = [b[output]] + [
            a[(image, first + channel, *place)] * w[(output, channel, *tap)]
            for tap, place in _window(x, axes, stop)
            for channel in range(channels)
        ]
        exact[at], magnitude[at] = sum(terms), sum(map(abs, terms))
    if x.dtype not in INEXACT:
        return exactly((exact % 2**64).astype(np.uint64).astype(x.dtype))
    return summed(exact.astype(wide(x).dtype), x.dtype, math.prod(w.shape[1:]) + 2, magnitude)


def _pools(x: HostArray, axes: Sequence[Axis]) -> tuple[_Index, list[list[Any]]]:
    shape, a = (*x.shape[:2], *_stops(x, axes)), _numbers(x)
    return shape, [
        [a[at[:2] + place] for _, place in _window(x, axes, at[2:])] for at in np.ndindex(shape)
    ]


def max_pool(x: HostArray, axes: Sequence[Axis]) -> Expected:
    shape, pools = _pools(x, axes)
    values = np.array([max(pool, key=_nan_last) for pool in pools], x.dtype)
    return Expected(values.reshape(shape), signed_zeros=False)


def avg_pool(x: HostArray, axes: Sequence[Axis], count_include_pad: bool) -> Expected:
    shape, pools = _pools(x, axes)
    size = math.prod(size for size, *_ in axes)
    terms = [[value / (size if count_include_pad else len(p)) for value in p] for p in pools]
    exact = np.array([sum(each) for each in terms], wide(x).dtype).reshape(shape)
    magnitude = np.reshape([sum(map(abs, each)) for each in terms], shape)
    return summed(exact, x.dtype if x.dtype in INEXACT else exact.dtype, size + 2, magnitude)
