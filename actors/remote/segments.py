"""A process's pool of shared memory, which stays mapped in it and at the other ends of its links.

Segments are anonymous files, so nothing outlives the processes that hold them. Where there is no
`memfd_create`, the pool is always empty, and payloads go through the socket.
"""

import contextlib
import ctypes
import itertools
import mmap
import os
import sys
import weakref
from collections.abc import Callable
from operator import attrgetter
from typing import Any, cast

import numpy as np

from tensact.actors.core.address import Message
from tensact.actors.core.scheduling import scheduling
from tensact.actors.remote.descriptors import (
    descriptor_limit,
    descriptors_are_scarce,
    fill_standard_descriptors,
)
from tensact.tensors.dtypes import HostArray

# Below this, the socket is as quick.
MIN_BYTES = 128 << 10
MAX_IDLE_BYTES = 512 << 20
MAX_SEGMENTS = 128
# Idle segments beyond the newest few are closed this long after their last lease began.
KEPT_SEGMENTS = 4
IDLE_SECONDS = 2.0
# How far a full pool may grow, for other sizes, before `trim` has closed as many idle segments.
_OVERDRAFT = 4
# A tensor may stay in the segment that it came in, which saves a copy but holds the segment.
KEEP_FROM_BYTES = 8 << 20
_MFD_CLOEXEC = 1


class Trim(Message):
    """Asks the pool's owner to call `trim`."""


class LeaseEnded(weakref.ref[Any], Trim):
    """Posts itself once nothing refers to a leased array."""


class Segment(mmap.mmap):
    number: int
    descriptor: int
    leased_at: float
    # The first live claim owns the segment. A claim that Ctrl-C interrupts dies with its array.
    claims: list[weakref.ref[Any]]
    # The last claim that succeeded, for a quick look.
    lease: weakref.ref[Any]
    closed_by: object
    # For each link whose worker maps it, how to make that worker let go.
    unmap: dict[object, Callable[["Segment"], None]]

    def fileno(self) -> int:
        return self.descriptor

    def claim(self, claim: weakref.ref[Any]) -> bool:
        """Of several threads that try at once, one at most succeeds."""
        self.claims.append(claim)
        for earlier in self.claims.copy():
            if earlier is claim:
                break
            if earlier() is not None:
                return False
            with contextlib.suppress(ValueError):
                self.claims.remove(earlier)
        self.lease = claim
        return True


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


def _capacity() -> int:
    """Each segment takes two descriptors, and a pool gets a quarter of the process's."""
    return min(MAX_SEGMENTS, descriptor_limit() // 8)


class SegmentPool:
    """A segment is leased for as long as its array, or any view of that, is alive.

    Any thread may lease, so there is no lock for Ctrl-C to leave held. One actor trims and closes.
    """

    def __init__(self, post: Callable[[Trim], None]) -> None:
        self._post = post
        self._by_number: dict[int, Segment] = {}
        self._numbers = itertools.count()
        self._memfd = _find_memfd()
        self._closed = self._memfd is None

    @property
    def segments(self) -> list[Segment]:
        """Least recently leased first."""
        return sorted(self._by_number.copy().values(), key=attrgetter("leased_at"))

    def lease(self, nbytes: int) -> HostArray | None:
        """Uninitialised bytes, or None where the socket must serve."""
        if nbytes < MIN_BYTES or self._closed:
            return None
        # The system would grant a segment larger than memory, then kill whoever fills it.
        if nbytes > os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE:
            return None
        size = 1 << (nbytes - 1).bit_length()  # Pages that are never touched cost nothing.
        other_sizes = 0
        for segment in reversed(self.segments):
            if segment.lease() is not None:
                continue
            if len(segment) != size:
                other_sizes += 1
            elif (array := self._claim(segment, nbytes)) is not None:
                return array
        room = _capacity() - len(self._by_number)
        array = None
        if room + min(other_sizes, _OVERDRAFT) > 0 and not descriptors_are_scarce():
            array = self._create(size, nbytes)
        if other_sizes and room <= 0:
            self._post(Trim())
        return array

    def owns(self, segment: Segment) -> bool:
        return self._by_number.get(segment.number) is segment

    def can_spare(self, nbytes: int) -> bool:
        """Whether a worker may keep a payload's segment. Half are saved for payloads in transit."""
        if nbytes < KEEP_FROM_BYTES:
            return False
        return sum(segment.lease() is not None for segment in self.segments) <= _capacity() // 2

    def trim(self) -> float | None:
        """Close the idle segments that are too many, and give the time to look again, if any."""
        idle = [segment for segment in self.segments if segment.lease() is None]
        while sum(map(len, idle)) > MAX_IDLE_BYTES:
            oversized = (at for at, each in enumerate(idle) if len(each) > MAX_IDLE_BYTES)
            self._destroy_if_idle(idle.pop(next(oversized, 0)))
        while idle and len(self._by_number) > _capacity():
            self._destroy_if_idle(idle.pop(0))
        while len(idle) > KEPT_SEGMENTS:
            if (due := idle[0].leased_at + IDLE_SECONDS) > scheduling.monotonic():
                return due
            self._destroy_if_idle(idle.pop(0))
        return None

    def retire(self, number: int) -> None:
        """Never lease it again. Call this while its lease lasts."""
        if (segment := self._by_number.get(number)) is not None:
            self._destroy(segment)

    def forget(self, link: object) -> None:
        for segment in self.segments:
            segment.unmap.pop(link, None)

    def close(self) -> None:
        self._closed = True
        for segment in self.segments:
            self._destroy(segment)

    def disown(self) -> None:
        """In a forked child, which must not keep the app's memory alive."""
        for segment in self.segments:
            segment.unmap.clear()
        self.close()

    def _claim(self, segment: Segment, nbytes: int) -> HostArray | None:
        array = np.frombuffer(segment, np.uint8, nbytes)
        if not segment.claim(LeaseEnded(array, self._post)):
            return None
        segment.leased_at = scheduling.monotonic()
        return array

    def _create(self, size: int, nbytes: int) -> HostArray | None:
        assert self._memfd is not None
        descriptor = -1  # libc's call also gives -1 when it fails, and `ftruncate` then raises.
        try:
            fill_standard_descriptors()
            descriptor = self._memfd(b"tensact", _MFD_CLOEXEC)
            os.ftruncate(descriptor, size)
            segment = Segment(descriptor, size)
            segment.number, segment.descriptor = next(self._numbers), descriptor
            segment.claims, segment.unmap = [], {}
            array = self._claim(segment, nbytes)
            descriptor, self._by_number[segment.number] = -1, segment
        except (OSError, OverflowError):
            return None
        finally:
            if descriptor >= 0:
                os.close(descriptor)
        if self._closed:  # Looked at last: either `close` sees the segment, or we see it closed.
            self._destroy(segment)
            return None
        return array

    def _destroy_if_idle(self, segment: Segment) -> None:
        holder = np.empty(0)
        if segment.claim(weakref.ref(holder)):
            segment.closed_by = holder  # Keeps the claim alive, so no thread can lease it now.
            self._destroy(segment)

    def _destroy(self, segment: Segment) -> None:
        """The mapping itself goes with the last array over it."""
        if self._by_number.pop(segment.number, None) is None:
            return
        for unmap in list(segment.unmap.values()):
            unmap(segment)
        descriptor, segment.descriptor = segment.descriptor, -1
        os.close(descriptor)
