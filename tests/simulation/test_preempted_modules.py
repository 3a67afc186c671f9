import importlib

from tensact.testing.simulation.scheduler import _PREEMPTED


def test_no_preempted_module_caches_a_function():
    """Its calls count towards a preemption only on a miss, so a seed would not replay."""
    cached = [
        f"{module}.{name}"
        for module in sorted(_PREEMPTED)
        for name, value in vars(importlib.import_module(module)).items()
        if hasattr(value, "cache_info") and value.__module__ == module
    ]
    assert cached == []
