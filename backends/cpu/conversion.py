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
from tensact.tensors.layout import merged_axes

# Smaller arrays never wait for Numba, and their temporaries stay in cache.
COMPILED_FROM = 1 << 17
# From this size, calling a loop that is already compiled is quicker than NumPy.
WARM_FROM = 1 << 12
# A smaller plain copy is over before a second thread has woken.
_SPLIT_COPY_BYTES = 16 << 20
_ONE_THREAD = ThreadPolicy(1)
# The pairs of dtypes whose loop has run.
_warm: set[tuple[DType, DType]] = set()

# Numba has no 16- or 8-bit floats, so compiled loops take these integers in their place.
STAND_INS = {
    "float16": "uint16",
    "bfloat16": "int16",
    "float8_e4m3fn": "uint8",
    "float8_e5m2": "int8",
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
    if NAMES[source] in STAND_INS or NAMES[target] in STAND_INS:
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
        # A part holds the arrays themselves, so they live on if Ctrl-C interrupts the caller.
        reads = source.ctypes.data, source_strides, read_as
        writes = destination.ctypes.data, target_strides, written_as
        conversion_loops.convert(reads, writes, shape, rule, start, stop)

    threads.split(destination.size, convert_part)
    _warm.add((source.dtype, destination.dtype))


def _fewest_axes(source: HostArray, destination: HostArray) -> HostArray:
    """Three rows: the shape and each side's strides, in the destination's memory order."""
    strides = zip(source.strides, destination.strides, strict=True)
    axes = sorted(zip(destination.shape, strides, strict=True), key=lambda axis: -abs(axis[1][1]))
    return np.array([(length, *pair) for length, pair in merged_axes(axes)], np.intp).T.copy()


@cache
def _recipe(source: DType, target: DType) -> tuple[Any, Any, Any]:
    """The loop's rule, and scalars of the types that it reads and writes."""
    from tensact.backends.cpu import conversion_loops as loops

    to_narrow = NAMES[target] in STAND_INS
    widens = NAMES[source] in dtypes.HALVES and target == dtypes.FLOAT32
    # For these, a few vector instructions are quicker than a table.
    narrows = NAMES[source] in dtypes.HALVES and to_narrow
    if source.itemsize <= 2 and not (widens or narrows):
        return loops.Lookup(_table(source, target).ctypes.data), _bits(source), _bits(target)
    return None if widens or to_narrow else loops.Saturate(), scalar_of(source), scalar_of(target)


def scalar_of(dtype: DType) -> Any:
    """A scalar whose type tells a compiled loop the dtype."""
    return np.dtype(STAND_INS.get(NAMES[dtype], dtype)).type(0)


def _bits(dtype: DType) -> Any:
    """A scalar that carries the dtype's bits unchanged."""
    return np.dtype(f"u{dtype.itemsize}" if dtype.itemsize <= 8 else dtype).type(0)


_TABLES: dict[tuple[DType, DType], HostArray] = {}


def _table(source: DType, target: DType) -> HostArray:
    """A table is never freed or replaced, even in a race, because loops hold only its address."""
    if (source, target) not in _TABLES:
        patterns = np.arange(256**source.itemsize).astype(f"u{source.itemsize}")
        _TABLES.setdefault((source, target), reference.convert(patterns.view(source), target))
    return _TABLES[source, target]
