"""Runs a kernel with the ops around it folded in, where `payoff` finds that worth while."""

from collections import deque
from collections.abc import Callable
from itertools import islice, takewhile
from typing import Any, NamedTuple

from tensact.backends.fusion.folding import Fold, foldable_after, foldable_before
from tensact.backends.fusion.fuser import Fuser
from tensact.backends.fusion.payoff import Payoff
from tensact.backends.kernels.invocation import describe
from tensact.tensors.storage import claim_all


class _Trial(NamedTuple):
    payoff: Payoff
    size: int
    unfolded_traffic: int
    folded_traffic: int


class KernelFuser:
    """A run holds ops, which have a `plan`, and kernels, which have a `call`."""

    def __init__(self, fuser: Fuser, run_alone: Callable[[Any], None]) -> None:
        self._fuser = fuser
        self._run_alone = run_alone

    def run_through(self, run: deque[Any], at: int) -> None:
        """Run and remove the ops before `run[at]`, that kernel, and the ops that fold into it."""
        fuser = self._fuser
        before, after = self._foldable(run, at)
        fuser.run_ops(run, at - before)
        if fuser.host.is_stopped():
            return
        trial, has_run = self._try_fold(run, before, after) if before + after else (None, False)
        if has_run:
            for index in range(before + 1 + after):
                fuser.host.retire((run[0].call if index == before else run[0].plan).cost)
                run.popleft()
            return
        start = fuser.host.now()
        fuser.run_ops(run, before)
        if fuser.host.is_stopped():
            return
        self._run_alone(run[0])
        succeeded = all(x.failure is None for x in run.popleft().call.written())
        fuser.run_ops(run, after)
        if trial is not None and succeeded:
            seconds = fuser.seconds_since(start, before + 1 + after, trial.unfolded_traffic)
            avoidable = 1 - trial.folded_traffic / trial.unfolded_traffic
            trial.payoff.record_unfused(seconds, trial.size, avoidable)

    def _foldable(self, run: deque[Any], at: int) -> tuple[int, int]:
        executor, call = self._fuser.executor, run[at].call
        # A kernel's function may run only once, so there is no second try after OutOfMemory.
        if executor.memory.is_limited:
            return 0, 0
        following = [*takewhile(lambda op: hasattr(op, "plan"), islice(run, at + 1, None))]
        before = foldable_before(executor, [*islice(run, at)], call)
        return before, foldable_after(executor, call, following)

    def _try_fold(self, run: deque[Any], before: int, after: int) -> tuple[_Trial | None, bool]:
        """Gives where to record the time if they run unfolded, and whether they have run folded."""
        fuser = self._fuser
        later = [*islice(run, before + 1, before + 1 + after)]
        fold = Fold([*islice(run, before)], run[before].call, later)
        if not fold.can_run():
            return None, False
        payoff = fuser.payoff_of(fold.key(), len(fold.ops), fold.size.bit_length())
        trial = _Trial(payoff, fold.size, *fold.traffic())
        if not (fuser.is_eager or payoff.should_fuse()) or not claim_all(fold.made()):
            return trial, False
        start = fuser.host.now()
        try:
            with fuser.host.span([*islice(run, before + 1 + after)]):
                fold.run(fuser.executor)
        except BaseException as error:
            failure = fuser.host.failure(describe(run[before].call), error)
            for storage in fold.written():
                fuser.executor.fail(storage, failure)
        else:
            seconds = fuser.seconds_since(start, 1, trial.folded_traffic)
            payoff.record_fused(seconds, fold.size, not payoff.compilation.has_run)
            fuser.count_loop(len(fold.ops), kernels=1)
        return None, True
