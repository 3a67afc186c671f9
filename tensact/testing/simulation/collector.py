"""Pauses the garbage collector, whose timing no seed decides, for one schedule at a time.

Simulations on several threads take turns, since a search of the heap by one could otherwise
end up freeing another's tensors.
"""

import gc
import threading

_turn = threading.Lock()
# Whoever has the turn, with whether the collector ran before it.
_pausing: dict[object, bool] = {}


def pause_collector(owner: object) -> None:
    _turn.acquire()
    _pausing[owner] = gc.isenabled()
    gc.disable()


def resume_collector(owner: object) -> None:
    """It may be repeated, and any thread may call it."""
    if (was_running := _pausing.pop(owner, None)) is not None:
        if was_running:
            gc.enable()
        _turn.release()
