"""Looks for tensors, calls, threads, descriptors, segments and workers that outlive their use."""

import contextlib
import gc
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tensact.actors.remote.descriptors import fill_standard_descriptors
from tensact.actors.session.mailbox import Mailbox
from tensact.device import Device
from tensact.hosting.handle import address_of
from tensact.runtime import Runtime, supervisor_of
from tensact.session import Session
from tensact.tensors.errors import DeviceLost
from tensact.tensors.storage import Storage
from tensact.testing.counts import counted
from tensact.testing.heap import instances_of
from tensact.testing.stress.journal import Host
from tensact.testing.stress.memory_measure import held_bytes

SEGMENT_NAME = "/memfd:tensact"


def held_memory(rt: Runtime) -> list[str]:
    """It reads the ledgers that `stats` does, without the cost of the other figures."""
    found, supervisor = [], supervisor_of(rt)
    for slot in supervisor.slots if supervisor.dead is None else ():
        children = [each for each in slot.address.children if each.dead is None]
        tensors = sum(len(each.memory.own) for each in children if isinstance(each, Mailbox))
        nbytes = slot.memory.nbytes
        if (tensors or nbytes) and not slot.is_closed:
            held = f"{counted(tensors, 'tensor')}, {counted(nbytes, 'byte')}"
            found.append(f"{slot.name} still holds {held}")
    leased = sum(segment.lease() is not None for segment in supervisor.pool.segments)
    return [*found, f"{counted(leased, 'shared segment')} still in use"] if leased else found


def open_mailboxes(rt: Runtime) -> list[Mailbox]:
    tree = supervisor_of(rt).tree()
    return [each for each in tree if isinstance(each, Mailbox) and each.dead is None]


def held_room(mailboxes: Iterable[Mailbox]) -> list[str]:
    pending = [(x.name, x.sent_ops - x.done_ops, x.sent_bytes - x.done_bytes) for x in mailboxes]
    return [
        f"{name} still counts {counted(ops, 'op')} and {counted(nbytes, 'byte')} as pending"
        for name, ops, nbytes in pending
        if ops or nbytes
    ]


def held_calls(hosts: Iterable[Host]) -> list[str]:
    found = []
    for host in hosts:
        address = address_of(host.handle)
        if calls := len({*address.unanswered.copy(), *address.handed_over.copy()}):
            found.append(f"{host.name} still counts {counted(calls, 'call')} as pending")
        found += host.held()
    return found


def open_sessions(rt: Runtime, expected: Iterable[Session], hosts: Iterable[Host]) -> list[str]:
    strays = {each.name for each in rt.stats().sessions} - {each.name for each in expected}
    for host in hosts:  # Each has one session of its own.
        strays -= set([name for name in strays if name.startswith(f"{host.name}/")][:1])
    return [f"{name} is still open" for name in sorted(strays)]


class Process(NamedTuple):
    """A process id, with what tells it from another machine's or a later use of the same."""

    pid: int
    identity: tuple[str, str] | None

    @classmethod
    def this(cls) -> "Process":
        return cls.of(os.getpid())

    @classmethod
    def of(cls, pid: int) -> "Process":
        return cls(pid, _identity(pid))

    def is_here(self) -> bool:
        return self.identity is not None and _identity(self.pid) == self.identity

    def is_running(self) -> bool:
        """One that has ended, and that its parent has yet to reap, is still here."""
        return self.is_here() and _stat(self.pid)[:1] not in ([], ["Z"])

    def kill(self) -> None:
        if self.is_here():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)


def processes_in(folder: str) -> list[int]:
    """Those whose working folder it is."""
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{name}/cwd") == folder:
                found.append(int(name))
    return found


def worker_of(device: Device) -> Process:
    """As the worker itself tells it, so that no other process is ever taken for it."""
    with device.session() as session:
        return session.submit(lambda _: Process.this()).result()


@dataclass(frozen=True)
class Census:
    """What a process holds at one moment."""

    threads: frozenset[str]
    # Sockets and segments are counted apart from the other descriptors.
    descriptors: int
    sockets: int
    segments: int

    @classmethod
    def take(cls) -> "Census":
        gc.collect()  # Else a descriptor that old garbage closes later would cancel a leaked one.
        # A foreign library's thread gets a dummy that stays listed for good.
        threads = {t for t in threading.enumerate() if not isinstance(t, threading._DummyThread)}
        targets = _descriptor_targets()
        sockets = sum(target.startswith("socket:") for target in targets)
        segments = sum(target.startswith(SEGMENT_NAME) for target in targets)
        return cls(
            frozenset(f"{t.name} ({t.native_id})" for t in threads - {threading.current_thread()}),
            len(targets) - sockets - segments,
            sockets,
            segments + _read("/proc/self/maps").count(SEGMENT_NAME),
        )

    def beyond(self, before: "Census", placement: str) -> list[str]:
        found = [f"thread {name} is still running" for name in self.threads - before.threads]
        extra = self.descriptors - before.descriptors
        if placement != "ray":  # Ray connects its processes as it sees fit, and stays connected.
            extra += self.sockets - before.sockets
        return [*found, f"{counted(extra, 'more descriptor')} open"] if extra > 0 else found


class Baseline:
    """The app's process before it starts a runtime."""

    def __init__(self, placement: str) -> None:
        self._placement = placement
        fill_standard_descriptors()  # As the first worker's start would, for good.
        self._before = Census.take()

    def growth(self) -> list[str]:
        now = Census.take()
        found = now.beyond(self._before, self._placement)
        if now.segments > self._before.segments:
            found.append("shared segments are still open or mapped")
        return found


class WorkerWatch:
    """Looks inside a device's worker, from a session of its own."""

    def __init__(self, device: Device, placement: str) -> None:
        self.name, self._placement = f"the worker of {device.name}", placement
        self.session = device.session()
        self.process = self.session.submit(lambda _: Process.this()).result()
        self._before = self._census()
        # The back end keeps some for itself.
        self._own_storages = self.session.submit(_count_storages).result()
        self._measuring = self.session.submit(held_bytes)
        self._held = self._measuring.result()

    def last_held_bytes(self) -> int | None:
        """It also asks again, and does not wait, because the worker may be frozen."""
        if self._measuring.done():
            try:
                self._held = self._measuring.result()
                self._measuring = self.session.submit(held_bytes)
            except DeviceLost:
                self._held = None
        return self._held

    def held_tensors(self) -> list[str]:
        """The app's statistics say only what it has told the worker to free."""
        count = self.session.submit(_count_storages).result() - self._own_storages
        return [f"{self.name} still holds {counted(count, 'tensor')}"] if count > 0 else []

    def growth(self) -> list[str]:
        found = self._census().beyond(self._before, self._placement)
        return [f"in {self.name}, {message}" for message in found]

    def survival(self) -> list[str]:
        """A worker on another machine cannot be seen from here, and passes."""
        if self.process.is_here():
            return [f"{self.name}, process {self.process.pid}, is still there"]
        return []

    def _census(self) -> Census:
        return self.session.submit(lambda _: Census.take()).result()


def _count_storages(_: object) -> int:
    gc.collect()
    return len(instances_of({Storage}))


def _identity(pid: int) -> tuple[str, str] | None:
    """The machine's boot and the process's start time, since pids are reused."""
    fields = _stat(pid)
    return (_read("/proc/sys/kernel/random/boot_id"), fields[19]) if fields else None


def _stat(pid: int) -> list[str]:
    return _read(f"/proc/{pid}/stat").rpartition(")")[2].split()


def _read(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


def _descriptor_targets() -> list[str]:
    """What each open descriptor refers to, or "" where the system does not say."""
    names = os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else []
    targets = [""] * len(names)
    for index, name in enumerate(names):
        with contextlib.suppress(OSError):
            targets[index] = os.readlink(f"/dev/fd/{name}")
    return targets


def lasting(find: Callable[[], list[str]], grace: float) -> list[str]:
    """What `find` still reports after `grace` seconds, since releases are asynchronous."""
    deadline = time.monotonic() + grace
    while (found := find()) and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.02)
    return found
