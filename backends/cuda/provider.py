"""Imports CuPy when it is first needed. All our code reaches it through `cupy()`."""

import importlib
import sys
from typing import Any

_imported: Any = None


def cupy() -> Any:
    """The module that `import cupy` gives now. Keep it in no global: tests replace it."""
    global _imported
    module = sys.modules.get("cupy")
    # A module not seen before may be half imported by another thread, which importlib awaits.
    if module is None or module is not _imported:
        module = _imported = importlib.import_module("cupy")
    return module
