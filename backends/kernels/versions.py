"""A kernel with the values that it captured at a call, for a session in this process.

The kernel runs later, on another thread, so it runs on copies that the caller cannot change.
"""

import contextlib
import copy
from collections.abc import Iterator

from tensact.backends.kernels.captures import Captures
from tensact.backends.kernels.registry import KernelDefinition
from tensact.backends.kernels.replica import Replica


class LocalVersion:
    def __init__(self, captures: Captures) -> None:
        self.name = captures.kernel.name
        self.captures = captures
        # A replica serves one call at a time. It is kept only once the version is used again.
        self._idle: list[Replica] = []
        self._keeps_replicas = False

    def loaded(self) -> KernelDefinition:
        return self.captures.kernel

    @contextlib.contextmanager
    def running(self) -> Iterator[KernelDefinition]:
        replica = self._replica()
        try:
            yield replica.kernel
        finally:
            replica.write_back()
            self._idle.append(replica)
            if not self._keeps_replicas:
                self._release_idle()

    def _replica(self) -> Replica:
        # A replica's copy of a part that kernels write would be out of date.
        if any(x.written.keys or x.written.is_whole for x in self.captures.changeable):
            self._release_idle()
        with contextlib.suppress(IndexError):
            return self._idle.pop()
        return Replica(self.captures)

    def _release_idle(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().release()


def local_version(kernel: KernelDefinition) -> tuple[LocalVersion, int]:
    """The kernel as it stands now, and the bytes that were copied to keep it so."""
    latest: LocalVersion | None = kernel.latest.get(LocalVersion)
    if latest is not None and latest.captures.is_current():
        latest._keeps_replicas = True
        return latest, 0
    # A copy is captured, so that the kernel and its version do not form a reference cycle.
    captures = Captures(copy.copy(kernel), True, latest.captures if latest else None)
    version = kernel.latest[LocalVersion] = LocalVersion(captures)
    if latest is not None:
        latest._keeps_replicas = False
        latest._release_idle()
    return version, captures.nbytes
