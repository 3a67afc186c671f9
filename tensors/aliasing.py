"""Whether views of one storage, or two NumPy arrays, share elements."""

from types import SimpleNamespace

import numpy as np

from tensact.tensors.dtypes import HostArray
from tensact.tensors.layout import Layout

# If NumPy's search needs more work than this, the two views count as overlapping.
_MAX_WORK = 100_000
# NumPy keeps the GIL for a loop over this many elements.
KEEPS_GIL_UP_TO = 500
# Copying this many elements takes less time than finding out whether they overlap others.
COPIED_UP_TO = 64
_ARRAY = np.ndarray


def needs_copy_before(source: HostArray, destination: HostArray) -> bool:
    """Whether to copy `source` first, in case writing `destination` changes it.

    `np.may_share_memory` releases the GIL, and a busy sender then keeps it for milliseconds. So
    that is asked only of a source that is too long to copy without releasing the GIL.
    """
    own = source if source.base is None else source.base
    other = destination if destination.base is None else destination.base
    are_arrays = type(own) is _ARRAY is type(other)
    if own is not other and are_arrays and own.flags.owndata and other.flags.owndata:
        return False
    return source.size <= KEEPS_GIL_UP_TO or np.may_share_memory(source, destination)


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
