"""Small apps, each with a concurrency bug and its fix.

An app's module has the classes `BUGGY` and `FIXED`, a `scenario` that takes either, and the
`OPTIONS` that `simulate` needs for it.
"""

import importlib
import pkgutil
from functools import partial

from tensact.testing import simulate

NAMES = [each.name for each in pkgutil.iter_modules(__path__) if each.name != "__main__"]


def check(name: str, *, fixed: bool = False, schedules: int = 1000, seed: int = 0) -> None:
    """Simulate one app. A bug is an AssertionError."""
    app = importlib.import_module(f"{__name__}.{name}")
    scenario = partial(app.scenario, app=app.FIXED if fixed else app.BUGGY)
    simulate(scenario, schedules=schedules, seed=seed, **app.OPTIONS)
