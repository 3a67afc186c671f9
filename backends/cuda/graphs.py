"""CUDA graphs of our own kernels.

A graph is made in two passes. A rehearsal runs our usual code with each launch put off, so all
allocating and compiling is done by its end. The capture then makes those launches and no other
call, on a stream of its own.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from tensact.backends.cuda import launch
from tensact.backends.cuda.faults import cuda_errors
from tensact.backends.cuda.provider import cupy
from tensact.backends.system import process_role
from tensact.tensors.errors import OutOfMemory

# A graph saves only the host's time for each launch, which large arrays dwarf.
MAX_GRAPH_BYTES = 64 << 20


class _Lease:
    """Keeps a block in use until the last array in it is dropped."""

    def __init__(self, block: Any, vacant: list[Any]) -> None:
        self._block, self._vacant = block, vacant

    def __del__(self) -> None:
        self._vacant.append(self._block)


class Graph:
    """Launches at fixed addresses, and the memory that they allocate.

    That memory comes from the pool of the current stream, so launch it on no other. The pool then
    reuses the memory only after the last launch, whichever thread drops the graph.
    """

    def __init__(self) -> None:
        self.nbytes = 0
        self._source = cupy().cuda.get_allocator()
        self._blocks: list[Any] = []
        self._vacant: defaultdict[int, list[Any]] = defaultdict(list)  # By size.
        self._launches: list[launch.PutOff] = []
        self._captured: Any = None

    @contextlib.contextmanager
    def rehearsing(self) -> Iterator[None]:
        """Our kernels that are launched in here join the graph, and new arrays lie in its memory.

        Nothing in here may queue other work or wait. An array from elsewhere must be alive at
        each launch.
        """
        with cupy().cuda.using_allocator(self._malloc), launch.putting_off(self._launches):
            yield

    def capture(self) -> None:
        """Call this once, after the rehearsal. Without a capture, `launch` makes plain launches."""
        # A capture makes any thread's wait for the whole GPU fail, and the app may make one.
        if not process_role.is_worker:
            return
        # An error that CUDA keeps comes again at the next launch.
        with contextlib.suppress(*cuda_errors()):
            self._captured = _captured(self._launches)

    def launch(self) -> None:
        if self._captured is not None:
            self._captured.launch()
            return
        for program, grid, arguments in self._launches:
            program.launch(grid, arguments)

    def _malloc(self, size: int) -> Any:
        """The launches run one after another, so a later array may take a dropped one's block."""
        if not size:
            return self._source(size)
        cuda, vacant = cupy().cuda, self._vacant[size]
        if not vacant:
            if self.nbytes + size > MAX_GRAPH_BYTES:
                raise OutOfMemory(f"a CUDA graph holds at most {MAX_GRAPH_BYTES} bytes")
            self._blocks.append(self._source(size))
            self.nbytes += size
            vacant.append(self._blocks[-1])
        block = vacant.pop()
        memory = cuda.UnownedMemory(block.ptr, size, _Lease(block, vacant), block.device_id)
        return cuda.MemoryPointer(memory, 0)


def _captured(launches: Sequence[launch.PutOff]) -> Any:
    cuda = cupy().cuda
    # A blocking stream would keep every thread off the default stream during the capture.
    with cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture(cuda.runtime.streamCaptureModeThreadLocal)
        try:
            for program, grid, arguments in launches:
                program.launch_once(grid, arguments)
        finally:
            graph = stream.end_capture()
    return graph
