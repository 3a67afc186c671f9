"""Gathers a session's large elementwise ops into runs, which its fuser then executes."""

import queue
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tensact.actors.core.scheduling import scheduling
from tensact.actors.session.mailbox import Mailbox
from tensact.actors.session.messages import Call
from tensact.actors.session.run_membership import joins_run, shape_of
from tensact.backends.fusion.fuser import Fuser, Host
from tensact.backends.fusion.groups import group_lengths
from tensact.backends.fusion.payoff import PROCESS_PAYOFFS, Payoffs
from tensact.backends.fusion.settings import MAX_RUN_OPS

if TYPE_CHECKING:
    from tensact.actors.session.session_actor import SessionActor


class Hold:
    """One run's wait for its successors. This is the only place where fusion waits."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self._deadline = scheduling.monotonic() + mailbox.fusion.hold_seconds

    def next_message(self) -> Any:
        """None once the inbox is empty, and the time is up or somebody waits for room."""
        mailbox = self._mailbox
        # Set before the look at who waits: either they see it and wake us, or we see them.
        mailbox.is_holding = True
        try:
            left = 0.0 if mailbox.is_awaited() else self._deadline - scheduling.monotonic()
            return mailbox.inbox.get(True, left) if left > 0 else mailbox.inbox.get_nowait()
        except queue.Empty:
            return None
        finally:
            mailbox.is_holding = False


class Runs:
    """A session actor's side of fusion."""

    def __init__(self, actor: "SessionActor") -> None:
        self._mailbox = mailbox = actor.mailbox
        self._flush, self._run_kernel = actor._completion.flush, actor._run_kernel
        self._is_stopped: Callable[[], bool] = lambda: mailbox.dead is not None
        host = Host(
            actor._retire,
            actor._failure,
            self._is_stopped,
            scheduling.monotonic,
            lambda group: actor._span(group),  # A trace swaps it.
        )
        # A simulation must not depend on what else its process has run.
        payoffs = Payoffs() if scheduling.is_simulated else PROCESS_PAYOFFS
        self._fuser = Fuser(actor.executor, mailbox.tally, host, payoffs, mailbox.fusion.eager)

    def run_next(self) -> None:
        """Run the op at the head of the backlog, with its successors there and in the inbox.

        The message that ends the run is left in the backlog, where a kill can refuse it.
        """
        run, has_kernel = self._gather()
        if len(run) == 1 and not has_kernel:
            self._fuser.run_first(run)
            return
        if has_kernel:
            self._run_kernels(run)
        elif len(run) == MAX_RUN_OPS and (last := group_lengths(run)[-1]) < MAX_RUN_OPS:
            for _ in range(last):  # That group may not be whole yet, so it opens the next run.
                self._mailbox.backlog.appendleft(run.pop())
        if not self._is_stopped():
            self._fuser.run_ops(run, len(run))

    def _run_kernels(self, run: deque[Any]) -> None:
        """Up to the last kernel, with what folds into it."""
        from tensact.backends.fusion.kernel_fuser import KernelFuser

        self._flush()  # A kernel may take long.
        fuser = KernelFuser(self._fuser, self._run_kernel)
        while not self._is_stopped() and Call in (kinds := [type(message) for message in run]):
            fuser.run_through(run, kinds.index(Call))

    def _gather(self) -> tuple[deque[Any], bool]:
        """The run, and whether it has a kernel."""
        mailbox, hold = self._mailbox, Hold(self._mailbox)
        run: deque[Any] = deque()
        shape, has_kernel = None, False
        while len(run) < MAX_RUN_OPS:
            try:
                message: Any = mailbox.backlog.popleft()
            except IndexError:
                message = hold.next_message()
            if not joins_run(message, mailbox.fuses_from, shape):
                if message is not None:
                    mailbox.backlog.appendleft(message)
                break
            run.append(message)
            shape, has_kernel = shape_of(message), has_kernel or type(message) is Call
        return run, has_kernel
