"""The CPU back end as the simulated random programs use it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tensact.actors.core.scheduling import scheduling
from tensact.backends.cpu.backend import CpuBackend, CpuSession
from tensact.backends.interface.session import BackendSession
from tensact.backends.kernels.interpreter import interpret
from tensact.backends.loops.expression import LoopCall
from tensact.tensors.plan import OpFunction, Plan


class _Session(CpuSession):
    def bind(self, plan: Plan) -> OpFunction:
        kernel = super().bind(plan)

        def yielding(*operands: Any) -> Any:
            scheduling.sleep(0)  # A large op would let go of the GIL here.
            return kernel(*operands)

        return yielding

    def run_loop(self, call: LoopCall, /) -> int | None:
        """A compile would take as long as many schedules."""
        return interpret(self, call)

    def has_compiled(self, call: LoopCall) -> bool:
        return False


class Cpu(CpuBackend):
    @contextmanager
    def scope(self) -> Iterator[BackendSession]:
        with super().scope() as session:
            assert isinstance(session, CpuSession)
            yield _Session(session.thread_policy)
