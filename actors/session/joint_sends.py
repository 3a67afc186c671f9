"""Queues messages on several sessions in one step. `Mailbox` says why some lines are so long."""

import operator
from functools import partial

from tensact.actors.core.address import Message
from tensact.actors.session.mailbox import Mailbox


def send_pair(source: Mailbox, send: Message, target: Mailbox, receive: Message, cost: int) -> int:
    """Queue work on two sessions, both or neither, and give its ticket on the target.

    No room is held on one side while waiting on the other, so two transfers cannot deadlock.
    """
    tickets: list[int] = []

    def attempt(side: Mailbox, other: Mailbox) -> bool:
        """Queue both if both have room. False if `side` has none, and so must be waited for."""
        side.largest, other.largest = max(side.largest, cost), max(other.largest, cost)
        for each in (source, target):
            if each.sent_ops >= each.start_due:
                each.start_due = each.stopwatch.start(each.sent_ops + 1)
        both_puts = map(operator.call, (source.put, target.put), (send, receive))
        while True:
            source.require_accepting()
            target.require_accepting()
            unchanged = source.sent_ops, target.sent_ops, False, False
            if not side.has_room(cost):
                return False
            if not other.has_room(cost):
                return True
            ticket = unchanged[1] + 1
            # If no other sender has come to either: count the work on both, and queue it on both.
            # Both puts are one call, so neither Ctrl-C nor another thread can come between them.
            if unchanged == (source.sent_ops, target.sent_ops, source.is_closing, target.is_closing): source.sent_ops += 1; source.sent_bytes += cost; target.sent_ops = ticket; target.sent_bytes += cost; source.clear_until = target.clear_until = 0; list(both_puts); break  # noqa: E501, E701, E702  # fmt: skip
        tickets.append(ticket)
        return True

    source.require_accepting()
    target.require_accepting()
    try:
        if not source.blocked and not target.blocked:
            attempt(source, target)
        while not tickets:
            source_full = source.blocked or not source.has_room(cost)
            side, other = (source, target) if source_full else (target, source)
            if side.blocked or not attempt(side, other):
                side.wait_for_room(cost, partial(attempt, side, other))
        return tickets[0]
    finally:
        for mailbox in (source, target):
            mailbox.rouse()
            if mailbox.dead is not None:
                mailbox.sweep()


def post_together(mailboxes: list[Mailbox], messages: list[Message]) -> None:
    """Put each message in its mailbox, with no other thread's message between any two of them."""
    try:
        list(map(operator.call, [mailbox.put for mailbox in mailboxes], messages))
    finally:
        for mailbox in dict.fromkeys(mailboxes):
            mailbox.rouse()
            if mailbox.dead is not None:
                mailbox.sweep()
