"""Tensor: the handle to a value that a session holds, or soon will."""

from collections.abc import Callable, Generator, Iterator, Sequence
from numbers import Number
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from tensact import display
from tensact.actors.core.address import WAKE
from tensact.actors.core.futures import Future
from tensact.actors.core.replies import Reply, Waiter, thread_role
from tensact.actors.session.messages import Fetch, FetchOnDevice
from tensact.backends.cuda.interop import DLPACK_CPU, DLPACK_CUDA
from tensact.numpy_api import dispatch, subscripts, ufuncs, writes
from tensact.numpy_api.creation import as_tensor, holds_tensors
from tensact.numpy_api.methods import ArrayMethods
from tensact.plain_indexing import PlainIndexing
from tensact.sender import Sender, is_scalar, ref_of
from tensact.tensors import dtypes, foreign, ops
from tensact.tensors.dtypes import HostArray
from tensact.tensors.errors import DTypeMismatch, InvalidArgument, ShapeMismatch, WrongType
from tensact.tensors.failure import cancellation
from tensact.tensors.input_numbers import InputNumber
from tensact.tensors.ops.definition import Value
from tensact.tensors.rank_zero import ScalarSpec
from tensact.tensors.storage import Representation, View, storage_of

if TYPE_CHECKING:
    from tensact.session import Session

# In the memo of a `deepcopy`, this key has it refuse Tensors. No object has it as its id.
NO_TENSORS = 0

Operator: TypeAlias = Callable[["Tensor", "Tensor | Value"], "Tensor"]


def _after_refusal(operator: Operator, x: "Tensor", other: Any) -> "Tensor":
    """Joins a list of Tensors, or lets another library's type try. Any other refusal stands."""
    if holds_tensors(other):
        return operator(x, as_tensor(x.session, other))
    if hasattr(other, "__array_ufunc__") and not isinstance(
        other, Tensor | np.ndarray | InputNumber
    ):
        return NotImplemented  # type: ignore[no-any-return]
    raise


def _comparison(name: str) -> Operator:
    op = ops.OPS[name]

    def compare(self: "Tensor", other: "Tensor | Value") -> "Tensor":
        try:
            if type(other) is not int:  # The op's method deals with one that is out of range.
                return self._sender.binary(op, self, other)
            return getattr(self._session, name)(self, other)  # type: ignore[no-any-return]
        except InvalidArgument:
            return _after_refusal(compare, self, other)

    return compare


_equal, _not_equal = _comparison("equal"), _comparison("not_equal")


def _operators(op: ops.Op) -> tuple[Operator, Operator, Operator]:
    """The methods behind `x + other`, `other + x` and `x += other`, for any op of two operands."""

    def forward(self: "Tensor", other: "Tensor | Value") -> "Tensor":
        try:
            return self._sender.binary(op, self, other)
        except InvalidArgument:
            return _after_refusal(forward, self, other)

    def reflected(self: "Tensor", other: "Tensor | Value") -> "Tensor":
        try:
            return self._sender.reflected(op, other, self)
        except InvalidArgument:
            return _after_refusal(reflected, self, other)

    is_elementwise = op.kind is ops.Kind.ELEMENTWISE

    def in_place(self: "Tensor", other: "Tensor | Value") -> "Tensor":
        # As in NumPy, Python then computes `x = x + y`. The first test saves two calls.
        if type(self._ref.spec) is ScalarSpec if type(self) is Tensor else is_scalar(self):
            return NotImplemented  # type: ignore[no-any-return]
        if is_elementwise:
            try:
                return self._sender.binary(op, self, other, self)
            except (DTypeMismatch, ShapeMismatch):
                pass  # The result may still fit, once it is converted.
            except InvalidArgument:
                if not holds_tensors(other):
                    raise
        if holds_tensors(other):
            other = as_tensor(self._session, other)
        return writes.compute_and_assign(op, (self, other), self)

    return forward, reflected, in_place


class Tensor(ArrayMethods, PlainIndexing):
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
    def device(self) -> "Session":
        """The Array API's name for its session."""
        return self._session

    @property
    def real(self) -> "Tensor":
        """The real part: the tensor itself, or of a complex one a copy."""
        from tensact.indirect_tensors import ComplexPart

        return ComplexPart.of(self, "real") if self.dtype.kind == "c" else self

    @real.setter
    def real(self, value: "Tensor | Value") -> None:
        self.real[...] = value

    @property
    def imag(self) -> "Tensor":
        """A copy of the imaginary part."""
        from tensact.indirect_tensors import ComplexPart

        is_complex = self.dtype.kind == "c"
        return ComplexPart.of(self, "imag") if is_complex else self._session.imag(self).freeze()

    @imag.setter
    def imag(self, value: "Tensor | Value") -> None:
        self.imag[...] = value

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, dtype={self.dtype}, session={self._session.name!r})"

    def __str__(self) -> str:
        """The values as NumPy prints them. An actor's thread cannot wait, and gets the `repr`."""
        return repr(self) if thread_role.is_actor else display.values_as_text(self, None)

    def __format__(self, spec: str) -> str:
        return format(self.get()[()], spec) if spec else str(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(display.for_notebook(self))

    def __copy__(self) -> "Tensor":
        return self.copy()

    def __deepcopy__(self, memo: Any) -> "Tensor":
        if NO_TENSORS in memo:
            raise InvalidArgument(f"{self!r} is a handle; pass its get()")
        return self.copy()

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
        ref = ref_of(self._readable())
        storage = storage_of(ref)
        if storage.cancelled and not storage.rewritten and self._sender.mailbox.dead is None:
            reply.fail(cancellation(f"the op behind {self!r}"))
        else:
            self._sender.mailbox.post(kind(reply, ref))

    def __await__(self) -> Generator[Any, None, HostArray]:
        return self.fetch().__await__()

    def item(self, *index: Any) -> Any:
        """Wait for the one element, or for the one at `index`, as a Python number."""
        if index:
            key = index[0] if len(index) == 1 else index
            return (self if isinstance(key, tuple) else self.flat)[key].item()
        if self.size != 1:
            raise ShapeMismatch(f"item: shape {self.shape} has {self.size} elements, not 1")
        return self.get().item()

    def tolist(self) -> Any:
        """Wait for the values, as nested lists of Python numbers."""
        return self.get().tolist()

    def tobytes(self, order: Any = "C") -> bytes:
        """Wait for the values, as their bytes."""
        return self.get().tobytes(order)

    def tofile(self, fid: Any, sep: str = "", format: str = "%s") -> None:
        """Wait for the values, and write them to a file as `ndarray.tofile` does."""
        self.get().tofile(fid, sep, format)

    def done(self) -> bool:
        """Whether every op sent so far that writes it is complete, or has failed."""
        storage, mailbox = storage_of(self._ref), self._sender.mailbox
        settled = storage.cancelled and not storage.rewritten
        if settled or mailbox.done_ops >= storage.ticket or mailbox.dead is not None:
            return True
        mailbox.rouse()  # Whoever asks is not going to send a request for the op to go with.
        return False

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

    def to_device(self, device: "Session", /, *, stream: None = None) -> "Tensor":
        """The Array API's form of `to`. On its own session it is the tensor itself."""
        if stream is not None:
            raise InvalidArgument("to_device: a session has a stream of its own, so pass none")
        return self if device is self._session else self.to(device)

    def freeze(self) -> Self:
        """Make the storage read-only for good, through every view."""
        self._sender.freeze(storage_of(self._ref))
        return self

    def representation(self) -> Representation:
        """How the storage is held, once the ops sent so far have run."""
        return "list" if self._sender.inspect("representation", self._ref).is_list else "strided"

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        from tensact.numpy_api.standard import VERSIONS

        if api_version is not None and api_version not in VERSIONS:
            raise InvalidArgument(f"api_version is one of {VERSIONS}, not {api_version!r}")
        return self._session.xp

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> HostArray:
        if copy is False:
            raise InvalidArgument("asarray: a Tensor gives only snapshots, so copy=False cannot be")
        array = self.get()
        return array if dtype is None else array.astype(dtype, copy=False)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        if method == "__call__" and not options and (name := ufuncs.method_name(ufunc)):
            try:
                return getattr(self._session, name)(*operands)
            except ufuncs.REFUSALS:
                pass
        for operand in operands:
            kind: type = type(operand)
            if kind is not Tensor and ufuncs.wraps_arrays(kind):
                return NotImplemented
        return ufuncs.call_ufunc(self._session, ufunc, method, operands, options)

    def __array_function__(self, function: Any, _: Any, given: Any, options: Any) -> Any:
        return dispatch.call_function(self._session, function, given, options)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if copy is False:
            raise BufferError("a Tensor exports only snapshots, so copy=False cannot be")
        own = self.__dlpack_device__()
        wanted = tuple(dl_device or own)
        if wanted == (DLPACK_CPU, 0):
            options = {
                "stream": stream,
                "max_version": max_version,
                "dl_device": dl_device,
                "copy": copy,
            }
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
        return waiter.wait().__dlpack__(stream=-1, max_version=max_version)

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

    def __index__(self) -> int:
        if self.shape or dtypes.KINDS[self.dtype] not in "iu":
            raise WrongType(f"only an integer of rank 0 can be an index, not {self!r}")
        return int(self.item())

    def __trunc__(self) -> int:
        return int(self)

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self.item()) if ndigits is None else self.round(ndigits)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a rank-0 Tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: object) -> bool:
        return _holds_numbers(value) and bool((self == value).any())

    if TYPE_CHECKING:

        def __getitem__(self, key: Any) -> "Tensor": ...

    def _read_any(self, key: Any) -> "Tensor":
        from tensact.indirect_tensors import PendingView  # It derives from this class.

        return subscripts.read(self._sender, self, key, PendingView)

    def _write_any(self, key: Any, value: "Tensor | Value") -> None:
        subscripts.write(self._sender, self, key, value)

    def __neg__(self) -> "Tensor":
        return self._sender.apply(ops.NEGATIVE, (self,))

    def __pos__(self) -> "Tensor":
        return ufuncs.positive(self._session, self)

    def __abs__(self) -> "Tensor":
        return self._session.abs(self)

    def __invert__(self) -> "Tensor":
        return self._sender.apply(ops.BITWISE_INVERT, (self,))

    def __divmod__(self, other: "Tensor | Value") -> tuple["Tensor", "Tensor"]:
        return self // other, self % other

    def __rdivmod__(self, other: "Tensor | Value") -> tuple["Tensor", "Tensor"]:
        return self.__rfloordiv__(other), self.__rmod__(other)

    __add__, __radd__, __iadd__ = _operators(ops.ADD)
    __sub__, __rsub__, __isub__ = _operators(ops.SUBTRACT)
    __mul__, __rmul__, __imul__ = _operators(ops.MULTIPLY)
    __truediv__, __rtruediv__, __itruediv__ = _operators(ops.DIVIDE)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(ops.FLOOR_DIVIDE)
    __mod__, __rmod__, __imod__ = _operators(ops.REMAINDER)
    __matmul__, __rmatmul__, __imatmul__ = _operators(ops.MATMUL)
    __and__, __rand__, __iand__ = _operators(ops.BITWISE_AND)
    __or__, __ror__, __ior__ = _operators(ops.BITWISE_OR)
    __xor__, __rxor__, __ixor__ = _operators(ops.BITWISE_XOR)
    __lshift__, __rlshift__, __ilshift__ = _operators(ops.BITWISE_LEFT_SHIFT)
    __rshift__, __rrshift__, __irshift__ = _operators(ops.BITWISE_RIGHT_SHIFT)
    _power, __rpow__, __ipow__ = _operators(ops.POW)

    def __pow__(self, other: "Tensor | Value") -> "Tensor":
        if type(other) is int and other == 2 and self.dtype != dtypes.BOOL:  # As NumPy does.
            return self._sender.binary(ops.MULTIPLY, self, self)
        return self._power(other)

    __lt__, __le__ = _comparison("less"), _comparison("less_equal")
    __gt__, __ge__ = _comparison("greater"), _comparison("greater_equal")

    def __eq__(self, other: Any) -> "Tensor":  # type: ignore[override]
        return _equal(self, other) if _holds_numbers(other) else NotImplemented

    def __ne__(self, other: Any) -> "Tensor":  # type: ignore[override]
        return _not_equal(self, other) if _holds_numbers(other) else NotImplemented

    __hash__ = object.__hash__


def _holds_numbers(other: object) -> bool:
    """Whether `==` passes `other` to the op, which may refuse it. Python would just say False."""
    if isinstance(other, (int, float, Tensor, Number)) or hasattr(type(other), "__array__"):
        return True
    return isinstance(other, Sequence) and not isinstance(other, str | bytes)
