"""Runs each group of a run as one loop, or else op by op, reusing buffers that nobody holds."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from tensact.backends.cpu.backend import CpuSession
from tensact.backends.cpu.generator.generated import compile_in_background
from tensact.backends.cuda.allocation import empty as empty_on_gpu
from tensact.backends.cuda.session import CudaSession
from tensact.backends.execution.cpu_executor import CpuExecutor
from tensact.backends.execution.cuda_executor import CudaExecutor
from tensact.backends.execution.executor import Executor, Tally
from tensact.backends.fusion.group_loop import Described, GroupLoop, Outline, describe, loop_for
from tensact.backends.fusion.groups import Queued, group_lengths, storages_of
from tensact.backends.fusion.holders import may_free_an_operand, unheld_ids
from tensact.backends.fusion.payoff import Payoff, Payoffs
from tensact.backends.interface.built_in_session import kernel_session_of
from tensact.backends.interface.session import BackendSession
from tensact.backends.loops.expression import LoopCall
from tensact.tensors.errors import OutOfMemory, Unsupported
from tensact.tensors.failure import Failure
from tensact.tensors.plan import Plan
from tensact.tensors.spec import Spec
from tensact.tensors.storage import Storage, claim_all, unclaim

_MAX_KNOWN_LOOPS = 256
# The host's clock cannot time a stream, so a GPU's times are estimated from these.
_GPU_LAUNCH_SECONDS = 10e-6
_GPU_BYTES_A_SECOND = 1e12


class Host(NamedTuple):
    """What a fuser asks of the session that it works for."""

    retire: Callable[[int], None]
    failure: Callable[[str | Plan, BaseException], Failure]
    is_stopped: Callable[[], bool]
    now: Callable[[], float]
    # Opens a trace's span for the work of these messages.
    span: Callable[[Sequence[Any]], AbstractContextManager[Any]]


class _Known(NamedTuple):
    built: GroupLoop
    payoff: Payoff


def loop_runner(session: BackendSession) -> BackendSession | None:
    """The session that takes this one's loops, or None if it declines them all."""
    builtin = kernel_session_of(session)
    if not isinstance(builtin, CpuSession | CudaSession):
        return None
    runner = session if session.native_session() is None else builtin
    return None if type(runner).run_loop is BackendSession.run_loop else runner


class Fuser:
    """Belongs to one session's thread.

    A group that meets a failure, a cancellation or a memory limit runs op by op, exactly as it
    would without fusion.

    A local variable that names a storage makes it look held (see `holders`). The work is therefore
    divided into small methods, whose variables are gone before the next one counts references.
    """

    def __init__(
        self, executor: Executor, tally: Tally, host: Host, payoffs: Payoffs, eager: bool
    ) -> None:
        runner = loop_runner(executor.session)
        assert runner is not None
        self._runner = runner
        builtin = kernel_session_of(executor.session)
        assert isinstance(builtin, CpuSession | CudaSession)
        self._builtin = builtin
        self._cpu = builtin if isinstance(builtin, CpuSession) else None
        self.executor = executor
        self._tally = tally
        self.host = host
        self._payoffs = payoffs
        self.is_eager = eager
        self._known: dict[Outline, _Known | None] = {}

    def run_ops(self, run: deque[Any], count: int) -> None:
        """Take the first `count` ops off `run`, run them, and tell the host of each."""
        for length in group_lengths(islice(run, count)) if count > 1 else [1] * count:
            if not self.host.is_stopped():
                self._run_group(run, length)

    def payoff_of(self, code: Hashable, steps: int, conditions: Hashable) -> Payoff:
        threads = self._cpu and self._cpu.thread_policy.threads
        return self._payoffs.of(code, steps, type(self._runner), (conditions, threads))

    def count_loop(self, ops: int, kernels: int = 0) -> None:
        if isinstance(self.executor, CpuExecutor | CudaExecutor):
            self._tally.picks[0] += ops  # As if each had been picked to run strided.
        self._tally.fused_loops += 1
        self._tally.fused_ops += ops + kernels

    def _run_group(self, run: deque[Any], length: int) -> None:
        if length == 1:
            self.run_first(run)
            return
        known, has_run = self._try_loop([*islice(run, length)])
        if has_run:
            for _ in range(length):
                self.host.retire(run.popleft().plan.cost)
        elif known and known.payoff.compilation.is_declined and known.built.loop.reduction:
            self._run_group(run, length - 1)  # The back end may take it without the reduction.
            self.run_first(run)
        else:
            self._run_unfused(run, length, known)

    def run_first(self, run: deque[Any]) -> bool:
        """Take one op off `run`, and give whether it succeeded."""
        if self.host.is_stopped():
            return False
        succeeded = self._run_alone(run[0])
        self.host.retire(run.popleft().plan.cost)
        return succeeded

    def _run_unfused(self, run: deque[Any], length: int, known: _Known | None) -> None:
        start, succeeded = self.host.now(), True
        for _ in range(length):
            succeeded &= self.run_first(run)
        if known is not None and succeeded:
            built = known.built
            seconds = self.seconds_since(start, length, built.unfused_traffic)
            avoidable = 1 - built.fused_traffic / built.unfused_traffic
            known.payoff.record_unfused(seconds, built.size, avoidable)

    def _run_alone(self, op: Queued) -> bool:
        executor, plan = self.executor, op.plan
        if (skipped := op.begin()) is not None:
            executor.fail(op.target, skipped)
            return False
        try:
            spare = self._spare_operand(op)
            if executor.memory.is_limited:
                executor.reserve(plan, op.operands, op.target)
            with self.host.span((op,)):
                if spare is None:
                    executor.run(plan, op.operands, op.target)
                else:
                    executor.run_over(spare, plan, op.operands, op.target)
        except BaseException as error:
            executor.fail(op.target, self.host.failure(plan, error))
            return False
        return True

    def _spare_operand(self, op: Queued) -> Storage | None:
        """An operand that nobody holds after the op, and whose buffer fits the result."""
        if not (may_free_an_operand(op) and self.executor.can_run_over(op.plan)):
            return None
        unheld = unheld_ids((op,))
        for x in op.operands if unheld else ():
            fits = id(x) in unheld and x.spec is op.plan.result and not x.views
            if fits and self.executor.is_spare(x):
                spare: Storage = x
                return spare
        return None

    def _try_loop(self, group: list[Queued]) -> tuple[_Known | None, bool]:
        """Gives the group's loop, if it can have one, and whether that loop has now been run."""
        executor = self.executor
        if not all(executor.can_fuse(op.plan) for op in group):
            return None, False
        unheld = unheld_ids(group)
        described = describe(group, unheld, executor.is_spare)
        known = self._look_up(described.outline)
        if known is None or known.payoff.compilation.is_declined:
            return known, False
        if not (self.is_eager or known.payoff.should_fuse()) or not _can_run(group):
            return known, False
        made = [op.target for op in group if op.plan.destination is None]
        if not claim_all(made):
            return known, False
        if self._reserve(group, unheld):
            if self._run_loop(group, described, known):
                return known, True
            self._unreserve(group)
        unclaim(made)
        return known, False

    def _look_up(self, outline: Outline) -> _Known | None:
        try:
            return self._known[outline]
        except KeyError:
            pass
        if len(self._known) >= _MAX_KNOWN_LOOPS:
            self._known.clear()
        known, built = None, loop_for(outline)
        if built is not None:
            code, steps = (built.loop, len(built.shape)), len(built.loop.steps)
            known = _Known(built, self.payoff_of(code, steps, built.conditions))
        self._known[outline] = known
        return known

    def _reserve(self, group: list[Queued], unheld: set[int]) -> bool:
        """Charge for each result for as long as it would live unfused. False if one is refused."""
        memory = self.executor.memory
        if not memory.is_limited:
            return True
        last_uses = {x: op for op in group for x in (*storages_of(op.operands), op.target)}
        try:
            for op in group:
                if op.plan.destination is None:
                    memory.reserve(op.plan.op.name, op.target)
                for storage, last in last_uses.items():
                    if last is op and id(storage) in unheld and storage.data is None:
                        memory.release(storage)
        except OutOfMemory:
            self._unreserve(group)
            return False
        return True

    def _unreserve(self, group: list[Queued]) -> None:
        for op in group:
            if op.plan.destination is None:
                self.executor.memory.release(op.target)

    def _run_loop(self, group: list[Queued], described: Described, known: _Known) -> bool:
        """Gives False if the loop did not run. Nothing has changed then."""
        executor, tensors, (built, payoff) = self.executor, described.tensors, known
        start = self.host.now()
        try:
            arrays = [self._array(tensors[number], spec) for number, spec in built.slots]
        except Exception:  # Such as a lack of memory. Running op by op will report it.
            return False
        scalars = [described.numbers[number] for number in built.scalars]
        call, compilation = LoopCall(built.loop, built.shape, arrays, scalars), payoff.compilation
        compiles = not self._has_compiled(call)
        if compiles and not self.is_eager:
            if compilation.forgone < compilation.price:
                return False
            if self._cpu is not None:
                compilation.forgone = 0.0
                compilation.is_declined = not compile_in_background(call)
                return False
        try:
            with self.host.span(group):
                self._runner.run_loop(call)
        except BaseException as error:
            compilation.is_declined = True
            # A refusal and a compiler's failure both come before the first write.
            may_have_written = built.overwrites and self._has_compiled(call)
            if isinstance(error, Unsupported) or not may_have_written:
                return False
            failure = self.host.failure(group[0].plan, error)
            for op in group:
                executor.fail(op.target, failure)
            return True
        for number, slot in built.results:
            if (home := built.slots[slot][0]) != number:
                executor.memory.release(tensors[home])
            executor.store(tensors[number], arrays[slot])
        seconds = self.seconds_since(start, 1, built.fused_traffic)
        payoff.record_fused(seconds, built.size, compiles)
        self.count_loop(len(group))
        return True

    def _has_compiled(self, call: LoopCall) -> bool:
        try:
            return self._builtin.has_compiled(call)
        except Exception:  # Running the loop will raise this again, before it writes.
            return False

    def _array(self, tensor: Any, spec: Spec) -> Any:
        if type(tensor) is Storage and tensor.data is None:
            return np.empty(spec.shape, spec.dtype) if self._cpu else empty_on_gpu(spec)
        return self.executor.operand(tensor, spec)

    def seconds_since(self, start: float, launches: int, traffic: int) -> float:
        if self._cpu is None:
            return launches * _GPU_LAUNCH_SECONDS + traffic / _GPU_BYTES_A_SECOND
        return self.host.now() - start


def _can_run(group: list[Queued]) -> bool:
    """Whether no operand has failed, and no destination has been frozen."""
    made = {op.target for op in group if op.plan.destination is None}
    return not any(
        op.target.sealed or any(x.data is None and x not in made for x in storages_of(op.operands))
        for op in group
    )
