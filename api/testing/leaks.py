"""Looks for tensors, threads and descriptors that outlive their use."""

import gc
import os
import threading
import time
from collections.abc import Callable

from tensact.actors.runtime import Runtime


def held_memory(rt: Runtime) -> list[str]:
    found = []
    for device in rt.stats().devices:
        tensors = sum(session.live_tensors for session in device.sessions)
        if tensors or device.live_bytes:
            found.append(f"{device.name} still holds {tensors} tensors, {device.live_bytes} bytes")
    return found


class Baseline:
    """The process's threads and descriptors at one moment."""

    def __init__(self) -> None:
        self._threads = set(threading.enumerate())
        self._descriptors = _count_descriptors()

    def growth(self) -> list[str]:
        threads = set(threading.enumerate()) - self._threads - {threading.current_thread()}
        found = [f"thread {thread.name} is still running" for thread in threads]
        extra = _count_descriptors() - self._descriptors
        return [*found, f"{extra} more descriptors are open"] if extra > 0 else found


def _count_descriptors() -> int:
    return len(os.listdir("/dev/fd")) if os.path.isdir("/dev/fd") else 0


def lasting(find: Callable[[], list[str]], grace: float) -> list[str]:
    """What `find` still reports after `grace` seconds, since releases are asynchronous."""
    deadline = time.monotonic() + grace
    while (found := find()) and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.02)
    return found
