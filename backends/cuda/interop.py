"""Takes in other libraries' GPU arrays, on the caller's thread."""

import contextlib
from typing import Any

from tensact.backends.cuda.allocation import as_cupy
from tensact.backends.cuda.array import DeviceArray
from tensact.backends.cuda.copies import Handover, record
from tensact.backends.cuda.faults import classify
from tensact.backends.cuda.probe import require_gpu
from tensact.backends.cuda.provider import cupy
from tensact.backends.cuda.single_ops import converted
from tensact.tensors import dtypes
from tensact.tensors.dtypes import DType, HostArray
from tensact.tensors.errors import InvalidArgument, TensactError
from tensact.tensors.layout import Layout

DLPACK_CPU, DLPACK_CUDA, _DLPACK_MANAGED = 1, 2, 13


def is_on_gpu(data: object) -> bool:
    if hasattr(data, "__dlpack_device__"):
        return data.__dlpack_device__()[0] in (DLPACK_CUDA, _DLPACK_MANAGED)
    return hasattr(data, "__cuda_array_interface__")


def capture(what: str, data: Any, dtype: DType | None, on_host: bool) -> Handover | HostArray:
    """A private copy of `data`, which the caller may overwrite once this returns.

    The copy is queued on CuPy's current stream, which for a CuPy array is the order that its
    owner expects. Another library writes on a stream that we cannot name, so then we wait.
    """
    require_gpu(what, 0)
    cp = cupy()
    try:
        gpu = _gpu_of(data)
        is_current = gpu == cp.cuda.runtime.getDevice()
        with contextlib.nullcontext() if is_current else cp.cuda.Device(gpu):
            source = _device_array(what, _as_cupy(what, data))
            dtype = source.dtype if dtype is None else dtype
            dtypes.require_convertible(what, source.dtype, dtype)
            copy = converted(source, dtype)
            if on_host:
                array: HostArray = as_cupy(copy).get().view(dtype)
                return array
            ready = record(cp.cuda.get_current_stream())
            if not isinstance(data, cp.ndarray):
                ready.synchronize()
            return Handover(copy, ready, gpu)
    except TensactError:
        raise
    except Exception as error:
        raise classify(what, error) from error


def _gpu_of(data: Any) -> int:
    cp = cupy()
    if isinstance(data, cp.ndarray):
        return int(data.device.id)
    if hasattr(data, "__dlpack_device__"):
        return int(data.__dlpack_device__()[1])
    address, runtime = data.__cuda_array_interface__["data"][0], cp.cuda.runtime
    return int(runtime.pointerGetAttributes(address).device if address else runtime.getDevice())


def _as_cupy(what: str, data: Any) -> Any:
    """A CuPy view of `data`. Both protocols make the current stream wait for the producer."""
    cp = cupy()
    if isinstance(data, cp.ndarray):
        return data
    try:
        return cp.from_dlpack(data) if hasattr(data, "__dlpack_device__") else cp.asarray(data)
    except (BufferError, TypeError, ValueError) as error:
        raise InvalidArgument(f"{what}: cannot read the {type(data).__name__}: {error}") from error


def _device_array(what: str, array: Any) -> DeviceArray:
    dtype = dtypes.resolve_dtype(what, array.dtype)
    width = dtype.itemsize
    # A misaligned read would be an error that CUDA keeps.
    if not array.dtype.isnative or any(n % width for n in (array.data.ptr, *array.strides)):
        raise InvalidArgument(f"{what}: a GPU array must be aligned, and in native byte order")
    strides = tuple(stride // width for stride in array.strides)
    return DeviceArray(array.data, dtype, Layout(tuple(array.shape), strides, 0))
