"""Pauses the garbage collector, whose timing no seed decides, while any schedule runs."""

import gc
import threading

# Those who have paused it, each with whether it ran before the first of them did.
_pausing: dict[object, bool] = {}
_changing = threading.Lock()


def pause_collector(owner: object) -> None:
    with _changing:
        _pausing[owner] = next(iter(_pausing.values()), gc.isenabled())
        gc.disable()


def resume_collector(owner: object) -> None:
    """It may be repeated."""
    with _changing:
        if _pausing.pop(owner, False) and not _pausing:
            gc.enable()
