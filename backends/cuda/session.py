"""The CUDA back end's session: every op is launched on one stream."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tensact.backends.cuda import generated, kernels
from tensact.backends.cuda.allocation import as_cupy
from tensact.backends.cuda.array import DeviceArray
from tensact.backends.cuda.copies import Borrowed
from tensact.backends.cuda.stream import SessionStream
from tensact.backends.interface.built_in_session import KernelSession, NativeToken, require_native
from tensact.backends.loops.expression import LoopCall
from tensact.tensors import ops
from tensact.tensors.aliasing import overlap
from tensact.tensors.dtypes import HostArray
from tensact.tensors.errors import BackendError, RuntimeStateError, TensactError
from tensact.tensors.host import host_array
from tensact.tensors.layout import Layout
from tensact.tensors.ops.definition import Attributes
from tensact.tensors.plan import OpFunction, Plan
from tensact.tensors.spec import Spec

R = TypeVar("R")


class CudaSession(KernelSession):
    _array_type = DeviceArray

    def __init__(self, stream: SessionStream) -> None:
        super().__init__()
        self.stream = stream

    def native_session(self) -> NativeToken:
        return NativeToken(self)

    def upload(self, array: HostArray, /) -> DeviceArray:
        source = host_array("upload", array)
        try:
            with self.stream.current():
                return self.stream.upload(source)
        except Exception as error:
            raise self.stream.failed("upload", error) from error

    def download(self, x: DeviceArray, /) -> HostArray:
        """A copy on the host. It waits for this session's stream, and for no other."""
        self._reach("download", x)
        try:
            with self.stream.current():
                result = self.stream.download(x)
                self.stream.drain_midway()
        except Exception as error:
            raise self.stream.failed("download", error) from error
        self.stream.pinned.trim()
        return result

    def run_loop(self, call: LoopCall, /) -> int | None:
        """Compiles the loop unless `has_compiled`. With checks, it waits for this stream."""
        for array in call.arrays:
            self._reach("run_loop", array)
        try:
            with self.stream.current():
                return generated.run_loop(call)
        except TensactError:
            raise
        except Exception as error:
            raise self.stream.failed("run_loop", error) from error

    def has_compiled(self, call: LoopCall) -> bool:
        """Whether `run_loop` would launch at once. Asking compiles nothing."""
        return generated.has_compiled(call)

    def _apply(
        self, op: ops.Op, operands: Sequence[Any], attributes: Attributes = (), out: Any = None
    ) -> Any:
        try:
            with self.stream.current():
                return super()._apply(op, operands, attributes, out)
        except BackendError as error:
            raise self.stream.failed(op.name, error) from error.__cause__

    def _reach(self, what: str, x: Any) -> Spec:
        spec = super()._reach(what, x)
        if spec.size and x.memory.device_id != self.stream.gpu:
            raise RuntimeStateError(
                f"{what}: a session on cuda:{self.stream.gpu} cannot reach {x!r} on "
                f"cuda:{x.memory.device_id}"
            )
        if type(x) is Borrowed:
            self.stream.hold(x.owner)
        return spec

    def _bind_new(self, plan: Plan) -> OpFunction | None:
        return kernels.bind(plan, self.contractions)

    def _locate(self, x: DeviceArray) -> tuple[DeviceArray, Layout]:
        span = x.layout.span()
        before = x.layout.offset - span.offset
        return self._window(x, span._replace(offset=-before)), x.layout._replace(offset=before)

    def _window(self, x: DeviceArray, layout: Layout) -> DeviceArray:
        layout = layout._replace(offset=x.layout.offset + layout.offset)
        if type(x) is Borrowed:
            return Borrowed(x.memory, x.dtype, layout, x.writable, x.owner)
        return DeviceArray(x.memory, x.dtype, layout, x.writable)

    def _overlaps(self, x: DeviceArray, compact: DeviceArray) -> bool:
        places = (
            each.layout._replace(offset=each.address // x.dtype.itemsize) for each in (x, compact)
        )
        return overlap(*places)

    def _is_writable(self, x: DeviceArray) -> bool:
        return x.writable


class CudaAccess:
    """What `with_cuda_session` lends: the session's stream, and its arrays as CuPy's."""

    def __init__(self, session: CudaSession) -> None:
        self._session = session

    @property
    def stream(self) -> Any:
        """The `cupy.cuda.Stream`. It is current already, as is its device."""
        return self._session.stream.raw

    def raw(self, array: DeviceArray) -> Any:
        """A CuPy array over the same memory, with bfloat16 as uint16 and float8 as uint8.

        CuPy has no read-only arrays, so write only to those that were lent for writing.
        """
        self._session._reach("raw", array)
        return as_cupy(array)


def with_cuda_session(token: object, fn: Callable[[CudaAccess], R]) -> R:
    """Run `fn` on the stream and raw arrays of a CUDA session, or of its native token."""
    return fn(CudaAccess(require_native("with_cuda_session", token, CudaSession)))
