"""Dtype conversion on the CPU: tensors/conversion.py when small, one pass over threads when large.

The results are the same bit for bit. The large pass holds neither the GIL nor a temporary.
"""

from functools import cache
from typing import Any

import numpy as np

from tensact.backends.system.threads import ThreadPolicy
from tensact.tensors import conversion as reference
from tensact.tensors import dtypes
from tensact.tensors.dtypes import KINDS, NAMES, DType, HostArray

# Smaller arrays never wait for Numba, and their temporaries stay in cache.
COMPILED_FROM = 1 << 17
# A loop that is already compiled pays for its call from this size.
WARM_FROM = 1 << 12
# A smaller plain copy is over before a second thread has woken.
_SPLIT_COPY_BYTES = 16 << 20
_ONE_THREAD = ThreadPolicy(1)
# The pairs of dtypes whose loop has run.
_warm: set[tuple[DType, DType]] = set()

# Significand bits, exponent bias, the magnitude at which it overflows or saturates, its least NaN,
# and the bits that a NaN keeps.
_NARROW_FORMATS = {
    "float16": (10, 15, 65536.0, 0x7C01, 0x7FFF),
    "bfloat16": (7, 127, np.inf, 0x7FC0, 0),
    "float8_e4m3fn": (3, 7, reference.FLOAT8_E4M3FN_MAX, 0x7F, 0),
    "float8_e5m2": (2, 15, 65536.0, 0x7E, 0),
}


def convert(source: HostArray, dtype: DType, threads: ThreadPolicy | None = None) -> HostArray:
    """A new, compact array that holds `source` as `dtype`."""
    if source.size < WARM_FROM:
        return reference.convert(source, dtype)
    result = np.empty(source.shape, dtype)
    convert_into(source, result, threads)
    return result


def convert_into(
    source: HostArray, destination: HostArray, threads: ThreadPolicy | None = None
) -> None:
    """Broadcast and convert `source` into `destination`, as if through a temporary."""
    size = destination.size
    if size < WARM_FROM or (
        size < COMPILED_FROM and (source.dtype, destination.dtype) not in _warm
    ):
        reference.convert_into(source, destination)
        return
    if not destination.flags.writeable:
        raise ValueError("the destination of a conversion is read-only")
    if np.may_share_memory(source, destination):
        source = source.copy()
    if source.shape != destination.shape:
        if source.size < min(size, COMPILED_FROM):
            source = convert(source, destination.dtype)
        # Like an assignment, this drops leading axes of length 1.
        source = source.reshape(source.shape[max(0, source.ndim - destination.ndim) :])
        source = np.broadcast_to(source, destination.shape)
    if _numpy_suffices(source.dtype, destination.dtype):
        _cast(source, destination, threads or _ONE_THREAD)
    else:
        _compiled_pass(source, destination, threads or _ONE_THREAD)


def _numpy_suffices(source: DType, target: DType) -> bool:
    if source == target:
        return True
    if NAMES[source] in _NARROW_FORMATS or NAMES[target] in _NARROW_FORMATS:
        return False
    return not (KINDS[source] == "f" and KINDS[target] in "iu")


def _cast(source: HostArray, destination: HostArray, threads: ThreadPolicy) -> None:
    if source.dtype == destination.dtype:
        if source.itemsize <= 2:  # NumPy copies strided ml_dtypes elements one call at a time.
            source, destination = (x.view(f"u{x.itemsize}") for x in (source, destination))
        if source.nbytes < _SPLIT_COPY_BYTES and source.flags.c_contiguous:
            threads = _ONE_THREAD
    if source.flags.c_contiguous and destination.flags.c_contiguous:
        source, destination = source.reshape(-1), destination.reshape(-1)
    source, destination = source.squeeze(), destination.squeeze()
    row = destination.size // len(destination)

    def cast(start: int, stop: int) -> None:
        rows = slice(start // row, stop // row)
        with np.errstate(all="ignore"):
            np.copyto(destination[rows], source[rows], casting="unsafe")

    threads.split(destination.size, cast)


def _compiled_pass(source: HostArray, destination: HostArray, threads: ThreadPolicy) -> None:
    from tensact.backends.cpu import conversion_loops

    rule, read_as, written_as = _recipe(source.dtype, destination.dtype)
    shape, source_strides, target_strides = _fewest_axes(source, destination)

    def convert_part(start: int, stop: int) -> None:
        # Through the arrays, so that a part keeps them alive if Ctrl-C takes the caller away.
        reads = source.ctypes.data, source_strides, read_as
        writes = destination.ctypes.data, target_strides, written_as
        conversion_loops.convert(reads, writes, shape, rule, start, stop)

    threads.split(destination.size, convert_part)
    _warm.add((source.dtype, destination.dtype))


def _fewest_axes(source: HostArray, destination: HostArray) -> HostArray:
    """Three rows: the shape and each side's strides, in the destination's memory order."""
    axes: list[tuple[int, int, int]] = []
    every_axis = zip(destination.shape, source.strides, destination.strides, strict=True)
    for length, read, written in sorted(every_axis, key=lambda axis: -abs(axis[2])):
        if length == 1:
            continue
        if axes and axes[-1][1:] == (length * read, length * written):
            length *= axes.pop()[0]
        axes.append((length, read, written))
    return np.array(axes, np.intp).T.copy()


@cache
def _recipe(source: DType, target: DType) -> tuple[Any, Any, Any]:
    """The loop's rule, and scalars of the types that it reads and writes."""
    from tensact.backends.cpu import conversion_loops as loops

    if NAMES[source] in dtypes.HALVES and target == dtypes.FLOAT32:
        return loops.Widen(), float_like(source), np.float32(0)
    if NAMES[source] == "bfloat16" and NAMES[target] in dtypes.FLOAT8S:
        return _halve_rule(target), float_like(source), _bits(target)
    if NAMES[source] == "float16" and NAMES[target] in _NARROW_FORMATS:
        return narrow_rule(target), float_like(source), _bits(target)
    if source.itemsize <= 2:
        return loops.Lookup(_table(source, target).ctypes.data), _bits(source), _bits(target)
    if NAMES[target] in _NARROW_FORMATS:
        return narrow_rule(target), source.type(0), _bits(target)
    low, high = dtypes.integer_range(target)
    bounds = target.type(low), target.type(high), source.type(low), source.type(float(high + 1))
    return loops.Saturate(*bounds), source.type(0), target.type(0)


def float_like(dtype: DType) -> Any:
    """The scalar that stands in the loops for a float of 16 bits or more."""
    return {"bfloat16": np.int16, "float16": np.uint16}.get(NAMES[dtype], dtype.type)(0)


def _bits(dtype: DType) -> Any:
    """A scalar that carries the dtype's bits unchanged."""
    return np.dtype(f"u{dtype.itemsize}" if dtype.itemsize <= 8 else dtype).type(0)


_TABLES: dict[tuple[DType, DType], HostArray] = {}


def _table(source: DType, target: DType) -> HostArray:
    """Kept for good, also when two threads race to make it, since loops hold only its address."""
    if (source, target) not in _TABLES:
        patterns = np.arange(256**source.itemsize).astype(f"u{source.itemsize}")
        _TABLES.setdefault((source, target), reference.convert(patterns.view(source), target))
    return _TABLES[source, target]


def _halve_rule(target: DType) -> Any:
    from tensact.backends.cpu.conversion_loops import Halve

    kept, bias, ceiling, nan, _ = _NARROW_FORMATS[NAMES[target]]
    dropped = 7 - kept + 4  # The loop scales by 16, to keep every bit of the subnormals.
    fields = Halve(
        ceiling=np.float32(ceiling).view(np.uint32) >> 16,
        base=(128 - bias - 5) << 7,
        dropped=dropped,
        offset=(1 << dropped - 1) - 1,
        nan=nan,
    )
    return Halve(*map(np.uint16, fields))


@cache
def narrow_rule(target: DType) -> Any:
    from tensact.backends.cpu.conversion_loops import Narrow

    kept, bias, ceiling, nan, payload = _NARROW_FORMATS[NAMES[target]]
    dropped, rebias = 23 - kept, (127 - bias) << 23
    fields = Narrow(
        dropped=dropped,
        offset=(1 << dropped - 1) - 1 - rebias,
        ceiling=np.float32(ceiling).view(np.int32),
        least_normal=rebias + (1 << 23),
        magic=rebias + (1 + dropped << 23),
        nan=nan,
        payload=payload,
        sign=1 << 8 * target.itemsize - 1,
    )
    return Narrow(*map(np.int32, fields))
