"""A stand-in for CuPy whose GPUs are as awkward as CUDA allows.

The `double` fixture installs a fresh one as `sys.modules["cupy"]` and gives its `Machine`.

- Work runs late and out of step: when a wait forces it, or at seeded moments (a launch, a poll).
- Events order streams as CUDA's do. The current device and stream are per thread.
- Copies from pinned or device memory read their source late. Pageable ones block, as in CUDA.
- The pool hands a freed block back to its allocating stream at once, and poisons it in that
  stream's order. Fresh memory is poisoned too. It splits larger blocks, and frees no split one.
- Kernels really run, compiled by g++, and their float32 intrinsics and functions flush subnormals.
- A stream can capture launches into a graph, and a call that CUDA forbids meanwhile fails and
  spoils the capture: see `graphs`. A graph whose memory has been freed since is a hazard.
- Any other function or method of CuPy's is NumPy's, queued like a kernel: see `library`.
- `cupyx` has `errstate` and SciPy's special ufuncs, and FFTs cache plans: see `extensions`.

The controller:

    double.cupy                     the module
    double.seed(n)                  another interleaving
    double.eagerness = 0            the chance that a launch lets some work run; polls still do
    double.hold(stream)             a Stream or its pointer; nothing on it runs, and waits block
    double.release(stream)          with no argument, both mean every stream, later ones too
    double.streams                  the queues, oldest first: .ptr, .device, .pending
    double.drain()                  run all that is not held
    double.fail_next_launch(700)    once that kernel runs, every call on its GPU raises
    double.capacity = n             bytes that each GPU has; a pool's idle blocks take room too
    double.used_bytes(device=0)     allocated and not yet freed; with None, pinned tensors
    double.host_syncs               Counter of "stream", "event", "device", "pageable", "free"
    double.copies                   Counter of "h2d", "d2h", "d2d", "peer"
    double.launches                 Counter of the names of kernels and of library functions
    double.graph_launches           how often a graph was launched; its kernels count as launches
    double.pinned_allocations       how often page-locked memory was asked of the driver
    double.hazards                  what would be undefined on a GPU, as sentences

Hazards are found from the order that events and host waits impose, not from the luck of one
interleaving. The fixture fails a test that leaves any: one that expects them clears the list.
"""

import functools
import itertools

from cupy_double.compiler import HAS_COMPILER, compile_together
from cupy_double.machine import POISON, Machine

__all__ = ["HAS_COMPILER", "POISON", "Machine", "make_double"]


@functools.cache
def _batch_our_kernels():
    from all_programs import DTYPES, all_programs, batches, joined

    for batch in batches(all_programs(casts=list(itertools.product(DTYPES, repeat=2)))):
        usings = "".join(f"using in_{program.name}::{program.name};" for program in batch)
        compile_together(joined(batch) + usings, {p.name: p.source for p in batch})


def make_double(gpus=2, seed=0):
    from cupy_double.extensions import Settings, build_extensions
    from cupy_double.module import build_module  # It imports the real CuPy, which is slow.

    _batch_our_kernels()
    machine = Machine(gpus, seed)
    machine.cupy = build_module(machine)
    machine.settings, machine.extensions = Settings(), build_extensions(machine)
    return machine
