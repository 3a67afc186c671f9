"""Lends a session's tensors to a user's function, which may keep whatever it is given."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensact.backends.execution.executor import Executor
from tensact.backends.lists.backend import ListArray
from tensact.tensors.conversion import as_bytes
from tensact.tensors.dtypes import HostArray
from tensact.tensors.storage import Ref, Storage, View, storage_of
from tensact.tensors.trees import map_leaves


class Loans:
    """The tensors of one call. Creating it raises `Upstream` if one of them has failed."""

    def __init__(self, executor: Executor, refs: Sequence[Ref], writes: Sequence[bool]) -> None:
        self._executor = executor
        self._windows: list[tuple[Storage, weakref.ref[HostArray]]] = []
        self._lists: dict[Storage, ListArray] = {}
        self._values = [self._lend(*pair) for pair in zip(refs, writes, strict=True)]

    def call(self, fn: Callable[..., Any]) -> Any:
        """What `fn` returns, with copies in place of any arrays that alias the loans.

        Deeply nested containers are not searched, but `end` still keeps their arrays apart.
        """
        values, self._values = self._values, []
        result = fn(self._executor.session, *values)
        return map_leaves(self._unaliased, result) if self._is_lending() else result

    def end(self) -> None:
        """Leave the old memory to any view that was kept, and move its storage to a copy."""
        for storage in {storage for storage, window in self._windows if window() is not None}:
            if storage.data is not None and not storage.sealed:
                storage.data = storage.data.copy()
        for storage, lent in self._lists.items():
            if storage.data is not None and not storage.sealed:
                storage.data = ListArray(list(lent.values), lent.dtype, lent.layout)

    def _lend(self, ref: Ref, writable: bool) -> Any:
        storage = storage_of(ref)
        if writable:
            self._executor.require_writable("submit", storage)
        whole = self._wrap(storage, self._executor.read(storage), writable)
        return self._executor.session.view(whole, *ref.layout) if isinstance(ref, View) else whole

    def _wrap(self, storage: Storage, whole: Any, writable: bool) -> Any:
        if isinstance(whole, np.ndarray):
            # Every view of an array over a buffer keeps it alive, and none can undo its flag.
            memory = as_bytes(whole).data
            window = np.frombuffer(memory if writable else memory.toreadonly(), whole.dtype)
            self._windows.append((storage, weakref.ref(window)))
            whole = window.reshape(whole.shape)
        elif isinstance(whole, ListArray):
            self._lists[storage] = whole
            whole = ListArray(whole.values, whole.dtype, whole.layout, writable)
        return whole

    def _is_lending(self) -> bool:
        return any(window() is not None for _, window in self._windows)

    def _unaliased(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        lent = (array for _, window in self._windows if (array := window()) is not None)
        return value.copy() if any(np.may_share_memory(value, array) for array in lent) else value
