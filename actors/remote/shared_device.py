"""What all the apps of one worker process share, on any placement."""

import os
import platform
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from tensact.actors.core.address import Address
from tensact.actors.core.stopping import abort
from tensact.actors.remote import pickling
from tensact.actors.remote.device_options import DeviceOptions, require_agreement
from tensact.actors.remote.link import Attachment, opened
from tensact.actors.remote.worker_logs import LogRouter
from tensact.actors.session.device_actor import DeviceActor, DeviceAddress
from tensact.actors.session.mailbox import Mailbox
from tensact.backends.devices import resolve_device
from tensact.backends.execution.ledger import DeviceMemory
from tensact.backends.interface.backend import ProvidesSessions, with_threads
from tensact.backends.system import process_role
from tensact.backends.system.blas import BlasLimit
from tensact.tensors.errors import DeviceLost
from tensact.tensors.failure import Failure
from tensact.tensors.policy import Policy, PolicyBoard
from tensact.version import __version__

if TYPE_CHECKING:
    from tensact.actors.remote.named_actors import NamedActors

# How long the named objects get to close, once the last app has left.
CLOSE_SECONDS = 10.0


class App(Protocol):
    """An app's `Worker`."""

    board: PolicyBoard

    def status(self) -> dict[str, Any]: ...


class _ReportingAddress(DeviceAddress):
    """Reports its loss before any caller hears of it."""

    def __init__(self, name: str, on_loss: Callable[[DeviceLost], None]) -> None:
        super().__init__(name)
        self._on_loss = on_loss

    def mark_dead(self, failure: Failure) -> None:
        if self.dead is None and isinstance(failure.error, DeviceLost):
            self._on_loss(failure.error)
        super().mark_dead(failure)


class SharedDevice:
    """A process has one. Any thread may use it.

    `on_death(reason)` is called, on any thread, when the process can no longer be trusted and must
    end. It must not wait. Without it the device is private: its one app ends the process.
    """

    # These are set by the first app's `configure`.
    name: str | None = None
    options = DeviceOptions()
    # Kept for the other apps, any of which may have to start the device again.
    pickled_backend: bytes | None = None
    backend: ProvidesSessions
    memory: DeviceMemory
    # Named actors live under this. Each app's sessions and other actors have one of their own.
    device: DeviceAddress

    def __init__(self, on_death: Callable[[str], None] | None) -> None:
        process_role.is_worker = True
        self.is_named = on_death is not None
        self.death: str | None = None
        self.logs = LogRouter()
        self.logs.install()
        self._on_death = on_death
        self._board = PolicyBoard(Policy())
        self._apps: dict[App, None] = {}
        self._actors: NamedActors | None = None
        self._lock, self._configuring = threading.Lock(), threading.Lock()

    def configure(
        self, name: str, asked: DeviceOptions, start: DeviceOptions, pickled: Sequence[Attachment]
    ) -> None:
        """The first app starts the device with `start`. Later ones' `asked` must agree with it."""
        with self._configuring:
            if self.death is not None:
                raise DeviceLost(f"{name} was lost: {self.death}")
            if self.name is not None:
                require_agreement(name, self.options, asked)
                return
            given = pickling.loads("spawn: the back end", pickled[0]) if pickled else start.device
            kind, backend = resolve_device(given or "cpu")
            if start.threads is not None:
                backend = with_threads(backend, start.threads)
                BlasLimit(start.threads)  # For as long as this process lives.
            self.backend, self.memory = backend, DeviceMemory(name, start.memory_limit)
            self.device = _ReportingAddress(name, self._die)
            self.options = start._replace(device=kind)
            if pickled and self.is_named:
                self.pickled_backend = opened(pickled[0]).tobytes()
            self.name = name

    def new_device(self, name: str, board: PolicyBoard) -> DeviceAddress:
        """Start the actor under which one app's sessions and unnamed actors live."""
        address = _ReportingAddress(name, self._on_app_loss)
        DeviceActor.start(address, None, self.backend, board)
        return address

    def _on_app_loss(self, error: DeviceLost) -> None:
        """A session that crashes, as on a bad packet, takes only its own app's work with it."""
        if isinstance(error.__cause__, DeviceLost):
            self._die(error)

    def _die(self, error: DeviceLost) -> None:
        with self._lock:
            if self.death is not None or self._on_death is None:
                return
            self.death = str(error).removeprefix(f"{self.name} was lost: ")
        self._on_death(self.death)

    @property
    def actors(self) -> "NamedActors":
        from tensact.actors.remote.named_actors import NamedActors

        with self._lock:
            if self._actors is None:
                DeviceActor.start(self.device, None, self.backend, self._board)
                self._actors = NamedActors(self.device)
            return self._actors

    @property
    def has_apps(self) -> bool:
        return bool(self._apps)

    def attach(self, app: App) -> None:
        self._apps[app] = None

    def detach(self, app: App) -> None:
        self._apps.pop(app, None)
        self.update_policy()

    def update_policy(self) -> None:
        """Named actors follow the selector of the oldest app."""
        with self._lock:
            for app in list(self._apps)[:1]:
                self._board.policy = app.board.policy

    def close(self, timeout: float = CLOSE_SECONDS) -> None:
        """Once every app's `Worker` is closed: wait for the named objects' own `close`."""
        if self._actors is None:
            return
        deadline = time.monotonic() + timeout
        while self._actors.closing() and time.monotonic() < deadline:
            time.sleep(0.005)
        abort(self.device, "is closed")

    def status(self) -> dict[str, Any]:
        """For `tensact ps`, in types that JSON has. It waits for no actor."""
        is_running = self.name is not None
        named = [] if self._actors is None else self._actors.in_use()
        return {
            "pid": os.getpid(),
            "release": __version__,
            "python": platform.python_version(),
            **self.options._asdict(),
            "live_bytes": self.memory.nbytes if is_running else 0,
            "apps": [app.status() for app in list(self._apps)],
            "actors": [
                actor_status(each.address) | {"apps": list(each.users.values())} for each in named
            ],
            "sessions": session_statuses(self.device) if is_running else [],
        }


def actor_status(actor: Any) -> dict[str, Any]:
    return {
        "name": actor.name,
        "ready": actor.is_built and actor.dead is None,
        "pending_calls": actor.queued_calls() + actor.inbox.qsize(),
        "completed_calls": actor.completed_calls,
    }


def session_statuses(device: Address) -> list[dict[str, Any]]:
    return [
        {
            "name": each.name,
            "pending_ops": each.sent_ops - each.done_ops,
            "completed_ops": each.done_ops,
            "live_bytes": each.memory.own.nbytes,
        }
        for each in device.children
        if isinstance(each, Mailbox) and each.dead is None
    ]
