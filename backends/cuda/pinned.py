"""Page-locked host buffers, which let a copy run beside kernels and beside the host."""

import contextlib
import ctypes
import threading
from typing import Any

import numpy as np

from tensact.backends.cuda.allocation import DevicePool
from tensact.backends.cuda.faults import cuda_errors
from tensact.backends.cuda.provider import cupy
from tensact.tensors.dtypes import HostArray
from tensact.tensors.memory import MemoryKind

MAX_IDLE_BYTES = 512 << 20
_SMALLEST = 4096


class PinnedBuffer:
    __slots__ = ("address", "size")

    def __init__(self, size: int) -> None:
        runtime = cupy().cuda.runtime
        self.address: int = runtime.hostAlloc(size, runtime.hostAllocPortable)
        self.size = size

    def like(self, array: HostArray) -> HostArray:
        """Its first bytes, under the shape and dtype of `array`. The view owns nothing."""
        memory = memoryview((ctypes.c_char * array.nbytes).from_address(self.address))
        return np.frombuffer(memory, np.uint8).view(array.dtype).reshape(array.shape)


class HostAccessiblePools:
    """Where a device's "pinned" and "managed" tensors lie.

    Kernels address both as they do device memory, and CuPy's pool orders their reuse by stream.
    """

    def __init__(self) -> None:
        self._pools: dict[MemoryKind, DevicePool] = {}

    def allocator(self, kind: MemoryKind) -> Any:
        if kind not in self._pools:
            source = _pinned_block if kind == "pinned" else cupy().cuda.malloc_managed
            self._pools.setdefault(kind, DevicePool(source))
        return self._pools[kind].raw.malloc

    def kind_at(self, address: int) -> MemoryKind:
        """Of an address in one of the device's tensors."""
        if not self._pools:
            return "device"
        runtime = cupy().cuda.runtime
        found = runtime.pointerGetAttributes(address).type
        if found == runtime.memoryTypeHost:
            return "pinned"
        return "managed" if found == runtime.memoryTypeManaged else "device"

    def free_idle(self) -> None:
        for pool in list(self._pools.values()):
            with contextlib.suppress(*cuda_errors()):
                pool.raw.free_all_blocks()


def _pinned_block(size: int) -> Any:
    """Under unified addressing, its host address serves on every GPU too."""
    cuda = cupy().cuda
    owner = cuda.PinnedMemory(size, cuda.runtime.hostAllocPortable | cuda.runtime.hostAllocMapped)
    block = cuda.UnownedMemory(int(owner), size, owner, cuda.runtime.getDevice())
    return cuda.MemoryPointer(block, 0)


class PinnedPool:
    """Pinning is slow, and unpinning waits for the whole GPU, so buffers are kept for reuse.

    A buffer comes back only by `give`, never by being dropped: a copy may still be using it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: dict[int, list[PinnedBuffer]] = {}  # By size, least recently given first.
        self.idle_bytes = 0
        self.for_tensors = HostAccessiblePools()

    def take(self, nbytes: int) -> PinnedBuffer:
        size = _size_class(nbytes)
        with self._lock:
            if size in self._idle:
                return self._pop(size)
        try:
            return PinnedBuffer(size)
        except cuda_errors():
            self.trim(0)
            return PinnedBuffer(size)

    def give(self, buffer: PinnedBuffer) -> None:
        with self._lock:
            same_size = self._idle[buffer.size] = self._idle.pop(buffer.size, [])
            same_size.append(buffer)
            self.idle_bytes += buffer.size

    def trim(self, limit: int | None = None) -> None:
        """Unpin idle buffers until they fit in `limit` bytes, by default the pool's bound.

        A limit of 0 also frees the memory that dropped tensors have left.
        """
        if limit == 0:
            self.for_tensors.free_idle()
        limit = MAX_IDLE_BYTES if limit is None else limit
        while True:
            with self._lock:
                if self.idle_bytes <= limit:
                    return
                largest = max(self._idle)
                buffer = self._pop(largest if largest > limit else next(iter(self._idle)))
            with contextlib.suppress(*cuda_errors()):  # A lost context refuses even this.
                cupy().cuda.runtime.freeHost(buffer.address)

    def _pop(self, size: int) -> PinnedBuffer:
        buffer = self._idle[size].pop()
        if not self._idle[size]:
            del self._idle[size]
        self.idle_bytes -= size
        return buffer


def _size_class(nbytes: int) -> int:
    """Rounded up by at most a quarter, so that near sizes share buffers."""
    step = max(_SMALLEST, 1 << max(0, nbytes.bit_length() - 3))
    return -(-nbytes // step) * step
