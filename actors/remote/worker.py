"""What a worker hosts for one app, on any placement: the sessions and actors that it opens."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from tensact.actors.core.actor import Adopt
from tensact.actors.core.stopping import abort
from tensact.actors.remote import wire
from tensact.actors.remote.answers import Answer, Outbox, SendPacket
from tensact.actors.remote.device_options import DeviceOptions
from tensact.actors.remote.hosted_session import HostedSession, Keep
from tensact.actors.remote.shared_device import SharedDevice, actor_status, session_statuses
from tensact.actors.remote.trace_feeds import WorkerTrack
from tensact.actors.remote.worker_logs import LogSender, SendLog
from tensact.actors.session.device_actor import DeviceAddress, OpenSession
from tensact.actors.session.mailbox import Limits, Mailbox
from tensact.backends.execution.ledger import SessionMemory
from tensact.backends.fusion.settings import FusionSettings
from tensact.backends.system import process_role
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


def _unpack_for(client: "RemoteClient", body: bytes, attachments: Attachments) -> None:
    client.receive(wire.unpack(body)[1], attachments)


class Worker:
    """Its link calls `receive` from one thread, in order. `send` may be called from any.

    `send_log` is `send` for log records, which a finalizer may make in the middle of a `send`.
    Attachments come as writable arrays of bytes. `keep` gives one in memory that a tensor may hold,
    and `stage` gives memory in which a result reaches the app with no copy, if there is any.

    A process that serves several apps has a `Worker` for each, which all get the same `shared`.
    `about` is then what `tensact ps` says of this one: its "pid" and "command".
    """

    def __init__(
        self,
        send: SendPacket,
        send_log: SendLog,
        keep: Keep = lambda data: data,
        stage: Callable[[int], HostArray | None] = lambda _: None,
        shared: SharedDevice | None = None,
        about: Mapping[str, Any] | None = None,
    ) -> None:
        self._shared = shared or SharedDevice(None)
        self._about = dict(about or {})
        self._send = send
        self._keep, self._stage = keep, stage
        self._clients: dict[int, RemoteClient] = {}
        self.board = PolicyBoard(Policy())
        self._sessions: dict[int, HostedSession] = {}
        self._lines: dict[int, LineInbox] = {}
        self._device = DeviceAddress("worker")
        # Keeps `close` from missing a session or an actor that is just being opened.
        self._lock = threading.Lock()
        self._is_closed = False
        self._logs = logs = LogSender(send_log)
        self._shared.logs.add(logs, self._owns_this_thread)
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
                    continue
                with self._lock:
                    if self._is_closed:
                        return
                    if kind in (wire.OPEN, wire.HOST):
                        start = self._open if kind == wire.OPEN else self._host
                        start(attachments[0] if attachments else None, *fields)
                    else:
                        self._handlers[kind](*fields)
        elif (receiver := self._sessions.get(number) or self._clients.get(number)) is not None:
            receiver.receive(records, attachments)

    def close(self) -> None:
        """End all that is this app's, from any thread. It waits a second at most for stuck code."""
        with self._lock:
            if self._is_closed:
                return
            self._is_closed = True
        for client in self._clients.values():
            if client.is_shared:
                client.leave(is_listening=False)
        for line in self._lines.values():
            line.shut_down()  # An actor may be waiting for the rest of a packet.
        abort(self._device, "is closed")
        for line in self._lines.values():
            line.close()
        for held in (self._clients, self._sessions, self._lines, self._handlers):
            held.clear()
        self._shared.logs.remove(self._logs)
        self._shared.detach(self)

    def status(self) -> dict[str, Any]:
        actors = [each.actor for each in list(self._clients.values()) if not each.is_shared]
        sessions = session_statuses(self._device)
        return self._about | {"sessions": sessions, "actors": list(map(actor_status, actors))}

    def _owns_this_thread(self) -> bool:
        thread = threading.current_thread()
        return any(each.thread is thread for each in self._device.children)

    def _hello(
        self,
        attachments: Attachments,
        version: str,
        name: str,
        asked: Sequence[Any],
        start: Sequence[Any],
        depth: int,
    ) -> None:
        answer, shared = (
            Answer(Outbox(self._send, wire.DEVICE, None, self._device), 0),
            self._shared,
        )
        try:
            if version != __version__:
                raise RuntimeStateError(
                    f"spawn: the app has Tensact {version}, the worker {__version__}"
                )
            process_role.depth = process_role.depth or depth
            shared.configure(name, DeviceOptions(*asked), DeviceOptions(*start), attachments)
            with self._lock:
                if self._is_closed or self._device.pid is not None:
                    raise RuntimeStateError(f"spawn: the link to {name} has been used already")
                self._device = shared.new_device(name, self.board)
                shared.attach(self)
        except Exception as error:
            answer.fail(Failure(as_tensact_error("spawn", error)))
        else:
            running = (tuple(shared.options), shared.pickled_backend) if shared.is_named else None
            answer.settle((os.getpid(), running))

    def _policy(self, *described: Any) -> None:
        self.board.policy = wire.rebuild_policy(*described)
        self._shared.update_policy()

    def _require_new(self, number: int, name: str) -> None:
        is_new = (
            type(number) is int and number not in self._sessions and number not in self._clients
        )
        if not is_new or type(name) is not str or self._device.pid is None:
            raise ValueError(f"{name!r} cannot be opened with the number {number!r}")

    def _open(
        self,
        line: "LineInbox | None",
        number: int,
        name: str,
        threads: int | None,
        limit: int | None,
        fusion: Sequence[Any],
    ) -> None:
        self._require_new(number, name)
        memory = SessionMemory(self._shared.memory, name, limit)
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
        from tensact.actors.remote.remote_client import RemoteClient, SharedClient, Site

        self._require_new(number, name)
        shared = self._shared
        link = self._send if line is None else line.send, self._stage, self._keep
        client: RemoteClient
        if shared_as is not None and shared.is_named:
            actors, site = shared.actors, Site(shared.device, shared.memory)
            with actors.lock:
                actor, users = actors.find(shared_as, name)
                client = SharedClient(number, actor, site, *link, actors, shared_as)
                self._clients[number], users[client] = client, self._about.get("pid")
            if line is not None:  # An app that freezes within a packet must not stall the actor.
                line.receive, self._lines[number] = partial(_unpack_for, client), line
                line.read_on_own_thread(client.wait_for_room)
            return
        actor = HostedAddress(name)
        client = RemoteClient(number, actor, Site(self._device, shared.memory), *link)
        # The actor knows of it at once, so that the app hears even if the actor never starts.
        self._clients[number], actor.clients[client] = client, None
        if line is not None:
            actor.inbox = line  # type: ignore[assignment]
            line.receive, self._lines[number] = partial(_unpack_for, client), line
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
        failure = Failure(RuntimeStateError(reason))
        if (client := self._clients.pop(number, None)) is None:
            self._sessions.pop(number).mailbox.kill(failure)
        elif client.is_shared:
            client.leave(is_listening=False)
        else:
            client.actor.kill(failure)
        if (line := self._lines.pop(number, None)) is not None:
            line.close()
