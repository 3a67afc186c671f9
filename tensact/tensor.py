"""Tensor: the handle to a value that a session holds, or soon will."""

from collections.abc import Callable, Generator, Iterator, Sequence
from numbers import Number
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeAlias

from numpy.typing import DTypeLike

from tensact import numpy_dispatch, subscripts
from tensact.actors.core.address import WAKE
from tensact.actors.core.futures import Future
from tensact.actors.core.replies import Reply, Waiter
from tensact.actors.session.messages import Fetch, FetchOnDevice
from tensact.backends.cuda.interop import DLPACK_CPU, DLPACK_CUDA
from tensact.sender import BaseTensor, Sender
from tensact.tensors import dtypes, foreign, ops
from tensact.tensors.dtypes import HostArray
from tensact.tensors.errors import DTypeMismatch, InvalidArgument, ShapeMismatch, Unsupported
from tensact.tensors.failure import cancellation
from tensact.tensors.ops.definition import ShapeLike, Value
from tensact.tensors.rank_zero import ScalarSpec
from tensact.tensors.storage import Representation, View, storage_of

if TYPE_CHECKING:
    from tensact.session import Session

Operator: TypeAlias = Callable[["Tensor", "Tensor | Value"], "Tensor"]


def _operators(op: ops.Op) -> tuple[Operator, Operator, Operator]:
    """The methods behind `x + other`, `other + x` and `x += other`, for any op of two operands."""

    def forward(self: "Tensor", other: "Tensor | Value") -> "Tensor":
        if type(other) is not Tensor and getattr(other, "__array_ufunc__", True) is None:
            return NotImplemented  # type: ignore[no-any-return]
        return self._sender.binary(op, self, other)

    def reflected(self: "Tensor", other: "Tensor | Value") -> "Tensor":
        return self._sender.apply(op, (other, self))

    is_elementwise = op.kind is ops.Kind.ELEMENTWISE

    def in_place(self: "Tensor", other: "Tensor | Value") -> "Tensor":
        if type(self._ref.spec) is ScalarSpec:  # As in NumPy, Python then computes `x = x + y`.
            return NotImplemented  # type: ignore[no-any-return]
        if is_elementwise:
            try:
                return self._sender.apply(op, (self, other), (), self)
            except (DTypeMismatch, ShapeMismatch):
                pass  # The result may still fit, once it is converted.
        return numpy_dispatch.compute_and_assign(op, (self, other), self)

    return forward, reflected, in_place


def _bitwise_operators(ufunc: str) -> tuple[Operator, Operator, Operator]:
    """`_operators` for `&`, `|` and `^`, which take only bools and mean the logical op."""
    op = numpy_dispatch.logical_op(ufunc, ())

    def checked(operator: Operator) -> Operator:
        def method(self: "Tensor", other: "Tensor | Value") -> "Tensor":
            numpy_dispatch.logical_op(ufunc, (self, other))
            return operator(self, other)

        return method

    forward, _, in_place = map(checked, _operators(op))
    return forward, forward, in_place


class Tensor(BaseTensor):
    """Made by a Session, at once. Its shape and dtype are known; its values come when asked for."""

    __slots__ = ()
    _sender: Sender["Tensor"]
    _session: "Session"

    @property
    def session(self) -> "Session":
        return self._session

    @property
    def memory(self) -> str:
        """The kind of memory that holds it: "host", or on a GPU "device", "pinned" or "managed"."""
        default = "host" if self._sender.mailbox.gpu is None else "device"
        return storage_of(self._ref).memory or default

    @property
    def T(self) -> "Tensor":  # noqa: N802
        """A view with the axes reversed."""
        return self._session.permute_dims(self, range(self.ndim)[::-1])

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, dtype={self.dtype}, session={self._session.name!r})"

    def __reduce__(self) -> NoReturn:
        raise InvalidArgument(f"{self!r} is a handle; to copy its values use get() or copy()")

    def fetch(self) -> Future[HostArray]:
        """Queue a snapshot. The future gives a private, writable array, and can be awaited."""
        future: Future[HostArray] = Future()
        self._request_snapshot(future)
        return future

    def get(self, timeout: float | None = None) -> HostArray:
        """Wait for a snapshot. A timeout abandons only the wait.

        >>> (s.arange(3) + 1).get()
        array([1, 2, 3])
        """
        waiter: Waiter[HostArray] = Waiter("get", timeout)
        self._request_snapshot(waiter)
        return waiter.wait()

    def _request_snapshot(self, reply: Reply, kind: type[Fetch] = Fetch) -> None:
        storage = storage_of(self._ref)
        if storage.cancelled and not storage.rewritten and self._sender.mailbox.dead is None:
            reply.fail(cancellation(f"the op behind {self!r}"))
        else:
            self._sender.mailbox.post(kind(reply, self._ref))

    def __await__(self) -> Generator[Any, None, HostArray]:
        return self.fetch().__await__()

    def item(self) -> Any:
        """Wait for the one element, as a Python number."""
        if self.size != 1:
            raise ShapeMismatch(f"item: shape {self.shape} has {self.size} elements, not 1")
        return self.get().item()

    def done(self) -> bool:
        """Whether every op sent so far that writes it is complete, or has failed."""
        storage, mailbox = storage_of(self._ref), self._sender.mailbox
        settled = storage.cancelled and not storage.rewritten
        return settled or mailbox.done_ops >= storage.ticket or mailbox.dead is not None

    def cancel(self) -> bool:
        """Cancel the op that made this handle, if it has not started. Never blocks."""
        storage, mailbox = self._ref, self._sender.mailbox
        if isinstance(storage, View):
            return False
        if mailbox.dead is None and storage.claim():
            storage.cancelled = True
            mailbox.post(WAKE)  # The session may be parked on it.
        return storage.cancelled

    def to(self, session: "Session", dtype: DTypeLike | None = None) -> "Tensor":
        """A copy on another session. Frozen storage stays frozen, and is shared within a device.

        >>> s.ones(3).to(other).session is other
        True
        """
        return self._sender.transfer(self, session, dtype)

    def freeze(self) -> Self:
        """Make the storage read-only for good, through every view."""
        self._sender.freeze(storage_of(self._ref))
        return self

    def representation(self) -> Representation:
        """How the storage is held, once the ops sent so far have run."""
        return "list" if self._sender.inspect("representation", self._ref).is_list else "strided"

    def astype(self, dtype: DTypeLike) -> "Tensor":
        """A compact copy in `dtype`."""
        return self._session.astype(self, dtype)

    def copy(self) -> "Tensor":
        """A compact copy."""
        return self._session.copy(self)

    def reshape(self, shape: ShapeLike, *more: int) -> "Tensor":
        """The same elements under a new shape: a view where NumPy's is."""
        dimensions: Any = (shape, *more) if more else shape
        return self._session.reshape(self, dimensions)

    def sum(
        self,
        axis: ShapeLike | None = None,
        *,
        dtype: DTypeLike | None = None,
        keepdims: bool = False,
    ) -> "Tensor":
        """The sum over `axis`, or over all axes."""
        return self._session.sum(self, axis, dtype=dtype, keepdims=keepdims)

    def mean(self, axis: ShapeLike | None = None, *, keepdims: bool = False) -> "Tensor":
        """The mean over `axis`, or over all axes."""
        return self._session.mean(self, axis, keepdims=keepdims)

    def max(self, axis: ShapeLike | None = None, *, keepdims: bool = False) -> "Tensor":
        """The greatest value over `axis`, or over all axes."""
        return self._session.max(self, axis, keepdims=keepdims)

    def min(self, axis: ShapeLike | None = None, *, keepdims: bool = False) -> "Tensor":
        """The least value over `axis`, or over all axes."""
        return self._session.min(self, axis, keepdims=keepdims)

    def argmax(self, axis: ShapeLike | None = None, *, keepdims: bool = False) -> "Tensor":
        """The position of the greatest value over `axis`, or over all axes."""
        return self._session.argmax(self, axis, keepdims=keepdims)

    def argmin(self, axis: ShapeLike | None = None, *, keepdims: bool = False) -> "Tensor":
        """The position of the least value over `axis`, or over all axes."""
        return self._session.argmin(self, axis, keepdims=keepdims)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> HostArray:
        if copy is False:
            raise InvalidArgument("asarray: a Tensor gives only snapshots, so copy=False cannot be")
        array = self.get()
        return array if dtype is None else array.astype(dtype, copy=False)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        return numpy_dispatch.call_ufunc(self._session, ufunc.__name__, method, operands, options)

    def __array_function__(self, function: Any, _: Any, given: Any, options: Any) -> Any:
        return numpy_dispatch.call_function(self._session, function, given, options)

    def __dlpack__(self, **options: Any) -> Any:
        if options.get("copy") is False:
            raise BufferError("a Tensor exports only snapshots, so copy=False cannot be")
        own = self.__dlpack_device__()
        wanted = tuple(options.get("dl_device") or own)
        if wanted == (DLPACK_CPU, 0):
            return foreign.to_dlpack(self.get(), options)
        if dtypes.NAMES[self.dtype] in dtypes.FROM_ML_DTYPES:
            raise BufferError(
                f"DLPack export from a GPU has no {self.dtype}; convert it with astype"
            )
        if wanted != own:
            raise BufferError(f"{self!r} is on DLPack device {own}, not {wanted}; use .to(session)")
        waiter: Waiter[Any] = Waiter("__dlpack__")
        self._request_snapshot(waiter, FetchOnDevice)
        # The snapshot is private and complete, so no stream need wait for it, which -1 says.
        return waiter.wait().__dlpack__(stream=-1, max_version=options.get("max_version"))

    def __dlpack_device__(self) -> tuple[int, int]:
        mailbox = self._sender.mailbox
        if mailbox.gpu is not None and mailbox.takes_gpu_arrays:
            return DLPACK_CUDA, mailbox.gpu
        return DLPACK_CPU, 0

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a rank-0 Tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: object) -> NoReturn:
        raise Unsupported("in: this would wait for the tensor; use np.any(tensor == value).item()")

    def __getitem__(self, key: Any) -> "Tensor":
        return subscripts.read(self._sender, self, key)

    def __setitem__(self, key: Any, value: "Tensor | Value") -> None:
        subscripts.write(self._sender, self, key, value)

    def __neg__(self) -> "Tensor":
        return self._sender.apply(ops.NEGATIVE, (self,))

    def __pos__(self) -> "Tensor":
        return numpy_dispatch.positive(self._session, self)

    def __abs__(self) -> "Tensor":
        return self._session.abs(self)

    def __invert__(self) -> "Tensor":
        return self._sender.apply(numpy_dispatch.logical_op("invert", (self,)), (self,))

    __add__, __radd__, __iadd__ = _operators(ops.ADD)
    __sub__, __rsub__, __isub__ = _operators(ops.SUBTRACT)
    __mul__, __rmul__, __imul__ = _operators(ops.MULTIPLY)
    __truediv__, __rtruediv__, __itruediv__ = _operators(ops.DIVIDE)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(ops.FLOOR_DIVIDE)
    __mod__, __rmod__, __imod__ = _operators(ops.REMAINDER)
    __matmul__, __rmatmul__, __imatmul__ = _operators(ops.MATMUL)
    __and__, __rand__, __iand__ = _bitwise_operators("bitwise_and")
    __or__, __ror__, __ior__ = _bitwise_operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _bitwise_operators("bitwise_xor")
    __rpow__, __ipow__ = _operators(ops.POW)[1:]

    def __pow__(self, other: "Tensor | Value") -> "Tensor":
        if type(other) is int and other == 2 and self.dtype != dtypes.BOOL:  # As NumPy does.
            return self._sender.binary(ops.MULTIPLY, self, self)
        return self._sender.binary(ops.POW, self, other)

    def __lt__(self, other: "Tensor | Value") -> "Tensor":
        return self._session.less(self, other)

    def __le__(self, other: "Tensor | Value") -> "Tensor":
        return self._session.less_equal(self, other)

    def __gt__(self, other: "Tensor | Value") -> "Tensor":
        return self._session.greater(self, other)

    def __ge__(self, other: "Tensor | Value") -> "Tensor":
        return self._session.greater_equal(self, other)

    def __eq__(self, other: Any) -> "Tensor":  # type: ignore[override]
        return self._session.equal(self, other) if _holds_numbers(other) else NotImplemented

    def __ne__(self, other: Any) -> "Tensor":  # type: ignore[override]
        return self._session.not_equal(self, other) if _holds_numbers(other) else NotImplemented

    __hash__ = object.__hash__


def _holds_numbers(other: object) -> bool:
    """Whether `==` passes `other` to the op, which may refuse it. Python would just say False."""
    if isinstance(other, (int, float, Tensor, Number)) or hasattr(type(other), "__array__"):
        return True
    return isinstance(other, Sequence) and not isinstance(other, str | bytes)
