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


class MemoryPool:
    def __init__(self, allocator=None):
        self._allocator = allocator
        self._owners = {}  # Of the blocks that came from the allocator.
        self._spare = defaultdict(list)  # (queue, size): blocks
        self._used = defaultdict(int)

    def malloc(self, size):
        machine = self._machine
        device, queue = machine.thread.device, machine.current_queue()
        if size == 0:
            return machine.cupy.cuda.MemoryPointer(PooledMemory(0, 0, device), 0)
        size += -size % ALIGNMENT
        with machine.locked():
            if self._spare[queue, size]:
                block = self._spare[queue, size].pop()
            elif self._allocator:
                pointer = self._allocator(size)
                block = machine.block_at(pointer.ptr)
                self._owners[block] = pointer
            else:
                machine.check(device)
                if not machine.has_room(size, device):
                    self.free_all_blocks()  # Its own alone.
                if not machine.has_room(size, device):
                    raise OutOfMemoryError(size, machine.live_bytes[device])
                block = machine.new_block(size, device)
            block.live = True
            self._used[device] += size
            machine.live_bytes[block.device] += size

        def on_free():
            machine.frees.append(lambda: self._free(block, queue))

        return machine.cupy.cuda.MemoryPointer(PooledMemory(block.ptr, size, device, on_free), 0)

    def _free(self, block, queue):
        def poison(step):
            self._machine.use(step, block, writes=True)
            block.bytes[:] = POISON

        block.live = False
        self._used[queue.device] -= block.size
        self._machine.live_bytes[block.device] -= block.size
        self._spare[queue, block.size].append(block)
        self._machine.enqueue(queue, "the reuse of a freed block", poison)

    def free_all_blocks(self, stream=None):
        machine = self._machine
        device = machine.thread.device
        with machine.locked():
            chosen = machine.queues() if stream is None else [machine.queue(stream)]
            keys = [key for key in self._spare if key[0] in chosen and key[0].device == device]
            if blocks := [block for key in keys for block in self._spare.pop(key)]:
                machine.wait_for_device(device, "free")  # As cudaFree does.
                for block in blocks:
                    if self._owners.pop(block, None):
                        block.live = True  # Until its owner, which has just gone, frees it.
                    else:
                        machine.forget([block])

    def used_bytes(self):
        with self._machine.locked():
            return self._used[self._machine.thread.device]

    def free_bytes(self):
        with self._machine.locked():
            spare = [block for blocks in self._spare.values() for block in blocks]
            return sum(b.size for b in spare if b.device == self._machine.thread.device)

    def total_bytes(self):
        return self.used_bytes() + self.free_bytes()
