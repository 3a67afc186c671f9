"""Calls into the Ray that the app has initialised, which are safe against its shutdown.

`ray.shutdown()` tells nobody, and leaves pending calls unanswered. A Ray call after it starts a new
cluster. A call during it, or even freeing an object reference, ends the process without a word. So
shutdown is made to pass through `RayAccess.end` first.
"""

import contextlib
import functools
import os
import time
import weakref
from collections.abc import Iterator
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from tensact.tensors.errors import RuntimeStateError, Unsupported

_SHUT_DOWN = "Ray was shut down"
_POLL_SECONDS = 0.001
_never_freed: list[Any] = []


class Ending:
    """Like `threading.Event`, but without a lock that Ctrl-C could leave held."""

    def __init__(self) -> None:
        self.has_come = False
        self._waiting: set[SimpleQueue[object]] = set()

    def announce(self) -> None:
        self.has_come = True
        for wakes in self._waiting.copy():
            wakes.put(None)

    @contextlib.contextmanager
    def waking(self, wakes: SimpleQueue[object]) -> Iterator[None]:
        """Within the block, look at `has_come` before each wait on `wakes`."""
        self._waiting.add(wakes)
        try:
            yield
        finally:
            self._waiting.remove(wakes)


class Kept:
    """An object reference or a handle, held where a shutdown finds it. Make it while `calling`."""

    def __init__(self, access: "RayAccess", ref: Any) -> None:
        self.access = access
        self.ref = ref
        access.kept.add(self)

    def fetch(self, wakes: SimpleQueue[object]) -> Future[Any]:
        """Bring the object to this process, then put to `wakes`. Call it while `calling`."""
        future: Future[Any] = self.ref.future()
        future.add_done_callback(lambda _: wakes.put(None))
        return future


class RayAccess:
    """Good until the next `ray.shutdown()`, as are the handles made through it."""

    current: "RayAccess"

    def __init__(self) -> None:
        self.kept: weakref.WeakSet[Kept] = weakref.WeakSet()
        self.ending = Ending()
        self._calls: set[object] = set()

    def require_open(self) -> None:
        if self.ending.has_come:
            raise RuntimeStateError(_SHUT_DOWN)

    @contextlib.contextmanager
    def calling(self) -> Iterator[Any]:
        """Give the `ray` module and hold off its shutdown, or raise RuntimeStateError.

        Not for a caller's thread, where Ctrl-C could leave the shutdown held off for ever.
        """
        call = object()
        self._calls.add(call)  # Before the look: either `end` sees the call, or we see the end.
        try:
            self.require_open()
            yield initialised_ray()
        finally:
            self._calls.remove(call)

    def end(self) -> None:
        self.ending.has_come = True
        try:
            while self._calls:
                time.sleep(_POLL_SECONDS)
            _never_freed.extend(kept.ref for kept in list(self.kept))
        finally:
            self.ending.announce()  # Only now, since whoever is woken drops its references.


def initialised_ray() -> Any:
    ray = _import_ray()
    if not ray.is_initialized():
        raise RuntimeStateError(
            "spawn: placement='ray' needs ray.init() first; Tensact never starts a cluster"
        )
    return ray


def _begin_anew() -> None:
    RayAccess.current = RayAccess()


def _after_fork() -> None:
    """The child has none of the calls that were under way, nor Ray's threads to free anything."""
    _never_freed.extend(kept.ref for kept in RayAccess.current.kept)
    _begin_anew()


_begin_anew()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@functools.cache
def _import_ray() -> Any:
    try:
        import ray
        from ray._private import worker
    except ImportError as error:
        raise Unsupported(
            f"spawn: placement='ray' needs Ray: pip install 'tensact[ray]' ({error})"
        ) from error

    disconnect = worker.disconnect

    def end_and_disconnect(*arguments: Any, **options: Any) -> None:
        try:
            RayAccess.current.end()
            disconnect(*arguments, **options)
        finally:
            _begin_anew()

    worker.disconnect = end_and_disconnect
    return ray


def summary(error: BaseException) -> str:
    """One of Ray's errors, on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
