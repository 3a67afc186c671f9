"""Picks the library that runs a session's routines."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensact.backends.cpu.backend import CpuSession
from tensact.backends.cpu.library import NumpyLibrary
from tensact.backends.cuda.library import CupyLibrary
from tensact.backends.cuda.session import CudaSession
from tensact.backends.interface.built_in_session import kernel_session_of, native_of
from tensact.backends.interface.session import BackendSession
from tensact.backends.library.calls import Library
from tensact.backends.system.threads import ThreadPolicy
from tensact.tensors.dtypes import NAMES, DType, HostArray
from tensact.tensors.plan import Plan


class _ThroughHost(NumpyLibrary):
    """NumPy, for values that only their back end can read."""

    def __init__(self, session: BackendSession) -> None:
        super().__init__(ThreadPolicy(1), 0)
        self._session = session

    def expose(self, value: Any) -> HostArray:
        is_numpys = type(value) is np.ndarray
        return super().expose(value if is_numpys else np.asarray(self._session.download(value)))

    def adopt(self, array: HostArray, dtype: DType) -> Any:
        return self._session.upload(super().adopt(array, dtype))

    def direct_routine(
        self, function: Callable[..., Any], plan: Plan, options: dict[str, Any]
    ) -> None:
        return None

    def write_back(self, value: Any, array: HostArray) -> None:
        if type(value) is not np.ndarray:
            dtype: Any = getattr(value, "dtype", None)
            self._session.assign(value, self.adopt(array, dtype if dtype in NAMES else array.dtype))


def libraries_of(session: BackendSession) -> Callable[[str], Library]:
    """A function from a routine's name to its library."""

    def library_for(name: str) -> Library:
        if (cpu := native_of(session, CpuSession)) is not None:
            return NumpyLibrary(cpu.thread_policy, 0)
        # Random numbers always come from NumPy, so that a seed gives the same ones on any device.
        is_random = name.startswith("tensact.random.")
        is_cuda = isinstance(kernel_session_of(session), CudaSession)
        return CupyLibrary() if is_cuda and not is_random else _ThroughHost(session)

    return library_for
