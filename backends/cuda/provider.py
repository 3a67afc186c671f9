"""The one way to CuPy, which is imported on first need."""

import importlib
import sys
from typing import Any

_imported: Any = None


def cupy() -> Any:
    """The module that `import cupy` gives now. Call this at each use, and do not keep it."""
    global _imported
    module = sys.modules.get("cupy")
    # A module not seen before may be half imported by another thread, which importlib awaits.
    if module is None or module is not _imported:
        module = _imported = importlib.import_module("cupy")
    return module
