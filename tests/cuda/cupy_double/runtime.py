"""`cupy.cuda.runtime`: copies, pinned memory and device queries."""

import ctypes
from types import SimpleNamespace

import numpy as np

from cupy_double import errors, graphs
from cupy_double.errors import CUDARuntimeError
from cupy_double.machine import POISON

HOST_TO_DEVICE, DEVICE_TO_HOST, DEVICE_TO_DEVICE, DEFAULT = 1, 2, 3, 4
UNREGISTERED, PINNED, ON_DEVICE, MANAGED = range(4)
KINDS = {HOST_TO_DEVICE: "h2d", DEVICE_TO_HOST: "d2h", DEVICE_TO_DEVICE: "d2d"}


def host_bytes(address, size):
    return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)


def copy(machine, target, source, size, kind, queue):
    if size == 0:
        return
    with machine.locked():
        machine.check(queue.device)
        into, out_of = machine.block_at(target), machine.block_at(source)
        devices = [block and block.device for block in (out_of, into)]
        found = (devices[0] is not None) * DEVICE_TO_HOST + (devices[1] is not None)
        if not found or kind not in (found, DEFAULT):
            raise CUDARuntimeError(errors.INVALID_VALUE)
        for block, address in (into, target), (out_of, source):
            if block and address + size > block.ptr + block.size:
                raise CUDARuntimeError(errors.INVALID_VALUE)
            if block and not block.live:
                machine.hazards.append(f"a copy on {queue} was given freed memory")
        if abs(target - source) < size:
            machine.hazards.append(f"a copy on {queue} overlaps its source")
        name = "peer" if None not in devices and devices[0] != devices[1] else KINDS[found]
        machine.copies[name] += 1
        at_call = host_bytes(source, size).copy() if found == HOST_TO_DEVICE else None

        def run(step):
            for block, address, writes in (out_of, source, False), (into, target, True):
                if block:
                    start = address - block.ptr
                    machine.use(step, block, writes, start, start + size)
            data = host_bytes(source, size) if out_of else at_call
            # A buffer that another copy fills is ordered by events, which `use` has checked.
            filled_late = out_of and any(writes for _, writes, _, _ in out_of.uses)
            if at_call is not None and not filled_late and not np.array_equal(data, at_call):
                machine.hazards.append(f"the host overwrote the source of a copy on {queue}")
            host_bytes(target, size)[:] = data

        clock = machine.enqueue(queue, f"a copy ({name})", run)
        if not (into and out_of):
            machine.wait(clock, "pageable")
            machine.check(queue.device)


def build_runtime(machine):
    def check_ordinal(device):
        if not 0 <= device < machine.gpus:
            raise CUDARuntimeError(errors.INVALID_DEVICE)

    def device_count():
        if not machine.gpus:
            raise CUDARuntimeError(errors.NO_DEVICE)
        return machine.gpus

    def properties(device):
        check_ordinal(device)
        return {"name": b"Test double", "totalGlobalMem": machine.capacity, "major": 9, "minor": 0}

    def set_device(device):
        check_ordinal(device)
        machine.thread.device = device

    def memcpy_async(dst, src, size, kind, stream):
        copy(machine, dst, src, size, kind, machine.queue(stream))

    def memcpy_peer_async(dst, dst_device, src, src_device, size, stream, /):
        for address, device in (dst, dst_device), (src, src_device):
            if size and getattr(machine.block_at(address), "device", None) != device:
                raise CUDARuntimeError(errors.INVALID_VALUE)
        copy(machine, dst, src, size, DEVICE_TO_DEVICE, machine.queue(stream))

    def host_alloc(size, flags):
        with machine.locked():
            machine.check(machine.thread.device)
            machine.note_unsafe_call()
            machine.pinned_allocations += 1
            return machine.new_block(size, None).ptr

    def free_host(ptr):
        with machine.locked():
            block = machine.block_at(ptr)
            if block is None or (block.ptr, block.device, block.live) != (ptr, None, True):
                raise CUDARuntimeError(errors.INVALID_VALUE)
            machine.wait_for_device(machine.thread.device, "free")
            block.live = False
            block.bytes[:] = POISON
            machine.check(machine.thread.device)

    def pointer_attributes(ptr):
        block = machine.block_at(ptr)
        if block is None:
            return SimpleNamespace(device=-2, type=UNREGISTERED)
        kind = PINNED if block.device is None else MANAGED if block.is_managed else ON_DEVICE
        return SimpleNamespace(device=block.device or 0, type=kind)

    def enable_peer_access(peer, /):
        check_ordinal(peer)
        if (machine.thread.device, peer) in open_peers:
            raise CUDARuntimeError(errors.PEER_ALREADY_OPEN)
        open_peers.add((machine.thread.device, peer))

    open_peers = set()
    return SimpleNamespace(
        CUDARuntimeError=CUDARuntimeError,
        deviceCanAccessPeer=lambda device, peer, /: int(device != peer),
        deviceEnablePeerAccess=enable_peer_access,
        driverGetVersion=lambda: 13000,
        freeHost=free_host,
        getDevice=lambda: machine.thread.device,
        getDeviceCount=device_count,
        getDeviceProperties=properties,
        hostAlloc=host_alloc,
        hostAllocMapped=2,
        hostAllocPortable=1,
        memcpyAsync=memcpy_async,
        memcpyDefault=DEFAULT,
        memcpyDeviceToDevice=DEVICE_TO_DEVICE,
        memcpyDeviceToHost=DEVICE_TO_HOST,
        memcpyHostToDevice=HOST_TO_DEVICE,
        memcpyPeerAsync=memcpy_peer_async,
        memoryTypeDevice=ON_DEVICE,
        memoryTypeHost=PINNED,
        memoryTypeManaged=MANAGED,
        pointerGetAttributes=pointer_attributes,
        setDevice=set_device,
        streamCaptureModeGlobal=graphs.GLOBAL,
        streamCaptureModeRelaxed=graphs.RELAXED,
        streamCaptureModeThreadLocal=graphs.THREAD_LOCAL,
    )
