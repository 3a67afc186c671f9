"""How much memory a process holds, without what its allocator keeps of freed memory."""

import ctypes
import mmap
import re
import sys
from pathlib import Path

# A mapping's first line, its private resident memory, and its flags.
_MAPPING = re.compile(rb"(.*)\nSize:(?s:.*?)Anonymous: +(\d+) kB(?s:.*?)VmFlags:(.*)\n")
_MALLINFO = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _MallocInfo(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in _MALLINFO.split())


def held_bytes(*_: object) -> int | None:
    """What malloc has handed out, and the private resident memory outside its heaps.

    The heaps' own resident size is no measure. One live object keeps a page of freed ones, so it
    swings and creeps by tens of megabytes with no leak.
    """
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    if libc is None or not hasattr(libc, "mallinfo2"):
        return None
    libc.malloc_trim(0)  # So that a long run does not keep the peak of every thread's heap.
    libc.mallinfo2.restype = _MallocInfo
    in_heaps: int = libc.mallinfo2().uordblks
    mappings = _MAPPING.findall(Path("/proc/self/smaps").read_bytes())
    # glibc maps the heaps of threads with no swap reserved, which is the flag "nr".
    return in_heaps + sum(
        int(kibibytes) << 10
        for title, kibibytes, flags in mappings
        if not title.endswith(b"[heap]") and b"nr" not in flags.split()
    )


def private_bytes(pid: int) -> int | None:
    """Resident memory, but for libraries and shared segments. Any process can be asked."""
    try:
        _, resident, shared, *_ = map(int, Path(f"/proc/{pid}/statm").read_bytes().split())
    except OSError:
        return None
    return (resident - shared) * mmap.PAGESIZE or None
