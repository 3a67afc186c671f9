"""Copies payloads out of shared memory, into arrays that are the user's alone."""

import threading
import weakref

import numpy as np

from tensact.backends.system.threads import ThreadPolicy, default_threads, end_threads
from tensact.tensors.dtypes import HostArray

# From this size the allocator maps fresh pages, and faulting them in costs more than the copy.
_REUSE_FROM_BYTES = 16 << 20
_MAX_KEPT_BYTES = 256 << 20
_MAX_THREADS = 4


class SnapshotMemory:
    """Reuses a large snapshot's memory once the user has dropped it and every view of it."""

    def __init__(self) -> None:
        # The newest buffers, each with the array that was last given out over it.
        self._kept: list[tuple[HostArray, weakref.ref[HostArray]]] = []
        self._threads: ThreadPolicy | None = None
        self._lock = threading.Lock()

    def copy(self, data: HostArray) -> HostArray:
        """A private copy of flat bytes."""
        if data.nbytes < _REUSE_FROM_BYTES:
            return data.copy()
        with self._lock:
            copy = self._take(data.nbytes)
            self._threads = self._threads or ThreadPolicy(min(_MAX_THREADS, default_threads()))
            # One core cannot saturate memory.
            self._threads.split(data.size, lambda a, b: np.copyto(copy[a:b], data[a:b]))
        return copy

    def _take(self, nbytes: int) -> HostArray:
        if nbytes > _MAX_KEPT_BYTES:
            return np.empty(nbytes, np.uint8)
        idle = (buffer for buffer, given in self._kept if given() is None)
        buffer = next((each for each in idle if each.nbytes == nbytes), None)
        if buffer is None:
            buffer = np.empty(nbytes, np.uint8)
        # NumPy's chain of bases stops at an array over a buffer, so every view keeps this alive.
        array = np.frombuffer(buffer.data, np.uint8)
        self._kept = [pair for pair in self._kept if pair[0] is not buffer]
        self._kept.append((buffer, weakref.ref(array)))
        while sum(each.nbytes for each, _ in self._kept) > _MAX_KEPT_BYTES:
            del self._kept[0]
        return array

    def close(self) -> None:
        with self._lock:
            self._kept = []
            if self._threads is not None:
                end_threads(self._threads)
