"""Picks the executor that suits a back-end session."""

from collections.abc import Sequence

from tensact.backends.cpu.backend import CpuSession
from tensact.backends.cuda.backend import entered_stream
from tensact.backends.cuda.session import CudaSession
from tensact.backends.execution.cpu_executor import CpuExecutor
from tensact.backends.execution.cuda_executor import CudaExecutor, StreamExecutor
from tensact.backends.execution.cuda_loans import DeviceLoans
from tensact.backends.execution.executor import Executor, Tally
from tensact.backends.execution.ledger import SessionMemory
from tensact.backends.execution.loans import Loans
from tensact.backends.interface.built_in_session import kernel_session_of, native_of
from tensact.backends.interface.session import BackendSession
from tensact.tensors.policy import PolicyBoard
from tensact.tensors.storage import Ref


def executor_for(
    session: BackendSession, memory: SessionMemory, board: PolicyBoard, tally: Tally
) -> Executor:
    """A built-in session's native kernels are called directly, and any other session's methods."""
    if (computing := kernel_session_of(session)) is not None:
        tally.contraction_counts = computing.contractions.counts
    cpu = native_of(session, CpuSession)
    if cpu is not None:
        return CpuExecutor(session, cpu, memory, board, tally)
    cuda = native_of(session, CudaSession)
    if cuda is not None:
        return CudaExecutor(session, memory, cuda.stream, tally)
    stream = entered_stream()
    return Executor(session, memory) if stream is None else StreamExecutor(session, memory, stream)


def loans_for(executor: Executor, refs: Sequence[Ref], writes: Sequence[bool]) -> Loans:
    if isinstance(executor, StreamExecutor):
        return DeviceLoans(executor, refs, writes)
    return Loans(executor, refs, writes)
