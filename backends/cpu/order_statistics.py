"""Medians and quantiles by sorting.

NumPy sorts floats with vector instructions, but selects several ranks without them. So a whole
sort takes half the time. The arithmetic is NumPy's, and so are the results.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tensact.tensors.dtypes import FLOAT32, FLOAT64, HostArray


def _ranked(a: HostArray, axis: int | None) -> HostArray:
    """Sorted, with the ranks along the first axis. A NaN ranks last."""
    return np.sort(a, None) if axis is None else np.moveaxis(np.sort(a, axis), axis, 0)


def _is_plain(a: Any, options: dict[str, Any]) -> bool:
    is_floats = type(a) is np.ndarray and a.dtype in (FLOAT32, FLOAT64) and a.size > 0
    has_one_axis = options.get("axis") is None or type(options["axis"]) is int
    return is_floats and has_one_axis and options.keys() <= {"axis", "keepdims"}


def _finished(
    result: Any, ranked: HostArray, a: HostArray, axis: int | None = None, keepdims: bool = False
) -> Any:
    result = np.where(np.isnan(ranked[-1]), ranked[-1], result)
    if keepdims:
        kept = [1 if axis is None or at == axis % a.ndim else n for at, n in enumerate(a.shape)]
        result = result.reshape([*result.shape[: result.ndim - ranked.ndim + 1], *kept])
    return result[()]


def _median(a: Any, *rest: Any, **options: Any) -> Any:
    if rest or not _is_plain(a, options):
        return np.median(a, *rest, **options)
    ranked = _ranked(a, options.get("axis"))
    half, is_odd = divmod(len(ranked), 2)
    middle = ranked[half] if is_odd else (ranked[half - 1] + ranked[half]) / 2
    return _finished(middle, ranked, a, **options)


def _quantile(numpys: Callable[..., Any], whole: int, *args: Any, **options: Any) -> Any:
    if len(args) != 2 or not _is_plain(args[0], options):
        return numpys(*args, **options)
    a, q = args
    share = np.asarray(q) if whole == 1 else np.true_divide(q, whole)
    if share.dtype != FLOAT64 or share.ndim > 1 or not ((share >= 0) & (share <= 1)).all():
        return numpys(a, q, **options)
    ranked = _ranked(a, options.get("axis"))
    place = (len(ranked) - 1) * share
    below = place.astype(np.intp)
    low, high = ranked[below], ranked[np.minimum(below + 1, len(ranked) - 1)]
    weight = (place - below).reshape(share.shape + (1,) * (ranked.ndim - 1))
    weight = weight.item() if type(q) in (int, float) else weight
    gap = high - low
    result = np.where(weight < 0.5, low + gap * weight, high - gap * (1 - weight))
    return _finished(result, ranked, a, **options)


BY_SORTING: dict[str, Callable[..., Any]] = {
    "numpy.median": _median,
    "numpy.percentile": partial(_quantile, np.percentile, 100),
    "numpy.quantile": partial(_quantile, np.quantile, 1),
}
