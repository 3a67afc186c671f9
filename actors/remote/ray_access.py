"""Calls into the Ray that the app has initialised, which are safe against its shutdown.

`ray.shutdown()` tells nobody, and leaves pending calls unanswered. A Ray call after it starts a new
cluster. A call during it, or even freeing an object reference, ends the process without a word. So
shutdown is made to pass through `RayAccess.end` first.
"""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Iterator
from concurrent.futures import Future, InvalidStateError
from typing import Any

from tensact.tensors.errors import RuntimeStateError, Unsupported

_SHUT_DOWN = "Ray was shut down"
_never_freed: list[Any] = []


class Kept:
    """An object reference, held where a shutdown can find it. Make it while `calling`."""

    def __init__(self, access: "RayAccess", ref: Any) -> None:
        self.access = access
        self.ref = ref
        self.future: Future[Any] | None = None
        access.kept.add(self)

    def fetch(self) -> Future[Any]:
        """Bring the object to this process. Call it while `calling`."""
        future: Future[Any] = self.ref.future()
        self.future = future
        return future


class RayAccess:
    """Good until the next `ray.shutdown()`, as are the handles made through it."""

    current: "RayAccess"

    def __init__(self) -> None:
        self.kept: weakref.WeakSet[Kept] = weakref.WeakSet()
        self._changed = threading.Condition()
        self._calls = 0
        self._ended = False

    @contextlib.contextmanager
    def calling(self) -> Iterator[Any]:
        """Give the `ray` module and hold off its shutdown, or raise RuntimeStateError."""
        ray = _import_ray()
        with self._changed:
            if self._ended:
                raise RuntimeStateError(_SHUT_DOWN)
            self._calls += 1
        try:
            if not ray.is_initialized():
                raise RuntimeStateError(
                    "spawn: placement='ray' needs ray.init() first; Tensact never starts a cluster"
                )
            yield ray
        finally:
            with self._changed:
                self._calls -= 1
                self._changed.notify_all()

    def end(self) -> None:
        with self._changed:
            self._ended = True
            self._changed.wait_for(lambda: not self._calls)
        pinned = list(self.kept)
        _never_freed.extend(kept.ref for kept in pinned)
        for kept in pinned:
            if kept.future is not None:
                with contextlib.suppress(InvalidStateError):
                    kept.future.set_exception(RuntimeStateError(_SHUT_DOWN))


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
