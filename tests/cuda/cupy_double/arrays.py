"""`cupy.ndarray`, and the few functions on arrays that NumPy's cannot stand in for."""

import math
from types import SimpleNamespace

import numpy as np

from cupy_double.launching import launch
from cupy_double.library import NumpyMethods
from cupy_double.runtime import DEFAULT, copy

DLPACK_CUDA = 2


class Array(NumpyMethods):
    base = None

    def __init__(self, shape, dtype=float, memptr=None, strides=None):
        self.shape = (shape,) if isinstance(shape, int) else tuple(shape)
        self.dtype = np.dtype(dtype)
        if self.dtype.char not in "?bBhHiIlLqQefdFD":
            raise ValueError(f"Unsupported dtype {self.dtype}")
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        self.itemsize = self.dtype.itemsize
        self.nbytes = self.size * self.itemsize
        self._compact = tuple(
            math.prod(self.shape[axis + 1 :]) * self.itemsize for axis in range(self.ndim)
        )
        self.strides = self._compact if strides is None else tuple(strides)
        self.data = self._machine.cupy.cuda.alloc(self.nbytes) if memptr is None else memptr

    @property
    def device(self):
        return self.data.device

    @property
    def flags(self):
        axes = zip(self.shape, self.strides, self._compact, strict=True)
        return SimpleNamespace(
            c_contiguous=not self.size or all(n == 1 or a == b for n, a, b in axes)
        )

    @property
    def __cuda_array_interface__(self):
        return {
            "shape": self.shape,
            "typestr": self.dtype.str,
            "descr": self.dtype.descr,
            "stream": self._machine.current_queue().ptr or 1,
            "version": 3,
            "strides": None if self.flags.c_contiguous else self.strides,
            "data": (self.data.ptr if self.size else 0, False),
        }

    def __dlpack_device__(self):
        return DLPACK_CUDA, self.data.device_id

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        """The consumer's stream waits for the current one."""
        machine = self._machine
        if stream != -1:
            producer, consumer = machine.current_queue(), machine.queue(stream or 0)
            if producer is not consumer:
                with machine.locked():
                    machine.enqueue(consumer, "a wait", after=machine.enqueue(producer, "an event"))
        return _Capsule(self)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def _view(self):
        """The memory as NumPy sees it. It keeps nothing alive, as queued work does not."""
        if not self.size:
            return np.empty(self.shape, self.dtype)
        interface = {
            "shape": self.shape,
            "typestr": self.dtype.str,
            "strides": self.strides,
            "data": (self.data.ptr, False),
            "version": 3,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    def get(self):
        source = self if self.flags.c_contiguous else self.copy()
        host, queue = np.empty(self.shape, self.dtype), self._machine.current_queue()
        copy(self._machine, host.ctypes.data, source.data.ptr, host.nbytes, DEFAULT, queue)
        return host


class _Capsule:
    def __init__(self, array):
        self.array = array


def _compute(name, function, out, *inputs):
    views = [array._view() for array in (out, *inputs)]

    def run():
        with np.errstate(all="ignore"):
            function(*views)

    launch(out._machine, name, run, [array.data.ptr for array in (out, *inputs) if array.size])
    return out


def matmul(machine, a, b, /, out=None):
    if machine.current_queue().capture:
        raise NotImplementedError("CuPy calls no cuBLAS during a capture")
    shape = np.matmul(np.zeros(a.shape, bool), np.zeros(b.shape, bool)).shape
    if out is None:
        out = machine.cupy.ndarray(shape, np.result_type(a.dtype, b.dtype))
    if out.shape != shape:
        raise ValueError(f"Output array has an invalid size: {out.shape}, not {shape}")
    if out.size == 1 and max(a.ndim, b.ndim) <= 2:
        machine.cupy.cuda.alloc(a.nbytes)  # CuPy computes this one as (a * b).sum().
    return _compute("matmul", lambda out, a, b: np.matmul(a, b, out=out), out, a, b)


def asarray(machine, a):
    cupy = machine.cupy
    if isinstance(a, Array):
        return a
    if interface := getattr(a, "__cuda_array_interface__", None):
        if interface.get("stream") is not None:
            machine.wait(machine.queue(interface["stream"]).clock, "stream")
        ptr = interface["data"][0]
        memory = cupy.cuda.UnownedMemory(ptr, 0, a, -1 if ptr else machine.thread.device)
        pointer = cupy.cuda.MemoryPointer(memory, 0)
        return cupy.ndarray(
            interface["shape"], interface["typestr"], pointer, interface.get("strides")
        )
    host = np.array(a)
    return _compute(
        "upload", lambda out: np.copyto(out, host), cupy.ndarray(host.shape, host.dtype)
    )


def from_dlpack(machine, array):
    kind, device = array.__dlpack_device__()
    if kind != DLPACK_CUDA:
        raise BufferError("CPU arrays cannot be directly imported to CuPy.")
    with machine.cupy.cuda.Device(device):
        found = array.__dlpack__(stream=machine.current_queue().ptr or 1, max_version=(1, 0)).array
    return machine.cupy.ndarray(found.shape, found.dtype, found.data, found.strides)
