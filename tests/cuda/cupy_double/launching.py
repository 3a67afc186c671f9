"""Kernel launches, and the checks on what they touch."""

import numpy as np

from cupy_double.compiler import load
from cupy_double.errors import CAPTURE_INVALIDATED, INVALID_VALUE, CUDADriverError

MAX_THREADS, MAX_BLOCKS, MAX_PARAMETER_BYTES = 1024, 2**31 - 1, 4096


def launch(machine, name, run, words, queue=None):
    """Queues `run`. Any word that points into a block counts as a use of the whole block."""
    queue = queue or machine.current_queue()
    with machine.locked():
        machine.check(queue.device, CUDADriverError)
        blocks = {machine.block_at(word) for word in words} - {None}
        if capture := queue.capture:
            if not capture.is_valid:
                raise CUDADriverError(CAPTURE_INVALIDATED)
            capture.nodes.append((name, run, words, {block: block.frees for block in blocks}))
            return
        machine.launches[name] += 1
        error, machine.next_launch_error = machine.next_launch_error, None
        for block in blocks:
            if not block.live:
                machine.hazards.append(f"{name} on {queue} was given freed memory")
            if block.device not in (None, queue.device):
                machine.hazards.append(f"{name} on {queue} was given memory of GPU {block.device}")

        def action(step):
            if error:
                machine.errors[queue.device] = error
                return
            before = {block: block.bytes.tobytes() for block in blocks}
            if fault := run():
                machine.hazards.append(f"{name} {fault}")
            for block in blocks:
                machine.use(step, block, writes=block.bytes.tobytes() != before[block])
                if block.overrun():
                    machine.hazards.append(f"{name} wrote outside an allocation")

        machine.enqueue(queue, name, action)


class RawKernel:
    def __init__(self, code, name, options=()):
        if not isinstance(options, tuple):
            raise TypeError("Argument 'options' has incorrect type (expected tuple)")
        self.code, self.name, self.options = code, name, options

    def compile(self):
        load(self.code, self.name)

    def __call__(self, grid, block, args):
        if not all(isinstance(part, tuple) for part in (grid, block, args)):
            raise TypeError("grid, block and args must be tuples")
        (blocks,), (threads,) = grid, block
        if not (1 <= blocks <= MAX_BLOCKS and 1 <= threads <= MAX_THREADS):
            raise CUDADriverError(INVALID_VALUE)
        kernel = load(self.code, self.name)
        values = [_parameter_bytes(arg) for arg in args]
        sizes = [len(value) for value in values]
        if sizes != kernel.parameter_sizes or sum(sizes) > MAX_PARAMETER_BYTES:
            problem = f"{self.name} takes parameters of {kernel.parameter_sizes} bytes, not {sizes}"
            self._machine.hazards.append(problem)
            raise CUDADriverError(INVALID_VALUE)
        words = np.frombuffer(b"".join(v[: len(v) // 8 * 8] for v in values), np.uint64)
        pointers = words[words > 0xFFFF].tolist()
        launch(self._machine, self.name, lambda: kernel.run(blocks, threads, values), pointers)


def _parameter_bytes(arg):
    if hasattr(arg, "__cuda_array_interface__"):
        return np.uint64(arg.data.ptr).tobytes()
    if isinstance(arg, np.ndarray):
        if arg.size != 1:
            raise TypeError("Only NumPy arrays of size 1 can be passed by value")
        return arg.tobytes()
    if isinstance(arg, np.bool_ | np.number | int | float | complex):
        return np.asarray(arg).tobytes()
    raise TypeError(f"Unsupported type {type(arg)}")
