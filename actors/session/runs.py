"""Gathers a session's large elementwise ops into runs, which its fuser then executes."""

import queue
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from tensact.actors.core.scheduling import Deadline, scheduling
from tensact.actors.session.mailbox import Mailbox
from tensact.actors.session.messages import Call, Compute
from tensact.actors.session.run_membership import joins_run, shape_of
from tensact.backends.execution.executor import Executor
from tensact.backends.fusion.fuser import Fuser, Host
from tensact.backends.fusion.groups import group_lengths
from tensact.backends.fusion.payoff import PROCESS_PAYOFFS, Payoffs
from tensact.backends.fusion.settings import MAX_RUN_OPS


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


class Runs:
    """Takes runs from a session's backlog, and has the fuser execute them."""

    def __init__(
        self,
        mailbox: Mailbox,
        executor: Executor,
        host: Host,
        flush: Callable[[], None],
        run_kernel: Callable[[Call], None],
    ) -> None:
        self._mailbox = mailbox
        self._flush, self._run_kernel = flush, run_kernel
        # A simulation must not depend on what else its process has run.
        payoffs = Payoffs() if scheduling.is_simulated else PROCESS_PAYOFFS
        self._fuser = Fuser(executor, mailbox.tally, host, payoffs, mailbox.fusion.eager)

    def run_next(self) -> None:
        """Run the op at the head of the backlog, and the rest of the run that it opens."""
        run: deque[Any] = deque(take_run(self._mailbox, self._mailbox.backlog.append))
        has_kernel = Call in map(type, run)
        if len(run) == 1 and not has_kernel:
            self._fuser.run_first(run)
            return
        if has_kernel:
            self._run_kernels(run)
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
