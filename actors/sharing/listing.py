"""Asks each of this user's named devices what it is doing, without becoming one of its apps."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any

from tensact.actors.sharing import greeting
from tensact.actors.sharing.folder import Folder, folder_path
from tensact.actors.sharing.peer import Peer, pid_of_peer

_ANSWER_SECONDS = 2.0


def named_devices() -> list[dict[str, Any]]:
    """Each has a "name" and a "state". One that is "running" also has its `SharedDevice.status`."""
    if not os.path.lexists(path := folder_path()):
        return []
    with Folder.at(path) as folder, ThreadPoolExecutor(32) as threads:
        return list(filter(None, threads.map(partial(_ask, folder), folder.names())))


def _ask(folder: Folder, name: str) -> dict[str, Any] | None:
    state: dict[str, Any] = {"name": name, "state": "starting"}
    if (connection := folder.connect(name)) is not None:
        until = time.monotonic() + _ANSWER_SECONDS
        with connection, closing(Peer(pid_of_peer(connection))) as peer:
            try:
                greeting.send(connection, {"wants": greeting.STATUS}, _ANSWER_SECONDS)
                status = greeting.receive(
                    connection, lambda: time.monotonic() < until and not peer.has_exited()
                )
            except (OSError, ValueError):
                state |= {"state": "not answering", "pid": peer.pid}
            else:
                return state | {"state": "running"} | status
    return None if folder.remove_if_stale(name) else state
