"""Tensor: the handle to a value that a session holds, or soon will."""

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np
from numpy.typing import DTypeLike

from tensact.actors.address import WAKE
from tensact.actors.messages import Fetch, FetchOnDevice, Freeze, Inspect
from tensact.actors.waiting import Future, Reply, Waiter
from tensact.backends.cuda.interop import DLPACK_CPU, DLPACK_CUDA
from tensact.tensors import dtypes, ops
from tensact.tensors.dtypes import DType, HostArray
from tensact.tensors.errors import DTypeMismatch, InvalidArgument, ShapeMismatch, Unsupported
from tensact.tensors.failure import cancellation
from tensact.tensors.host import host_array
from tensact.tensors.indexing import element_position
from tensact.tensors.operations import ShapeLike, Value
from tensact.tensors.policy import Held
from tensact.tensors.spec import Shape
from tensact.tensors.storage import Ref, Representation, View, layout_of, storage_of

if TYPE_CHECKING:
    from tensact.actors.session import Session


class Tensor:
    """Made by a Session, at once. Its shape and dtype are known; its values come when asked for."""

    __slots__ = ("__weakref__", "_ref", "_session")

    # Makes `array + tensor` an op on the session, and keeps ufuncs from downloading silently.
    __array_ufunc__ = None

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
        """The kind of memory that holds it: "host", or on a GPU "device"."""
        return "host" if self._session._mailbox.gpu is None else "device"

    @property
    def T(self) -> "Tensor":  # noqa: N802
        """A view with the axes reversed."""
        return self._session.permute_dims(self, range(self.ndim)[::-1])

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, dtype={self.dtype}, session={self._session.name!r})"

    def __reduce__(self) -> NoReturn:
        raise InvalidArgument(f"{self!r} is a handle; to copy its values use get() or astype()")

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

    def reshape(self, shape: ShapeLike, *more: int) -> "Tensor":
        """The same elements under a new shape: a view where NumPy's is."""
        dimensions: Any = (shape, *more) if more else shape
        return self._session.reshape(self, dimensions)

    def sum(self, axis: ShapeLike | None = None, *, keepdims: bool = False) -> "Tensor":
        """The sum over `axis`, or over all axes."""
        return self._session.sum(self, axis, keepdims=keepdims)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> HostArray:
        if copy is False:
            raise InvalidArgument("asarray: a Tensor gives only snapshots, so copy=False cannot be")
        array = self.get()
        return array if dtype is None else array.astype(dtype, copy=False)

    def __array_function__(self, function: Any, *_: Any) -> NoReturn:
        raise Unsupported(f"numpy.{function.__name__} does not take a Tensor; pass it tensor.get()")

    def __dlpack__(self, **options: Any) -> Any:
        if options.get("copy") is False:
            raise BufferError("a Tensor exports only snapshots, so copy=False cannot be")
        if dtypes.NAMES[self.dtype] in dtypes.FROM_ML_DTYPES:
            raise BufferError(f"DLPack export has no {self.dtype}; convert it with astype first")
        own = self.__dlpack_device__()
        wanted = tuple(options.get("dl_device") or own)
        if wanted == (DLPACK_CPU, 0):
            return self.get().__dlpack__(**options)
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
        # Python would compare handles by identity, and always answer False.
        raise Unsupported("in: a Tensor cannot be searched; search tensor.get()")

    def __getitem__(self, key: Any) -> "Tensor":
        position = element_position(self.shape, key)
        if position is None:
            return self._session._view(ops.SLICE, self, key)
        return self._session._apply(ops.GET_ELEMENT, (self, position))

    def __setitem__(self, key: Any, value: "Tensor | Value") -> None:
        position = element_position(self.shape, key)
        if position is not None:
            self._session._apply(ops.SET_ELEMENT, (self, position, value))
            return
        whole = key is Ellipsis or (type(key) is slice and key == slice(None) and self.ndim > 0)
        destination = self if whole else self[key]
        if isinstance(value, list | tuple | range):
            value = host_array("assign", value, self.dtype)
        elif isinstance(value, Tensor | np.ndarray):
            extra = value.ndim - destination.ndim
            if extra > 0 and value.shape[:extra] == (1,) * extra:  # NumPy drops these axes too.
                value = value[(0,) * extra + (...,)]
        # `x[1:] += y` ends by assigning the view to itself, which must need no further room.
        if isinstance(value, Tensor) and _is_same_view(value._ref, destination._ref):
            self._session._check_writable("assign", destination._ref)
        else:
            self._session._apply(ops.ASSIGN, (destination, value))

    def __neg__(self) -> "Tensor":
        return self._session._apply(ops.NEGATIVE, (self,))

    def __add__(self, other: "Tensor | Value") -> "Tensor":
        return self._session._binary(ops.ADD, self, other)

    def __radd__(self, other: Value) -> "Tensor":
        return self._session._apply(ops.ADD, (other, self))

    def __iadd__(self, other: "Tensor | Value") -> "Tensor":
        return self._update(ops.ADD, other)

    def __sub__(self, other: "Tensor | Value") -> "Tensor":
        return self._session._binary(ops.SUBTRACT, self, other)

    def __rsub__(self, other: Value) -> "Tensor":
        return self._session._apply(ops.SUBTRACT, (other, self))

    def __isub__(self, other: "Tensor | Value") -> "Tensor":
        return self._update(ops.SUBTRACT, other)

    def __mul__(self, other: "Tensor | Value") -> "Tensor":
        return self._session._binary(ops.MULTIPLY, self, other)

    def __rmul__(self, other: Value) -> "Tensor":
        return self._session._apply(ops.MULTIPLY, (other, self))

    def __imul__(self, other: "Tensor | Value") -> "Tensor":
        return self._update(ops.MULTIPLY, other)

    def __truediv__(self, other: "Tensor | Value") -> "Tensor":
        return self._session._binary(ops.DIVIDE, self, other)

    def __rtruediv__(self, other: Value) -> "Tensor":
        return self._session._apply(ops.DIVIDE, (other, self))

    def __itruediv__(self, other: "Tensor | Value") -> "Tensor":
        return self._update(ops.DIVIDE, other)

    def __matmul__(self, other: "Tensor | HostArray") -> "Tensor":
        return self._session._binary(ops.MATMUL, self, other)

    def __rmatmul__(self, other: HostArray) -> "Tensor":
        return self._session._apply(ops.MATMUL, (other, self))

    def __imatmul__(self, other: "Tensor | HostArray") -> "Tensor":
        """Without this, Python would rebind the name and leave the tensor's views stale."""
        session = self._session
        result = session._result_of(ops.MATMUL, (self, other))
        if result.shape != self.shape:
            raise ShapeMismatch(f"matmul: out has shape {self.shape}, the result {result.shape}")
        if dtypes.KINDS[result.dtype] != dtypes.KINDS[self.dtype]:
            raise DTypeMismatch(f"matmul: out has dtype {self.dtype}, the result {result.dtype}")
        session._check_writable("matmul", self._ref)
        return session._apply(ops.ASSIGN, (self, self @ other))

    def _update(self, op: ops.Op, other: Any) -> "Tensor":
        """As in NumPy, a result may narrow into this tensor within its kind, but not across."""
        session = self._session
        try:
            return session._apply(op, (self, other), (), self)
        except DTypeMismatch:
            result = session._result_of(op, (self, other))
            if dtypes.KINDS[result.dtype] != dtypes.KINDS[self.dtype]:
                raise
        session._check_writable(op.name, self._ref)
        return session._apply(ops.ASSIGN, (self, session._apply(op, (self, other))))


def _is_same_view(a: Ref, b: Ref) -> bool:
    return storage_of(a) is storage_of(b) and layout_of(a) == layout_of(b)


def require_tensor(what: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise InvalidArgument(f"{what}: expected a Tensor, not {type(value).__name__}")
