"""Runtimes that ask for a BLAS thread count share one through this module.

Most builds of BLAS have one count for the process. MKL and OpenMP builds have one for each thread,
so a thread that computes must take up the limit itself, with `follow_limit`.
"""

import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, TypeAlias, TypeVar

from tensact.backends.system.forks import between_forks
from tensact.backends.system.interrupts import uninterrupted

R = TypeVar("R")
# Libraries, as threadpoolctl controls them, each with a thread count.
_Counts: TypeAlias = list[tuple[Any, int]]

# Open requests, oldest first.
_requests: list["BlasLimit"] = []
# The libraries that count for each thread, and the others' counts from before the first request.
_per_thread: list[Any] = []
_originals: _Counts = []
_lock = threading.Lock()  # Taken only on threads that Ctrl-C cannot reach.
_first_process = os.getpid()


class _ThisThread(threading.local):
    limit: int | None = None
    # Its counts from before it took up a limit.
    originals: _Counts | None = None


_this_thread = _ThisThread()


class BlasLimit:
    """Holds BLAS at `threads` until released. Of several limits, the newest applies."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        try:
            _requests.append(self)
            if not (_apply() and _in_effect([(library, threads) for library in _per_thread])):
                warnings.warn(
                    f"blas_threads={threads} had no full effect: another thread holds a "
                    "threadpoolctl limit, or this BLAS allows no such count",
                    RuntimeWarning,
                    stacklevel=3,
                )
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        """Give up the limit. If threadpoolctl ignored this thread, another may call this again."""
        with suppress(ValueError):
            _requests.remove(self)
        _apply()


def call_blas(function: Callable[..., R], *arguments: Any) -> R:
    """For a NumPy function that enters BLAS without the GIL."""
    if _per_thread:
        follow_limit()
    return between_forks(function, *arguments)


def follow_limit() -> None:
    _limit_this_thread(_newest_limit())


@contextmanager
def following_limit() -> Iterator[None]:
    """Follow the limit, and afterwards leave a thread that had none as it was."""
    had_limit = _this_thread.limit is not None
    try:
        _set([(library, 1) for library in _broken_by_fork(os.getpid())])
        follow_limit()
        yield
    finally:
        _limit_this_thread(_newest_limit() if had_limit else None)


def _newest_limit() -> int | None:
    newest = _requests[-1:]  # A single read, because another thread may release it.
    return newest[0].threads if newest else None


def _limit_this_thread(limit: int | None) -> None:
    own = _this_thread
    if not _per_thread or (limit == own.limit and (limit is None) == (own.originals is None)):
        return
    own.limit = None  # So that the next call starts again if Ctrl-C cuts this one short.
    if own.originals is None:
        own.originals = [(library, library.num_threads) for library in _per_thread]
    _set([(library, limit or count) for library, count in own.originals])
    own.limit = limit
    if limit is None:
        own.originals = None


def _apply() -> bool:
    """Bring the process and this thread in line with the requests. False if BLAS did not obey."""
    refused = uninterrupted(between_forks, _limit_process)
    if refused:  # The app may have a limit of its own, which was set on this thread.
        _set(refused)
        refused = uninterrupted(between_forks, _limit_process)
    follow_limit()
    return not refused


def _limit_process() -> _Counts:
    """Returns the counts that it could not set."""
    with _lock:
        limit = _newest_limit()
        if limit is not None and not _originals:
            _sort_libraries()
        wanted = [(library, limit or count) for library, count in _originals]
        if not _in_effect(wanted):
            # threadpoolctl obeys only the first thread that set a limit, until that thread ends.
            setter = threading.Thread(target=_set, args=(wanted,), name="tensact-blas", daemon=True)
            with suppress(RuntimeError):  # The system has no thread to give.
                setter.start()
                setter.join()
        if not _in_effect(wanted):
            return wanted
        if limit is None:
            _originals.clear()
        return []


def _loaded_libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def _sort_libraries() -> None:
    libraries = _loaded_libraries()
    _per_thread[:] = filter(_counts_per_thread, libraries)
    _originals[:] = [(each, each.num_threads) for each in libraries if each not in _per_thread]


def _counts_per_thread(library: Any) -> bool:
    return library.internal_api == "mkl" or _is_openblas_on_openmp(library)


def _is_openblas_on_openmp(library: Any) -> bool:
    return bool(library.internal_api == "openblas" and library.threading_layer == "openmp")


@cache
def _broken_by_fork(process: int) -> list[Any]:
    """In a forked child these crash on more than one thread, if the parent has used them."""
    if process == _first_process:
        return []
    return list(filter(_is_openblas_on_openmp, uninterrupted(between_forks, _loaded_libraries)))


def _set(counts: _Counts) -> None:
    for library, count in counts:
        is_broken = os.getpid() != _first_process and _is_openblas_on_openmp(library)
        library.set_num_threads(1 if is_broken else count)


def _in_effect(counts: _Counts) -> bool:
    return all(library.num_threads == count for library, count in counts)
