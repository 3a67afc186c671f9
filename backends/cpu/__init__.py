"""The CPU back end: NumPy arrays, with compiled loops for large tensors."""

# Importing Numba can import this module, which Python refuses once it has begun to exit.
import concurrent.futures.thread  # noqa: F401
import importlib
from typing import TYPE_CHECKING

from tensact.backends.system.interrupts import uninterrupted

_NUMBA_MODULES = ("conversion_loops", "neural_loops", "vector_loops")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Imports the loops on a thread where Ctrl-C cannot leave Numba half imported."""
        if name not in _NUMBA_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return uninterrupted(importlib.import_module, f"{__name__}.{name}")
