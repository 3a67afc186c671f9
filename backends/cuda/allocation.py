"""Device memory, new arrays in it, and CuPy's view of one."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from tensact.backends.cuda.array import DeviceArray
from tensact.backends.cuda.faults import is_out_of_memory
from tensact.backends.cuda.provider import cupy
from tensact.tensors.dtypes import FROM_ML_DTYPES, NAMES
from tensact.tensors.layout import row_major
from tensact.tensors.spec import Spec


class DevicePool:
    """A CuPy memory pool, `raw`, whose idle blocks any of our allocations can reclaim."""

    def __init__(self, source: Callable[[int], Any] | None = None) -> None:
        """`source` gives it new blocks, by default of device memory."""
        self.raw = cupy().cuda.MemoryPool(source)
        with _pools_lock:
            _pools.add(self)


_pools: weakref.WeakSet[DevicePool] = weakref.WeakSet()
_pools_lock = threading.Lock()


def allocate(attempt: Callable[[], Any]) -> Any:
    """On a full GPU a pool frees only its own idle blocks, so then free those of all of ours."""
    try:
        return attempt()
    except Exception as error:
        if not made_room(error):
            raise
    return attempt()


def made_room(error: Exception) -> bool:
    """Whether the error is a lack of memory, and so worth one more try without our idle blocks."""
    if not is_out_of_memory(error):
        return False
    with _pools_lock:
        pools = list(_pools)
    for pool in pools:
        pool.raw.free_all_blocks()  # On the current GPU.
    return True


def empty(spec: Spec) -> DeviceArray:
    """A compact array from the current allocator, for use on the current stream."""
    memory = allocate(lambda: cupy().cuda.alloc(spec.nbytes))
    return DeviceArray(memory, spec.dtype, row_major(spec.shape))


def as_cupy(array: DeviceArray) -> Any:
    """The same memory as a cupy.ndarray, with bfloat16 as uint16 and float8 as uint8."""
    dtype, layout, itemsize = array.dtype, array.layout, array.dtype.itemsize
    if NAMES[dtype] in FROM_ML_DTYPES:
        dtype = np.dtype(f"u{itemsize}")
    if not layout.size:
        return cupy().ndarray(layout.shape, dtype, array.memory)
    memory = array.memory + layout.offset * itemsize if layout.offset else array.memory
    strides = tuple(stride * itemsize for stride in layout.strides)
    return cupy().ndarray(layout.shape, dtype, memory, strides)
