"""Tools that test the runtime, and code that is built on it."""

from tensact.testing.scenario import Scene
from tensact.testing.simulation import simulate

__all__ = ["Scene", "simulate"]
