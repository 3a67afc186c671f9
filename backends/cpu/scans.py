"""Single passes over floats for which NumPy spends most of its time between the elements.

Each gives the bits that NumPy gives. So NumPy does the work until a pass has been asked for often
enough to be worth compiling, and until the compiler's thread has done that.
"""

import struct
from collections import Counter
from functools import partial
from typing import Any

import numpy as np

from tensact.backends.cpu.conversion import WARM_FROM
from tensact.backends.cpu.generator.background import compile_later
from tensact.backends.cpu.generator.code_cache import ScanForm, address_of, code_for, compiled
from tensact.tensors.dtypes import FLOAT32, FLOAT64, INT64, HostArray
from tensact.tensors.plan import Plan

# NumPy's loop over one row is as quick once rows are longer than this.
SHORT_ROW = 32
# A pass is compiled once NumPy has done so many of its elements, which takes about a millisecond.
_PRICE = 1 << 17
_MAX_BINS = 1 << 16
# Whether a sum of negative zeros is negative depends on NumPy's version.
_START_OF_SUMS = np.add.reduce(np.full((2, 2), -0.0))[0]
_HISTOGRAM_OPTIONS = {"bins", "range"}

_elements_by_numpy: Counter[ScanForm] = Counter()


def _suits(x: HostArray) -> bool:
    return x.size >= WARM_FROM and x.dtype in (FLOAT32, FLOAT64) and x.flags.c_contiguous


def _is_ready(form: ScanForm, size: int) -> bool:
    if form in compiled:
        return True
    _elements_by_numpy[form] += size
    if _elements_by_numpy[form] >= _PRICE:
        _elements_by_numpy[form] = 0
        compile_later(partial(code_for, form))
    return False


def _run(form: ScanForm, arrays: tuple[HostArray, ...], first: int, second: int) -> None:
    code = code_for(form)  # Held while it runs, because the cache may drop it.
    code.function(struct.pack(f"={len(arrays) + 2}q", *map(address_of, arrays), first, second))


def runs_along_rows(plan: Plan) -> bool:
    """Whether a cumulative sum is one that the pass `running_sums` computes."""
    (axis, _, starts_from_zero), (x,) = plan.attributes, plan.inputs
    is_along_rows = bool(x.shape) and axis in (None, -1, len(x.shape) - 1) and not starts_from_zero
    return is_along_rows and x.dtype == plan.result.dtype and x.dtype in (FLOAT32, FLOAT64)


def running_sums(x: HostArray) -> HostArray | None:
    """Along the last axis. Like the next two, it gives None if NumPy is to do it."""
    if not (_suits(x) and _is_ready(form := ScanForm("running_sums", x.dtype), x.size)):
        return None
    result, length = np.empty(x.shape, x.dtype), x.shape[-1]
    _run(form, (x, result), x.size // length, length)
    return result


def column_sums(x: HostArray, length: int, in_double: bool) -> HostArray | None:
    """Of x taken as rows of that length."""
    name = "double_column_sums" if in_double else "column_sums"
    if not (_suits(x) and _is_ready(form := ScanForm(name, x.dtype), x.size)):
        return None
    totals = np.empty(length, FLOAT64 if in_double else x.dtype)
    totals.fill(_START_OF_SUMS)
    _run(form, (x, totals), x.size // length, length)
    return totals


def best_places(name: str, x: HostArray) -> HostArray | None:
    """`argmax` or `argmin`, along the last axis."""
    if not (_suits(x) and _is_ready(form := ScanForm(name, x.dtype), x.size)):
        return None
    places = np.empty(x.shape[:-1], INT64)
    _run(form, (x, places), places.size, x.shape[-1])
    return places


def histogram(a: Any, *rest: Any, **options: Any) -> Any:
    """NumPy's function, which makes a dozen passes to fill even bins."""
    bins = options.get("bins", 10)
    is_even = type(bins) is int and bins <= _MAX_BINS and options.keys() <= _HISTOGRAM_OPTIONS
    is_plain = is_even and not rest and type(a) is np.ndarray and _suits(a)
    is_plain = is_plain and _takes_dtype_of(a, options.get("range"))
    if is_plain and _is_ready(form := ScanForm("bin_counts", a.dtype), a.size):
        edges = np.histogram_bin_edges(a, **options)
        if edges.dtype == a.dtype and _are_nearly_even(edges):
            counts = np.zeros(bins, INT64)
            _run(form, (a, edges, counts), a.size, bins)
            return counts, edges
    return np.histogram(a, *rest, **options)


def _takes_dtype_of(a: HostArray, bounds: Any) -> bool:
    """NumPy works out edges and bins in the bounds' own dtype, which may round far more."""
    if not isinstance(bounds, tuple | list):
        return bounds is None
    return all(type(x) in (int, float) or getattr(x, "dtype", None) == a.dtype for x in bounds)


def _are_nearly_even(edges: HostArray) -> bool:
    """If rounding has moved them far, NumPy's counts depend on its own arithmetic."""
    low, high, limits = float(edges[0]), float(edges[-1]), np.finfo(edges.dtype)
    width = (high - low) / (len(edges) - 1)
    least = 16 * max(float(limits.eps) * max(-low, high), float(limits.tiny))
    return width > least and high - low < float(limits.max)
