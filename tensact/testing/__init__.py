"""Tools that test the runtime, and code that is built on it."""

import importlib
from typing import TYPE_CHECKING

from tensact.testing.simulation import simulate
from tensact.testing.stress.scenario import Scene
from tensact.testing.stress.soak import soak

if TYPE_CHECKING:
    from tensact.testing.conformance.report import ConformanceError, ConformanceReport
    from tensact.testing.conformance.suite import BACKEND_CASES, check_backend
else:

    def __getattr__(name: str) -> object:
        """The conformance suite needs ml_dtypes, which the command line should not wait for."""
        if name not in __all__:
            raise AttributeError(f"module 'tensact.testing' has no attribute {name!r}")
        part = "report" if name.startswith("Conformance") else "suite"
        return getattr(importlib.import_module(f"tensact.testing.conformance.{part}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "BACKEND_CASES",
    "ConformanceError",
    "ConformanceReport",
    "Scene",
    "check_backend",
    "simulate",
    "soak",
]
