"""What lies outside the process cannot be simulated, and is refused as soon as it is used."""

import _thread
import builtins
import multiprocessing.process
import os
import select
import selectors
import socket
import subprocess
from typing import Any

from tensact.testing.simulation.stand_ins.patches import Patch, functions
from tensact.testing.simulation.world import World


def _refused(what: str, owner: Any, names: str) -> list[Patch]:
    def refuse(world: World, *_: Any, **__: Any) -> None:
        world.refuse(what)

    return functions(owner, **dict.fromkeys(names.split(), refuse))


def patches() -> list[Patch]:
    transfers = "accept connect connect_ex recv recv_into recvfrom send sendall sendto"
    return [
        *_refused("a socket", socket.socket, f"__init__ {transfers}"),
        *_refused("a socket", socket, "getaddrinfo gethostbyname socketpair"),
        *_refused("waiting for a file or a socket", select, "select"),
        *_refused("waiting for a file or a socket", selectors.DefaultSelector, "select"),
        *_refused("another process", subprocess.Popen, "_execute_child"),
        *_refused("another process", multiprocessing.process.BaseProcess, "start"),
        *_refused("another process", os, "fork forkpty system"),
        *_refused("a thread that `threading` does not know", _thread, "start_new_thread"),
        *_refused("input from the terminal", builtins, "input"),
    ]
