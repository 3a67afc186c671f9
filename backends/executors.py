"""Picks the executor that suits a back-end session."""

from tensact.backends.cpu_backend import CpuSession
from tensact.backends.cpu_executor import CpuExecutor
from tensact.backends.executor import Executor, Tally
from tensact.backends.kernel_session import native_of
from tensact.backends.ledger import SessionMemory
from tensact.backends.session import BackendSession
from tensact.tensors.policy import PolicyBoard


def executor_for(
    session: BackendSession, memory: SessionMemory, board: PolicyBoard, tally: Tally
) -> Executor:
    """A native token opens the direct path. Without one, every op goes through its method."""
    cpu = native_of(session, CpuSession)
    if cpu is not None:
        return CpuExecutor(session, cpu, memory, board, tally)
    return Executor(session, memory)
