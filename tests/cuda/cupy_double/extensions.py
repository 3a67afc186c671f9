"""`cupyx`, and CuPy's cache of FFT plans."""

import contextlib
import threading
from types import ModuleType, SimpleNamespace

import scipy.special

from cupy_double import library

if library.real:
    import cupyx.scipy.special as real_special


class Settings(threading.local):
    """What CuPy keeps for each thread."""

    linalg = "ignore"

    def __init__(self):
        self.fft_plans = {}  # Each is a work area.
        self.fft_config = SimpleNamespace(get_plan_cache=lambda: self.fft_plans)


def build_extensions(machine):
    """The modules by name."""

    @contextlib.contextmanager
    def errstate(*, linalg):
        outer, machine.settings.linalg = machine.settings.linalg, linalg
        try:
            yield
        finally:
            machine.settings.linalg = outer

    def special(name):
        if name.startswith("_"):
            raise AttributeError(name)
        theirs = library.real and getattr(real_special, name)
        return library.Function(machine, name, getattr(scipy.special, name), theirs)

    modules = {name: ModuleType(name) for name in ("cupyx", "cupyx.scipy", "cupyx.scipy.special")}
    modules["cupyx"].errstate = errstate
    modules["cupyx"].scipy = modules["cupyx.scipy"]
    modules["cupyx.scipy"].special = modules["cupyx.scipy.special"]
    modules["cupyx.scipy.special"].__getattr__ = special
    return modules
