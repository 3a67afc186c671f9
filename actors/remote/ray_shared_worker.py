"""The Ray actor that hosts a named device, with a worker for each app.

It is an async actor, so a call that waits takes no thread. Only its event loop changes it.
"""

import asyncio
import contextlib
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from tensact.actors.remote.ray_access import initialised_ray, summary
from tensact.actors.remote.ray_options import MAX_APPS, require_same_options
from tensact.actors.remote.ray_worker import Packet, TensactWorker
from tensact.actors.remote.shared_device import SharedDevice
from tensact.tensors.dtypes import HostArray
from tensact.tensors.errors import RuntimeStateError, TensactError
from tensact.version import __version__

# An app loses its lease after so many ticks without a call. They are counted one by one, so that
# a pause of this process costs no app its lease.
_TICKS_A_LEASE = 8
# How long it waits for its first app, which may have died since it asked for the actor.
_FIRST_APP_SECONDS = 60.0
# Time for the apps to be told why the device is lost, before Ray tells them only that it is.
_LAST_WORDS_SECONDS = 0.2


class Request(NamedTuple):
    """What an app joins with. It travels as a plain tuple, which any release can read."""

    key: str
    options: Mapping[str, Any]
    path: Sequence[str]
    pid: int
    lease_seconds: float


class _App:
    def __init__(self, shared: SharedDevice, request: Request) -> None:
        self._loop = asyncio.get_running_loop()
        self.lease_seconds, self.silent_ticks = request.lease_seconds, 0
        self.ending: asyncio.Future[str] = self._loop.create_future()
        self.has_news = asyncio.Event()
        self.watchers: list[asyncio.Task[None]] = []
        # Its packets are taken on a thread of its own, so a slow one holds up no other app.
        self.reader = ThreadPoolExecutor(1, f"tensact-app-{request.pid}")
        self.worker = TensactWorker(request.path, shared, {"pid": request.pid}, self._wake)

    def _wake(self) -> None:
        if not self.has_news.is_set():
            self._loop.call_soon_threadsafe(self.has_news.set)


class TensactDevice:
    """An app calls `join`, and then gives every other method the key that it joined with."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options
        self._itself = initialised_ray().get_runtime_context().current_actor
        self._shared = SharedDevice(self._on_death)
        self._apps: dict[str, _App] = {}
        self._closers: list[threading.Thread] = []
        self._is_stopping = False
        self._loop = asyncio.get_running_loop()
        self._loop.call_later(_FIRST_APP_SECONDS, self._stop_if_unused)

    async def join(self, release: str, name: str, fields: Sequence[Any]) -> Any:
        """Gives the actor's options, a refusal, or None if it is stopping.

        Apps of any release call this, so its parameters must stay as they are.
        """
        if self._is_stopping:
            return None
        try:
            if release != __version__:
                raise RuntimeStateError(
                    f"spawn: the device {name!r} is running Tensact {__version__}, but this app "
                    f"has {release}"
                )
            request = Request(*fields)
            require_same_options(name, self._options, request.options)
            if len(self._apps) >= MAX_APPS:
                raise RuntimeStateError(f"spawn: the device {name!r} already has {MAX_APPS} apps")
        except TensactError as error:
            self._stop_if_unused()
            return error
        self._apps[request.key] = app = _App(self._shared, request)
        app.watchers.append(asyncio.create_task(self._watch_lease(request.key, app)))
        return self._options

    async def stay(self, key: str) -> str:
        """Wait until the app has been dropped, and give the reason."""
        app = self._apps.get(key)
        return "it has dropped this app" if app is None else await asyncio.shield(app.ending)

    async def watch(self, key: str, stays: Sequence[Any]) -> None:
        """The app owns the result of its `stay`, so Ray fails that as soon as the app is dead."""

        async def drop_when_dead() -> None:
            with contextlib.suppress(Exception):
                await stays[0]
            self._drop(key, "Ray took this app for dead")

        if (app := self._apps.get(key)) is not None:
            app.watchers.append(asyncio.create_task(drop_when_dead()))

    async def _watch_lease(self, key: str, app: _App) -> None:
        while app.silent_ticks < _TICKS_A_LEASE:
            await asyncio.sleep(app.lease_seconds / _TICKS_A_LEASE)
            app.silent_ticks += 1
        self._drop(key, f"it heard nothing from this app for {app.lease_seconds:g} s")

    async def deliver(self, key: str, packets: Sequence[Packet]) -> None:
        if (app := self._apps.get(key)) is not None:
            app.silent_ticks = 0
            try:
                await self._loop.run_in_executor(app.reader, app.worker.deliver, packets)
            except Exception as error:
                self._drop(key, f"this app sent a bad packet ({summary(error)})")

    async def collect(self, key: str) -> tuple[list[Packet], HostArray | None]:
        """It gives no packets after a tick, so that the app's next call renews its lease."""
        if (app := self._apps.get(key)) is None:
            return [], None
        app.silent_ticks = 0
        app.has_news.clear()
        if not app.worker.has_answers():
            tick = self._loop.call_later(app.lease_seconds / _TICKS_A_LEASE, app.has_news.set)
            await app.has_news.wait()
            tick.cancel()
        # What a dropped app's sessions say as they are closed would hide why it was dropped.
        is_due = app.worker.has_answers() and not app.ending.done()
        return app.worker.collect() if is_due else ([], None)

    async def leave(self, key: str) -> None:
        self._drop(key, "its link was closed")

    def _drop(self, key: str, reason: str) -> None:
        if (app := self._apps.pop(key, None)) is None:
            return
        app.ending.set_result(reason)
        app.has_news.set()
        while app.watchers:
            app.watchers.pop().cancel()
        app.reader.shutdown(wait=False)
        closer = threading.Thread(target=app.worker.close, daemon=True)
        closer.start()
        self._closers = [*filter(threading.Thread.is_alive, self._closers), closer]
        self._stop_if_unused()

    def _stop_if_unused(self) -> None:
        if not self._apps and not self._is_stopping:
            self._is_stopping = True
            threading.Thread(target=self._close_and_exit, daemon=True).start()

    def _close_and_exit(self) -> None:
        try:
            for closer in self._closers:
                closer.join()
            self._shared.close()
        finally:
            self._kill_itself()

    def _on_death(self, reason: str) -> None:
        self._loop.call_soon_threadsafe(self._fail, reason)

    def _fail(self, reason: str) -> None:
        self._is_stopping = True
        self._loop.call_later(_LAST_WORDS_SECONDS, self._kill_itself)
        for key in list(self._apps):
            self._drop(key, reason)

    def _kill_itself(self) -> None:
        initialised_ray().kill(self._itself)  # Which also frees its name.
