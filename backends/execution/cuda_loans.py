"""Lends device arrays to a user's function, which may keep them or CuPy's views of them."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from tensact.backends.cuda.array import DeviceArray
from tensact.backends.cuda.copies import Borrowed
from tensact.backends.cuda.provider import cupy
from tensact.backends.cuda.single_ops import converted
from tensact.backends.execution.cuda_executor import StreamExecutor
from tensact.backends.execution.loans import Loans
from tensact.tensors.storage import Ref, Storage, storage_of


class _Lease:
    """Every view of a lent array keeps this alive, and this keeps the memory alive."""

    def __init__(self, whole: DeviceArray, nbytes: int) -> None:
        self.whole = whole
        self.addresses = range(whole.memory.ptr, whole.address + nbytes)


class DeviceLoans(Loans):
    def __init__(
        self, executor: StreamExecutor, refs: Sequence[Ref], writes: Sequence[bool]
    ) -> None:
        self._leases: weakref.WeakValueDictionary[Storage, _Lease] = weakref.WeakValueDictionary()
        self._stream, self._restore_memory = executor.stream, executor.restore_memory
        self._storages = [storage_of(ref) for ref in refs]
        super().__init__(executor, refs, writes)

    def call(self, fn: Callable[..., Any]) -> Any:
        def on_our_stream(*arguments: Any) -> Any:
            with self._stream.current():  # `fn` may leave another stream or GPU current.
                return fn(*arguments)

        return super().call(on_our_stream)

    def end(self) -> None:
        super().end()
        for storage, lease in list(self._leases.items()):
            if storage.data is not None and not storage.sealed:
                storage.data = converted(lease.whole, lease.whole.dtype)
        for storage in self._storages:  # A copy is made in the default kind of memory.
            self._restore_memory(storage)

    def _wrap(self, storage: Storage, whole: Any, writable: bool) -> Any:
        if not isinstance(whole, DeviceArray):
            return super()._wrap(storage, whole, writable)
        cuda, memory = cupy().cuda, whole.memory
        lease = self._leases.setdefault(storage, _Lease(whole, storage.spec.nbytes))
        leased = cuda.UnownedMemory(memory.ptr, len(lease.addresses), lease, memory.device_id)
        return Borrowed(cuda.MemoryPointer(leased, 0), whole.dtype, whole.layout, writable, memory)

    def _is_lending(self) -> bool:
        return bool(self._leases) or super()._is_lending()

    def _unaliased(self, value: Any) -> Any:
        if isinstance(value, DeviceArray) and self._is_lent(value.address):
            return converted(value, value.dtype)
        if isinstance(value, cupy().ndarray) and self._is_lent(value.data.ptr):
            return value.copy()
        return super()._unaliased(value)

    def _is_lent(self, address: int) -> bool:
        return any(address in lease.addresses for lease in self._leases.values())
