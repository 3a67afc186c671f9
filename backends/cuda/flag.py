"""How a kernel fails its op over values that only the GPU has seen."""

import numpy as np

from tensact.backends.cuda.allocation import as_cupy
from tensact.backends.cuda.elementwise import copier
from tensact.tensors.dtypes import by_name
from tensact.tensors.spec import WEAK_SPECS, spec_of


class Flag:
    """An `int*` argument that starts at 0. Any number of threads may raise it by storing 1.

    Reading it makes the session's thread wait for its own stream. A later look would be too late:
    ops that depend on the result, in-place ones too, must not run if it has failed.
    """

    def __init__(self) -> None:
        self._word = copier(WEAK_SPECS[int], spec_of((), by_name("int32"))).new(0)
        self.argument = np.uint64(self._word.address)

    def wait_is_raised(self) -> bool:
        """After all the work that is on the current stream."""
        return bool(as_cupy(self._word).get())
