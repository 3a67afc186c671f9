"""Dtype conversion on the CPU: tensors/conversion.py when small, one pass over threads when large.

The results are the same bit for bit. The large pass holds neither the GIL nor a temporary.
"""

from functools import cache

import numpy as np

from tensact.backends.cpu.generator.generated import has_compiled, run_if_ready
from tensact.backends.cpu.generator.loop_rules import is_narrow_float
from tensact.backends.cpu.slabs import Slab, over_slabs
from tensact.backends.loops.expression import Apply, Load, Loop, LoopCall, Store
from tensact.backends.system.threads import ThreadPolicy
from tensact.tensors import conversion as reference
from tensact.tensors import ops
from tensact.tensors.dtypes import KINDS, DType, HostArray

# Smaller arrays are not worth a compile, and their temporaries stay in cache.
COMPILED_FROM = 1 << 17
# From this size, calling a loop that is already compiled is quicker than NumPy.
WARM_FROM = 1 << 12
# A smaller plain copy is over before a second thread has woken.
_SPLIT_COPY_BYTES = 16 << 20
_ONE_THREAD = ThreadPolicy(1)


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
    if size < WARM_FROM or (size < COMPILED_FROM and not _is_warm(source, destination)):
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
    elif not run_if_ready(_call(source, destination), threads or _ONE_THREAD):
        reference.convert_into(source, destination)


def _numpy_suffices(source: DType, target: DType) -> bool:
    if source == target:
        return True
    if is_narrow_float(source) or is_narrow_float(target):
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

    def cast(rows: Slab) -> None:
        np.copyto(destination[rows], source[rows], casting="unsafe")

    over_slabs(threads, destination.size, destination.shape, 0, cast)


def _is_warm(source: HostArray, destination: HostArray) -> bool:
    if source.shape != destination.shape or _numpy_suffices(source.dtype, destination.dtype):
        return False
    return has_compiled(_call(source, destination))


def _call(source: HostArray, destination: HostArray) -> LoopCall:
    if source.flags.c_contiguous and destination.flags.c_contiguous:  # Fewer shapes to plan for.
        source, destination = source.reshape(-1), destination.reshape(-1)
    return LoopCall(_loop(source.dtype, destination.dtype), source.shape, (source, destination), ())


@cache
def _loop(source: DType, target: DType) -> Loop:
    return Loop((Load(0, source), Apply(ops.ASTYPE, (0,), target)), (Store(1, 1),))
