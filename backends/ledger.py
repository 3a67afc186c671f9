"""Accounts of the memory that sessions hold."""

import weakref
from typing import Any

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


class SessionMemory:
    """One session's storages, beside the buffers that its device's sessions share."""

    def __init__(self, shared: Ledger) -> None:
        self.own = Ledger()
        self.shared = shared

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
