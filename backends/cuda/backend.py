"""The CUDA back end: a scope is one GPU, one non-blocking stream and the back end's pools."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from tensact.backends.cuda import fft_plans
from tensact.backends.cuda.allocation import DevicePool
from tensact.backends.cuda.faults import classify, cuda_errors
from tensact.backends.cuda.pinned import PinnedPool
from tensact.backends.cuda.probe import require_usable_gpu
from tensact.backends.cuda.provider import cupy
from tensact.backends.cuda.session import CudaSession
from tensact.backends.cuda.stream import SessionStream
from tensact.backends.interface.backend import Backend
from tensact.backends.interface.session import BackendSession
from tensact.tensors.arguments import at_least
from tensact.tensors.errors import DeviceLost


class _Entered(threading.local):
    stream: SessionStream | None = None


_entered = _Entered()


def entered_stream() -> SessionStream | None:
    """The stream of the CUDA scope that this thread is in, even if a wrapper hides its session."""
    return _entered.stream


class CudaBackend(Backend):
    """The back end behind `spawn("cuda:0")`."""

    def __init__(self, index: int = 0) -> None:
        self._gpu = at_least("CudaBackend", "index", index, 0)
        require_usable_gpu("spawn", self._gpu)
        # Its own pool, because the app's allocator need not order reuse by stream.
        self._memory = DevicePool()
        self._pinned = PinnedPool()
        # A caller may enter a scope too, so no lock guards these: each change is one call.
        self._open_streams: set[SessionStream] = set()
        # Drained, and kept so that later sessions reuse the blocks that the pool holds for them.
        self._spare_streams: list[Any] = []

    @contextlib.contextmanager
    def scope(self) -> Iterator[BackendSession]:
        cuda, outer = cupy().cuda, _entered.stream
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(cuda.Device(self._gpu))
                stream = SessionStream(self._gpu, self._take_stream(), self._pinned, self.poison)
            except cuda_errors() as error:
                refusal = classify(f"entering cuda:{self._gpu}", error)
                if isinstance(refusal, DeviceLost):
                    self.poison(refusal)
                raise refusal from error
            stack.callback(self._give_back, stream)
            self._open_streams.add(stream)
            stack.enter_context(stream.current())
            stack.enter_context(cuda.using_allocator(self._memory.malloc))
            stack.callback(setattr, _entered, "stream", outer)
            _entered.stream = stream
            yield CudaSession(stream)

    def _take_stream(self) -> Any:
        with contextlib.suppress(IndexError):
            return self._spare_streams.pop()
        return cupy().cuda.Stream(non_blocking=True)

    def _give_back(self, stream: SessionStream) -> None:
        try:
            stream.drain()
            fft_plans.drop()
            self._spare_streams.append(stream.raw)
        except cuda_errors() as error:
            stream.failed("close", error)
        finally:
            self._open_streams.discard(stream)
        # Freeing waits for the whole GPU, so it is left to the last session.
        if not self._open_streams:
            self._pinned.trim(0)
            with contextlib.suppress(*cuda_errors()):
                self._memory.free_idle()
