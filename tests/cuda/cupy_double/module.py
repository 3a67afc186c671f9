"""Puts the parts together under CuPy's names."""

from contextlib import contextmanager
from functools import partial
from types import ModuleType, SimpleNamespace

from cupy_double import arrays, errors, graphs, launching, library, memory, streams
from cupy_double.runtime import build_runtime


def build_module(machine):
    def bound(cls):
        return type(cls.__name__, (cls,), {"_machine": machine})

    def alloc(size):
        return (machine.thread.allocator or default_pool.malloc)(size)

    @contextmanager
    def using_allocator(allocator=None):
        outer, machine.thread.allocator = machine.thread.allocator, allocator
        try:
            yield
        finally:
            machine.thread.allocator = outer

    def get_current_stream(device_id=-1):
        device = machine.thread.device if device_id == -1 else device_id
        return machine.thread.streams.get(device, cuda.Stream.null)

    cuda = SimpleNamespace(
        Device=bound(streams.Device),
        Event=bound(streams.Event),
        Graph=bound(graphs.Graph),
        Memory=bound(memory.Memory),
        MemoryPointer=bound(memory.MemoryPointer),
        MemoryPool=bound(memory.MemoryPool),
        PinnedMemory=bound(memory.PinnedMemory),
        Stream=bound(streams.Stream),
        UnownedMemory=bound(memory.UnownedMemory),
        alloc=alloc,
        driver=SimpleNamespace(CUDADriverError=errors.CUDADriverError),
        get_allocator=lambda: machine.thread.allocator or default_pool.malloc,
        get_current_stream=get_current_stream,
        malloc_managed=partial(memory.malloc_managed, machine),
        memory=SimpleNamespace(OutOfMemoryError=errors.OutOfMemoryError),
        runtime=build_runtime(machine),
        using_allocator=using_allocator,
    )
    cuda.Stream.null = cuda.Stream(null=True)
    default_pool = cuda.MemoryPool()

    def mapped(name):
        if name.startswith("_"):
            raise AttributeError(name)
        setattr(cupy, name, library.member(machine, (), name))  # So that a test can patch it.
        return getattr(cupy, name)

    cupy = ModuleType("cupy")
    cupy.__getattr__ = mapped
    cupy.__version__ = "14.0.0"
    cupy.RawKernel = bound(launching.RawKernel)
    cupy.asarray = partial(arrays.asarray, machine)
    cupy.cuda = cuda
    cupy.from_dlpack = partial(arrays.from_dlpack, machine)
    cupy.get_default_memory_pool = lambda: default_pool
    cupy.matmul = partial(arrays.matmul, machine)
    cupy.ndarray = bound(arrays.Array)
    return cupy
