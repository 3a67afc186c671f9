"""A session's stream, with all that must stay alive until the stream has got past it."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tensact.backends.cuda.allocation import empty
from tensact.backends.cuda.array import DeviceArray
from tensact.backends.cuda.copies import Borrowed, Handover, record
from tensact.backends.cuda.faults import classify, cuda_errors
from tensact.backends.cuda.pinned import PinnedBuffer, PinnedPool
from tensact.backends.cuda.provider import cupy
from tensact.backends.cuda.single_ops import converted, copier
from tensact.tensors.dtypes import HostArray
from tensact.tensors.errors import DeviceLost, TensactError
from tensact.tensors.layout import row_major
from tensact.tensors.memory import MemoryKind
from tensact.tensors.spec import spec_of
from tensact.tensors.tracebacks import release_frames

_UPLOADS_AHEAD = 3


class Mark:
    """A point on a stream, and what the work before it uses. Any one thread may wait for it."""

    __slots__ = ("_pinned", "downloads", "event", "held", "uploads")

    def __init__(self, pinned: PinnedPool) -> None:
        self._pinned = pinned
        self.event: Any = None
        self.held: dict[int, object] = {}
        self.uploads: deque[tuple[PinnedBuffer, Any]] = deque()  # Each with its own event.
        self.downloads: list[tuple[PinnedBuffer, HostArray]] = []

    def wait(self) -> None:
        """Sleep until the stream is here, then fill the downloads and let go of the rest."""
        try:
            self.event.synchronize()
            for buffer, array in self.downloads:
                np.copyto(array, buffer.like(array))
        finally:
            self.release()

    def release(self) -> None:
        """Let go of all that is held. Call it only once the stream is here, or never will be."""
        for buffer, _ in (*self.uploads, *self.downloads):
            self._pinned.give(buffer)
        self.held.clear()
        self.uploads.clear()
        self.downloads.clear()


class SessionStream:
    """Use it on the thread where `raw`, a CuPy stream, is current. Only drains and `pace` wait."""

    def __init__(
        self, gpu: int, raw: Any, pinned: PinnedPool, on_lost: Callable[[DeviceLost], None]
    ) -> None:
        self.gpu = gpu
        self.raw = raw
        self.pinned = pinned
        self._on_lost = on_lost
        self._runtime = cupy().cuda.runtime
        self._next = Mark(pinned)
        self._peers: set[int] = set()

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make this GPU and stream current, and afterwards those that were."""
        cuda = cupy().cuda
        with cuda.Device(self.gpu):
            # Leaving any `with stream` returns to the enclosing one, and forgets a `use`. So ours
            # is a `with`, for blocks inside it to return to, and the outer is put back by hand.
            outer = cuda.get_current_stream()
            try:
                with self.raw:
                    yield
            finally:
                cuda.Device(self.gpu).use()
                outer.use()

    def allocating(self, kind: MemoryKind) -> Any:
        """A context in which new arrays lie in "pinned" or "managed" memory."""
        return cupy().cuda.using_allocator(self.pinned.for_tensors.allocator(kind))

    def memory_of(self, array: DeviceArray) -> MemoryKind:
        """The kind of memory that an array lies in. The array must not be empty."""
        return self.pinned.for_tensors.kind_at(array.address)

    def pace(self) -> None:
        """Call this between many uploads, so that only a few hold a staging buffer at once."""
        if len(self._next.uploads) > _UPLOADS_AHEAD:
            self._next.uploads[0][1].synchronize()  # The next upload takes its buffer back.

    def hold(self, owner: object) -> None:
        """Keep `owner` alive until the work that is being queued is complete."""
        self._next.held[id(owner)] = owner

    @property
    def is_holding(self) -> bool:
        return bool(self._next.held or self._next.uploads or self._next.downloads)

    def mark(self) -> Mark:
        self._next.event = record(self.raw)
        mark, self._next = self._next, Mark(self.pinned)
        return mark

    def drain(self) -> None:
        try:
            self.mark().wait()
        except cuda_errors():
            self._next.release()
            raise

    def drain_midway(self) -> None:
        """Wait for the stream as `drain` does, but keep holding what the caller may yet use."""
        held = dict(self._next.held)
        self.drain()
        self._next.held = held

    def upload(self, array: HostArray) -> DeviceArray:
        """Queue a copy of `array` to the GPU. The caller may overwrite it once this returns."""
        result = empty(spec_of(array.shape, array.dtype))
        if not array.size:
            return result
        uploads = self._next.uploads
        # Without an actor nobody makes marks, so finished uploads give their buffers back here.
        while uploads and uploads[0][1].done:
            self.pinned.give(uploads.popleft()[0])
        buffer = self.pinned.take(array.nbytes)
        try:
            np.copyto(buffer.like(array), array)
            self._copy_staged(result, buffer, is_upload=True)
            uploads.append((buffer, record(self.raw)))
        except Exception:
            self.pinned.give(buffer)  # Whatever its copy may yet read goes to a dropped result.
            raise
        return result

    def download(self, array: DeviceArray) -> HostArray:
        """A new array, which gets its values when the next mark is waited for."""
        result = np.empty(array.shape, array.dtype)
        if not result.size:
            return result
        if not array.layout.is_compact:
            array = converted(array, array.dtype)
        buffer = self.pinned.take(result.nbytes)
        self._next.downloads.append((buffer, result))
        self._copy_staged(array, buffer, is_upload=False)
        return result

    def _copy_staged(self, array: DeviceArray, buffer: PinnedBuffer, is_upload: bool) -> None:
        """Queue a copy between a compact array and a staging buffer."""
        cuda, spec = cupy().cuda, spec_of(array.shape, array.dtype)
        if self.memory_of(array) == "pinned":
            # CUDA makes the host wait for a copy from host to host, but not for a kernel.
            block = cuda.UnownedMemory(buffer.address, buffer.size, buffer, self.gpu)
            staged = DeviceArray(cuda.MemoryPointer(block, 0), spec.dtype, row_major(spec.shape))
            target, source = (array, staged) if is_upload else (staged, array)
            copier(spec, spec).into(target, (source,))
        elif is_upload:
            kind = self._runtime.memcpyHostToDevice
            self._runtime.memcpyAsync(
                array.address, buffer.address, spec.nbytes, kind, self.raw.ptr
            )
        else:
            kind = self._runtime.memcpyDeviceToHost
            self._runtime.memcpyAsync(
                buffer.address, array.address, spec.nbytes, kind, self.raw.ptr
            )

    def hand_over(self, data: object) -> Handover:
        return Handover(data, record(self.raw), self.gpu)

    def wait_for(self, handover: Handover) -> Any:
        """Make later work on this stream wait for the handover, and give its data at once."""
        self.raw.wait_event(handover.ready)
        return handover.data

    def adopt(self, handover: Handover) -> DeviceArray:
        """Take over a compact array that another stream made, on this GPU or on another."""
        source: DeviceArray = self.wait_for(handover)
        if handover.gpu == self.gpu:
            return Borrowed(source.memory, source.dtype, source.layout, True, source.memory)
        spec = spec_of(source.shape, source.dtype)
        result = empty(spec)
        if spec.size:
            self._open_peer(handover.gpu)
            self.hold(source)
            self._runtime.memcpyPeerAsync(
                result.address, self.gpu, source.address, handover.gpu, spec.nbytes, self.raw.ptr
            )
        return result

    def failed(self, what: str, error: BaseException) -> TensactError:
        """Classify an error, and poison the back end if it is one that CUDA keeps."""
        result = classify(what, error)
        if isinstance(result, DeviceLost) and result is not error:
            release_frames(result)  # The back end keeps it for good.
            self._on_lost(result)
        return result

    def _open_peer(self, gpu: int) -> None:
        """Without peer access the driver still copies, but through buffers of its own."""
        if gpu not in self._peers and self._runtime.deviceCanAccessPeer(self.gpu, gpu):
            with contextlib.suppress(self._runtime.CUDARuntimeError):  # It is open already.
                self._runtime.deviceEnablePeerAccess(gpu)
        self._peers.add(gpu)
