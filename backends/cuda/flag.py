"""How a kernel fails its op over values that only the GPU has seen."""

import numpy as np

from tensact.backends.cuda.allocation import as_cupy
from tensact.backends.cuda.elementwise import copier
from tensact.tensors.dtypes import by_name
from tensact.tensors.spec import WEAK_SPECS, spec_of


class Flag:
    """An `int*` argument to `count` zeros. Any number of threads may raise one by storing 1.

    Reading it makes the session's thread wait for its own stream. A later look would be too late:
    ops that depend on the result, in-place ones too, must not run if it has failed.
    """

    def __init__(self, count: int = 1) -> None:
        self._words = copier(WEAK_SPECS[int], spec_of((count,), by_name("int32"))).new(0)
        self.argument = np.uint64(self._words.address)

    def wait_for_first_raised(self) -> int | None:
        """After all the work that is on the current stream."""
        raised = np.flatnonzero(as_cupy(self._words).get())
        return int(raised[0]) if raised.size else None

    def wait_is_raised(self) -> bool:
        return self.wait_for_first_raised() is not None
