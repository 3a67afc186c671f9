"""Tools that test the runtime, and code that is built on it."""

from tensact.testing.conformance.report import ConformanceError, ConformanceReport
from tensact.testing.conformance.suite import BACKEND_CASES, check_backend
from tensact.testing.scenario import Scene
from tensact.testing.simulation import simulate
from tensact.testing.soaking import soak

__all__ = [
    "BACKEND_CASES",
    "ConformanceError",
    "ConformanceReport",
    "Scene",
    "check_backend",
    "simulate",
    "soak",
]
