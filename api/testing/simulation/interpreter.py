"""The CPU back end with fused loops interpreted: a compile takes as long as many schedules."""

from collections.abc import Iterator
from contextlib import contextmanager

from tensact.backends.cpu.backend import CpuBackend, CpuSession
from tensact.backends.kernels.expression import LoopCall
from tensact.backends.kernels.interpreter import interpret
from tensact.backends.session import BackendSession


class _InterpretingSession(CpuSession):
    def run_loop(self, call: LoopCall, /) -> int | None:
        return interpret(self, call)

    def _has_compiled(self, call: LoopCall) -> bool:
        return False


class Interpreter(CpuBackend):
    @contextmanager
    def scope(self) -> Iterator[BackendSession]:
        with super().scope() as session:
            assert isinstance(session, CpuSession)
            yield _InterpretingSession(session._thread_policy)
