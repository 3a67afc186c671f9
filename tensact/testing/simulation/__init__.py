"""Runs the real actors and their callers on one thread, in an order that a seed decides."""

from tensact.testing.simulation.scenarios import simulate

__all__ = ["simulate"]
