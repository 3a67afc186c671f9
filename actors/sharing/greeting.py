"""What passes on a named device's socket before the first packet, and after the last.

A greeting is a length (u32, little endian) and then a JSON object. Every release must keep to
that, and to the keys "wants", "release" and "python", so that any two can tell that they differ.
"""

import json
import socket
import struct
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

from tensact.version import __version__

Greeting: TypeAlias = dict[str, Any]

ATTACH, STATUS = "attach", "status"
_LENGTH = struct.Struct("<I")
# The answer of a worker that is stopping, or that has lost the race to start.
TRY_AGAIN = _LENGTH.pack(2) + b"{}"
_MAX_BYTES = 16 << 20
_TICK_SECONDS = 0.05

# The body of a worker's last word to an app is this byte, which starts no msgpack value, then
# whether the worker stays or stops, and then any reason why it has dropped the app.
FAREWELL = b"\xc1"
STAYS, STOPS = b"+", b"-"


def versions() -> Greeting:
    """Packets differ between releases, and pickled functions between Python's minor versions."""
    return {"release": __version__, "python": "{}.{}".format(*sys.version_info)}


def has_our_versions(greeting: Greeting) -> bool:
    return all(greeting.get(key) == ours for key, ours in versions().items())


def send(connection: socket.socket, greeting: Greeting, timeout: float) -> None:
    data = json.dumps(greeting).encode()
    connection.settimeout(timeout)
    connection.sendall(_LENGTH.pack(len(data)) + data, socket.MSG_NOSIGNAL)


def receive(connection: socket.socket, keep_waiting: Callable[[], bool]) -> Greeting:
    """Raises OSError if none comes, and ValueError if something else does."""
    connection.settimeout(_TICK_SECONDS)
    (length,) = _LENGTH.unpack(_read(connection, _LENGTH.size, keep_waiting))
    if length > _MAX_BYTES:
        raise ValueError(f"a greeting has at most {_MAX_BYTES} bytes, not {length}")
    greeting = json.loads(_read(connection, length, keep_waiting))
    if not isinstance(greeting, dict):
        raise ValueError("a greeting is a JSON object")
    return greeting


def _read(connection: socket.socket, nbytes: int, keep_waiting: Callable[[], bool]) -> bytearray:
    data = bytearray()
    while len(data) < nbytes:
        try:
            piece = connection.recv(nbytes - len(data))
        except TimeoutError:
            if keep_waiting():
                continue
            raise
        if not piece:
            raise ConnectionResetError("the other end has closed")
        data += piece
    return data
