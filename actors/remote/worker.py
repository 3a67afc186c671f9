"""What a worker hosts, on any placement: a device actor, and the sessions that the app opens."""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from tensact.actors.core.actor import Adopt
from tensact.actors.core.stopping import abort
from tensact.actors.remote import pickling, wire
from tensact.actors.remote.answers import Answer, Outbox, SendPacket
from tensact.actors.remote.hosted_session import HostedSession, Keep
from tensact.actors.remote.trace_feeds import WorkerTrack
from tensact.actors.remote.worker_logs import LogSender, SendLog
from tensact.actors.session.device_actor import DeviceActor, DeviceAddress, OpenSession
from tensact.actors.session.mailbox import Limits, Mailbox
from tensact.backends.devices import resolve_device
from tensact.backends.execution.ledger import DeviceMemory, SessionMemory
from tensact.backends.fusion.settings import FusionSettings
from tensact.backends.system import process_role
from tensact.backends.system.blas import BlasLimit
from tensact.tensors.dtypes import HostArray
from tensact.tensors.errors import RuntimeStateError, as_tensact_error
from tensact.tensors.failure import Failure
from tensact.tensors.policy import Policy, PolicyBoard
from tensact.version import __version__

if TYPE_CHECKING:
    from tensact.actors.remote.line_inbox import LineInbox
    from tensact.actors.remote.remote_client import RemoteClient

Attachments: TypeAlias = Sequence[HostArray]

# The app applies back-pressure, so that the link never has to wait for one session.
_UNBOUNDED = Limits(1 << 62, 1 << 200, "raise")
# The app has already waited for a run's ops, and a request follows them in the same packet. So a
# run here waits only for that packet to be read, which may be slow on a busy machine.
_HOLD_SECONDS = 1.0


class _WorkerMailbox(Mailbox):
    outbox: Outbox | None = None

    def __init__(
        self, name: str, memory: SessionMemory, fusion: FusionSettings, line: "LineInbox | None"
    ) -> None:
        super().__init__(name, _UNBOUNDED, memory, fusion)
        if line is not None:
            self.inbox, self.put = line, line.put  # type: ignore[assignment]

    def sweep(self) -> None:
        """A dead session reads its line no more, so the app is told without having asked."""
        super().sweep()
        outbox, self.outbox = self.outbox, None
        if outbox is not None:
            outbox.answer(wire.UNASKED, None, [], self.dead)


def _drain_actor(client: "RemoteClient") -> None:
    client.actor.drain()


class Worker:
    """Its link calls `receive` from one thread, in order. `send` may be called from any.

    `send_log` is `send` for log records, which a finalizer may make in the middle of a `send`.
    Attachments come as writable arrays of bytes. `keep` gives one in memory that a tensor may hold,
    and `stage` gives memory in which a result reaches the app with no copy, if there is any.
    """

    def __init__(
        self,
        send: SendPacket,
        send_log: SendLog,
        keep: Keep = lambda data: data,
        stage: Callable[[int], HostArray | None] = lambda _: None,
    ) -> None:
        process_role.is_worker = True
        self._send = send
        self._keep, self._stage = keep, stage
        self._clients: dict[int, RemoteClient] = {}
        self._board = PolicyBoard(Policy())
        self._sessions: dict[int, HostedSession] = {}
        self._lines: dict[int, LineInbox] = {}
        self._device = DeviceAddress("worker")
        self._memory = DeviceMemory("worker")
        logs = LogSender(send_log)
        logs.install()
        self._handlers: dict[int, Callable[..., None]] = {
            wire.POLICY: self._policy,
            wire.WIND_DOWN: self._wind_down,
            wire.INTERRUPT: self._interrupt,
            wire.CLOSE: self._close,
            wire.TRACE: self._trace,
            wire.LOG_LEVELS: logs.set_levels,
            wire.LOGS_HANDLED: logs.make_room,
        }

    def receive(self, body: bytes, attachments: Sequence[Any]) -> None:
        number, records = wire.unpack(body)
        if number == wire.DEVICE:
            for kind, *fields in records:
                if kind == wire.HELLO:
                    self._hello(attachments, *fields)
                elif kind == wire.OPEN:
                    self._open(attachments[0] if attachments else None, *fields)
                elif kind == wire.HOST:
                    self._host(attachments[0] if attachments else None, *fields)
                else:
                    self._handlers[kind](*fields)
        elif number in self._sessions:
            self._sessions[number].receive(records, attachments)
        elif number in self._clients:
            self._clients[number].receive(records, attachments)

    def close(self) -> None:
        """Give sessions a moment to leave their back ends' scopes."""
        abort(self._device, "is closed")

    def _hello(
        self,
        attachments: Attachments,
        version: str,
        name: str,
        device: str | None,
        threads: int | None,
        memory_limit: int | None,
    ) -> None:
        answer = Answer(Outbox(self._send, wire.DEVICE, None, self._device), 0)
        try:
            if version != __version__:
                raise RuntimeStateError(
                    f"spawn: the app has Tensact {version}, the worker {__version__}"
                )
            given: Any = device or pickling.loads("spawn: the back end", attachments[0])
            _, backend = resolve_device(given)
            if threads is not None:
                BlasLimit(threads)  # For as long as this process lives.
            self._device, self._memory = DeviceAddress(name), DeviceMemory(name, memory_limit)
            DeviceActor.start(self._device, None, backend, self._board)
        except Exception as error:
            answer.fail(Failure(as_tensact_error("spawn", error)))
        else:
            answer.settle(os.getpid())

    def _policy(self, *described: Any) -> None:
        self._board.policy = wire.rebuild_policy(*described)

    def _open(
        self,
        line: "LineInbox | None",
        number: int,
        name: str,
        threads: int | None,
        limit: int | None,
        fusion: Sequence[Any],
    ) -> None:
        memory = SessionMemory(self._memory, name, limit)
        settings = FusionSettings(*fusion)._replace(hold_seconds=_HOLD_SECONDS)
        mailbox = _WorkerMailbox(name, memory, settings, line)
        outbox = Outbox(self._send if line is None else line.send, number, mailbox, self._device)
        mailbox.outbox = outbox
        self._sessions[number] = session = HostedSession(
            mailbox, outbox, self._sessions, self._keep
        )
        if line is not None:
            line.receive = lambda body, attached: session.receive(wire.unpack(body)[1], attached)
            self._lines[number] = line
        self._device.post(OpenSession(mailbox, threads))

    def _host(
        self, line: "LineInbox | None", number: int, name: str, shared_as: str | None
    ) -> None:
        from tensact.actors.hosting.hosted_actor import HostedActor, HostedAddress
        from tensact.actors.remote.remote_client import RemoteClient, Site

        actor, site = HostedAddress(name), Site(self._device, self._memory)
        send = self._send if line is None else line.send
        client = RemoteClient(number, actor, site, send, self._stage, self._keep, _drain_actor)
        # The actor knows of it at once, so that the app hears even if the actor never starts.
        self._clients[number], actor.clients[client] = client, None
        if line is not None:
            actor.inbox = line  # type: ignore[assignment]
            line.receive = lambda body, attached: client.receive(wire.unpack(body)[1], attached)
            self._lines[number] = line
        self._device.post(Adopt(actor, HostedActor))

    def _wind_down(self, number: int) -> None:
        self._sessions[number].mailbox.wind_down()

    def _interrupt(self, number: int, storages: Sequence[int]) -> None:
        if (session := self._sessions.get(number)) is not None:
            session.interrupt(storages)

    def _trace(self, number: int, feed: int | None, asked_at: int) -> None:
        if (session := self._sessions.get(number)) is not None:
            track = None if feed is None else WorkerTrack(self._send, feed, asked_at)
            session.mailbox.track_switch.set(track)

    def _close(self, number: int, reason: str) -> None:
        ended = self._clients.pop(number).actor if number in self._clients else None
        (ended or self._sessions.pop(number).mailbox).kill(Failure(RuntimeStateError(reason)))
        if (line := self._lines.pop(number, None)) is not None:
            line.close()
