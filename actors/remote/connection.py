"""The app's side of one worker: its link, and the routing of the packets that come back."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from tensact.actors.core.address import Address, Message, lose_device
from tensact.actors.core.replies import thread_role
from tensact.actors.remote import pickling, wire
from tensact.actors.remote.link import Attachment, Connect, Line, Link
from tensact.actors.remote.snapshots import SnapshotMemory
from tensact.actors.remote.trace_feeds import Feeds
from tensact.actors.remote.worker_logs import LogReceiver
from tensact.tensors.policy import Policy, PolicyBoard


@dataclass
class Greeted(Message):
    """The worker's answer to HELLO."""

    # Its process id, and if apps share it, the options and the pickled back end that it runs with.
    value: Any
    trouble: Any
    attachments: Sequence[Attachment]


class Proxy(Protocol):
    def on_answer(self, fields: Sequence[Any], attachments: Sequence[Attachment]) -> bool:
        """`fields` follow the number in the packet's body. See `OnAnswer` for the result."""

    def on_exit(self) -> None: ...


class Connection:
    """What a device's proxies share."""

    def __init__(self, device: Address, board: PolicyBoard, connect: Connect) -> None:
        self.failures = pickling.KnownFailures()
        self.snapshots = SnapshotMemory()
        self.proxies: dict[int, Proxy] = {}
        self.feeds = Feeds()
        self.logs = LogReceiver(device.name, self.tell_device)
        self._device = device
        self._board = board
        self._policy: Policy | None = None
        self._policy_lock = threading.Lock()
        self.link: Link = connect(self._on_packet, partial(lose_device, device))

    def tell_device(self, *record: Any, attachments: Sequence[Attachment] = ()) -> None:
        body = wire.pack((wire.DEVICE, [record]))
        if thread_role.is_actor:
            self.link.send(body, attachments)
        else:  # Such as a caller who starts a trace.
            self.link.post(body)

    def send_policy(self) -> None:
        """Put the selector's newest snapshot and the app's log levels on the link, if new."""
        self.logs.send_levels()
        if self._policy is not self._board.policy:
            with self._policy_lock:
                policy = self._board.policy
                self.tell_device(wire.POLICY, *wire.describe_policy(policy))
                self._policy = policy

    def is_up_to_date(self) -> bool:
        """Whether `send_policy` has nothing to send."""
        return self._policy is self._board.policy and self.logs.has_sent_levels()

    def open_line(self, name: str, *record: Any) -> Line:
        self.logs.send_levels()
        return self.link.open_line(name, wire.pack((wire.DEVICE, [record])), self._on_packet)

    def _on_packet(self, body: bytes, attachments: Sequence[Attachment]) -> bool:
        number, *fields = wire.unpack(body)
        if number == wire.LOGS:
            self.logs.receive(body, fields[1])
            return False
        self.logs.relay.catch_up()
        if (proxy := self.proxies.get(number)) is not None:
            return proxy.on_answer(fields, attachments)
        if number == wire.DEVICE:
            self._device.post(Greeted(fields[1], fields[3], attachments))
        elif number == wire.SPANS:
            self.feeds.receive(*fields[:2])
        return False
