"""Runs each group of a run as one loop, or else op by op with its dead buffers reused."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from tensact.backends.cpu.backend import CpuSession
from tensact.backends.cuda.allocation import empty as empty_on_gpu
from tensact.backends.cuda.session import CudaSession
from tensact.backends.execution.cpu_executor import CpuExecutor
from tensact.backends.execution.cuda_executor import CudaExecutor
from tensact.backends.execution.executor import Executor, Tally
from tensact.backends.fusion.groups import Queued, group_lengths, storages_of
from tensact.backends.fusion.holders import may_free_an_operand, unheld_ids
from tensact.backends.fusion.payoff import Payoff, Payoffs
from tensact.backends.fusion.recipe import Described, Outline, Recipe, describe, recipe_for
from tensact.backends.interface.built_in_session import kernel_session_of
from tensact.backends.interface.session import BackendSession
from tensact.backends.loops.expression import LoopCall
from tensact.tensors.errors import OutOfMemory, Unsupported
from tensact.tensors.failure import Failure, cancellation
from tensact.tensors.spec import Spec
from tensact.tensors.storage import Storage, claim_all, unclaim

_MAX_RECIPES = 256
# The host's clock cannot time a stream, so a GPU's times are estimated from these.
_GPU_LAUNCH_SECONDS = 10e-6
_GPU_BYTES_A_SECOND = 1e12


class Host(NamedTuple):
    """What a fuser asks of the session that it works for."""

    retire: Callable[[int], None]
    failure: Callable[[str, BaseException], Failure]
    is_stopped: Callable[[], bool]
    now: Callable[[], float]
    # For a trace: what runs inside it stands for these messages.
    span: Callable[[Sequence[Any]], AbstractContextManager[Any]]


class _Known(NamedTuple):
    recipe: Recipe
    payoff: Payoff


def loop_runner(session: BackendSession) -> BackendSession | None:
    """The session that takes this one's loops, or None if it declines them all."""
    builtin = kernel_session_of(session)
    if not isinstance(builtin, CpuSession | CudaSession):
        return None
    runner = session if session.native_session() is None else builtin
    return None if type(runner).run_loop is BackendSession.run_loop else runner


class Fuser:
    """Belongs to one session's thread. Whatever is unusual about a group sends it op by op, so
    failures, cancellations and limits take the path that they would without fusion.

    Every local that names a storage makes it look held, so each step has a frame of its own.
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
        """Take the first `count` ops off `run`, and settle and retire each."""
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
        known, is_settled = self._try_loop([*islice(run, length)])
        if is_settled:
            for _ in range(length):
                self.host.retire(run.popleft().plan.cost)
        elif known and known.payoff.compilation.is_declined and known.recipe.loop.reduction:
            self._run_group(run, length - 1)  # The back end may take the rest.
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
            recipe = known.recipe
            seconds = self.seconds_since(start, length, recipe.unfused_traffic)
            avoidable = 1 - recipe.fused_traffic / recipe.unfused_traffic
            known.payoff.record_unfused(seconds, recipe.size, avoidable)

    def _run_alone(self, op: Queued) -> bool:
        executor, plan = self.executor, op.plan
        if plan.destination is None and not op.target.claim():
            executor.fail(op.target, cancellation(plan.op.name))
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
            executor.fail(op.target, self.host.failure(repr(plan), error))
            return False
        return True

    def _spare_operand(self, op: Queued) -> Storage | None:
        """An operand that dies with the op, and whose buffer fits the result."""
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
        """What is known of the group's loop, if it could run, and whether it has."""
        executor = self.executor
        if not all(executor.can_fuse(op.plan) for op in group):
            return None, False
        unheld = unheld_ids(group)
        described = describe(group, unheld, executor.is_spare)
        known = self._look_up(described.outline)
        if known is None or known.payoff.compilation.is_declined:
            return known, False
        if not (self.is_eager or known.payoff.should_fuse()) or not _is_sound(group):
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
        if len(self._known) >= _MAX_RECIPES:
            self._known.clear()
        known, recipe = None, recipe_for(outline)
        if recipe is not None:
            code, steps = (recipe.loop, len(recipe.shape)), len(recipe.loop.steps)
            known = _Known(recipe, self.payoff_of(code, steps, recipe.conditions))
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
        """False if it did not run, and has changed nothing."""
        executor, tensors, (recipe, payoff) = self.executor, described.tensors, known
        start = self.host.now()
        try:
            arrays = [self._array(tensors[number], spec) for number, spec in recipe.slots]
        except Exception:  # Such as a lack of memory, which the op at fault will meet again.
            return False
        scalars = [described.numbers[number] for number in recipe.scalars]
        call, compilation = LoopCall(recipe.loop, recipe.shape, arrays, scalars), payoff.compilation
        compiles = not self.has_compiled(call)
        if compiles and not (self.is_eager or compilation.is_paid_for):
            return False
        try:
            with self.host.span(group):
                self._runner.run_loop(call)
        except BaseException as error:
            compilation.is_declined = True
            # A refusal and a compiler's failure both come before the first write.
            may_have_written = recipe.overwrites and self.has_compiled(call)
            if isinstance(error, Unsupported) or not may_have_written:
                return False
            failure = self.host.failure(repr(group[0].plan), error)
            for op in group:
                executor.fail(op.target, failure)
            return True
        for number, slot in recipe.results:
            if (home := recipe.slots[slot][0]) != number:
                executor.memory.release(tensors[home])
            executor.store(tensors[number], arrays[slot])
        seconds = self.seconds_since(start, 1, recipe.fused_traffic)
        payoff.record_fused(seconds, recipe.size, compiles)
        self.count_loop(len(group))
        return True

    def has_compiled(self, call: LoopCall) -> bool:
        try:
            return self._builtin.has_compiled(call)
        except Exception:  # Running it meets that again, before it writes.
            return False

    def _array(self, tensor: Any, spec: Spec) -> Any:
        if type(tensor) is Storage and tensor.data is None:
            return np.empty(spec.shape, spec.dtype) if self._cpu else empty_on_gpu(spec)
        return self.executor.operand(tensor, spec)

    def seconds_since(self, start: float, launches: int, traffic: int) -> float:
        if self._cpu is None:
            return launches * _GPU_LAUNCH_SECONDS + traffic / _GPU_BYTES_A_SECOND
        return self.host.now() - start


def _is_sound(group: list[Queued]) -> bool:
    """Whether no operand has failed, and no destination has been frozen."""
    made = {op.target for op in group if op.plan.destination is None}
    return not any(
        op.target.sealed or any(x.data is None and x not in made for x in storages_of(op.operands))
        for op in group
    )
