"""BLAS has one thread count a process. Runtimes that ask for one share it through this module."""

import threading
import warnings
from typing import Any

_lock = threading.Lock()
# Open requests, oldest first, and each library's count from before the first of them.
_requests: list["BlasLimit"] = []
_originals: list[tuple[Any, int]] = []


class BlasLimit:
    """Holds BLAS at `threads` until released. Of several limits, the newest applies."""

    def __init__(self, threads: int) -> None:
        from threadpoolctl import ThreadpoolController

        self.threads = threads
        self._released = False
        with _lock:
            if not _requests:
                libraries = ThreadpoolController().select(user_api="blas").lib_controllers
                _originals[:] = [(library, library.num_threads) for library in libraries]
            _requests.append(self)
            applied = _apply()
        if not applied:
            warnings.warn(
                f"blas_threads={threads} had no full effect: another thread holds a threadpoolctl "
                "limit, or this BLAS allows no such count",
                RuntimeWarning,
                stacklevel=3,
            )

    def release(self) -> None:
        """May be repeated, from a thread that threadpoolctl obeys, until it has had its effect."""
        with _lock:
            if self in _requests:
                _requests.remove(self)
            self._released = self._released or _apply()


def _apply() -> bool:
    wanted = [(lib, _requests[-1].threads if _requests else count) for lib, count in _originals]

    def set_counts() -> None:
        for library, count in wanted:
            library.set_num_threads(count)

    def in_effect() -> bool:
        return all(library.num_threads == count for library, count in wanted)

    # threadpoolctl obeys only the first thread that set a limit, until that thread ends. So a
    # passing thread sets ours, and the caller tries in case the app's limit is its own.
    setter = threading.Thread(target=set_counts, name="tensact-blas")
    try:
        setter.start()
        setter.join()
    except RuntimeError:  # No thread starts while the interpreter exits.
        pass
    if not in_effect():
        set_counts()
    return in_effect()
