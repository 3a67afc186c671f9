"""When a session's work counts as complete: at once, or when its GPU stream has got past it."""

import contextlib
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from tensact.actors.core.replies import Reply, thread_role
from tensact.actors.session.mailbox import Mailbox, Owed
from tensact.actors.session.transfer import Transfer, TransferMessage
from tensact.backends.execution.executor import WorkQueue
from tensact.tensors.failure import Failure

# A mark is made at least this often, so that room comes back during a flood.
_BATCH_OPS = 128
_BATCH_BYTES = 16 << 20

# The wait for a mark, the costs of the work before that mark, and the answer that waits for it.
_Batch: TypeAlias = tuple[Callable[[], None], list[int], Owed | None]


class Completion:
    """For a back end whose ops are complete when they return."""

    def __init__(self, mailbox: Mailbox) -> None:
        self.next_message: Callable[[], Any] = mailbox.inbox.get
        self.retire: Callable[[int], None] = mailbox.retire

    def settle(self, reply: Reply, value: Any) -> None:
        reply.settle(value)

    def fail(self, reply: Reply, failure: Failure, error: BaseException | None = None) -> None:
        reply.fail(failure, error)

    def deliver(self, transfer: Transfer, outcome: TransferMessage | Failure) -> None:
        transfer.deliver(outcome)

    def flush(self) -> None:
        """Let the work so far complete, without waiting for whatever the actor does next."""

    def catch_up(self) -> None:
        """Wait until the work so far is complete, and its answers are given."""

    def finish(self) -> None:
        """Wait until all work is complete. No more may follow."""


class QueuedCompletion(Completion):
    """For a back end whose ops only queue their work.

    The actor never waits for that: it puts marks in the queue. A watcher thread waits for each mark
    in turn, then retires the work before it and gives any answer. Answers wait in the mailbox, so
    that a kill can refuse them even if the GPU is stuck.
    """

    def __init__(
        self, mailbox: Mailbox, work: WorkQueue, lose: Callable[[str, BaseException], None]
    ) -> None:
        self.next_message, self.retire = self._next_message, self._count
        self._mailbox = mailbox
        self._work = work
        self._lose = lose
        self._max_ops = min(_BATCH_OPS, mailbox.max_ops // 4)
        self._max_bytes = min(_BATCH_BYTES, mailbox.max_bytes // 4 + 1)
        # The work since the last mark.
        self._costs: list[int] = []
        self._bytes = 0
        self._batches: queue.SimpleQueue[_Batch | queue.SimpleQueue[None] | None]
        self._batches = queue.SimpleQueue()
        name = f"tensact-{mailbox.name}/watcher"
        self._watcher = threading.Thread(target=self._watch, name=name, daemon=True)
        self._watcher.start()

    def settle(self, reply: Reply, value: Any) -> None:
        self._owe(Owed(lambda: reply.settle(value), reply.fail))

    def fail(self, reply: Reply, failure: Failure, error: BaseException | None = None) -> None:
        self._owe(Owed(lambda: reply.fail(failure, error), reply.fail))

    def deliver(self, transfer: Transfer, outcome: TransferMessage | Failure) -> None:
        if isinstance(outcome, TransferMessage) and isinstance(outcome.payload, np.ndarray):
            self._owe(Owed(lambda: transfer.deliver(outcome), transfer.deliver))
        else:
            transfer.deliver(outcome)  # For a payload on the GPU, the target's stream will wait.

    def flush(self) -> None:
        if self._costs or self._work.is_holding():
            self._end_batch()

    def catch_up(self) -> None:
        self.flush()
        reached: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._batches.put(reached)
        reached.get()

    def finish(self) -> None:
        if self._watcher.is_alive():
            self.flush()
            self._batches.put(None)
            self._watcher.join()

    def _next_message(self) -> Any:
        inbox = self._mailbox.inbox
        if inbox.empty():
            self.flush()
        return inbox.get()

    def _count(self, cost: int) -> None:
        self._costs.append(cost)
        self._bytes += cost
        if len(self._costs) >= self._max_ops or self._bytes >= self._max_bytes:
            self._end_batch()

    def _owe(self, answer: Owed) -> None:
        # Until this returns, a kill refuses the same request as the mailbox's `running`.
        self._mailbox.owed.append(answer)
        self._end_batch(answer)

    def _end_batch(self, answer: Owed | None = None) -> None:
        costs, self._costs, self._bytes = self._costs, [], 0
        try:
            self._batches.put((self._work.mark(), costs, answer))
        except Exception as error:
            self._give_up(error)

    def _watch(self) -> None:
        thread_role.is_actor = True  # Futures' callbacks run here, and must not wait.
        try:
            self._work.prepare_waiting_thread()
        except Exception as error:
            self._give_up(error)
        # It goes on after a kill, because each mark holds memory until the stream is past it.
        while (batch := self._batches.get()) is not None:
            try:
                if isinstance(batch, tuple):
                    self._complete(*batch)
                else:
                    batch.put(None)
            except BaseException as error:
                self._give_up(error)
            del batch  # An idle watcher must pin no snapshot.

    def _complete(self, wait: Callable[[], None], costs: list[int], answer: Owed | None) -> None:
        mailbox = self._mailbox
        wait()
        if mailbox.dead is not None:
            return
        for cost in costs:
            mailbox.retire(cost)
        if answer is not None:
            answer.give()
            with contextlib.suppress(IndexError):  # A kill has just taken it.
                mailbox.owed.popleft()
        self._work.trim()

    def _give_up(self, error: BaseException) -> None:
        """Lose the device, because no work can complete once marks fail."""
        cause = self._work.failed(self._mailbox.name, error)
        if self._mailbox.dead is None:
            self._lose(str(cause), cause)
