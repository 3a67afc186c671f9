"""Session: checks each op against the op table on the caller's thread, then queues it."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from tensact.actors.core.address import Address
from tensact.actors.core.futures import Future
from tensact.actors.core.replies import Waiter, seconds
from tensact.actors.core.scheduling import scheduling
from tensact.actors.core.unseen_errors import raise_first
from tensact.actors.session.mailbox import Mailbox, send_pair
from tensact.actors.session.messages import (
    Compute,
    ComputeSeveral,
    Freeze,
    Receive,
    Send,
    Submit,
    Sync,
)
from tensact.actors.session.transfer import Transfer
from tensact.backends.cpu.conversion import convert_into
from tensact.backends.cuda import interop
from tensact.backends.cuda.copies import Handover
from tensact.backends.execution.executor import upload_plan
from tensact.closable import Closable, Closed
from tensact.interrupt import in_thread
from tensact.pending_copies import PendingCopies
from tensact.progress import Report
from tensact.quantization import Per
from tensact.tensor import Tensor, require_tensor
from tensact.tensors import arguments, dtypes, foreign, ops
from tensact.tensors.dtypes import DType, HostArray
from tensact.tensors.errors import InvalidArgument
from tensact.tensors.host import host_array
from tensact.tensors.layout import overlaps_compact
from tensact.tensors.memory import MemoryKind, special_kind
from tensact.tensors.ops import Operations
from tensact.tensors.ops.definition import Attributes
from tensact.tensors.plan import Plan, check_destination, overlap_error, plan_for
from tensact.tensors.rank_zero import RankZero, ScalarSpec
from tensact.tensors.spec import WEAK_SPECS, Role, Spec, spec_of
from tensact.tensors.storage import Ref, Storage, View, layout_of, storage_of

if TYPE_CHECKING:
    from tensact.device import Device

R = TypeVar("R")

_blank = object.__new__


class Session(Operations[Tensor], Closable):
    """Owns tensors, and runs their ops in the order sent. Any thread may use it."""

    def __init__(self, device: "Device", mailbox: Mailbox, threads: int | None = None) -> None:
        self._device = device
        self._threads = threads
        self._mailbox = mailbox
        self._copies = PendingCopies(mailbox.unseen)
        mailbox.drain_when_dropped(self)

    @property
    def name(self) -> str:
        """How errors and statistics refer to it."""
        return self._mailbox.name

    @property
    def device(self) -> "Device":
        return self._device

    def __repr__(self) -> str:
        return f"Session({self.name!r})"

    def tensor(
        self, data: Any, dtype: DTypeLike | None = None, *, memory: MemoryKind | None = None
    ) -> Tensor:
        """A tensor with a copy of `data`, which the caller may overwrite once this returns.

        `data` may be in GPU memory: a CuPy array, or whatever has DLPack or the CUDA array
        interface. On a GPU, `memory` is "device" (the default), "pinned" or "managed".
        """
        if isinstance(data, Tensor):
            raise InvalidArgument(f"tensor: {data!r} is one already; copy it with .to(session)")
        wanted = None if dtype is None else dtypes.resolve_dtype("tensor", dtype)
        if memory is not None:
            memory = self._memory_kind("tensor", memory)
        if type(data) is not np.ndarray and interop.is_on_gpu(
            data := foreign.plain("tensor", data)
        ):
            copy = interop.capture("tensor", data, wanted, not self._mailbox.is_native_cuda)
        else:
            source = host_array("tensor", data, wanted)
            copy = self._copied(source, source.dtype if wanted is None else wanted)
        array = copy.data if isinstance(copy, Handover) else copy
        plan = upload_plan(spec_of(array.shape, array.dtype))
        return self._allocate(plan, [copy], memory)

    def _create(
        self, op: ops.Op, operands: Sequence[Any], attributes: Attributes, memory: MemoryKind | None
    ) -> Tensor:
        if memory is None:
            return self._apply(op, operands, attributes)
        kind = self._memory_kind(op.name, memory)
        scalars = [arguments.require_scalar(op.name, "a value", x) for x in operands]
        plan = plan_for(op, attributes, False, *(spec for spec, _ in scalars))
        values = [value for _, value in scalars]
        plan.convert_scalars(values)
        return self._allocate(plan, values, kind)

    def _memory_kind(self, what: str, memory: MemoryKind) -> MemoryKind | None:
        return special_kind(what, memory, self._device.name, self._mailbox.gpu is not None)

    def _allocate(self, plan: Plan, values: list[Any], memory: MemoryKind | None) -> Tensor:
        storage = Storage(plan.result)
        storage.memory = memory
        storage.ticket = self._mailbox.send(Compute(plan, values, storage), plan.cost)
        return Tensor(self, storage)

    def _copied(self, source: HostArray, dtype: DType) -> HostArray:
        copy = self._mailbox.stage(spec_of(source.shape, dtype))
        convert_into(source, copy)
        return copy

    def load(
        self,
        path: str | os.PathLike[str],
        dtype: DTypeLike | None = None,
        *,
        quantize: Per | None = None,
        progress: bool | Report | None = False,
    ) -> dict[str, Tensor]:
        """The tensors of a safetensors file, sharded index or model folder, or of .npy or .npz.

        Floating tensors are converted to `dtype`. With `quantize`, "tensor" or "row", those of rank
        2 or more become scaled float8, each with its scale under its name plus "_scale".
        `progress` is True for a bar, or a function of the bytes read and their total.
        """
        from tensact.checkpoint_load import Load

        return Load(self, path, dtype, quantize, progress).run()

    async def aload(
        self,
        path: str | os.PathLike[str],
        dtype: DTypeLike | None = None,
        *,
        quantize: Per | None = None,
        progress: bool | Report | None = False,
    ) -> dict[str, Tensor]:
        """`load`, without blocking the event loop. Cancelling the await stops the load."""
        from tensact.checkpoint_load import Load

        return await in_thread(Load(self, path, dtype, quantize, progress).run)

    def sync(self, timeout: float | None = None) -> None:
        """Wait for all ops sent so far, then raise the first error that nobody has seen, once.

        That covers the copies that were given this session as their context.
        """
        waiter: Waiter[None] = Waiter("sync", timeout)
        self._mailbox.post(Sync(self._copies.before(waiter)))
        waiter.wait()
        raise_first(self._mailbox.unseen.take())

    async def async_sync(self, timeout: float | None = None) -> None:
        """`sync`, without blocking the event loop."""
        import asyncio

        future: Future[None] = Future()
        async with asyncio.timeout(seconds("async_sync", timeout)):
            self._mailbox.post(Sync(self._copies.before(future)))
            await future
        raise_first(self._mailbox.unseen.take())

    async def ready(self) -> None:
        """Wait until there is room for one more op, as large as any now queued or just refused."""
        await self._mailbox.ready()

    def submit(
        self, fn: Callable[..., R], /, *tensors: Tensor, writes: Tensor | Iterable[Tensor] = ()
    ) -> Future[R]:
        """Run `fn(backend_session, *arrays)` on the session's thread, in order.

        The arrays are read-only views of `tensors`, but for those named in `writes`. The future
        gives what `fn` returns or raises, never an alias of a tensor, and can be awaited.
        """
        if not callable(fn):
            raise InvalidArgument(f"submit: {type(fn).__name__} is not callable")
        refs = [self._own("submit", tensor) for tensor in tensors]
        if not isinstance(writes, Iterable):
            raise InvalidArgument(f"submit: writes must list tensors, not {writes!r}")
        written = [
            self._own("submit", t) for t in ([writes] if isinstance(writes, Tensor) else writes)
        ]
        for ref in written:
            if ref not in refs:
                raise InvalidArgument(f"submit: {ref.spec} is in writes, but is not an argument")
            self._check_writable("submit", ref)
        future: Future[R] = Future()
        ticket = self._mailbox.send(Submit(future, fn, refs, [ref in written for ref in refs]), 0)
        for storage in map(storage_of, written):
            storage.note_write(ticket)
        return future

    def call(self, kernel: Any, /, *tensors: Any, out: Any = None, **scalars: Any) -> Any:
        """Run a kernel, or the one registered under a name, on its inputs and scalars.

        Gives its output, or a tuple of them; or, if it has none, what it updates in place.
        """
        from tensact.kernel_calls import send_call

        return send_call(self, kernel, tensors, out, scalars)

    def _binary(self, op: ops.Op, x: Any, y: Any, out: Tensor | None = None) -> Tensor:
        """The commonest op of all, on two of our own tensors, needs no loop and no list."""
        if out is not None or type(x) is not Tensor or type(y) is not Tensor:
            return self._apply(op, (x, y), (), out)
        if x._session is not self or y._session is not self:
            return self._apply(op, (x, y))
        x, y = x._ref, y._ref
        plan = plan_for(op, (), False, x.spec, y.spec)
        # Filled in here, because calling their __init__ is a tenth of the cost of sending.
        message, tensor = _blank(Compute), _blank(Tensor)
        message.plan, message.operands, tensor._session = plan, (x, y), self
        message.target = tensor._ref = storage = Storage(plan.result)
        storage.ticket = self._mailbox.send(message, plan.cost)
        return tensor

    def _apply(
        self,
        op: ops.Op,
        operands: Sequence[Any],
        attributes: Attributes = (),
        out: Tensor | None = None,
    ) -> Tensor:
        if out is not None:
            operands = (*operands, out)
        specs = []
        values: list[Any] = []
        for operand in operands:
            if type(operand) is Tensor and operand._session is self:
                operand = operand._ref
                spec = operand.spec
            elif type(operand) in WEAK_SPECS:
                spec = WEAK_SPECS[type(operand)]
            else:
                spec, operand = self._other_operand(op.name, operand)
            specs.append(spec)
            values.append(operand)
        plan = plan_for(op, attributes, out is not None, *specs)
        if plan.scalars:
            plan.convert_scalars(values)
        if plan.destination is not None:
            self._send_in_place(plan, values, plan.destination)
            destination: Tensor = operands[plan.destination]
            return destination
        storage = Storage(plan.result)
        storage.ticket = self._mailbox.send(Compute(plan, values, storage), plan.cost)
        return Tensor(self, storage)

    def _apply_several(
        self, op: ops.Op, operands: Sequence[Any], attributes: Attributes = ()
    ) -> list[Tensor]:
        described = [self._other_operand(op.name, operand) for operand in operands]
        plan = plan_for(op, attributes, False, *(spec for spec, _ in described))
        values, targets = [value for _, value in described], list(map(Storage, plan.results))
        plan.convert_scalars(values)
        ticket = self._mailbox.send(ComputeSeveral(plan, values, targets), plan.cost)
        for storage in targets:
            storage.ticket = ticket
        return [Tensor(self, storage) for storage in targets]

    def _send_in_place(self, plan: Plan, values: list[Any], index: int) -> None:
        storage, disjoint = values[index], plan.op.disjoint
        # A whole tensor that is not frozen can be written, and no other whole tensor overlaps it.
        if (
            type(storage) is not Storage
            or storage.frozen
            or (disjoint is not None and (type(x := values[disjoint]) is View or x is storage))
        ):
            storage = self._check_in_place(plan, values, index)
        storage.note_write(self._mailbox.send(Compute(plan, values, storage), plan.cost))

    def _check_in_place(self, plan: Plan, values: list[Any], index: int) -> Storage:
        op, destination = plan.op, values[index]
        if plan.operands[index].role is not Role.TENSOR:
            raise InvalidArgument(f"{op.name}: the destination must be a Tensor")
        storage = self._check_writable(op.name, destination, compact=op.disjoint is not None)
        if op.disjoint is not None and plan.operands[op.disjoint].role is Role.TENSOR:
            source = values[op.disjoint]
            if storage_of(source) is storage:
                layouts = layout_of(source), layout_of(destination)
                if overlaps_compact(*layouts):
                    raise overlap_error(op, *layouts)
        return storage

    def _check_writable(self, what: str, ref: Ref, *, compact: bool = False) -> Storage:
        if isinstance(ref, View):
            check_destination(what, ref.layout, compact=compact)
            ref = ref.storage
        if ref.frozen:
            raise InvalidArgument(f"{what}: the destination {ref.spec} is frozen")
        return ref

    def _other_operand(self, what: str, operand: Any) -> tuple[Spec, Any]:
        if isinstance(operand, Tensor):
            return operand._ref.spec, self._own(what, operand)
        scalar = arguments.as_scalar(what, operand)
        if scalar is not None:
            return scalar
        if not isinstance(operand, (np.ndarray, list, tuple, range, *foreign.torch_types())):
            raise InvalidArgument(
                f"{what}: expected a Tensor, a number or an array, not {type(operand).__name__}"
            )
        source = host_array(what, operand)
        array = self._copied(source, source.dtype)
        return spec_of(array.shape, array.dtype, Role.HOST), array

    def _result_of(self, op: ops.Op, operands: Sequence[Any]) -> Spec:
        specs = [self._other_operand(op.name, operand)[0] for operand in operands]
        return plan_for(op, (), False, *specs).result

    def _require_valid(self, op: ops.Op, operands: Sequence[Any]) -> None:
        self._result_of(op, operands)

    def _own(self, what: str, tensor: Tensor) -> Ref:
        require_tensor(what, tensor)
        if tensor._session is not self:
            raise InvalidArgument(
                f"{what}: a {tensor._ref.spec} operand belongs to {tensor._session.name}, not to "
                f"{self.name}; move it with .to(session)"
            )
        return tensor._ref

    def _view(self, op: ops.ViewOp, x: Tensor, argument: Any) -> Tensor:
        """A view is only a layout over the same storage, so no message is sent."""
        ref = self._own(op.name, x)
        self._mailbox.require_open()
        layout = op.rule(layout_of(ref), argument)
        if layout is None:
            return self._view(op, self.astype(x, x.dtype), argument)
        if not layout.shape and op.rank_zero.gives_scalar(ref.spec):
            return self._apply(ops.GET_ELEMENT, (x, 0))
        if type(ref.spec) is ScalarSpec:  # As in NumPy, a scalar has no views.
            ref = self.copy(x)._ref
        return Tensor(self, View(storage_of(ref), layout))

    def _transfer(self, tensor: Tensor, target: "Session", dtype: DTypeLike | None) -> Tensor:
        if not isinstance(target, Session):
            raise InvalidArgument(f"to: expected a Session, not {type(target).__name__}")
        wanted = arguments.dtype_argument("to", dtype, tensor.dtype)
        dtypes.require_convertible("to", tensor.dtype, wanted)
        source, frozen = tensor._ref, storage_of(tensor._ref).frozen
        shares = frozen and wanted == tensor.dtype and target._device is self._device
        if target is self:
            self._mailbox.require_open()
            copy = tensor if shares else self.astype(tensor, wanted)
            return copy.freeze() if frozen else copy
        spec = RankZero.LIKE_OPERAND.result(tensor.shape, wanted, source.spec)
        storage = Storage(storage_of(source).spec if shares else spec)
        storage.frozen = frozen
        if shares:
            storage.memory = storage_of(source).memory
        transfer = Transfer(storage.spec, target._mailbox, shares, self._mailbox.name)
        storage.ticket = send_pair(
            self._mailbox,
            Send(source, transfer),
            target._mailbox,
            Receive(transfer, storage),
            transfer.cost,
        )
        if frozen:
            target._mailbox.post(Freeze(storage))
        is_view = shares and isinstance(source, View)
        return Tensor(target, View(storage, layout_of(source)) if is_view else storage)

    def _close(self, timeout: float | None) -> Closed:
        if not self._copies.elsewhere or self._mailbox.dead is not None:
            return super()._close(timeout)
        start = scheduling.monotonic()
        is_complete = self._copies.wait(timeout)
        left = None if timeout is None else max(0.0, timeout - (scheduling.monotonic() - start))
        closed = super()._close(left)
        if is_complete or closed.lateness is not None:
            return closed
        return closed._replace(lateness=f"{self.name} still had a copy pending after {timeout} s")

    def _begin_close(self) -> Address:
        return self._mailbox
