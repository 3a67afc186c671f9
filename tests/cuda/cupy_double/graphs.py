"""Stream capture and graphs. Only launches can be captured here, though CUDA takes copies too."""

import threading

from cupy_double.errors import CAPTURE_UNSUPPORTED, CUDARuntimeError
from cupy_double.launching import launch

GLOBAL, THREAD_LOCAL, RELAXED = range(3)


class Capture:
    def __init__(self, mode):
        self.mode, self.thread = mode, threading.get_ident()
        self.is_valid = True
        # The name, action and pointers of each launch, and how often its blocks had been freed.
        self.nodes = []

    def forbids_unsafe_calls(self):
        is_own = self.thread == threading.get_ident()
        return self.mode == GLOBAL or (self.mode == THREAD_LOCAL and is_own)


def refuse(captures):
    """A call that these captures do not allow fails, and spoils them."""
    captures = list(captures)
    for capture in captures:
        capture.is_valid = False
    if captures:
        raise CUDARuntimeError(CAPTURE_UNSUPPORTED)


class Graph:
    def __init__(self, nodes, /):
        self._nodes = nodes

    def launch(self, stream=None):
        machine = self._machine
        queue = machine.current_queue() if stream is None else machine.queue(stream)
        with machine.locked():
            machine.check(queue.device)
            machine.graph_launches += 1
            for name, run, words, frees in self._nodes:
                if any(block.frees != count for block, count in frees.items()):
                    machine.hazards.append(f"{name} in a graph uses memory freed since its capture")
                launch(machine, name, run, words, queue)
