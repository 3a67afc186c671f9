"""Whether views of one storage share elements."""

from types import SimpleNamespace

import numpy as np

from tensact.tensors.dtypes import HostArray
from tensact.tensors.layout import Layout

# If NumPy's search needs more work than this, the two views count as overlapping.
_MAX_WORK = 100_000


def is_same_view(a: Layout, b: Layout) -> bool:
    return a.offset == b.offset and a.shape == b.shape and a.runs() == b.runs()


def overlap(a: Layout, b: Layout) -> bool:
    if not a.size or not b.size:
        return False
    try:
        return bool(np.shares_memory(_addresses(a), _addresses(b), max_work=_MAX_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _addresses(layout: Layout) -> HostArray:
    """An array of bytes at the layout's positions. It has no memory, and is never read."""
    interface = {
        "version": 3,
        "typestr": "|u1",
        "data": (layout.offset + 1, True),
        "shape": layout.shape,
        "strides": layout.strides,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
