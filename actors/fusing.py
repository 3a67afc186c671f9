"""Gathers a session's large elementwise ops into runs, which its fuser then executes."""

import queue
from collections import deque
from collections.abc import Callable
from typing import Any

from tensact.actors.mailbox import Mailbox
from tensact.actors.messages import Compute
from tensact.actors.scheduling import scheduling
from tensact.backends.executor import Executor
from tensact.backends.fusion.fuser import Fuser
from tensact.backends.fusion.groups import group_lengths, loop_shape
from tensact.backends.fusion.payoff import PROCESS_PAYOFFS, Payoffs
from tensact.backends.fusion.settings import MAX_RUN_OPS
from tensact.tensors.failure import Failure
from tensact.tensors.plan import REDUCTIONS, Plan

HOLD_SECONDS = 1e-3


class Hold:
    """One run's wait for its successors. This is the only place where fusion waits."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self._deadline = scheduling.monotonic() + HOLD_SECONDS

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


def opens_run(message: Any, mailbox: Mailbox) -> bool:
    return (
        type(message) is Compute
        and message.plan.fusible_bytes >= mailbox.fuses_from
        and message.plan.op not in REDUCTIONS
    )


def joins_run(message: Any, mailbox: Mailbox, previous: Plan | None) -> bool:
    """Large ops do, and those that are as long as the one before, but on narrower dtypes."""
    if type(message) is not Compute or not message.plan.fusible_bytes:
        return False
    return message.plan.fusible_bytes >= mailbox.fuses_from or (
        previous is not None and loop_shape(message.plan) == loop_shape(previous)
    )


class Runs:
    """A session actor's side of fusion."""

    def __init__(
        self,
        mailbox: Mailbox,
        executor: Executor,
        retire: Callable[[int], None],
        failure: Callable[[str, BaseException], Failure],
    ) -> None:
        self._mailbox = mailbox
        self.retire, self.failure, self.now = retire, failure, scheduling.monotonic
        # A simulation must not depend on what else its process has run.
        payoffs = Payoffs() if scheduling.is_simulated else PROCESS_PAYOFFS
        self._fuser = Fuser(executor, mailbox.tally, self, payoffs, mailbox.fusion.eager)

    def is_stopped(self) -> bool:
        return self._mailbox.dead is not None

    def run_next(self) -> None:
        """Run the op at the head of the backlog, with its successors there and in the inbox.

        The message that ends the run is left in the backlog, where a kill can refuse it.
        """
        run = self._gather()
        if len(run) == 1:
            self._fuser.run_first(run)
            return
        lengths = group_lengths(run)
        if len(run) == MAX_RUN_OPS and len(lengths) > 1:  # The last group may not be whole yet.
            for _ in range(lengths.pop()):
                self._mailbox.backlog.appendleft(run.pop())
        for length in lengths:
            if self.is_stopped():
                return
            self._fuser.run_group(run, length)

    def _gather(self) -> deque[Compute]:
        mailbox, hold = self._mailbox, Hold(self._mailbox)
        run: deque[Compute] = deque()
        while len(run) < MAX_RUN_OPS:
            try:
                message: Any = mailbox.backlog.popleft()
            except IndexError:
                message = hold.next_message()
            if not joins_run(message, mailbox, run[-1].plan if run else None):
                if message is not None:
                    mailbox.backlog.appendleft(message)
                break
            run.append(message)
        return run
