"""A session's stream, with all that must stay alive until the stream has got past it."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tensact.backends.cuda import kernels
from tensact.backends.cuda.array import DeviceArray
from tensact.backends.cuda.copies import Borrowed, Handover, copy_of, record
from tensact.backends.cuda.faults import classify, cuda_errors
from tensact.backends.cuda.pinned import PinnedBuffer, PinnedPool
from tensact.backends.cuda.provider import cupy
from tensact.tensors.dtypes import HostArray
from tensact.tensors.errors import DeviceLost, TensactError
from tensact.tensors.spec import spec_of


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
        """Only for a stream that has got here, or that never will."""
        for buffer, _ in (*self.uploads, *self.downloads):
            self._pinned.give(buffer)
        self.held.clear()
        self.uploads.clear()
        self.downloads.clear()


class SessionStream:
    """Used on the thread where `raw`, a CuPy stream, is current. Only draining waits for it."""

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
        """`drain`, for a caller that may go on to use what is held."""
        held = dict(self._next.held)
        self.drain()
        self._next.held = held

    def upload(self, array: HostArray) -> DeviceArray:
        """The caller may overwrite `array` once this returns."""
        result = kernels.empty(spec_of(array.shape, array.dtype))
        if not array.size:
            return result
        uploads = self._next.uploads
        # Without an actor nobody makes marks, so finished uploads give their buffers back here.
        while uploads and uploads[0][1].done:
            self.pinned.give(uploads.popleft()[0])
        buffer = self.pinned.take(array.nbytes)
        try:
            np.copyto(buffer.like(array), array)
            kind = self._runtime.memcpyHostToDevice
            self._runtime.memcpyAsync(
                result.address, buffer.address, array.nbytes, kind, self.raw.ptr
            )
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
            array = copy_of(array, array.dtype)
        buffer = self.pinned.take(result.nbytes)
        self._next.downloads.append((buffer, result))
        kind = self._runtime.memcpyDeviceToHost
        self._runtime.memcpyAsync(buffer.address, array.address, result.nbytes, kind, self.raw.ptr)
        return result

    def hand_over(self, data: object) -> Handover:
        return Handover(data, record(self.raw), self.gpu)

    def wait_for(self, handover: Handover) -> Any:
        """Its data, for the work that is queued from now on. The host does not wait."""
        self.raw.wait_event(handover.ready)
        return handover.data

    def adopt(self, handover: Handover) -> DeviceArray:
        """Take over a compact array that another stream made, on this GPU or on another."""
        source: DeviceArray = self.wait_for(handover)
        if handover.gpu == self.gpu:
            return Borrowed(source.memory, source.dtype, source.layout, True, source.memory)
        spec = spec_of(source.shape, source.dtype)
        result = kernels.empty(spec)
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
            self._on_lost(result)
        return result

    def _open_peer(self, gpu: int) -> None:
        """Without peer access the driver still copies, but through buffers of its own."""
        if gpu not in self._peers and self._runtime.deviceCanAccessPeer(self.gpu, gpu):
            with contextlib.suppress(self._runtime.CUDARuntimeError):  # It is open already.
                self._runtime.deviceEnablePeerAccess(gpu)
        self._peers.add(gpu)
