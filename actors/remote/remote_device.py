"""The actor that stands for a device in a worker. It owns the link, and so the worker's life."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from tensact.actors.core import pickles
from tensact.actors.core.address import Address
from tensact.actors.remote import pickling, wire
from tensact.actors.remote.answers import Trouble
from tensact.actors.remote.connection import Connection, Greeted
from tensact.actors.remote.device_options import DeviceOptions
from tensact.actors.remote.link import Attachment, Connect
from tensact.actors.remote.proxy import SessionProxy
from tensact.actors.remote.remote_mailbox import RemoteMailbox
from tensact.actors.remote.remote_route import OpenRoute
from tensact.actors.session.device_actor import DeviceAddress, DeviceOwner, OpenSession, Ready
from tensact.backends.system import process_role
from tensact.tensors.errors import RuntimeStateError, as_tensact_error
from tensact.tensors.failure import Failure
from tensact.tensors.policy import PolicyBoard
from tensact.version import __version__

# Gives the way to a worker. If it has to wait for one, it stops once its argument gives False.
Find: TypeAlias = Callable[[Callable[[], bool]], Connect]


@dataclass
class WorkerSettings:
    find: Find
    asked: DeviceOptions
    # What a new worker starts with: at first what was asked, and then what the last one ran with.
    start: DeviceOptions
    pickled_backend: bytes | None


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
            connect = settings.find(lambda: address.dead is None and not address.is_closing)
            self._connection = Connection(address, self._board, connect)
        except Exception as error:
            address.kill(Failure(as_tensact_error("spawn", error)))
            return
        link = self._connection.link
        address.on_fork = link.disown
        try:
            attachments = list[Attachment]()
            if settings.pickled_backend is not None:
                wire.attach(attachments, settings.pickled_backend)
            options = tuple(settings.asked), tuple(settings.start)
            hello = __version__, address.name, *options, process_role.depth + 1
            self._connection.logs.send_levels()  # A back end may log as it is unpickled.
            self._connection.tell_device(wire.HELLO, *hello, attachments=attachments)
            pickles.load_pickler()  # While the worker starts; later, no descriptor may be free.
            super().run()
        finally:
            self._answer_waiting()
            link.close()
            self._connection.snapshots.close()
            self._connection.logs.relay.close()

    def on_receive(self, message: Any) -> None:
        if isinstance(message, Ready) and self.address.pid is None:
            self._waiting.append(message)
        elif isinstance(message, OpenRoute):
            self._open_route(message)
        elif not isinstance(message, Greeted):
            super().on_receive(message)
        elif message.trouble is not None:
            failure = Trouble(*message.trouble).failure
            self.address.kill(pickling.rebuild_failure(failure, message.attachments))
        else:
            pid, running = message.value
            if running is not None:
                options, self._settings.pickled_backend = running
                self._settings.start = DeviceOptions(*options)
            self.address.pid = pid
            self._answer_waiting()

    def _open_route(self, message: OpenRoute) -> None:
        if self.draining:
            message.refuse(Failure(RuntimeStateError(f"{self.address.name} is closed")))
        else:
            message.route.open(self.address, self._connection, next(self._numbers))

    def _answer_waiting(self) -> None:
        while self._waiting:
            self.address.post(self._waiting.pop())

    def open_session(self, message: OpenSession) -> None:
        mailbox, connection = message.mailbox, self._connection
        assert isinstance(mailbox, RemoteMailbox)
        mailbox.link, mailbox.number = connection.link, next(self._numbers)
        settings = message.threads, mailbox.memory.limit, mailbox.fusion
        opening = wire.OPEN, mailbox.number, mailbox.name, *settings
        mailbox.line = connection.open_line(f"{self.address.pid}-{mailbox.number}", *opening)
        self.adopt(mailbox, SessionProxy, connection)
        if mailbox.thread is None:  # It got no thread, so cannot end its half in the worker.
            connection.proxies[mailbox.number].on_exit()
