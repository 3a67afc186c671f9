"""Gathers a session's large elementwise ops into runs, which its fuser then executes."""

import queue
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from tensact.actors.core.scheduling import Deadline, scheduling
from tensact.actors.session.mailbox import Mailbox
from tensact.actors.session.messages import Call, Compute
from tensact.actors.session.programs import compiling_under
from tensact.actors.session.run_membership import joins_run, shape_of
from tensact.backends.execution.cpu_executor import CpuExecutor
from tensact.backends.execution.executor import Executor
from tensact.backends.fusion.fuser import Fuser, Host
from tensact.backends.fusion.groups import group_lengths
from tensact.backends.fusion.payoff import PROCESS_PAYOFFS, Payoffs
from tensact.backends.fusion.repeats import Repeat
from tensact.backends.fusion.replays import Replayer
from tensact.backends.fusion.settings import MAX_JOINED_OPS, MAX_RUN_OPS
from tensact.backends.programs.runner import Compiling, Runner
from tensact.tensors.ops import Kind

_REDUCTION = Kind.REDUCTION  # An enum's member is slow to look up.


def take_run(
    mailbox: Mailbox,
    deliver: Callable[[Any], None],
    admits: Callable[[Compute | Call], bool] = lambda _: True,
) -> Iterator[Compute | Call]:
    """Take the run that opens at the head of the backlog, op by op.

    When the backlog runs dry, this waits briefly for the inbox and gives each message to `deliver`,
    which must put work in the backlog. The message that ends the run stays there, where a kill can
    refuse it. No op is kept once it is yielded, because that would keep its tensors alive.
    """
    backlog: deque[Any] = mailbox.backlog
    deadline, shape = Deadline(mailbox.fusion.hold_seconds), None
    for _ in range(MAX_RUN_OPS):
        while not backlog:
            if mailbox.dead is not None or not _deliver_next(mailbox, deliver, deadline):
                return
        try:
            if not (joins_run(backlog[0], mailbox.fuses_from, shape) and admits(backlog[0])):
                return
            shape = shape_of(backlog[0])
            yield backlog.popleft()
        except IndexError:  # A kill has just emptied the backlog.
            return


def _deliver_next(mailbox: Mailbox, deliver: Callable[[Any], None], deadline: Deadline) -> bool:
    """False if no message came in time. This is the only place where fusion waits."""
    # Set before the check for blocked senders: either they see it and wake us, or we see them.
    mailbox.is_holding = True
    try:
        left = 0.0 if mailbox.is_awaited() else deadline.left()
        message = mailbox.inbox.get(True, left) if left else mailbox.inbox.get_nowait()
    except queue.Empty:
        return False
    finally:
        mailbox.is_holding = False
    deliver(message)
    return True


def _ends_series(op: Compute, following: Compute) -> bool:
    """Whether the op's result has to be stored in any case.

    A loop in the user's code is then cut at the same op each time, so its series are all alike.
    """
    if op.plan.op.kind is _REDUCTION:
        return True
    target = op.target
    return target.pin is not None and following.target is not target and target.views > 0


class Runs:
    """Takes runs from a session's backlog, and has the fuser execute them."""

    def __init__(
        self,
        mailbox: Mailbox,
        executor: Executor,
        host: Host,
        flush: Callable[[], None],
        run_kernel: Callable[[Call], None],
        compute: Callable[[Compute], None],
    ) -> None:
        self._mailbox = mailbox
        self._flush, self._run_kernel, self._compute = flush, run_kernel, compute
        # A simulation must not depend on what else its process has run.
        payoffs = Payoffs() if scheduling.is_simulated else PROCESS_PAYOFFS
        self._fuser = Fuser(executor, mailbox.tally, host, payoffs, mailbox.fusion.eager)
        self._replayer: Replayer | None = None
        # The bytes from which an op goes to `run_queued`, if it is too small to be held.
        self.replays_from = mailbox.fuses_from
        compiling = compiling_under(mailbox.fusion)
        # Under a memory limit, the op that would fail one by one has to be the one that does.
        can_replay = isinstance(executor, CpuExecutor) and not executor.memory.is_limited
        if can_replay and compiling is not Compiling.NEVER:
            assert isinstance(executor, CpuExecutor)
            runner, eager = Runner(executor, compiling), mailbox.fusion.eager
            self._replayer = Replayer(executor, runner, mailbox.tally, host, eager)
            self.replays_from = min(self.replays_from, mailbox.fusion.replays_from)

    def run_queued(self) -> None:
        """Run the op at the head of the backlog, with those that can join it without a wait."""
        assert self._replayer is not None
        if (repeat := self._replayer.repeat) is not None and self._run_rounds(repeat):
            return
        backlog: deque[Any] = self._mailbox.backlog
        inbox, held_from = self._mailbox.inbox, self._mailbox.fuses_from
        run: deque[Any] = deque()
        is_whole = False
        try:
            while len(run) < MAX_RUN_OPS:
                if not backlog:
                    backlog.append(inbox.get_nowait())
                if (
                    type(backlog[0]) is not Compute
                    or not 0 < backlog[0].plan.fusible_bytes < held_from
                ):
                    break
                if is_whole := bool(run) and _ends_series(run[-1], backlog[0]):
                    break
                run.append(backlog.popleft())
        except (queue.Empty, IndexError):  # The second, if a kill has just emptied the backlog.
            pass
        ends_in_place = is_whole and run[-1].plan.destination is not None
        comes_again = len(run) > 1 and backlog and getattr(backlog[0], "plan", None) is run[0].plan
        if comes_again and not ends_in_place:
            self._join_repeats(run)
        self._replay(run, self._one_by_one, may_repeat=ends_in_place)

    def _join_repeats(self, run: deque[Any]) -> None:
        """If the queue repeats this series often enough to fill a run or two, take those too.

        As one program they store only their last results. Any other count is one more to learn.
        """
        backlog, inbox = self._mailbox.backlog, self._mailbox.inbox
        queued = len(backlog) + inbox.qsize()
        many, few = MAX_JOINED_OPS // len(run) - 1, MAX_RUN_OPS // len(run) - 1
        if queued < few * len(run):
            return
        plans = [op.plan for op in run] * (many if queued >= many * len(run) else few)
        taken: list[Any] = []
        try:
            for plan in plans:
                if not backlog:
                    backlog.append(inbox.get_nowait())
                if type(backlog[0]) is not Compute or backlog[0].plan is not plan:
                    break
                taken.append(backlog.popleft())
        except (queue.Empty, IndexError):  # A kill has just emptied them.
            pass
        counts = many * len(run), few * len(run), 0
        kept = next(count for count in counts if count <= len(taken))
        run.extend(taken[:kept])
        backlog.extendleft(reversed(taken[kept:]))

    def _run_rounds(self, repeat: Repeat) -> bool:
        """If the queue starts with this series several times over, run those repeats together."""
        assert self._replayer is not None
        backlog: deque[Any] = self._mailbox.backlog
        take, length = self._mailbox.inbox.get_nowait, len(repeat.plans)
        ops: list[Any] = []
        try:
            if backlog[0].plan is not repeat.plans[0]:
                return False
            for plan in repeat.plans * repeat.wanted:
                ops.append(backlog.popleft() if backlog else take())
                if type(ops[-1]) is not Compute or ops[-1].plan is not plan:
                    backlog.appendleft(ops.pop())
                    break
        except (queue.Empty, IndexError):  # The second, if a kill has just emptied the backlog.
            pass
        whole = len(ops) - len(ops) % length if len(ops) >= 2 * length else 0
        backlog.extendleft(reversed(ops[whole:]))
        del ops[whole:]
        rounds = self._replayer.run_rounds(repeat, ops) if ops else 0
        backlog.extendleft(reversed(ops[rounds * length :]))
        ops.clear()  # So that a caller who is woken finds their memory free.
        if rounds:
            self._mailbox.retire(rounds * repeat.series.cost, rounds * length)
        return rounds > 0

    def _one_by_one(self, run: deque[Any]) -> None:
        while run and self._mailbox.dead is None:
            self._compute(run.popleft())

    def _as_groups(self, run: deque[Any]) -> None:
        self._fuser.run_ops(run, len(run))

    def _replay(
        self, run: deque[Any], otherwise: Callable[[deque[Any]], None], may_repeat: bool = False
    ) -> None:
        assert self._replayer is not None
        outcome = self._replayer.run(run, may_repeat) if len(run) > 1 else None
        if isinstance(outcome, int):
            count = len(run)
            run.clear()  # So that a caller who is woken finds their memory free.
            self._mailbox.retire(outcome, count)
        elif outcome is None:
            otherwise(run)
        else:
            start = scheduling.monotonic()
            otherwise(run)
            outcome.record_unfused(scheduling.monotonic() - start, 1, avoidable=1.0)

    def _replay_first_series(self, run: deque[Any]) -> None:
        """The rest of the run goes back, since it may be the start of a series too."""
        ends = map(_ends_series, run, islice(run, 1, None))
        length = next((at + 1 for at, is_end in enumerate(ends) if is_end), len(run))
        while len(run) > length:
            self._mailbox.backlog.appendleft(run.pop())
        self._replay(run, self._as_groups)

    def run_next(self) -> None:
        """Run the op at the head of the backlog, and the rest of the run that it opens."""
        run: deque[Any] = deque(take_run(self._mailbox, self._mailbox.backlog.append))
        has_kernel = Call in map(type, run)
        if len(run) == 1 and not has_kernel:
            self._fuser.run_first(run)
            return
        if has_kernel:
            self._run_kernels(run)
        elif self._replayer is not None and any(op.plan.op.only_copies for op in run):
            self._replay_first_series(run)
            return
        elif len(run) == MAX_RUN_OPS and (last := group_lengths(run)[-1]) < MAX_RUN_OPS:
            for _ in range(last):  # That group may not be whole yet, so it opens the next run.
                self._mailbox.backlog.appendleft(run.pop())
        if self._mailbox.dead is None:
            self._fuser.run_ops(run, len(run))

    def _run_kernels(self, run: deque[Any]) -> None:
        """Take everything up to the last kernel off the run, and any ops that fold into it."""
        from tensact.backends.fusion.kernel_fuser import KernelFuser

        self._flush()  # A kernel may take long.
        fuser = KernelFuser(self._fuser, self._run_kernel)
        while self._mailbox.dead is None and Call in (kinds := [type(message) for message in run]):
            fuser.run_through(run, kinds.index(Call))
