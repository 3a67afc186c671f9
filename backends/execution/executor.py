"""Runs plans on storages, through any BackendSession."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, Protocol

import numpy as np

from tensact.backends.cpu.conversion import convert
from tensact.backends.execution.ledger import SessionMemory
from tensact.backends.execution.libraries import libraries_of
from tensact.backends.execution.shortcuts import Shortcut
from tensact.backends.interface.session import BackendSession, call_plan
from tensact.backends.library.routines import bind_routine
from tensact.backends.lists.backend import ListArray
from tensact.tensors import ops
from tensact.tensors.dtypes import DType, HostArray
from tensact.tensors.errors import BackendError, InvalidArgument, RuntimeStateError
from tensact.tensors.failure import Failure, Upstream
from tensact.tensors.plan import OpFunction, Plan, plan_for
from tensact.tensors.policy import Held
from tensact.tensors.rank_zero import RankZero
from tensact.tensors.spec import Role, Spec, spec_of
from tensact.tensors.storage import Ref, Storage, View, new_storage, storage_of

_MAX_BOUND_ROUTINES = 1024


class Tally:
    """What the selector, fusion and the cache of contraction plans did on one session."""

    __slots__ = ("contraction_counts", "fused_loops", "fused_ops", "picks", "to_list", "to_strided")

    def __init__(self) -> None:
        self.picks = [0, 0]  # Strided, then list.
        self.to_list = self.to_strided = self.fused_loops = self.fused_ops = 0
        # Hits and misses. The cache does its own counting.
        self.contraction_counts: Callable[[], tuple[int, int]] = lambda: (0, 0)

    def counts(self) -> tuple[int, ...]:
        fused = self.fused_loops, self.fused_ops
        return *self.picks, self.to_list, self.to_strided, *self.contraction_counts(), *fused

    def restore(self, counts: Sequence[int]) -> None:
        *self.picks, self.to_list, self.to_strided, hits, misses = counts[:-2]
        self.fused_loops, self.fused_ops = counts[-2:]
        self.contraction_counts = lambda: (hits, misses)


class WorkQueue(Protocol):
    """Where an executor's work goes if it completes only later: a GPU's stream."""

    def is_holding(self) -> bool:
        """Whether it keeps memory that only the next mark will free."""

    def mark(self) -> Callable[[], None]:
        """A function that waits for all the work so far. Another thread may call it."""

    def prepare_waiting_thread(self) -> None: ...

    def trim(self) -> None:
        """Give spare staging memory back to the system."""

    def failed(self, what: str, error: BaseException) -> BaseException:
        """See `Executor.classify`."""


class Executor:
    """Belongs to one session's thread. Operands are storages, views, host arrays and numbers.

    A method that meets a failed operand raises `Upstream`.
    """

    # None if an op is complete when `run` returns.
    queue: WorkQueue | None = None
    # The GPU that holds the tensors, and whether `receive` takes arrays that are in GPU memory.
    gpu: int | None = None
    takes_gpu_arrays = False

    def __init__(self, session: BackendSession, memory: SessionMemory) -> None:
        self.session = session
        self.memory = memory
        # For some plans, a quicker way to do what `run` does.
        self.shortcuts: dict[Plan, Shortcut] = {}
        self._libraries = libraries = libraries_of(session)
        self._routine: Callable[[Plan], OpFunction] = lru_cache(_MAX_BOUND_ROUTINES)(
            lambda plan: bind_routine(libraries(plan.op.name), plan)
        )

    def run(self, plan: Plan, operands: Sequence[Any], target: Storage) -> None:
        """Fill `target`: a new storage, or the one that an in-place op's destination lies in."""
        if plan.destination is not None:
            self._prepare_destination(plan, operands, target)
        result = self._compute(plan, operands)
        if plan.destination is None:
            self.store(target, result)

    def run_within_limits(self, plan: Plan, operands: Sequence[Any], target: Storage) -> None:
        """`run`, for a session under a memory limit."""
        self.reserve(plan, operands, target)
        self.run(plan, operands, target)

    def run_several(self, plan: Plan, operands: Sequence[Any], targets: Sequence[Storage]) -> None:
        """`run`, for an op with several results."""
        values = [self.operand(x, spec) for x, spec in zip(operands, plan.operands, strict=True)]
        for target in targets:
            self.memory.reserve(plan.op.name, target)
        for target, result in zip(targets, self._call(plan, values), strict=True):
            self.store(target, _checked(plan.op.name, target.spec, result, values))

    def produce(
        self, what: str, routine: Callable[..., Any], refs: Sequence[Ref]
    ) -> tuple[Any, list[Storage]]:
        """Run an `Unshaped` routine, and put each of its results in a new storage."""
        slots, results = routine(self._libraries, *map(self.read, refs))
        storages = []
        for value, spec, is_scalar in results:
            kind = RankZero.SCALAR if is_scalar else RankZero.ARRAY
            storages.append(storage := new_storage(kind.result(spec.shape, spec.dtype)))
            storage.claim()  # It is too late to cancel.
            self.memory.reserve(what, storage)
            self.store(storage, value)
        return slots, storages

    def reserve(self, plan: Plan, operands: Sequence[Any], target: Storage) -> None:
        """Charge for an op's new result, or raise `OutOfMemory`."""
        if plan.destination is None:
            for operand in operands:  # An earlier failure is the first cause.
                if isinstance(operand, Storage | View):
                    self._data(storage_of(operand))
            self.memory.reserve(plan.op.name, target)

    def can_fuse(self, plan: Plan) -> bool:
        """Whether the op would run on the arrays that a loop takes."""
        return True

    def is_spare(self, storage: Storage) -> bool:
        """Whether the buffer of a storage that nobody holds may take another's values."""
        return False

    def can_run_over(self, plan: Plan) -> bool:
        """Whether `run_over` takes this plan."""
        return False

    def run_over(
        self, spare: Storage, plan: Plan, operands: Sequence[Any], target: Storage
    ) -> None:
        """`run`, into the buffer of an operand that is spare and has the result's spec."""
        into_spare = plan_for(plan.op, plan.attributes, True, *plan.operands, plan.result)
        self.run(into_spare, (*operands, spare), spare)
        data = spare.data
        self.memory.release(spare)
        self.store(target, data)

    def read(self, ref: Ref) -> Any:
        """The back end's own value for a storage or a view, uncopied."""
        data = self._data(storage_of(ref))
        return self.session.view(data, *ref.layout) if isinstance(ref, View) else data

    def snapshot(self, ref: Ref) -> HostArray:
        """A private, writable copy on the host."""
        value = self.read(ref)
        array = np.asarray(self.session.download(value))
        _check_result("download", ref.spec, array)
        return _private(array, [value])

    def truth_of(self, ref: Ref) -> bool:
        """The value of a bool of rank 0, at once."""
        return bool(np.asarray(self.session.download(self.read(ref))))

    def snapshot_on_device(self, ref: Ref) -> Any:
        """A private copy, which stays in GPU memory if the executor `takes_gpu_arrays`."""
        return self.snapshot(ref)

    def snapshot_into(self, ref: Ref, into: HostArray) -> HostArray:
        """A snapshot. It is written into `into`, in that array's dtype, if that saves a copy."""
        return self.snapshot(ref)

    def export(self, ref: Ref, dtype: DType) -> Any:
        """A payload for a transfer: a copy, in `dtype`, that `receive` takes over."""
        array = self.snapshot(ref)
        return array if array.dtype == dtype else convert(array, dtype)

    def export_on_device(self, ref: Ref, dtype: DType) -> Any:
        """`export`, for a target that `takes_gpu_arrays`."""
        return self.export(ref, dtype)

    def pace(self) -> None:
        """Called between the pieces of a large upload, so that staged copies do not pile up."""

    def receive(self, payload: Any, target: Storage) -> None:
        self.run(upload_plan(target.spec), [payload], target)

    def share(self, storage: Storage) -> Any:
        """A payload for a transfer of frozen storage within the device, which copies nothing."""
        self.freeze(storage)
        data = self._data(storage)
        self.memory.share(storage)
        return data, storage.shared

    def receive_shared(self, payload: Any, target: Storage) -> None:
        target.data, target.shared = payload
        self.memory.share(target)

    def freeze(self, storage: Storage) -> None:
        storage.sealed = True

    def convert(self, storage: Storage, strided: bool) -> None:
        """Change the representation, on a back end that has two."""

    def inspect(self, storage: Storage) -> Held:
        is_list = isinstance(self._data(storage), ListArray)
        return Held(storage.spec, is_list, storage.pinned, 0.0, fixed=True)

    def fail(self, storage: Storage, failure: Failure) -> None:
        """Fail a storage and free it, unless it has already failed or holds frozen values."""
        if storage.failure is None and not (storage.sealed and storage.data is not None):
            storage.failure = failure
            self.memory.failed.record(storage, 0)
            self.memory.release(storage)

    def classify(self, what: str, error: BaseException) -> BaseException:
        """Turn a GPU library's error into one of ours. Some mean that the device is lost."""
        return error if self.queue is None else self.queue.failed(what, error)

    def require_writable(self, what: str, storage: Storage) -> None:
        """The sender has checked this, but another thread's freeze may have been queued first."""
        if storage.sealed:
            raise InvalidArgument(f"{what}: the destination {storage.spec} was frozen meanwhile")

    def _data(self, storage: Storage) -> Any:
        if storage.data is None:
            if storage.failure is None:
                raise RuntimeStateError(f"the storage of {storage.spec} was released")
            raise Upstream(storage.failure)
        return storage.data

    def operand(self, operand: Any, spec: Spec) -> Any:
        if spec.role is Role.TENSOR:
            return self.read(operand)
        return self.session.upload(operand) if spec.role is Role.HOST else operand

    def store(self, target: Storage, data: Any) -> None:
        target.data = data
        self.memory.own.record(target, target.spec.nbytes)

    def _prepare_destination(self, plan: Plan, operands: Sequence[Any], target: Storage) -> None:
        self.require_writable(plan.op.name, target)
        if target.failure is None:
            return
        assert plan.destination is not None
        covered = plan.overwrites and plan.operands[plan.destination].size == target.spec.size
        refs = [storage_of(x) for x in operands if isinstance(x, Storage | View)]
        if covered and refs.count(target) == 1:
            # Every element is about to be replaced, so the failure ends here.
            zeros = plan_for(ops.ZEROS, (target.spec.shape, target.spec.dtype), False)
            self.run_within_limits(zeros, (), target)
            target.token = target.failure = None
            self.store(target, target.data)  # It has had an entry since it failed.

    def _compute(self, plan: Plan, operands: Sequence[Any]) -> Any:
        values = list(map(self.operand, operands, plan.operands))
        if plan.op is ops.UPLOAD:
            result, values = values[0], []
        else:
            result = self._call(plan, values)
        if plan.destination is not None:
            return None
        return _checked(plan.op.name, plan.result, result, values)

    def _call(self, plan: Plan, values: list[Any]) -> Any:
        if plan.op.is_routine:
            return self._routine(plan)(*values)
        return call_plan(self.session, plan, values)


def upload_plan(spec: Spec) -> Plan:
    return plan_for(ops.UPLOAD, (), False, spec_of(spec.shape, spec.dtype, Role.HOST))


def _checked(what: str, spec: Spec, result: Any, operands: list[Any]) -> Any:
    """A back end's result, as a value that a storage may keep."""
    _check_result(what, spec, result)
    is_numpy = isinstance(result, np.ndarray | np.generic)
    return _private(np.asarray(result), operands) if is_numpy else result


def _check_result(what: str, spec: Spec, result: Any) -> None:
    """Check a result from a user's back end against its spec, if it has a shape or a dtype."""
    shape, dtype = getattr(result, "shape", spec.shape), getattr(result, "dtype", None)
    if result is None:
        raise BackendError(f"{what}: the back end gave None where {spec} is due")
    if tuple(shape) != spec.shape or (isinstance(dtype, np.dtype) and dtype != spec.dtype):
        raise BackendError(f"{what}: the back end gave {dtype}{list(shape)} where {spec} is due")


def _private(array: HostArray, sources: list[Any]) -> HostArray:
    """`array`, copied unless it is compact, writable and apart from its sources."""
    aliased = any(isinstance(x, np.ndarray) and np.may_share_memory(array, x) for x in sources)
    if aliased or not (array.flags.c_contiguous and array.flags.writeable):
        return np.array(array, order="C")
    return array
