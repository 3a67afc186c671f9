"""Starts a contender in a fresh interpreter, asks it for samples, and stops all that it started."""

import contextlib
import ipaddress
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

ANSWER_SECONDS = 90
STOP_SECONDS = 20


class Failed(Exception):
    """A contender did not start, raised, hung or gave a wrong value."""


class Hosted:
    def __init__(self, name: str, link: socket.socket, log: Path) -> None:
        self.name = name
        self.start_seconds = 0.0
        self._link = link
        self._replies = link.makefile()
        self._log = log

    def sample(self, work: str, amount: int) -> float:
        with contextlib.suppress(OSError):  # If it has died, the reply says so.
            self._link.sendall(json.dumps([work, amount]).encode() + b"\n")
        return self.reply()

    def reply(self) -> float:
        try:
            line = self._replies.readline()
        except OSError as error:
            raise Failed(f"{self.name}: no answer: {error}") from error
        if not line:
            output = self._log.read_text(errors="replace")
            raise Failed(f"{self.name}: its process ended: {output[-300:]}")
        reply = json.loads(line)
        if "error" in reply:
            print(reply["trace"], file=sys.stderr)
            raise Failed(f"{self.name}: {reply['error']}")
        return reply["seconds"]


@contextlib.contextmanager
def hosted(name: str, path: str) -> Iterator[Hosted]:
    """The contender at `path` (module:Class), once it has given a first result."""
    folders = [str(Path(__file__).resolve().parents[1]), os.environ.get("PYTHONPATH")]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, folders)),
        "PYTHONDONTWRITEBYTECODE": "",  # All start from cached bytecode, as installed packages do.
    }
    ours, theirs = socket.socketpair()
    ours.settimeout(ANSWER_SECONDS)
    with ours, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        log = Path(scratch, "output")
        contender = Hosted(name, ours, log)
        start = time.perf_counter()
        with theirs, log.open("w") as output:
            process = psutil.Popen(
                [sys.executable, "-m", "contenders.host", path, scratch, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C reaches us alone, and we stop it in order.
            )
        try:
            contender.reply()
            contender.start_seconds = time.perf_counter() - start
            _require_loopback(name, process)
            yield contender
        finally:
            _stop(process, ours)


def _family(process: psutil.Process) -> list[psutil.Process]:
    try:
        return [process, *process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def _require_loopback(name: str, process: psutil.Process) -> None:
    for member in _family(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            for connection in member.net_connections("tcp"):
                address = ipaddress.ip_address(connection.laddr.ip)
                address = getattr(address, "ipv4_mapped", None) or address
                if connection.status == psutil.CONN_LISTEN and not address.is_loopback:
                    raise Failed(f"{name}: listens on {address}, port {connection.laddr.port}")


def _stop(process: psutil.Popen, link: socket.socket) -> None:
    family = _family(process)
    try:
        link.shutdown(socket.SHUT_WR)  # The host closes its contender at the end of the requests.
        with contextlib.suppress(psutil.TimeoutExpired):
            process.wait(STOP_SECONDS)
    finally:
        for member in family + _family(process):
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        # Orphans of a host that crashed are no longer its children, but are still in its group.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
