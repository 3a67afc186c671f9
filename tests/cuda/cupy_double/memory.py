"""Device memory and its pool."""

import weakref
from collections import defaultdict

from cupy_double.errors import NO_MEMORY, CUDARuntimeError, OutOfMemoryError
from cupy_double.machine import ALIGNMENT, POISON


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        self.ptr, self.size, self._owner = ptr, size, owner
        self.device_id = self._machine.block_at(ptr).device if device_id < 0 else device_id


class Memory:
    """Straight from the driver, whose free waits for the whole GPU."""

    def __init__(self, size):
        machine = self._machine
        self.ptr, self.size, self.device_id = 0, size, machine.thread.device
        if not size:
            return
        with machine.locked():
            machine.note_unsafe_call()
            if not machine.has_room(size, self.device_id):
                raise CUDARuntimeError(NO_MEMORY)
            block = machine.new_block(size, self.device_id)
        self.ptr = block.ptr

        def free():
            machine.wait_for_device(block.device, "free")
            machine.taken_bytes[block.device] -= size
            block.live = False
            block.bytes[:] = POISON

        weakref.finalize(self, machine.frees.append, free)


class PinnedMemory:
    def __init__(self, size, flags=0):
        machine = self._machine
        runtime = machine.cupy.cuda.runtime
        self._ptr = ptr = runtime.hostAlloc(size, flags)
        weakref.finalize(self, machine.frees.append, lambda: runtime.freeHost(ptr))

    def __int__(self):
        return self._ptr


def malloc_managed(machine, size):
    memory = machine.cupy.cuda.Memory(size)
    if size:
        machine.block_at(memory.ptr).is_managed = True
    return machine.cupy.cuda.MemoryPointer(memory, 0)


class PooledMemory:
    def __init__(self, ptr, size, device_id, on_free=None):
        self.ptr, self.size, self.device_id, self._on_free = ptr, size, device_id, on_free

    def __del__(self):
        if self._on_free:
            self._on_free()


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id

    @property
    def device(self):
        return self._machine.cupy.cuda.Device(self.device_id)

    def __int__(self):
        return self.ptr

    def __add__(self, offset):
        return type(self)(self.mem, self.ptr - self.mem.ptr + offset)


class _Allocation:
    """What a pool got from its allocator. A piece split off it is a block of its own, so that it
    has guard bands, but takes no more of the GPU."""

    def __init__(self, owner, block, queue):
        self.owner, self.block, self.queue = owner, block, queue
        self.room = block.size
        self.spare = defaultdict(list, {block.size: [block]})  # By size.


class MemoryPool:
    """As CuPy's: it splits the best fit among its stream's idle blocks, and frees no split one."""

    def __init__(self, allocator=None):
        self._allocator = allocator or self._from_driver
        self._with_room = []
        self._used = defaultdict(int)

    def malloc(self, size):
        machine = self._machine
        device, queue = machine.thread.device, machine.current_queue()
        if size == 0:
            return machine.cupy.cuda.MemoryPointer(PooledMemory(0, 0, device), 0)
        size += -size % ALIGNMENT
        with machine.locked():
            fits = [each for each in self._with_room if each.queue is queue and each.room >= size]
            whole = min(reversed(fits), key=lambda each: each.room, default=None)
            if whole:
                self._with_room.remove(whole)
        whole = whole or self._grow(size, queue)
        with machine.locked():
            spare = whole.spare[size]
            block = spare.pop() if spare else machine.new_piece(size, whole.block)
            block.live = True
            self._change_room(whole, -size)

        def on_free():
            machine.frees.append(lambda: self._free(whole, block))

        return machine.cupy.cuda.MemoryPointer(PooledMemory(block.ptr, size, device, on_free), 0)

    def _from_driver(self, size):
        cuda = self._machine.cupy.cuda
        return cuda.MemoryPointer(cuda.Memory(size), 0)

    def _grow(self, size, queue):
        machine = self._machine
        machine.check(queue.device)
        for _ in range(2):
            try:
                owner = self._allocator(size)
                return _Allocation(owner, machine.block_at(owner.ptr), queue)
            except CUDARuntimeError as error:
                if error.status != NO_MEMORY:
                    raise
            self.free_all_blocks()  # Its own alone.
        raise OutOfMemoryError(size, machine.live_bytes[queue.device])

    def _change_room(self, whole, change):
        whole.room += change
        if whole.room and whole not in self._with_room:
            self._with_room.append(whole)
        self._used[whole.queue.device] -= change
        self._machine.live_bytes[whole.block.device] -= change

    def _free(self, whole, block):
        def poison(step):
            self._machine.use(step, block, writes=True)
            block.bytes[:] = POISON

        block.live = False
        block.frees += 1
        whole.spare[block.size].append(block)
        self._change_room(whole, block.size)
        self._machine.enqueue(whole.queue, "the reuse of a freed block", poison)

    def free_all_blocks(self, stream=None):
        machine = self._machine
        with machine.locked():
            chosen = machine.queues() if stream is None else [machine.queue(stream)]
            chosen = [queue for queue in chosen if queue.device == machine.thread.device]
            idle = [x for x in self._with_room if x.queue in chosen and x.room == x.block.size]
            self._with_room = [whole for whole in self._with_room if whole not in idle]
            for whole in idle:
                whole.block.live = True  # Until its owner frees it, which waits for the GPU.
                whole.owner = None
        with machine.locked():  # Runs those frees.
            pass

    def used_bytes(self):
        with self._machine.locked():
            return self._used[self._machine.thread.device]

    def free_bytes(self):
        with self._machine.locked():
            device = self._machine.thread.device
            return sum(whole.room for whole in self._with_room if whole.queue.device == device)

    def total_bytes(self):
        return self.used_bytes() + self.free_bytes()
