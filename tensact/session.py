"""Session: the handle through which an app makes tensors, sends work and waits for it."""

import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from tensact.actors.core.address import Address
from tensact.actors.core.futures import Future
from tensact.actors.core.replies import Waiter, seconds
from tensact.actors.core.scheduling import Deadline
from tensact.actors.core.unseen_errors import raise_first
from tensact.actors.session.mailbox import Mailbox
from tensact.actors.session.messages import Compute, Submit, Sync
from tensact.actors.supervision.supervisor import DeviceSlot
from tensact.backends.cuda import interop
from tensact.backends.cuda.copies import Handover
from tensact.backends.execution.executor import upload_plan
from tensact.closable import Closable, Closed
from tensact.einops_backend import offer_to_einops
from tensact.interrupt import in_thread
from tensact.progress import Report
from tensact.quantization import Per
from tensact.sender import BaseSession, check_writable
from tensact.sparse import SparseMatrix, upload_sparse
from tensact.tensor import Tensor
from tensact.tensors import arguments, dtypes, foreign, ops
from tensact.tensors.errors import InvalidArgument
from tensact.tensors.host import host_array
from tensact.tensors.memory import MemoryKind, special_kind
from tensact.tensors.ops.definition import Attributes
from tensact.tensors.plan import Plan, plan_for
from tensact.tensors.spec import spec_of
from tensact.tensors.storage import new_storage, storage_of

if TYPE_CHECKING:
    from tensact.async_uploads import AsyncUploads
    from tensact.device import Device
    from tensact.recordings.recording import Recording

R = TypeVar("R")


class Session(BaseSession[Tensor], Closable):
    """Owns tensors, and runs their ops in the order sent. Any thread may use it."""

    def __init__(
        self, device: "Device", slot: DeviceSlot, mailbox: Mailbox, threads: int | None
    ) -> None:
        super().__init__(Tensor, mailbox, slot)
        self._device = device
        self._threads = threads
        # Weak, since the namespace holds the session, which closes when the app drops both.
        self._namespace: Callable[[], Any] = lambda: None
        self._uploads: AsyncUploads | None = None
        offer_to_einops()

    @property
    def name(self) -> str:
        """How errors and statistics refer to it."""
        return self._mailbox.name

    @property
    def device(self) -> "Device":
        return self._device

    @property
    def xp(self) -> Any:
        """NumPy's and the Array API's names, with every array that they make on this session.

        >>> s.xp.linspace(0, 1, 3).get()
        array([0. , 0.5, 1. ])
        """
        if (namespace := self._namespace()) is None:
            from tensact.numpy_api.namespace import Namespace

            self._namespace = weakref.ref(namespace := Namespace(self, Tensor))
        return namespace

    def __repr__(self) -> str:
        return f"Session({self.name!r})"

    def tensor(
        self, data: Any, dtype: DTypeLike | None = None, *, memory: MemoryKind | None = None
    ) -> Tensor:
        """A tensor with a copy of `data`, which the caller may overwrite once this returns.

        `data` may be in GPU memory: a CuPy array, or whatever has DLPack or the CUDA array
        interface. On a GPU, `memory` is "device" (the default), "pinned" or "managed".

        >>> s.tensor([[1, 2, 3], [4, 5, 6]], "float32").shape
        (2, 3)
        """
        return self._sender.create(*self._captured(data, dtype, memory))

    async def atensor(
        self, data: Any, dtype: DTypeLike | None = None, *, memory: MemoryKind | None = None
    ) -> Tensor:
        """`tensor`, which blocks the event loop neither for room nor for a large copy.

        Leave `data` unchanged until the await has ended, whether it returns, raises or is
        cancelled. Only an await that returns has queued anything. With `on_full="raise"`, a full
        session raises `Overloaded`. Data in GPU memory is read on the loop, as `tensor` reads it.
        """
        if self._uploads is None:
            from tensact.async_uploads import AsyncUploads

            self._uploads = AsyncUploads(self._mailbox)

        def capture() -> Compute:
            plan, values, kind = self._captured(data, dtype, memory)
            storage = new_storage(plan.result)
            storage.memory = kind
            return Compute(plan, values, storage)

        return self._sender.handle((await self._uploads.send(data, capture)).target)

    def _captured(
        self, data: Any, dtype: DTypeLike | None, memory: MemoryKind | None
    ) -> tuple[Plan, list[Any], MemoryKind | None]:
        """Check an upload and copy its data. Gives its plan, operands and kind of memory."""
        if isinstance(data, Tensor):
            raise InvalidArgument(f"tensor: {data!r} is one already; copy it with .to(session)")
        wanted = None if dtype is None else dtypes.resolve_dtype("tensor", dtype)
        if memory is not None:
            memory = self._memory_kind("tensor", memory)
        if type(data) is not np.ndarray and interop.is_on_gpu(
            data := foreign.plain("tensor", data)
        ):
            copy = interop.capture("tensor", data, wanted, not self._mailbox.takes_gpu_arrays)
        else:
            source = host_array("tensor", data, wanted)
            copy = self._sender.staged(source, source.dtype if wanted is None else wanted)
        array = copy.data if isinstance(copy, Handover) else copy
        return upload_plan(spec_of(array.shape, array.dtype)), [copy], memory

    def sparse(self, matrix: Any, dtype: DTypeLike | None = None) -> SparseMatrix:
        """A copy of a SciPy sparse matrix or array of any format, in compressed sparse rows."""
        return upload_sparse(self, matrix, dtype)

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
        return self._sender.create(plan, values, kind)

    def _memory_kind(self, what: str, memory: MemoryKind) -> MemoryKind | None:
        return special_kind(what, memory, self._device.name, self._mailbox.gpu is not None)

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

        >>> np.savez("model.npz", weight=np.eye(2))
        >>> s.load("model.npz", "float16")["weight"].dtype
        dtype('float16')
        """
        from tensact.checkpoint_load import Load

        return Load(self._sender, self._threads, path, dtype, quantize, progress).run()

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

        return await in_thread(
            Load(self._sender, self._threads, path, dtype, quantize, progress).run
        )

    def sync(self, timeout: float | None = None) -> None:
        """Wait for all ops sent so far, then raise the first error that nobody has seen, once.

        That covers the copies that were given this session as their context.

        >>> x = s.ones(3) * 2
        >>> s.sync()
        >>> x.done()
        True
        """
        waiter: Waiter[None] = Waiter("sync", timeout)
        self._mailbox.post(Sync(self._sender.copies.before(waiter)))
        waiter.wait()
        raise_first(self._mailbox.unseen.take())

    async def async_sync(self, timeout: float | None = None) -> None:
        """`sync`, without blocking the event loop."""
        import asyncio

        future: Future[None] = Future()
        async with asyncio.timeout(seconds("async_sync", timeout)):
            self._mailbox.post(Sync(self._sender.copies.before(future)))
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

        >>> s.submit(lambda backend, x: float(np.median(x)), s.arange(5)).result()
        2.0
        """
        if not callable(fn):
            raise InvalidArgument(f"submit: {type(fn).__name__} is not callable")
        refs = [self._sender.own("submit", tensor) for tensor in tensors]
        if not isinstance(writes, Iterable):
            raise InvalidArgument(f"submit: writes must list tensors, not {writes!r}")
        writes = [writes] if isinstance(writes, Tensor) else writes
        written = [self._sender.own("submit", tensor) for tensor in writes]
        for ref in written:
            if ref not in refs:
                raise InvalidArgument(f"submit: {ref.spec} is in writes, but is not an argument")
            check_writable("submit", ref)
        future: Future[R] = Future()
        ticket = self._mailbox.send(Submit(future, fn, refs, [ref in written for ref in refs]), 0)
        for storage in map(storage_of, written):
            storage.note_write(ticket)
        return future

    def call(self, kernel: Any, /, *tensors: Any, out: Any = None, **scalars: Any) -> Any:
        """Run a kernel, or the one registered under a name, on its inputs and scalars.

        Gives its output, or a tuple of them; or, if it has none, what it updates in place.

        >>> def double(out: ta.OutputTensor, x: ta.InputTensor):
        ...     ta.foreach(lambda i: 2 * x[i], out)
        >>> s.call(double, s.arange(3)).get()
        array([0, 2, 4])
        """
        from tensact.kernel_calls import send_call

        return send_call(self._sender, kernel, tensors, out, scalars)

    def record(self, fn: Callable[..., Any], /, *args: Any) -> "Recording":
        """Run `fn(*args)` once, on stand-ins, and give a function that sends its ops as one.

        Nothing is computed or changed until that is called, with arguments of the same shapes and
        dtypes. Tensors, NumPy arrays and numbers among them are inputs of each call. If `fn`
        changes Python state that it also reads, it is run again, and must send the same ops.

        >>> step = s.record(lambda x, rate: x - rate * x, s.ones(2), 0.5)
        >>> step(s.ones(2), 0.25).get()
        array([0.75, 0.75])
        """
        from tensact.recordings.recording import Recording

        return Recording(self._sender, fn, args)

    def while_loop(self, cond: Callable[[Any], Any], body: Callable[[Any], Any], state: R) -> R:
        """`while cond(state): state = body(state)`, all on the session, as one op.

        Each function runs once, as in `record`. The state is copied first, and its numbers become
        tensors. It must keep its nesting, shapes and dtypes.

        >>> s.while_loop(lambda n: n < 100, lambda n: n * 2, 1).item()
        128
        """
        from tensact.recordings.while_loop import while_loop

        final: R = while_loop(self, cond, body, state)
        return final

    def _close(self, timeout: float | None) -> Closed:
        """First wait for this context's copies that end on other sessions."""
        if not self._sender.copies.elsewhere or self._mailbox.dead is not None:
            return super()._close(timeout)
        deadline = Deadline(timeout)
        is_complete = self._sender.copies.wait(timeout)
        closed = super()._close(deadline.left())
        if is_complete or closed.lateness is not None:
            return closed
        return closed._replace(lateness=f"{self.name} still had a copy pending after {timeout} s")

    def _begin_close(self) -> Address:
        return self._mailbox
