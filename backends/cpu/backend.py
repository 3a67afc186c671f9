"""The CPU back end: NumPy arrays, under a thread policy."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from tensact.backends.cpu import kernels
from tensact.backends.cpu.generator import generated
from tensact.backends.interface.backend import Backend
from tensact.backends.interface.built_in_session import KernelSession, NativeToken, require_native
from tensact.backends.interface.session import BackendSession
from tensact.backends.loops.expression import LoopCall
from tensact.backends.system.blas import following_limit
from tensact.backends.system.threads import ThreadPolicy, end_threads
from tensact.tensors.arguments import at_least
from tensact.tensors.dtypes import HostArray
from tensact.tensors.errors import RuntimeStateError
from tensact.tensors.host import host_array
from tensact.tensors.layout import Layout
from tensact.tensors.plan import OpFunction, Plan
from tensact.tensors.spec import Spec
from tensact.tensors.storage import flat_span, strided_view

R = TypeVar("R")


class CpuSession(KernelSession):
    _array_type = np.ndarray

    def __init__(self, thread_policy: ThreadPolicy) -> None:
        super().__init__()
        self.thread_policy = thread_policy

    def native_session(self) -> NativeToken:
        return NativeToken(self)

    def upload(self, array: HostArray, /) -> HostArray:
        return np.array(host_array("upload", array), order="C")

    def download(self, x: HostArray, /) -> HostArray:
        self._reach("download", x)
        return np.array(x, order="C")

    def run_loop(self, call: LoopCall, /) -> int | None:
        """Compiles any new loop, however small. Ask `has_compiled` first to avoid that wait."""
        return generated.run_loop(call, self.thread_policy)

    def has_compiled(self, call: LoopCall) -> bool:
        """Whether `run_loop` would start at once. Asking compiles and imports nothing."""
        return generated.has_compiled(call)

    def _reach(self, what: str, x: Any) -> Spec:
        spec = super()._reach(what, x)
        regular = x.flags.aligned and not math.gcd(*x.strides) % x.itemsize
        if type(x) is not np.ndarray or not x.dtype.isnative or not regular:
            raise RuntimeStateError(
                f"{what}: only plain, aligned, native-order arrays are read in place; upload it"
            )
        return spec

    def _bind_new(self, plan: Plan) -> OpFunction | None:
        return kernels.bind(plan, self.thread_policy, self.contractions)

    def _locate(self, x: HostArray) -> tuple[HostArray, Layout]:
        return flat_span(x)

    def _window(self, x: HostArray, layout: Layout) -> HostArray:
        return strided_view(x, *layout)

    def _overlaps(self, x: HostArray, compact: HostArray) -> bool:
        return bool(np.shares_memory(x, compact))

    def _is_writable(self, x: HostArray) -> bool:
        return x.flags.writeable


class CpuBackend(Backend):
    """The back end behind `spawn("cpu")`. `threads` defaults to the process's share of cores."""

    def __init__(self, threads: int | None = None) -> None:
        self._threads = None if threads is None else at_least("CpuBackend", "threads", threads, 1)

    @contextmanager
    def scope(self) -> Iterator[BackendSession]:
        thread_policy = ThreadPolicy(self._threads)
        try:
            # Overflow and invalid operations give their IEEE results, as on every back end.
            with np.errstate(all="ignore"), following_limit():
                yield CpuSession(thread_policy)
        finally:
            end_threads(thread_policy)

    def _with_threads(self, threads: int) -> Backend:
        backend = copy.copy(self)
        backend._threads = threads
        return backend


def with_cpu_session(token: object, fn: Callable[[ThreadPolicy], R]) -> R:
    """Run `fn` on the thread policy behind a CPU session, or behind its native token."""
    return fn(require_native("with_cpu_session", token, CpuSession).thread_policy)
