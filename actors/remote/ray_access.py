"""Calls into the Ray that the app has initialised, which never start another."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tensact.tensors.errors import RuntimeStateError, Unsupported

# `ray.shutdown()` tells nobody and leaves pending calls unanswered, so waits look for it.
LOOK_SECONDS = 0.5


class _Caller(threading.local):
    is_ours = False


_caller = _Caller()


@functools.cache
def _import_ray() -> Any:
    try:
        import ray
        from ray._private import auto_init_hook
    except ImportError as error:
        raise Unsupported(
            f"spawn: placement='ray' needs Ray: pip install 'tensact[ray]' ({error})"
        ) from error

    # Most of Ray's API starts a cluster when it finds none. A check before each call would race
    # with the app's shutdown, and Ray's own switch would change what the app's calls do.
    auto_init = auto_init_hook.auto_init_ray

    def auto_init_for_the_app() -> None:
        if not _caller.is_ours:
            auto_init()
        elif not ray.is_initialized():
            raise RuntimeStateError("Ray was shut down")

    auto_init_hook.auto_init_ray = auto_init_for_the_app
    return ray


class RayAccess:
    """Good from one `ray.init()` to its shutdown, as are the handles made through it."""

    def __init__(self) -> None:
        self._ray = _import_ray()
        self._job: tuple[str, str] | None = None
        if not self._ray.is_initialized():
            raise RuntimeStateError(
                "spawn: placement='ray' needs ray.init() first; Tensact never starts a cluster"
            )
        self.check()

    @contextmanager
    def calling(self) -> Iterator[Any]:
        """Give the `ray` module, or raise RuntimeStateError if the app has shut this Ray down."""
        outer, _caller.is_ours = _caller.is_ours, True
        try:
            context = self._ray.get_runtime_context()
            job = context.get_node_id(), context.get_job_id()
            self._job = self._job or job
            if job != self._job:
                raise RuntimeStateError("Ray was shut down")
            yield self._ray
        finally:
            _caller.is_ours = outer

    def check(self) -> None:
        with self.calling():
            pass


def summary(error: BaseException) -> str:
    """One of Ray's errors, on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
