"""Page-locked host buffers, which let a copy run beside kernels and beside the host."""

import contextlib
import ctypes
import itertools
from typing import Any

import numpy as np

from tensact.backends.cuda.allocation import DevicePool, size_class
from tensact.backends.cuda.faults import cuda_errors
from tensact.backends.cuda.provider import cupy
from tensact.tensors.dtypes import HostArray
from tensact.tensors.memory import MemoryKind

MAX_IDLE_BYTES = 512 << 20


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
        return self._pools[kind].malloc

    def kind_at(self, address: int) -> MemoryKind:
        """The kind of memory at an address that lies in one of the device's tensors."""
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
                pool.free_idle()


def _pinned_block(size: int) -> Any:
    """A new pinned block. Under unified addressing, its host address serves on every GPU too."""
    cuda = cupy().cuda
    owner = cuda.PinnedMemory(size, cuda.runtime.hostAllocPortable | cuda.runtime.hostAllocMapped)
    block = cuda.UnownedMemory(int(owner), size, owner, cuda.runtime.getDevice())
    return cuda.MemoryPointer(block, 0)


class PinnedPool:
    """Pinning is slow, and unpinning waits for the whole GPU, so buffers are kept for reuse.

    A buffer comes back only by `give`, never by being dropped: a copy may still be using it.
    """

    def __init__(self) -> None:
        # Threads share these without a lock: each change is one call on a list or a dict.
        self._idle: dict[int, list[PinnedBuffer]] = {}  # By size.
        self._last_given: dict[int, int] = {}
        self._clock = itertools.count()
        self.for_tensors = HostAccessiblePools()

    def take(self, nbytes: int) -> PinnedBuffer:
        size = size_class(nbytes)
        if buffer := self._pop(size):
            return buffer
        try:
            return PinnedBuffer(size)
        except cuda_errors():
            self.trim(0)
            return PinnedBuffer(size)

    def give(self, buffer: PinnedBuffer) -> None:
        self._last_given[buffer.size] = next(self._clock)
        self._idle.setdefault(buffer.size, []).append(buffer)

    def trim(self, limit: int | None = None) -> None:
        """Unpin idle buffers until they fit in `limit` bytes, by default the pool's bound.

        A limit of 0 also frees the memory that dropped tensors have left.
        """
        if limit == 0:
            self.for_tensors.free_idle()
        limit = MAX_IDLE_BYTES if limit is None else limit
        while True:
            idle = {size: size * len(same) for size, same in self._idle.copy().items() if same}
            if sum(idle.values()) <= limit:
                return
            size = max(idle) if max(idle) > limit else min(idle, key=self._last_given.__getitem__)
            if buffer := self._pop(size):
                with contextlib.suppress(*cuda_errors()):  # A lost context refuses even this.
                    cupy().cuda.runtime.freeHost(buffer.address)

    def _pop(self, size: int) -> PinnedBuffer | None:
        try:
            return self._idle[size].pop()
        except LookupError:
            return None
