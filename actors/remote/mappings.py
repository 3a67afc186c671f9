"""Maps the other end's segments, and lets a large result stay in its segment as the user's own."""

import ctypes
import mmap
import os
import weakref

from tensact.actors.remote.descriptors import Descriptor
from tensact.tensors.dtypes import HostArray

_MAP_FIXED = 0x10


class Mapping(mmap.mmap):
    # Only where results may stay in it.
    file: Descriptor | None = None
    # Whether a fork has made it this process's own, so that its segment must never be used again.
    is_private = False


class _Kept:
    """The results that users hold in segments. A forked child would share their memory."""

    def __init__(self) -> None:
        self._arrays: weakref.WeakValueDictionary[int, HostArray] = weakref.WeakValueDictionary()
        self._forks_under_way: list[None] = []

    def add(self, data: HostArray) -> bool:
        """False if the user must be given a copy instead."""
        self._arrays[id(data)] = data
        return not self._forks_under_way  # Read last: either the fork sees it, or we see the fork.

    def before_fork(self) -> None:
        self._forks_under_way.append(None)
        for reference in self._arrays.valuerefs():
            if (data := reference()) is not None:
                _make_private(data)

    def after_fork(self) -> None:
        del self._forks_under_way[:1]


def _make_private(data: HostArray) -> None:
    """Map the same pages again in place, as copy-on-write. Nothing is copied."""
    mapping = data.base.obj  # type: ignore[union-attr]
    if mapping.is_private:
        return
    mapping.is_private = True
    remap, word = ctypes.CDLL(None, use_errno=True).mmap, ctypes.c_ssize_t
    remap.argtypes, remap.restype = [word, word, *[ctypes.c_int] * 3, word], word
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
    if remap(data.ctypes.data, len(mapping), access, flags, mapping.file.fileno(), 0) == -1:
        raise OSError(ctypes.get_errno(), "a result could not be kept from a forked child")


kept_results = _Kept()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=kept_results.before_fork,
        after_in_parent=kept_results.after_fork,
        after_in_child=kept_results.after_fork,
    )
