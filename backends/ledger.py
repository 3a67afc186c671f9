"""Accounts of the memory that sessions hold, and the limits on it."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

from tensact.tensors.errors import OutOfMemory
from tensact.tensors.spec import Spec
from tensact.tensors.storage import Storage


class Ledger:
    """The bytes that live objects stand for. An entry goes when its object does."""

    def __init__(self) -> None:
        self.entries: dict[weakref.ref[Any], int] = {}
        # A built-in callback runs no Python code, so it takes no lock and swallows no Ctrl-C.
        self.forget = self.entries.__delitem__

    def __len__(self) -> int:
        return len(self.entries)

    @property
    def nbytes(self) -> int:
        return sum(self.entries.values())

    def record(self, holder: object, nbytes: int) -> None:
        """Enter `holder`, or change its entry."""
        self.entries[weakref.ref(holder, self.forget)] = nbytes

    def holders(self) -> list[Any]:
        return [holder for entry in self.entries.copy() if (holder := entry()) is not None]


class SharedBuffer:
    """Stands in the device's ledger for a frozen buffer that several sessions hold."""


class Quota:
    """A limit on what `measure` gives.

    Frees are not reported, so that they cost nothing. The quota only adds up what it has
    granted, and measures again when that total would pass the limit.
    """

    def __init__(self, owner: str, limit: int, measure: Callable[[], int]) -> None:
        self._owner = owner
        self.limit = limit
        self._measure = measure
        self._granted = 0

    def grant(self, what: str, spec: Spec) -> None:
        if self._granted + spec.nbytes > self.limit:
            self._granted = self._measure()
        if self._granted + spec.nbytes > self.limit:
            raise OutOfMemory(
                f"{what}: {spec} needs {spec.nbytes} bytes, but {self._owner} already holds "
                f"{self._granted} of its memory_limit of {self.limit}"
            )
        self._granted += spec.nbytes


class DeviceMemory:
    """A device's budget: its sessions' storages, and once each the frozen buffers they share."""

    def __init__(self, name: str, limit: int | None = None) -> None:
        self.shared = Ledger()
        self.ledgers: tuple[weakref.ref[Ledger], ...] = ()
        self.quota = None if limit is None else Quota(name, limit, lambda: self.nbytes)
        # Makes a grant and its entry one step. No finalizer takes it.
        self.lock = threading.Lock()

    @property
    def nbytes(self) -> int:
        ledgers = [ledger for entry in self.ledgers if (ledger := entry()) is not None]
        return sum(ledger.nbytes for ledger in (*ledgers, self.shared))

    def open_ledger(self) -> Ledger:
        ledger = Ledger()
        with self.lock:
            live = (entry for entry in self.ledgers if entry() is not None)
            self.ledgers = (*live, weakref.ref(ledger))
        return ledger


class SessionMemory:
    """One session's storages, within its own limit and its device's."""

    def __init__(self, device: DeviceMemory, name: str = "", limit: int | None = None) -> None:
        self.own = own = device.open_ledger()
        self.shared = device.shared
        self.limit = limit
        self._lock = device.lock
        quota = None if limit is None else Quota(name, limit, lambda: own.nbytes)
        self._quotas = [each for each in (quota, device.quota) if each is not None]
        self.is_limited = bool(self._quotas)

    def reserve(self, what: str, storage: Storage) -> None:
        """Charge for a storage before it is allocated, or raise `OutOfMemory`."""
        with self._lock:
            for quota in self._quotas:
                quota.grant(what, storage.spec)
            self.own.record(storage, storage.spec.nbytes)

    def share(self, storage: Storage) -> None:
        """Move the charge for a frozen storage to the device, where it is counted once."""
        if storage.shared is None:
            storage.shared = SharedBuffer()
            self.shared.record(storage.shared, storage.spec.nbytes)
        self.own.record(storage, 0)

    def release(self, storage: Storage) -> None:
        storage.data = storage.shared = None
        self.own.record(storage, 0)

    def release_all(self) -> None:
        for storage in self.own.holders():
            self.release(storage)
