"""A shared worker's service to one app, from its greeting until all that it held is freed."""

import gc
import select
import socket
import threading
from contextlib import suppress
from typing import Any

from tensact.actors.remote.process_worker import WorkerEnd
from tensact.actors.remote.shared_device import SharedDevice
from tensact.actors.sharing.greeting import FAREWELL, STAYS, STOPS
from tensact.actors.sharing.guarded_channel import GuardedChannel
from tensact.actors.sharing.peer import Peer

# How long the reader gets to stop, and then the app's segments to fall out of use.
_READER_SECONDS = 0.25
_RELEASE_SECONDS = 0.25
_MAX_REASON = 1000


class ServedApp:
    def __init__(
        self, connection: socket.socket, app: Peer, shared: SharedDevice, about: dict[str, Any]
    ) -> None:
        self._connection, self._app = connection, app
        self._fault = ""
        self._end = WorkerEnd(connection, GuardedChannel, self._drop, shared, about)
        self._reader = threading.Thread(target=self._read, name="tensact-link", daemon=True)

    def serve(self) -> None:
        """Returns once the app has left, has died or is at fault, whatever the reader is doing."""
        self._reader.start()
        self._app.wait_for_exit_or_hang_up(self._connection.fileno(), select.POLLRDHUP)

    def _read(self) -> None:
        try:
            self._end.read_packets()
        except BaseException as error:
            self._drop(error)

    def _drop(self, error: BaseException) -> None:
        self._fault = self._fault or f"a packet from this app was refused: {error!r}"
        self._stop_reading()

    def _stop_reading(self) -> None:
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RD)

    def say_farewell(self, is_stopping: bool, reason: str = "") -> None:
        text = (reason or self._fault)[:_MAX_REASON].encode(errors="replace")
        self._end.send(FAREWELL + (STOPS if is_stopping else STAYS) + text, ())

    def close(self, is_stopping: bool) -> None:
        self._stop_reading()
        self._end.close_worker()
        if not is_stopping:
            gc.collect()  # Users' objects often have cycles, and an idle worker never collects.
        self._end.give_back_segments(_RELEASE_SECONDS)
        self._end.shut_down()
        if self._reader.is_alive():
            self._reader.join(_READER_SECONDS)
        self._end.close()
