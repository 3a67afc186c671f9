"""Asks Linux for huge pages under many small arrays. Elsewhere this does nothing."""

import ctypes
import mmap
from collections.abc import Iterable
from functools import cache
from typing import Any

from tensact.tensors.dtypes import HostArray

_MIN_BYTES = 32 << 10


@cache
def _madvise() -> Any:
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return madvise


def prefer_huge_pages(arrays: Iterable[HostArray]) -> None:
    """Call this on new arrays, before any of them is written.

    Faulting in small pages takes longer than converting into them. NumPy gives this advice only
    for an array of 4 MiB or more, but smaller ones that were allocated together lie side by side,
    and can share huge pages while each is still freed by itself.
    """
    if not hasattr(mmap, "MADV_HUGEPAGE"):
        return
    for array in arrays:
        if array.nbytes >= _MIN_BYTES:
            lead = array.ctypes.data % mmap.PAGESIZE
            _madvise()(array.ctypes.data - lead, lead + array.nbytes, mmap.MADV_HUGEPAGE)
