"""Runs plans on a CUDA stream. An op only queues its work, and does not wait for the GPU.

The exceptions are the `download` of a user's back end that wraps this one, and the ops that check
indices on the GPU: a take by indices that the host has not seen, and a loop with bounds checks.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from tensact.backends.cuda import lookup
from tensact.backends.cuda.allocation import allocate, as_cupy, device_block
from tensact.backends.cuda.array import DeviceArray
from tensact.backends.cuda.copies import Borrowed, Handover
from tensact.backends.cuda.provider import cupy
from tensact.backends.cuda.session import CudaSession
from tensact.backends.cuda.single_ops import converted, copier
from tensact.backends.cuda.stream import SessionStream
from tensact.backends.execution.executor import Executor, Tally
from tensact.backends.execution.ledger import SessionMemory
from tensact.backends.interface.built_in_session import require_native
from tensact.backends.interface.session import BackendSession
from tensact.tensors import ops
from tensact.tensors.dtypes import DType, HostArray
from tensact.tensors.layout import row_major
from tensact.tensors.plan import Plan
from tensact.tensors.spec import Role, Spec
from tensact.tensors.storage import Ref, Storage, View


class _StreamQueue:
    """A stream, as the `WorkQueue` that a session actor waits on."""

    def __init__(self, stream: SessionStream) -> None:
        self._stream = stream
        self.trim, self.failed = stream.pinned.trim, stream.failed

    def is_holding(self) -> bool:
        return self._stream.is_holding

    def mark(self) -> Callable[[], None]:
        return self._stream.mark().wait

    def prepare_waiting_thread(self) -> None:
        cupy().cuda.Device(self._stream.gpu).use()


class StreamExecutor(Executor):
    """For any session in a CUDA scope. Ops go through its methods, and are complete only later."""

    def __init__(
        self, session: BackendSession, memory: SessionMemory, stream: SessionStream
    ) -> None:
        super().__init__(session, memory)
        self.stream, self.queue, self.gpu = stream, _StreamQueue(stream), stream.gpu

    def run(self, plan: Plan, operands: Sequence[Any], target: Storage) -> None:
        if target.memory is None or plan.destination is not None:
            super().run(plan, operands, target)
            return
        is_handover = Handover in map(type, operands)  # It must arrive in device memory first.
        with nullcontext() if is_handover else self.stream.allocating(target.memory):
            super().run(plan, operands, target)
        self.restore_memory(target)

    def restore_memory(self, storage: Storage) -> None:
        """Move a storage back to its own kind of memory, if its array was made in another."""
        kind, data = storage.memory, storage.data
        if kind is None or not isinstance(data, DeviceArray) or not storage.spec.size:
            return
        if self.stream.memory_of(data) != kind:
            with self.stream.allocating(kind):
                storage.data = converted(self._data(storage), data.dtype)

    def share(self, storage: Storage) -> Handover:
        return self.stream.hand_over(super().share(storage))

    def receive_shared(self, payload: Handover, target: Storage) -> None:
        super().receive_shared(self.stream.wait_for(payload), target)

    def pace(self) -> None:
        self.stream.pace()

    def _data(self, storage: Storage) -> Any:
        data = super()._data(storage)
        # Other sessions may drop a frozen buffer last, while this stream still reads it.
        if storage.frozen or type(data) is Borrowed:
            self.stream.hold(data)
        return data


class CudaExecutor(StreamExecutor):
    """Calls the CUDA back end's native kernels directly.

    A snapshot gets its values only when the stream's next mark has been waited for.
    """

    takes_gpu_arrays = True

    def __init__(
        self, session: BackendSession, memory: SessionMemory, stream: SessionStream, tally: Tally
    ) -> None:
        super().__init__(session, memory, stream)
        self._tally = tally
        self._bound = require_native("session", session, CudaSession).bind

    def _compute(self, plan: Plan, operands: Sequence[Any]) -> Any:
        values = list(map(self.operand, operands, plan.operands))
        if plan.op is ops.TAKE and isinstance(operands[1], np.ndarray):
            values[1] = lookup.checked_on_host(plan, operands[1], values[1])
        result = (self._routine if plan.op.is_routine else self._bound)(plan)(*values)
        self._tally.picks[0] += 1
        return result

    def is_spare(self, storage: Storage) -> bool:
        # Only this stream has used such a buffer, so a write comes after every earlier read.
        return type(storage.data) is DeviceArray and not storage.frozen and storage.memory is None

    def read(self, ref: Ref) -> Any:
        if isinstance(ref, View):
            whole = self._data(ref.storage)
            return DeviceArray(whole.memory, whole.dtype, ref.layout)
        return self._data(ref)

    def snapshot(self, ref: Ref) -> HostArray:
        return self.stream.download(self.read(ref))

    def snapshot_on_device(self, ref: Ref) -> Any:
        """A private CuPy array.

        It is allocated outside CuPy's pool, because the user may read it on any stream. CUDA's own
        free waits for such reads, whereas the pool would reuse the memory at once.
        """
        source, spec = self.read(ref), ref.spec
        memory = allocate(lambda: device_block(spec.nbytes))
        copy = DeviceArray(memory, spec.dtype, row_major(spec.shape))
        self.stream.hold(copy)
        copier(spec, spec).into(copy, (source,))
        return as_cupy(copy)

    def export(self, ref: Ref, dtype: DType) -> HostArray:
        source = self.read(ref)
        return self.stream.download(source if source.dtype == dtype else converted(source, dtype))

    def export_on_device(self, ref: Ref, dtype: DType) -> Handover:
        return self.stream.hand_over(converted(self.read(ref), dtype))

    def operand(self, operand: Any, spec: Spec) -> Any:
        if spec.role is Role.TENSOR:
            return self.read(operand)
        if spec.role is not Role.HOST:
            return operand
        if type(operand) is Handover:
            return self.stream.adopt(operand)
        return self.stream.upload(operand)
