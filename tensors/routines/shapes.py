"""The routines whose results' shapes follow from their arguments' shapes, and not from any data.

A rule takes the function's leading arguments by position and the others by name, as NumPy has
accepted them. It gives the shape of every result, or a list with one for each. An operand has only
a shape, so a rule that needs its values raises TypeError, and the caller then waits for the shape.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tensact.tensors.spec import Shape

Rule: TypeAlias = Callable[..., Shape | list[Shape]]

# Each axis of their results is as long as some operand's, or has at most three elements. That is
# true of every ufunc and its methods too.
_KEEP_LENGTHS = """
    all amax amin angle any argmax argmin around average clip count_nonzero cross digitize dot
    einsum fix i0 inner interp isclose iscomplex isin isneginf isposinf isreal max mean median min
    nan_to_num nanargmax nanargmin nanmax nanmean nanmedian nanmin nanpercentile nanprod nanquantile
    nanstd nansum nanvar percentile polyval prod ptp quantile roll round searchsorted sinc
    sort_complex std sum take take_along_axis tensordot trace trapezoid unwrap var vdot
    fft.fftshift fft.ifftshift
    linalg.cholesky linalg.cond linalg.cross linalg.det linalg.eigh linalg.eigvalsh linalg.inv
    linalg.matrix_norm linalg.matrix_power linalg.matrix_rank linalg.norm linalg.pinv
    linalg.slogdet linalg.solve linalg.svd linalg.svdvals linalg.tensordot linalg.trace
    linalg.vecdot linalg.vector_norm
"""
KEEP_LENGTHS = frozenset(f"numpy.{name}" for name in _KEEP_LENGTHS.split())


class Blank:
    """Stands for an operand."""

    def __init__(self, shape: Shape) -> None:
        self.shape, self.ndim, self.size = shape, len(shape), math.prod(shape)


def _shape(x: Any) -> Shape:
    """As `np.shape`, which cannot see into a list of operands."""
    if not isinstance(x, list | tuple):
        return x.shape if isinstance(x, Blank) else ()
    (inner,) = set(map(_shape, x)) or {()}
    return len(x), *inner


def _size(x: Any) -> int:
    return math.prod(_shape(x))


def _with_length(shape: Shape, axis: int, length: int) -> Shape:
    lengths = list(shape)
    lengths[axis] = operator.index(length)
    return tuple(lengths)


def _along(a: Any, axis: int | None = -1, **_: Any) -> Shape:
    return (_size(a),) if axis is None else _shape(a) or (1,)


def _partitioned(a: Any, kth: Any, axis: int | None = -1, **_: Any) -> Shape:
    shape = _along(a, axis)
    length = shape[axis or 0]
    if not isinstance(kth, Blank) and not all(-length <= k < length for k in np.ravel(kth)):
        raise ValueError("kth is out of range")
    return shape


def _running(x: Any, axis: int | None = None, include_initial: bool = False, **_: Any) -> Shape:
    shape = _along(x, axis)
    return _with_length(shape, axis or 0, shape[axis or 0] + include_initial)


def _diff(a: Any, n: int = 1, axis: int = -1, **ends: Any) -> Shape:
    added = sum(_shape(end)[axis] if _shape(end) else 1 for end in ends.values()) if n else 0
    return _with_length(_shape(a), axis, max(0, _shape(a)[axis] + added - n))


def _repeat(a: Any, repeats: int, axis: int | None = None) -> Shape:
    shape = _along(a, axis)
    return _with_length(shape, axis or 0, shape[axis or 0] * operator.index(repeats))


def _products(first: Shape, second: Shape) -> Shape:
    rank = max(len(first), len(second))
    padded = ((1,) * (rank - len(shape)) + shape for shape in (first, second))
    return tuple(map(operator.mul, *padded))


def _lengths(given: Any) -> Shape:
    return tuple(map(operator.index, given if isinstance(given, list | tuple) else [given]))


def _pad(array: Any, pad_width: Any, **_: Any) -> Shape:
    shape = _shape(array)
    widths = np.broadcast_to(np.array(pad_width, np.int64), (len(shape), 2))
    return tuple(map(int, widths.sum(axis=1) + shape))


def _diag(v: Any, k: int = 0) -> Shape:
    if len(shape := _shape(v)) == 1:
        return (shape[0] + abs(k),) * 2
    return (max(0, min(shape[0] + min(k, 0), shape[1] - max(k, 0))),)


def _sliding(a: Any, v: Any, mode: str) -> Shape:
    shorter, longer = sorted((_size(a), _size(v)))
    return (longer + {"full": 1, "same": 0, "valid": -1}[mode] * (shorter - 1),)


def _covariance(x: Any, y: Any = None, rowvar: bool = True, **_: Any) -> Shape:
    shapes = [_shape(each) for each in (x, y) if each is not None]
    if any(0 in shape or (len(shape) == 2 and 1 in shape) for shape in shapes):
        raise ValueError("NumPy's versions differ on which axis then holds the variables")
    count = sum(shape[0 if rowvar else 1] if len(shape) == 2 else 1 for shape in shapes)
    return () if count == 1 else (count, count)


def _histogram(a: Any, bins: Any = 10, **_: Any) -> list[Shape]:
    count = _size(bins) - 1 if _shape(bins) else operator.index(bins)
    return [(max(count, 0),), (count + 1,)]


def _histogram2d(x: Any, y: Any, bins: Any = 10, **_: Any) -> list[Shape]:
    is_pair = isinstance(bins, list | tuple) and len(bins) == 2
    if isinstance(bins, Blank) and bins.shape[:1] == (2,):
        raise TypeError("these may be two counts")
    (rows, xs), (columns, ys) = (_histogram(x, each) for each in (bins if is_pair else [bins] * 2))
    return [rows + columns, xs, ys]


def _spaced(start: Any, stop: Any, num: int = 50, axis: int = 0, base: Any = 0, **rest: Any) -> Any:
    shape = list(np.broadcast_shapes(_shape(start), _shape(stop), _shape(base)))
    if rest.get("retstep"):
        raise TypeError("the step may be no array")
    shape.insert(axis % (len(shape) + 1), operator.index(num))
    return tuple(shape)


def _matrix(rows: int, M: int | None = None, **_: Any) -> Shape:  # noqa: N803
    return tuple(max(0, n) for n in _lengths((rows, rows if M is None else M)))


def _broadcast(*parts: Any) -> Shape:
    return np.broadcast_shapes(*map(_shape, parts))


def _items(x: Any) -> list[Any]:
    return [Blank(x.shape[1:])] if isinstance(x, Blank) else list(x)


def _fourier(kind: str, a: Any, s: Any = None, axes: Any = None, **_: Any) -> Shape:
    """`kind` is "from real", "to real" or "complex"."""
    shape = list(_shape(a))
    axes = range(-len(shape if s is None else s), 0) if axes is None else axes
    lengths = [None] * len(axes) if s is None else s
    if len({axis % len(shape) for axis in axes}) < len(axes) or not axes:
        raise ValueError("an axis is transformed twice, or none is")
    for axis, n in zip(axes, lengths, strict=True):
        shape[axis] = shape[axis] if n in (None, -1) else operator.index(n)
    if kind == "from real":
        shape[axes[-1]] = shape[axes[-1]] // 2 + 1
    elif kind == "to real" and lengths[-1] is None:
        shape[axes[-1]] = 2 * (shape[axes[-1]] - 1)
    return tuple(shape)


def _fourier_1d(kind: str, a: Any, n: int | None = None, axis: int = -1, **_: Any) -> Shape:
    return _fourier(kind, a, [n], [axis])


def _each(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


_FOURIER = {"fft": "complex", "ifft": "complex", "rfft": "from real", "irfft": "to real"}
_RULES: dict[str, Rule] = {
    **_each("sort argsort", _along),
    **_each("partition argpartition", _partitioned),
    **_each("cumsum cumprod nancumsum nancumprod cumulative_sum cumulative_prod", _running),
    **_each("cov corrcoef", _covariance),
    **_each("linspace logspace geomspace", _spaced),
    **_each("eye tri identity", _matrix),
    **_each("bartlett blackman hamming hanning kaiser", lambda n, *_: (max(0, *_lengths(n)),)),
    **{f"fft.{name}": partial(_fourier_1d, kind) for name, kind in _FOURIER.items()},
    **{f"fft.{name}2": partial(_fourier, kind, axes=(-2, -1)) for name, kind in _FOURIER.items()},
    **{f"fft.{name}n": partial(_fourier, kind) for name, kind in _FOURIER.items()},
    "fft.hfft": partial(_fourier_1d, "to real"),
    "fft.ihfft": partial(_fourier_1d, "from real"),
    "fft.fftfreq": lambda n, **_: (n,),
    "fft.rfftfreq": lambda n, **_: (n // 2 + 1,),
    "choose": lambda a, choices, **_: _broadcast(a, *_items(choices)),
    "convolve": partial(_sliding, mode="full"),
    "correlate": partial(_sliding, mode="valid"),
    "diag": _diag,
    "diagflat": lambda v, k=0: _diag(Blank((_size(v),)), k),
    "diff": _diff,
    "gradient": lambda f, *_, **__: _shape(f),
    "histogram": _histogram,
    "histogram2d": _histogram2d,
    "histogram_bin_edges": lambda a, **options: _histogram(a, **options)[1],
    "kron": lambda a, b: _products(_shape(a), _shape(b)),
    "lexsort": lambda keys, axis=-1: _broadcast(*_items(keys)),
    "pad": _pad,
    "repeat": _repeat,
    "resize": lambda a, new_shape: _lengths(new_shape),
    "select": lambda masks, choices, default=0: _broadcast(
        *_items(masks), *_items(choices), default
    ),
    "tile": lambda a, reps: _products(_shape(a), _lengths(reps)),
    "vander": lambda x, N=None, **_: _matrix(_size(x), N),  # noqa: N803
}
RULES = {f"numpy.{name}": rule for name, rule in _RULES.items()}
