"""CuPy caches cuFFT plans per thread, and each keeps a work area from the session's pool."""

import threading

from tensact.backends.cuda.provider import cupy


class _Use(threading.local):
    has_plans = False


_use = _Use()


def note_use() -> None:
    _use.has_plans = True


def drop() -> None:
    """Free this thread's plans, unless it has run no routine that makes any."""
    if _use.has_plans:
        _use.has_plans = False
        cupy().fft.config.get_plan_cache().clear()
