"""The app's pool of shared memory, which stays mapped in it and in its workers.

Segments are anonymous files, so nothing outlives the processes that hold them. Where there is no
`memfd_create`, the pool is always empty, and payloads go through the socket.
"""

import ctypes
import itertools
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from tensact.actors.address import Message
from tensact.tensors.dtypes import HostArray

# Below this, the socket is as quick.
MIN_BYTES = 128 << 10
MAX_IDLE_BYTES = 512 << 20
# Each takes two descriptors.
MAX_SEGMENTS = 128
# A tensor may stay in the segment that it came in, which saves a copy but holds the segment.
KEEP_FROM_BYTES = 8 << 20
_MFD_CLOEXEC = 1


class LeaseEnded(weakref.ref[Any], Message):
    """Posts itself once nothing refers to a leased array, so that the pool can be trimmed."""


class Segment(mmap.mmap):
    number: int
    descriptor: int
    lease: LeaseEnded
    # For each link whose worker maps it, how to make that worker let go.
    unmap: dict[object, Callable[["Segment"], None]]

    def fileno(self) -> int:
        return self.descriptor


def segment_of(array: HostArray) -> Segment | None:
    """The segment that an array from `lease`, or a view of all of it, lies in."""
    base: Any = array
    while isinstance(base, np.ndarray):
        base = base.base
    base = base.obj if isinstance(base, memoryview) else base
    return base if isinstance(base, Segment) else None


def _find_memfd() -> Callable[[bytes, int], int] | None:
    """A Python that was built against an old libc, as conda's may be, lacks its own."""
    if hasattr(os, "memfd_create"):
        return cast(Callable[[bytes, int], int], os.memfd_create)
    return getattr(ctypes.CDLL(None), "memfd_create", None) if sys.platform == "linux" else None


class SegmentPool:
    """A segment is leased for as long as its array, or any view of that, is alive."""

    def __init__(self, on_lease_end: Callable[[LeaseEnded], None]) -> None:
        self._on_lease_end = on_lease_end
        self._segments: list[Segment] = []  # Least recently leased first.
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._memfd = _find_memfd()
        self._closed = self._memfd is None

    def lease(self, nbytes: int) -> HostArray | None:
        """Uninitialised bytes, or None where the socket must serve."""
        if nbytes < MIN_BYTES or self._closed:
            return None
        # The system grants a segment of any size, and kills whoever fills it. It refuses an array.
        if nbytes > os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE:
            return None
        size = 1 << (nbytes - 1).bit_length()  # Pages that are never touched cost nothing.
        with self._lock:
            idle = self._idle()
            segment = next((each for each in reversed(idle) if len(each) == size), None)
            if segment is None:
                if idle and len(self._segments) >= MAX_SEGMENTS:
                    self._destroy(idle[0])
                segment = self._create(size)
                if segment is None:
                    return None
            array = np.frombuffer(segment, np.uint8, nbytes)
            segment.lease = LeaseEnded(array, self._on_lease_end)
            self._segments = [*(each for each in self._segments if each is not segment), segment]
        return array

    def can_spare(self, nbytes: int) -> bool:
        """Whether a worker may keep a payload's segment. Half are saved for payloads in transit."""
        if nbytes < KEEP_FROM_BYTES:
            return False
        return sum(segment.lease() is not None for segment in self._segments) <= MAX_SEGMENTS // 2

    def trim(self) -> None:
        with self._lock:
            idle = self._idle()
            while sum(map(len, idle)) > MAX_IDLE_BYTES:
                oversized = (each for each in idle if len(each) > MAX_IDLE_BYTES)
                self._destroy(next(oversized, idle[0]))
                idle = self._idle()

    def forget(self, link: object) -> None:
        for segment in self._segments:
            segment.unmap.pop(link, None)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for segment in self._segments:
                self._destroy(segment)

    def disown(self) -> None:
        """In a forked child, which must not keep the app's memory alive."""
        self._lock = threading.Lock()
        for segment in self._segments:
            segment.unmap.clear()
        self.close()

    def _idle(self) -> list[Segment]:
        return [segment for segment in self._segments if segment.lease() is None]

    def _create(self, size: int) -> Segment | None:
        if self._memfd is None or self._closed or len(self._segments) >= MAX_SEGMENTS:
            return None
        descriptor = -1  # Which libc's call gives when it fails, and the next call refuses.
        try:
            descriptor = self._memfd(b"tensact", _MFD_CLOEXEC)
            os.ftruncate(descriptor, size)
            segment = Segment(descriptor, size)
        except (OSError, OverflowError):
            if descriptor >= 0:
                os.close(descriptor)
            return None
        segment.number, segment.descriptor, segment.unmap = next(self._numbers), descriptor, {}
        return segment

    def _destroy(self, segment: Segment) -> None:
        """The mapping itself goes with the last array over it."""
        self._segments = [each for each in self._segments if each is not segment]
        for unmap in list(segment.unmap.values()):
            unmap(segment)
        descriptor, segment.descriptor = segment.descriptor, -1
        os.close(descriptor)
