"""Tensor: the handle to a value that a session holds, or soon will."""

import numbers
from collections.abc import Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np
from numpy.typing import DTypeLike

from tensact import numpy_dispatch, subscripts
from tensact.actors.core.address import WAKE
from tensact.actors.core.futures import Future
from tensact.actors.core.replies import Reply, Waiter
from tensact.actors.session.messages import Fetch, FetchOnDevice, Freeze, Inspect
from tensact.backends.cuda.interop import DLPACK_CPU, DLPACK_CUDA
from tensact.tensors import dtypes, foreign, ops
from tensact.tensors.dtypes import DType, HostArray
from tensact.tensors.errors import InvalidArgument, ShapeMismatch, Unsupported
from tensact.tensors.failure import cancellation
from tensact.tensors.host import Handle
from tensact.tensors.ops.definition import ShapeLike, Value
from tensact.tensors.policy import Held
from tensact.tensors.spec import Shape
from tensact.tensors.storage import Ref, Representation, View, storage_of

if TYPE_CHECKING:
    from tensact.session import Session


class Tensor(Handle):
    """Made by a Session, at once. Its shape and dtype are known; its values come when asked for."""

    __slots__ = ("__weakref__", "_ref", "_session")

    def __init__(self, session: "Session", ref: Ref) -> None:
        self._session = session
        self._ref = ref

    @property
    def shape(self) -> Shape:
        return self._ref.spec.shape

    @property
    def dtype(self) -> DType:
        return self._ref.spec.dtype

    @property
    def size(self) -> int:
        return self._ref.spec.size

    @property
    def ndim(self) -> int:
        return len(self._ref.spec.shape)

    @property
    def session(self) -> "Session":
        return self._session

    @property
    def memory(self) -> str:
        """The kind of memory that holds it: "host", or on a GPU "device", "pinned" or "managed"."""
        default = "host" if self._session._mailbox.gpu is None else "device"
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
        """Wait for a snapshot. A timeout abandons only the wait."""
        waiter: Waiter[HostArray] = Waiter("get", timeout)
        self._request_snapshot(waiter)
        return waiter.wait()

    def _request_snapshot(self, reply: Reply, kind: type[Fetch] = Fetch) -> None:
        storage = storage_of(self._ref)
        if storage.cancelled and not storage.rewritten and self._session._mailbox.dead is None:
            reply.fail(cancellation(f"the op behind {self!r}"))
        else:
            self._session._mailbox.post(kind(reply, self._ref))

    def __await__(self) -> Generator[Any, None, HostArray]:
        return self.fetch().__await__()

    def item(self) -> Any:
        """Wait for the one element, as a Python number."""
        if self.size != 1:
            raise ShapeMismatch(f"item: shape {self.shape} has {self.size} elements, not 1")
        return self.get().item()

    def done(self) -> bool:
        """Whether every op sent so far that writes it is complete, or has failed."""
        storage, mailbox = storage_of(self._ref), self._session._mailbox
        settled = storage.cancelled and not storage.rewritten
        return settled or mailbox.done_ops >= storage.ticket or mailbox.dead is not None

    def cancel(self) -> bool:
        """Cancel the op that made this handle, if it has not started. Never blocks."""
        storage, mailbox = self._ref, self._session._mailbox
        if isinstance(storage, View):
            return False
        if mailbox.dead is None and storage.claim():
            storage.cancelled = True
            mailbox.post(WAKE)  # The session may be parked on it.
        return storage.cancelled

    def to(self, session: "Session", dtype: DTypeLike | None = None) -> "Tensor":
        """A copy on another session. Frozen storage stays frozen, and is shared within a device."""
        return self._session._transfer(self, session, dtype)

    def freeze(self) -> Self:
        """Make the storage read-only for good, through every view."""
        storage, mailbox = storage_of(self._ref), self._session._mailbox
        mailbox.require_open()
        if not storage.frozen:
            storage.frozen = True
            mailbox.post(Freeze(storage))
        return self

    def representation(self) -> Representation:
        """How the storage is held, once the ops sent so far have run."""
        return "list" if self._inspect("representation").is_list else "strided"

    def _inspect(self, what: str) -> Held:
        waiter: Waiter[Held] = Waiter(what)
        self._session._mailbox.post(Inspect(waiter, storage_of(self._ref)))
        return waiter.wait()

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

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> "Tensor":
        return numpy_dispatch.call_ufunc(self, ufunc.__name__, method, operands, options)

    def __array_function__(self, function: Any, _: Any, given: Any, options: Any) -> Any:
        return numpy_dispatch.call_function(self, function, given, options)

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
        mailbox = self._session._mailbox
        if mailbox.gpu is not None and mailbox.is_native_cuda:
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
        return subscripts.read(self, key)

    def __setitem__(self, key: Any, value: "Tensor | Value") -> None:
        subscripts.write(self, key, value)

    def __neg__(self) -> "Tensor":
        return self._session._apply(ops.NEGATIVE, (self,))

    def __pos__(self) -> "Tensor":
        return numpy_dispatch.positive(self._session, self)

    def __abs__(self) -> "Tensor":
        return self._session.abs(self)

    def __invert__(self) -> "Tensor":
        return self._bitwise("invert", self)

    def __add__(self, other: "Tensor | Value") -> "Tensor":
        return self._session._binary(ops.ADD, self, other)

    def __radd__(self, other: Value) -> "Tensor":
        return self._session._apply(ops.ADD, (other, self))

    def __iadd__(self, other: "Tensor | Value") -> "Tensor":
        return numpy_dispatch.augmented(self, "add", other)

    def __sub__(self, other: "Tensor | Value") -> "Tensor":
        return self._session._binary(ops.SUBTRACT, self, other)

    def __rsub__(self, other: Value) -> "Tensor":
        return self._session._apply(ops.SUBTRACT, (other, self))

    def __isub__(self, other: "Tensor | Value") -> "Tensor":
        return numpy_dispatch.augmented(self, "subtract", other)

    def __mul__(self, other: "Tensor | Value") -> "Tensor":
        return self._session._binary(ops.MULTIPLY, self, other)

    def __rmul__(self, other: Value) -> "Tensor":
        return self._session._apply(ops.MULTIPLY, (other, self))

    def __imul__(self, other: "Tensor | Value") -> "Tensor":
        return numpy_dispatch.augmented(self, "multiply", other)

    def __truediv__(self, other: "Tensor | Value") -> "Tensor":
        return self._session._binary(ops.DIVIDE, self, other)

    def __rtruediv__(self, other: Value) -> "Tensor":
        return self._session._apply(ops.DIVIDE, (other, self))

    def __itruediv__(self, other: "Tensor | Value") -> "Tensor":
        return numpy_dispatch.augmented(self, "divide", other)

    def __floordiv__(self, other: "Tensor | Value") -> "Tensor":
        return self._session._binary(ops.FLOOR_DIVIDE, self, other)

    def __rfloordiv__(self, other: Value) -> "Tensor":
        return self._session._apply(ops.FLOOR_DIVIDE, (other, self))

    def __ifloordiv__(self, other: "Tensor | Value") -> "Tensor":
        return numpy_dispatch.augmented(self, "floor_divide", other)

    def __mod__(self, other: "Tensor | Value") -> "Tensor":
        return self._session._binary(ops.REMAINDER, self, other)

    def __rmod__(self, other: Value) -> "Tensor":
        return self._session._apply(ops.REMAINDER, (other, self))

    def __imod__(self, other: "Tensor | Value") -> "Tensor":
        return numpy_dispatch.augmented(self, "remainder", other)

    def __pow__(self, other: "Tensor | Value") -> "Tensor":
        if type(other) is int and other == 2 and self.dtype != dtypes.BOOL:  # As NumPy does.
            return self._session._binary(ops.MULTIPLY, self, self)
        return self._session._binary(ops.POW, self, other)

    def __rpow__(self, other: Value) -> "Tensor":
        return self._session._apply(ops.POW, (other, self))

    def __ipow__(self, other: "Tensor | Value") -> "Tensor":
        return numpy_dispatch.augmented(self, "pow", other)

    def __matmul__(self, other: "Tensor | Value") -> "Tensor":
        return self._session._binary(ops.MATMUL, self, other)

    def __rmatmul__(self, other: Value) -> "Tensor":
        return self._session._apply(ops.MATMUL, (other, self))

    def __imatmul__(self, other: "Tensor | Value") -> "Tensor":
        return numpy_dispatch.augmented(self, "matmul", other)

    def __and__(self, other: "Tensor | Value") -> "Tensor":
        return self._bitwise("bitwise_and", self, other)

    def __iand__(self, other: "Tensor | Value") -> "Tensor":
        return numpy_dispatch.augmented_bitwise(self, "bitwise_and", other)

    def __or__(self, other: "Tensor | Value") -> "Tensor":
        return self._bitwise("bitwise_or", self, other)

    def __ior__(self, other: "Tensor | Value") -> "Tensor":
        return numpy_dispatch.augmented_bitwise(self, "bitwise_or", other)

    def __xor__(self, other: "Tensor | Value") -> "Tensor":
        return self._bitwise("bitwise_xor", self, other)

    def __ixor__(self, other: "Tensor | Value") -> "Tensor":
        return numpy_dispatch.augmented_bitwise(self, "bitwise_xor", other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def _bitwise(self, name: str, *operands: Any) -> "Tensor":
        return numpy_dispatch.call_ufunc(self, name, "__call__", operands, {})

    def __lt__(self, other: "Tensor | Value") -> "Tensor":
        return self._session.less(self, other)

    def __le__(self, other: "Tensor | Value") -> "Tensor":
        return self._session.less_equal(self, other)

    def __gt__(self, other: "Tensor | Value") -> "Tensor":
        return self._session.greater(self, other)

    def __ge__(self, other: "Tensor | Value") -> "Tensor":
        return self._session.greater_equal(self, other)

    def __eq__(self, other: Any) -> "Tensor":  # type: ignore[override]
        if isinstance(other, _OPERANDS) or _holds_numbers(other):
            return self._session.equal(self, other)
        return NotImplemented

    def __ne__(self, other: Any) -> "Tensor":  # type: ignore[override]
        if isinstance(other, _OPERANDS) or _holds_numbers(other):
            return self._session.not_equal(self, other)
        return NotImplemented

    __hash__ = object.__hash__


_OPERANDS: Any = (
    Tensor,
    int,
    float,
    complex,
    np.generic,
    np.ndarray,
    list,
    tuple,
    range,
)


def _holds_numbers(other: object) -> bool:
    """The op must refuse these, because Python's fallback would call them unequal."""
    if isinstance(other, str | bytes):
        return False
    return isinstance(other, numbers.Number | Sequence) or hasattr(type(other), "__array__")


def require_tensor(what: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise InvalidArgument(f"{what}: expected a Tensor, not {foreign.type_name(value)}")
