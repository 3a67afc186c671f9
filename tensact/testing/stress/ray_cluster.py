"""Joins a running Ray cluster, as the app must before it places a device there."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

from tensact.tensors.errors import RuntimeStateError, Unsupported

CONNECT_SECONDS = 10


@contextmanager
def joined() -> Iterator[None]:
    """Stay in the cluster at RAY_ADDRESS, or else this machine's, for a block. It starts none."""
    try:
        import ray
    except ImportError:
        raise Unsupported("ray placement needs Ray: pip install 'tensact[ray]'") from None
    if ray.is_initialized():
        yield
        return
    address = os.environ.get("RAY_ADDRESS") or "auto"
    try:
        if address != "auto":
            _require_listener(address)
        # The workers' output would otherwise be mixed into the report.
        ray.init(address=address, log_to_driver=False)
    except (OSError, ValueError) as error:
        raise RuntimeStateError(
            f"found no running Ray cluster at {address!r}, and tensact never starts one: run "
            f"`ray start --head`, or set RAY_ADDRESS to a cluster's host:port ({error})"
        ) from error
    try:
        yield
    finally:
        ray.shutdown()


def _require_listener(address: str) -> None:
    """Ray would retry a dead address for minutes, and would start a cluster for "local"."""
    parts = urlsplit(address if "://" in address else f"//{address}")
    if not parts.hostname or not parts.port:
        raise ValueError("it names no host and port")
    socket.create_connection((parts.hostname, parts.port), CONNECT_SECONDS).close()
