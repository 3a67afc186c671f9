"""A device's running totals, which outlive its sessions and its restarts."""

import threading
from typing import NamedTuple

from tensact.actors.session.mailbox import Mailbox


class Counts(NamedTuple):
    """The statistics that only ever grow."""

    completed_ops: int = 0
    list_picks: int = 0
    strided_picks: int = 0
    conversions_to_list: int = 0
    conversions_to_strided: int = 0
    contraction_plan_hits: int = 0
    contraction_plan_misses: int = 0
    fused_loops: int = 0
    fused_ops: int = 0


def counts_of(mailbox: Mailbox) -> Counts:
    tally = mailbox.tally
    strided, listed = tally.picks
    conversions, fused = (tally.to_list, tally.to_strided), (tally.fused_loops, tally.fused_ops)
    plans = tally.contraction_counts()
    return Counts(mailbox.done_ops, listed, strided, *conversions, *plans, *fused)


def _sum(*counts: Counts) -> Counts:
    return Counts(*map(sum, zip(*counts, strict=True)))


class DeviceCounters:
    """Device actors add and remove sessions. Any thread may read the total, without a lock."""

    def __init__(self) -> None:
        # The sum over ended sessions, and the open ones. They are replaced together, so that a
        # reader counts each session once.
        self._state: tuple[Counts, dict[Mailbox, None]] = Counts(), {}
        # A lost device's actor may still be ending as its successor runs. Only actors take this.
        self._lock = threading.Lock()
        self._highest = Counts()

    def add(self, mailbox: Mailbox) -> None:
        with self._lock:
            self._state[1][mailbox] = None

    def remove(self, *mailboxes: object) -> None:
        """Keep the counts of sessions that have ended, and let go of them."""
        with self._lock:
            ended, sessions = self._state
            gone = [each for each in mailboxes if isinstance(each, Mailbox) and each in sessions]
            left = sessions.copy()
            for mailbox in gone:
                del left[mailbox]
            self._state = _sum(ended, *map(counts_of, gone)), left

    def total(self) -> Counts:
        ended, sessions = self._state
        total = _sum(ended, *map(counts_of, list(sessions)))
        # A killed session may finish one more op after it was summed, which a reader can have seen.
        self._highest = total = Counts(*map(max, total, self._highest))
        return total
