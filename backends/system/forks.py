"""Lets a process fork at any moment, and leaves the child able to start a runtime of its own.

A child has only the thread that forked, so what the others were in the middle of stays half done.
A fork therefore waits for our imports, for the compilers and for calls to `between_forks`, and
holds new ones back. It finds them on the threads' stacks, so there is no count that Ctrl-C could
leave wrong. It takes no lock, and every wait that could depend on it runs out, so it cannot
deadlock. The child then frees the locks that the missing threads held.
"""

import gc
import importlib
import logging  # noqa: F401  Its hook takes a lock that imports need, so it must run after ours.
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, TypeVar

R = TypeVar("R")

_POLL_SECONDS = 0.001
# How long a fork waits for imports and compilers. They may be waiting for the thread that forks.
_PATIENCE_SECONDS = 30.0
# The same, once all of them are waiting for a module that some other thread is importing.
_BLOCKED_PATIENCE_SECONDS = 1.0
# How long threads are held back for a fork that has stopped waiting and has not yet happened.
_HOLD_SECONDS = 5.0

# The packages whose modules and classes have locks that a child's runtime would take.
_WITH_LOCKS = ("tensact", "pykka", "cloudpickle", "threadpoolctl")
_LOCK_TYPES = (type(threading.Lock()), type(threading.RLock()))

_imports: Any = importlib.import_module("importlib._bootstrap")
_find_and_load = _imports._find_and_load

# Each thread that is about to fork, and until when it holds the others back.
_holds: dict[int, float] = {}
# The threads that the last fork gave up waiting for.
_unfinished: set[int] = set()


def between_forks(function: Callable[..., R], *arguments: Any) -> R:
    """`function(*arguments)`, with no fork on another thread while it runs."""
    while _holds and _must_give_way(sys._getframe().f_back):
        _give_way()
    return function(*arguments)


def _give_way() -> None:
    time.sleep(_POLL_SECONDS)


def _must_give_way(caller: FrameType | None) -> bool:
    forking = _forking_threads()
    return bool(forking) and threading.get_ident() not in forking and not _delays_forks(caller)


def _forking_threads() -> set[int]:
    now = time.monotonic()
    return {thread for thread, until in _holds.copy().items() if now < until}


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_ours(frame: FrameType) -> bool:
    return _module_of(frame).partition(".")[0] == "tensact" and frame.f_globals is not globals()


def _delays_forks(innermost: FrameType | None) -> bool:
    """An import counts only under our code: an app may spend its whole life in one of its own."""
    is_importing = False
    for frame in _stack(innermost):
        if frame.f_code is between_forks.__code__ or _module_of(frame).startswith("llvmlite."):
            return True
        if (is_importing or frame.f_code.co_name == "<module>") and _is_ours(frame):
            return True
        is_importing = is_importing or frame.f_code is _find_and_load.__code__
    return False


def _import_between_forks(*arguments: Any) -> Any:
    """Stands in for the function that begins every import, while a fork waits."""
    if any(map(_is_ours, _stack(sys._getframe()))):
        return between_forks(_find_and_load, *arguments)
    return _find_and_load(*arguments)


def _busy_threads() -> dict[int, object]:
    """The threads that a fork must wait for, each with the code that it is running."""
    was_collecting = gc.isenabled()
    try:
        gc.disable()  # On Python 3.11, a collection inside the next call can deadlock.
        frames = sys._current_frames()
    finally:
        if was_collecting:
            gc.enable()
    for thread in {threading.get_ident(), *_forking_threads()}:
        frames.pop(thread, None)
    return {
        thread: frame.f_code
        for thread, frame in frames.items()
        if frame.f_code is not _give_way.__code__ and _delays_forks(frame)
    }


def _before_fork() -> None:
    began = last_progress = time.monotonic()
    while True:
        now = time.monotonic()
        _holds[threading.get_ident()] = now + _HOLD_SECONDS
        _imports._find_and_load = _import_between_forks
        busy = _busy_threads()
        if any(code is not _imports._ModuleLock.acquire.__code__ for code in busy.values()):
            last_progress = now
        is_late = now - began > _PATIENCE_SECONDS or now - last_progress > _BLOCKED_PATIENCE_SECONDS
        # BLAS ends by itself, however long it takes. A fork in the middle would hang the parent.
        is_in_native_call = between_forks.__code__ in busy.values()
        if not busy or (is_late and not is_in_native_call):
            break
        time.sleep(_POLL_SECONDS)
    _unfinished.clear()
    _unfinished.update(busy)


def _after_fork_in_parent() -> None:
    _holds.pop(threading.get_ident(), None)
    if not _holds:
        _imports._find_and_load = _find_and_load


def _after_fork_in_child() -> None:
    _holds.clear()
    _imports._find_and_load = _find_and_load
    _abandon_imports()
    for lock in _process_wide_locks():
        if not (hasattr(lock, "_is_owned") and lock._is_owned()):
            lock._at_fork_reinit()


def _abandon_imports() -> None:
    """Unlock the modules that missing threads were importing, and let ours be imported afresh."""
    for name, reference in list(_imports._module_locks.items()):
        lock = reference()
        if lock is None or lock.owner == threading.get_ident():
            continue
        del _imports._module_locks[name]
        if lock.owner in _unfinished:
            for loaded in list(sys.modules):
                if loaded == name or loaded.startswith(f"{name}."):
                    del sys.modules[loaded]


def _process_wide_locks() -> Iterator[Any]:
    for name, module in list(sys.modules.items()):
        if name.startswith(_WITH_LOCKS):
            yield from _locks_among(getattr(module, "__dict__", {}).values(), name, "")
    if library := getattr(sys.modules.get("llvmlite.binding.ffi"), "lib", None):
        yield library._lock._lock


def _locks_among(values: Iterable[Any], module: str, prefix: str) -> Iterator[Any]:
    """Also those of the classes that are defined there."""
    for value in list(values):
        if type(value) in _LOCK_TYPES:
            yield value
        elif (
            issubclass(type(value), type)
            and value.__module__ == module
            and value.__qualname__ == prefix + value.__name__
        ):
            yield from _locks_among(vars(value).values(), module, f"{value.__qualname__}.")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )
