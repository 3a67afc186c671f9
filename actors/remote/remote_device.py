"""The actor that stands for a device in a worker. It owns the link, and so the worker's life."""

import itertools
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tensact.actors.core.address import Address, Message
from tensact.actors.core.replies import thread_role
from tensact.actors.remote import pickling, wire
from tensact.actors.remote.answers import Trouble
from tensact.actors.remote.link import Attachment, Connect, Link
from tensact.actors.remote.proxy import SessionProxy
from tensact.actors.remote.remote_mailbox import RemoteMailbox
from tensact.actors.remote.snapshots import SnapshotMemory
from tensact.actors.remote.trace_feeds import Feeds
from tensact.actors.remote.worker_logs import LogReceiver
from tensact.actors.session.device_actor import DeviceAddress, DeviceOwner, OpenSession, Ready
from tensact.tensors.errors import DeviceLost, as_tensact_error
from tensact.tensors.failure import Failure
from tensact.tensors.policy import Policy, PolicyBoard
from tensact.version import __version__


@dataclass(frozen=True)
class WorkerSettings:
    connect: Connect
    # A device's name, or a pickled back end.
    device: str | bytes
    threads: int | None
    memory_limit: int | None


@dataclass
class Greeted(Message):
    pid: int
    trouble: Any
    attachments: Sequence[Attachment]


class Connection:
    """What a device's proxies share."""

    def __init__(self, device: Address, board: PolicyBoard, connect: Connect) -> None:
        self.failures = pickling.KnownFailures()
        self.snapshots = SnapshotMemory()
        self.proxies: dict[int, SessionProxy] = {}
        self.feeds = Feeds()
        self.logs = LogReceiver(device.name, self.tell_device)
        self._device = device
        self._board = board
        self._policy: Policy | None = None
        self._policy_lock = threading.Lock()
        self.link: Link = connect(self._on_packet, self._on_lost)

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

    def _on_packet(self, body: bytes, attachments: Sequence[Attachment]) -> None:
        number, request, value, state, trouble = wire.unpack(body)
        if number == wire.LOGS:
            self.logs.receive(body, value)
            return
        self.logs.relay.catch_up()
        proxy = self.proxies.get(number)
        if proxy is not None:
            proxy.mailbox.gpu = state[0]
            proxy.mailbox.tally.restore(state[1])
            proxy.on_answer(request, value, trouble, attachments)
        elif number == wire.DEVICE:
            self._device.post(Greeted(value, trouble, attachments))
        elif number == wire.SPANS:
            self.feeds.receive(request, value)

    def _on_lost(self, reason: str) -> None:
        self._device.kill(Failure(DeviceLost(f"{self._device.name} was lost: {reason}")))


class RemoteDeviceActor(DeviceOwner):
    def __init__(
        self,
        address: DeviceAddress,
        supervisor: Address,
        settings: WorkerSettings,
        board: PolicyBoard,
    ) -> None:
        super().__init__(address, supervisor)
        self._settings = settings
        self._board = board
        self._numbers = itertools.count(wire.DEVICE + 1)
        self._waiting: list[Ready] = []

    def run(self) -> None:
        settings, address = self._settings, self.address
        try:
            self._connection = Connection(address, self._board, settings.connect)
        except Exception as error:
            address.kill(Failure(as_tensact_error("spawn", error)))
            return
        link = self._connection.link
        address.on_fork = link.disown
        try:
            device, attachments = settings.device, list[Attachment]()
            if isinstance(device, bytes):
                wire.attach(attachments, device)
            hello = (__version__, address.name, None if attachments else device)
            limits = (settings.threads, settings.memory_limit)
            self._connection.logs.send_levels()  # A back end may log as it is unpickled.
            self._connection.tell_device(wire.HELLO, *hello, *limits, attachments=attachments)
            pickling.load_pickler()  # While the worker starts; later, no descriptor may be free.
            super().run()
        finally:
            self._answer_waiting()
            link.close()
            self._connection.snapshots.close()
            self._connection.logs.relay.close()

    def on_receive(self, message: Any) -> None:
        if isinstance(message, Ready) and self.address.pid is None:
            self._waiting.append(message)
        elif not isinstance(message, Greeted):
            super().on_receive(message)
        elif message.trouble is not None:
            failure = Trouble(*message.trouble).failure
            self.address.kill(pickling.rebuild_failure(failure, message.attachments))
        else:
            self.address.pid = message.pid
            self._answer_waiting()

    def _answer_waiting(self) -> None:
        while self._waiting:
            self.address.post(self._waiting.pop())

    def open_session(self, message: OpenSession) -> None:
        mailbox, connection = message.mailbox, self._connection
        assert isinstance(mailbox, RemoteMailbox)
        mailbox.link, mailbox.number = connection.link, next(self._numbers)
        settings = message.threads, mailbox.memory.limit, mailbox.fusion
        connection.logs.send_levels()
        connection.tell_device(wire.OPEN, mailbox.number, mailbox.name, *settings)
        self.adopt(mailbox, SessionProxy, connection)
        if mailbox.thread is None:  # It got no thread, so cannot end its half in the worker.
            connection.proxies[mailbox.number].on_exit()
