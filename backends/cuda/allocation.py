"""New device arrays, and CuPy's view of one."""

from typing import Any

import numpy as np

from tensact.backends.cuda.array import DeviceArray
from tensact.backends.cuda.provider import cupy
from tensact.tensors.dtypes import FROM_ML_DTYPES, NAMES
from tensact.tensors.layout import row_major
from tensact.tensors.spec import Spec


def empty(spec: Spec) -> DeviceArray:
    """A compact array from the current allocator, for use on the current stream."""
    return DeviceArray(cupy().cuda.alloc(spec.nbytes), spec.dtype, row_major(spec.shape))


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
