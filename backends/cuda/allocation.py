"""Device memory, new arrays in it, and CuPy's view of one."""

import weakref
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from tensact.backends.cuda import fft_plans
from tensact.backends.cuda.array import DeviceArray
from tensact.backends.cuda.faults import is_out_of_memory
from tensact.backends.cuda.provider import cupy
from tensact.tensors.dtypes import FROM_ML_DTYPES, NAMES, DType
from tensact.tensors.layout import row_major
from tensact.tensors.spec import Spec

_SMALLEST_CLASS = 4096


@lru_cache(maxsize=1024)
def size_class(nbytes: int) -> int:
    """`nbytes` rounded up by at most a quarter, so that near sizes reuse the same blocks."""
    unit = max(_SMALLEST_CLASS, 1 << max(0, nbytes.bit_length() - 3))
    return -(-nbytes // unit) * unit


def device_block(size: int) -> Any:
    """A new block from the driver, outside every pool."""
    cuda = cupy().cuda
    return cuda.MemoryPointer(cuda.Memory(size), 0)


class DevicePool:
    """An allocator whose idle blocks any of our allocations can reclaim.

    A CuPy pool splits any larger idle block and cannot free a split one, so one scalar could pin
    most of the GPU. With a CuPy pool for each size class, an array pins little more than itself.
    """

    def __init__(self, source: Callable[[int], Any] = device_block) -> None:
        """`source` takes a size in bytes, and gives a new block."""
        self._new_block = lambda size: allocate(lambda: source(size))
        self._by_class: dict[int, Any] = {}
        _pools.add(weakref.ref(self, _pools.discard))

    def malloc(self, size: int) -> Any:
        key = size_class(size)
        pool = self._by_class.get(key)
        if pool is None:
            pool = self._by_class.setdefault(key, cupy().cuda.MemoryPool(self._new_block))
        return pool.malloc(size)

    def free_idle(self) -> None:
        """Give the current GPU's idle blocks back to the driver."""
        for pool in self._by_class.copy().values():
            pool.free_all_blocks()


# Not a WeakSet, which needs a lock to be read while another thread adds to it.
_pools: set[weakref.ref[DevicePool]] = set()


def allocate(attempt: Callable[[], Any]) -> Any:
    """On a full GPU, free the idle blocks of all our pools and try again."""
    try:
        return attempt()
    except Exception as error:
        if not made_room(error):
            raise
    return attempt()


def made_room(error: Exception) -> bool:
    """If the error is a lack of memory, free our pools' idle blocks and give True."""
    if not is_out_of_memory(error):
        return False
    fft_plans.drop()
    for reference in _pools.copy():
        if pool := reference():
            pool.free_idle()
    return True


def empty(spec: Spec) -> DeviceArray:
    """A compact array from the current allocator, for use on the current stream."""
    memory = allocate(lambda: cupy().cuda.alloc(spec.nbytes))
    return DeviceArray(memory, spec.dtype, row_major(spec.shape))


def cupy_dtype(dtype: DType) -> DType:
    """What stands for `dtype` in CuPy: uint16 for bfloat16, and uint8 for float8."""
    return np.dtype(f"u{dtype.itemsize}") if NAMES[dtype] in FROM_ML_DTYPES else dtype


def as_cupy(array: DeviceArray) -> Any:
    """The same memory as a cupy.ndarray of `cupy_dtype`."""
    dtype, layout, itemsize = cupy_dtype(array.dtype), array.layout, array.dtype.itemsize
    if not layout.size:
        return cupy().ndarray(layout.shape, dtype, array.memory)
    memory = array.memory + layout.offset * itemsize if layout.offset else array.memory
    strides = tuple(stride * itemsize for stride in layout.strides)
    return cupy().ndarray(layout.shape, dtype, memory, strides)
