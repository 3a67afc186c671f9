"""Accounts of the memory that sessions hold, and the limits on it."""

import operator
import sys
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Collection
from itertools import starmap
from typing import Any

from tensact.tensors.errors import OutOfMemory
from tensact.tensors.spec import Spec
from tensact.tensors.storage import Storage

# Up to this size, a result's values are no larger than the objects that stand for it.
MAX_TOKEN_BYTES = 512


def _holder_counts(tokens: dict[int, object]) -> dict[int, int]:
    tokens = {-1: object(), **tokens}
    # Nobody holds the first, so its count shows what counting adds. The ledger holds the others.
    control, *counts = map(sys.getrefcount, tokens.values())
    return {
        nbytes: count - control - 1 for nbytes, count in zip([*tokens][1:], counts, strict=True)
    }


class Ledger:
    """The bytes that live objects stand for. An entry goes when its object does."""

    def __init__(self) -> None:
        self.entries: dict[weakref.ref[Any], int] = {}
        # A built-in callback runs no Python code, so it takes no lock and swallows no Ctrl-C.
        self.forget = self.entries.__delitem__
        # An entry would be a tenth of a small op's time. So a small result holds the token for
        # its size instead, and the token's reference count counts those results.
        self.tokens: defaultdict[int, object] = defaultdict(object)
        # For a session in a worker: the numbers of the storages that have failed there.
        self.unbacked: Collection[int] = ()

    def __len__(self) -> int:
        return len(self.entries) + sum(_holder_counts(self.tokens).values())

    @property
    def nbytes(self) -> int:
        if not (unbacked := self.unbacked):
            small = starmap(operator.mul, _holder_counts(self.tokens).items())
            return sum(self.entries.values()) + sum(small)
        entries = self.entries.copy().items()
        return sum(n for entry, n in entries if getattr(entry, "number", None) not in unbacked)

    def record(self, holder: object, nbytes: int) -> None:
        """Enter `holder`, or change its entry."""
        self.entries[weakref.ref(holder, self.forget)] = nbytes

    def holders(self) -> list[Any]:
        return [holder for entry in self.entries.copy() if (holder := entry()) is not None]


class SharedBuffer:
    """Stands in the device's ledger for a frozen buffer that several sessions hold."""


class _Charge(weakref.ref[Any]):
    __slots__ = ("holder_id", "nbytes")
    holder_id: int
    nbytes: int


class Quota:
    """A limit on the bytes that are charged to live objects.

    Freeing an object only queues its charge, and the next grant takes those off the total.
    """

    def __init__(self, owner: str, limit: int) -> None:
        self._owner = owner
        self.limit = limit
        self._held = 0
        self._charges: dict[int, _Charge] = {}
        self._ended: deque[_Charge] = deque()

    def require_room(self, what: str, spec: Spec) -> None:
        self._settle()
        if self._held + spec.nbytes > self.limit:
            raise OutOfMemory(
                f"{what}: {spec} needs {spec.nbytes} bytes, but {self._owner} already holds "
                f"{self._held} of its memory_limit of {self.limit}"
            )

    def charge(self, holder: object, nbytes: int) -> None:
        self.refund(holder)
        self._settle()
        charge = _Charge(holder, self._ended.append)
        charge.holder_id, charge.nbytes = id(holder), nbytes
        self._charges[id(holder)] = charge
        self._held += nbytes

    def refund(self, holder: object) -> None:
        """Any thread may call this, without the device's lock."""
        if (charge := self._charges.get(id(holder))) is not None:
            self._ended.append(charge)

    def _settle(self) -> None:
        while self._ended:
            charge = self._ended.popleft()
            if self._charges.get(charge.holder_id) is charge:
                del self._charges[charge.holder_id]
                self._held -= charge.nbytes


class DeviceMemory:
    """A device's budget: its sessions' storages, with each shared frozen buffer counted once."""

    def __init__(self, name: str, limit: int | None = None) -> None:
        self.shared = Ledger()
        self._ledgers: set[weakref.ref[Ledger]] = set()
        self.quota = None if limit is None else Quota(name, limit)
        # Makes checking and charging the quotas atomic. Only actors take it.
        self.lock = threading.Lock()

    @property
    def nbytes(self) -> int:
        ledgers = [ledger for entry in self._ledgers.copy() if (ledger := entry()) is not None]
        return sum(ledger.nbytes for ledger in (*ledgers, self.shared))

    def open_ledger(self) -> Ledger:
        ledger = Ledger()
        self._ledgers.add(weakref.ref(ledger, self._ledgers.discard))
        return ledger


class SessionMemory:
    """One session's storages, within its own limit and its device's."""

    def __init__(self, device: DeviceMemory, name: str = "", limit: int | None = None) -> None:
        self.own = device.open_ledger()
        self.shared = device.shared
        # The storages that have failed at some time. A worker tells its app of them.
        self.failed = Ledger()
        self.limit = limit
        self._lock, self._device_quota = device.lock, device.quota
        quota = None if limit is None else Quota(name, limit)
        self._quotas = [each for each in (quota, device.quota) if each is not None]
        self.is_limited = bool(self._quotas)

    def reserve(self, what: str, storage: Storage) -> None:
        """Charge for a storage before it is allocated, or raise `OutOfMemory`."""
        with self._lock:
            for quota in self._quotas:
                quota.require_room(what, storage.spec)
            for quota in self._quotas:
                quota.charge(storage, storage.spec.nbytes)
            self.own.record(storage, storage.spec.nbytes)

    def share(self, storage: Storage) -> None:
        """Move the charge for a frozen storage to the device, where it is counted once."""
        with self._lock:
            if storage.shared is None:
                storage.shared = SharedBuffer()
                self.shared.record(storage.shared, storage.spec.nbytes)
                if self._device_quota is not None:
                    self._device_quota.charge(storage.shared, storage.spec.nbytes)
            self._refund(storage)

    def release(self, storage: Storage) -> None:
        storage.data = storage.shared = None
        self._refund(storage)

    def _refund(self, storage: Storage) -> None:
        storage.token = None
        self.own.record(storage, 0)
        for quota in self._quotas:
            quota.refund(storage)

    def release_all(self) -> None:
        for storage in self.own.holders():
            self.release(storage)
        self.own.tokens.clear()
