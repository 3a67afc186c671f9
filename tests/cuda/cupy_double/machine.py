"""The simulated GPUs: queues of late work, blocks of memory, and the order between them."""

import bisect
import random
import threading
from collections import Counter, deque
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from cupy_double.errors import CUDARuntimeError
from cupy_double.graphs import refuse

POISON = 0xFF  # A NaN in every float format.
ALIGNMENT = 512
GUARD_BYTES = 256
HANG_SECONDS = 30


def merge(clock, other):
    """A clock maps each queue to how many of its steps are known to come first."""
    for queue, count in other.items():
        if clock.get(queue, 0) < count:
            clock[queue] = count


class Block:
    """An allocation, between guard bands. It stays mapped, so a late read cannot crash."""

    def __init__(self, size, device):
        self.device = device  # None for pinned host memory.
        self.is_managed = False
        self.size = size
        self._raw = np.full(size + 2 * GUARD_BYTES + ALIGNMENT, POISON, np.uint8)
        self._start = GUARD_BYTES + -(self._raw.ctypes.data + GUARD_BYTES) % ALIGNMENT
        self.bytes = self._raw[self._start : self._start + size]
        self.ptr = self._raw.ctypes.data + self._start
        self.live = True
        self.frees = 0  # How often it has gone back to a pool.
        self.uses = {}  # (queue, writes, start, stop): (step number, name)

    def overrun(self):
        bands = self._raw[: self._start], self._raw[self._start + self.size :]
        return any((band != POISON).any() for band in bands)


class Queue:
    """The state of a stream."""

    def __init__(self, ptr, device, blocking):
        self.ptr, self.device, self.blocking = ptr, device, blocking
        self.steps = deque()
        self.finished = 0
        self.clock = {}
        self.held = False
        self.capture = None

    @property
    def pending(self):
        return len(self.steps)

    def __repr__(self):
        return f"stream {self.ptr} of GPU {self.device}"


@dataclass
class Step:
    queue: Queue
    name: str
    action: object
    clock: dict


class _PerThread(threading.local):
    def __init__(self):
        self.device = 0
        self.outer_devices = []
        self.streams = {}
        self.entered_streams = []
        self.allocator = None


class Machine:
    def __init__(self, gpus, seed):
        self.gpus = gpus
        self.capacity = 2**32
        self.eagerness = 0.1
        self.hazards = []
        self.host_syncs, self.copies, self.launches = Counter(), Counter(), Counter()
        self.pinned_allocations = self.graph_launches = 0
        self.streams = []
        self.default_queues = [Queue(0, device, blocking=True) for device in range(gpus)]
        self.thread = _PerThread()
        self.frees = deque()  # Finalizers take no lock: the next call does their work.
        self.live_bytes = Counter()
        self.taken_bytes = Counter()  # From the driver, so with the pools' idle blocks.
        self.errors = {}
        self.next_launch_error = None
        self._random = random.Random(seed)
        self._changed = threading.Condition()
        self._host_clock = {}
        self._all_held = False
        self._blocks = []

    # The controller.

    def seed(self, seed):
        self._random.seed(seed)

    def hold(self, stream=None):
        self._set_held(stream, True)

    def release(self, stream=None):
        self._set_held(stream, False)

    def drain(self):
        with self.locked():
            for queue in self._random.sample(self.queues(), len(self.queues())):
                self._advance(queue.clock)

    def fail_next_launch(self, status=700):
        self.next_launch_error = status

    def used_bytes(self, device=0):
        with self.locked():
            return self.live_bytes[device]

    def _set_held(self, stream, held):
        with self.locked():
            if stream is None:
                self._all_held = held
            for queue in self.queues() if stream is None else [self.queue(stream)]:
                queue.held = held
            self._changed.notify_all()

    # What the module is built on.

    @contextmanager
    def locked(self):
        with self._changed:
            # A finalizer's work is not this thread's call, so it waits for a capture to end.
            while self.frees and not self.captures():
                self.frees.popleft()()
            yield

    def check(self, device, error=CUDARuntimeError):
        if device in self.errors:
            raise error(self.errors[device])

    def captures(self, device=None):
        return [x.capture for x in self.streams if x.capture and device in (None, x.device)]

    def note_unsafe_call(self):
        """Allocating, freeing, waiting and polling are what CUDA calls potentially unsafe."""
        refuse(x for x in self.captures() if x.forbids_unsafe_calls())

    def queues(self):
        return self.default_queues + self.streams

    def new_queue(self, blocking):
        with self.locked():
            self.check(self.thread.device)
            queue = Queue(0x1000 + len(self.streams), self.thread.device, blocking)
            queue.held = self._all_held
            self.streams.append(queue)
            return queue

    def queue(self, stream):
        ptr = getattr(stream, "ptr", stream)
        if ptr in (0, 1):
            return self.default_queues[self.thread.device]
        if not 0 <= ptr - 0x1000 < len(self.streams):
            raise ValueError(f"{ptr} is not a stream")
        return self.streams[ptr - 0x1000]

    def current_queue(self):
        return self.queue(self.thread.streams.get(self.thread.device, 0))

    def new_block(self, size, device):
        block = Block(size, device)
        self.taken_bytes[device] += size
        bisect.insort(self._blocks, block, key=lambda b: b.ptr)
        return block

    def new_piece(self, size, whole):
        block = self.new_block(size, whole.device)
        block.is_managed = whole.is_managed
        self.taken_bytes[whole.device] -= size  # The whole is counted already.
        return block

    def has_room(self, size, device):
        return self.taken_bytes[device] + size <= self.capacity

    def block_at(self, address):
        index = bisect.bisect(self._blocks, address, key=lambda b: b.ptr) - 1
        if index >= 0 and address < self._blocks[index].ptr + self._blocks[index].size:
            return self._blocks[index]
        return None

    def enqueue(self, queue, name, action=None, after=None):
        """Gives the new step's clock. Call with the lock held."""
        if queue.capture:
            raise NotImplementedError(f"the double cannot capture {name}")
        merge(queue.clock, self._host_clock)
        merge(queue.clock, after or {})
        if queue.blocking:  # The default stream and the blocking ones take turns.
            for other in self.queues():
                if other.blocking and other.device == queue.device and 0 in (other.ptr, queue.ptr):
                    merge(queue.clock, other.clock)
        queue.clock[queue] = queue.finished + queue.pending + 1
        step = Step(queue, name, action, dict(queue.clock))
        queue.steps.append(step)
        self._maybe_run(self.eagerness)
        return step.clock

    def wait(self, clock, kind):
        with self.locked():
            self.note_unsafe_call()
            self.host_syncs[kind] += 1
            clock = dict(clock)
            if not self._changed.wait_for(lambda: self._advance(clock), HANG_SECONDS):
                self.hazards.append(f"a {kind} wait hung on a held stream")
                raise TimeoutError(self.hazards[-1])
            merge(self._host_clock, clock)

    def wait_for_device(self, device, kind):
        with self.locked():
            clock = {}
            for queue in self.queues():
                if queue.device == device:
                    merge(clock, queue.clock)
            self.wait(clock, kind)

    def poll(self, clock):
        with self.locked():
            self.note_unsafe_call()
            if self._random.random() < 0.3:
                self._advance(clock)
            done = all(queue.finished >= count for queue, count in clock.items())
            if done:
                merge(self._host_clock, clock)
            return done

    def use(self, step, block, writes, start=0, stop=None):
        """Notes an access as it runs, and any earlier one that nothing orders before it."""
        stop = block.size if stop is None else stop
        for (queue, wrote, low, high), (number, name) in list(block.uses.items()):
            if step.clock.get(queue, 0) >= number:
                if writes and start <= low and high <= stop:
                    del block.uses[queue, wrote, low, high]
            elif (writes or wrote) and low < stop and start < high:
                self.hazards.append(f"{step.name} on {step.queue} races with {name} on {queue}")
        block.uses[step.queue, writes, start, stop] = step.clock[step.queue], step.name

    def _maybe_run(self, chance):
        if self._random.random() < chance:
            queue = self._random.choice([queue for queue in self.queues() if queue.steps])
            self._advance({queue: queue.finished + self._random.randint(1, queue.pending)})

    def _advance(self, clock):
        """Runs what the clock needs and no more; false if a held stream is in the way."""
        for queue, count in clock.items():
            while queue.finished < count:
                step = queue.steps[0]
                others = {q: n for q, n in step.clock.items() if q is not queue and q.finished < n}
                if queue.held or not self._advance(others):
                    return False
                queue.steps.popleft()
                queue.finished += 1
                if step.action and queue.device not in self.errors:
                    step.action(step)
        return True
