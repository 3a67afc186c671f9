"""Reductions, quantiles and spacings, with the keywords and NaN rules that CuPy's lack."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tensact.backends.cuda.routine_indexing import on_device

# Each reduction's ufunc, and the value that changes no result, if there is one.
_REDUCTIONS = {
    "sum": ("add", 0),
    "nansum": ("add", 0),
    "prod": ("multiply", 1),
    "nanprod": ("multiply", 1),
    "any": ("logical_or", False),
    "all": ("logical_and", True),
    "max": ("maximum", None),
    "amax": ("maximum", None),
    "nanmax": ("fmax", None),
    "min": ("minimum", None),
    "amin": ("minimum", None),
    "nanmin": ("fmin", None),
}


def _reduction(
    name: str, xp: Any, a: Any, initial: Any = None, where: Any = True, **options: Any
) -> Any:
    ufunc, neutral = _REDUCTIONS[name]
    if where is not True:
        filler = initial if neutral is None else neutral
        if filler is None:
            raise ValueError("a reduction with no identity needs `initial` to use `where`")
        a = xp.where(on_device(xp, where), a, xp.asarray(filler).astype(a.dtype))
    if initial is None:
        return getattr(xp, name)(a, **options)
    if neutral is None and not a.size:
        return xp.broadcast_to(xp.asarray(initial).astype(a.dtype), xp.sum(a, **options).shape)
    result = getattr(xp, name)(a, **options)
    return getattr(xp, ufunc)(result, xp.asarray(initial).astype(result.dtype))


def _spread(name: str, xp: Any, a: Any, **options: Any) -> Any:
    if "correction" in options:
        options["ddof"] = options.pop("correction")
    ddof = options.pop("ddof", 0)
    if ddof == int(ddof):
        return getattr(xp, name)(a, ddof=int(ddof), **options)
    if name.startswith("nan"):
        raise NotImplementedError("ddof must be whole")
    result = getattr(xp, name)(a, **options)
    count = a.size // max(result.size, 1)
    factor = count / (count - ddof) if count > ddof else math.inf
    return result * (math.sqrt(factor) if name == "std" else factor)


def _quantile(
    whole: int,
    skips_nan: bool,
    xp: Any,
    a: Any,
    q: Any,
    axis: Any = None,
    method: str = "linear",
    keepdims: bool = False,
) -> Any:
    """CuPy's own takes NaN for the largest number, and truncates for an integer q."""
    q = on_device(xp, q).astype(np.float64) / whole
    if not ((q >= 0) & (q <= 1)).all():
        raise ValueError(f"q must be from 0 to {whole}")
    axes = normalize_axis_tuple(range(a.ndim) if axis is None else axis, a.ndim)
    kept = [at for at in range(a.ndim) if at not in axes]
    shape = [1 if at in axes else n for at, n in enumerate(a.shape) if keepdims or at in kept]
    if not a.size:
        return xp.full((*q.shape, *shape), math.nan)
    rows = xp.sort(xp.transpose(a, [*kept, *axes]).reshape(math.prod(shape), -1))
    counts = (rows == rows).sum(axis=1, keepdims=True)  # NaN sorts last.
    at = xp.maximum(counts - 1, 0) * q.reshape(1, -1)
    rounding = {"lower": xp.floor, "higher": xp.ceil, "nearest": xp.rint}
    if method in rounding:
        result = xp.take_along_axis(rows, rounding[method](at).astype(np.int64), 1)
    elif method in ("linear", "midpoint"):
        low, high = (
            xp.take_along_axis(rows, end(at).astype(np.int64), 1).astype(np.float64)
            for end in (xp.floor, xp.ceil)
        )
        share, gap = at - xp.floor(at) if method == "linear" else 0.5, high - low
        result = xp.where(xp.asarray(share < 0.5), low + gap * share, high - gap * (1 - share))
    else:
        raise NotImplementedError(f"method={method!r}")
    if not skips_nan and a.dtype.kind == "f":
        result = xp.where(counts < rows.shape[1], math.nan, result)
    return result.T.reshape((*q.shape, *shape))


def _cov(xp: Any, m: Any, **options: Any) -> Any:
    if options.keys() & {"aweights", "fweights"}:
        raise NotImplementedError("with weights it subtracts the unweighted mean")
    return xp.cov(m, **options)


def _digitize(xp: Any, x: Any, bins: Any, right: bool = False) -> Any:
    bins = on_device(xp, bins)
    if (bins[1:] > bins[:-1]).any() and (bins[1:] < bins[:-1]).any():
        raise ValueError("bins must be monotonically increasing or decreasing")
    return xp.digitize(x, bins, right)


def _geomspace(
    xp: Any, start: Any, stop: Any, num: int = 50, endpoint: bool = True, dtype: Any = None
) -> Any:
    start, stop = on_device(xp, start), on_device(xp, stop)
    if "c" in (start.dtype.kind, stop.dtype.kind):
        raise NotImplementedError("complex ends")
    start, stop = xp.broadcast_arrays(start.astype(np.float64), stop.astype(np.float64))
    if ((start == 0) | (stop == 0)).any():
        raise ValueError("Geometric sequence cannot include zero")
    sign = xp.sign(start)
    powers = xp.linspace(xp.log10(start * sign), xp.log10(stop * sign), num, endpoint)
    result = sign * xp.power(10.0, powers)
    result[:1] = start
    if endpoint and num > 1:
        result[-1:] = stop
    return result.astype(dtype or np.float64)


def _histogramdd(xp: Any, sample: Any, bins: Any = 10, **options: Any) -> Any:
    """CuPy takes no edges from the host."""
    if isinstance(bins, list | tuple):
        bins = [on_device(xp, x) if isinstance(x, list | tuple | range) else x for x in bins]
    return xp.histogramdd(sample, bins, **options)


def _histogram2d(xp: Any, x: Any, y: Any, bins: Any = 10, **options: Any) -> Any:
    if isinstance(bins, list | tuple | xp.ndarray) and len(bins) > 2:
        bins = [bins, bins]
    counts, edges = _histogramdd(xp, [x, y], bins, **options)
    return counts, *edges


def _interp(xp: Any, x: Any, points: Any, values: Any, **options: Any) -> Any:
    return xp.interp(xp.ascontiguousarray(x), points, values, **options).reshape(x.shape)


ADAPTERS: dict[str, Callable[..., Any]] = {
    **{name: partial(_reduction, name) for name in _REDUCTIONS},
    **{name: partial(_spread, name) for name in ("std", "var", "nanstd", "nanvar")},
    "count_nonzero": lambda xp, a, **options: xp.sum(a != 0, **options),
    "cov": _cov,
    "digitize": _digitize,
    "geomspace": _geomspace,
    "histogram_bin_edges": lambda xp, a, **options: xp.histogram(a, **options)[1],
    "histogram2d": _histogram2d,
    "histogramdd": _histogramdd,
    "interp": _interp,
    "nanpercentile": partial(_quantile, 100, True),
    "nanquantile": partial(_quantile, 1, True),
    "percentile": partial(_quantile, 100, False),
    "quantile": partial(_quantile, 1, False),
}
