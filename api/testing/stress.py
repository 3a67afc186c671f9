"""Runs the workers against several devices. The caller's thread only watches, so cannot hang."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from tensact.actors.device import Device
from tensact.actors.runtime import Runtime
from tensact.actors.session import Session
from tensact.backends.backend import ProvidesSessions
from tensact.tensors.errors import TensactError
from tensact.testing import leaks
from tensact.testing.report import Report
from tensact.testing.workers import Worker, run_coroutines

DEVICES = 3
# Each device's sessions, as (pending ops, pending bytes): small, so that senders meet full queues.
QUEUES = ((4, 1 << 16), (32, 1 << 22))


@dataclass(frozen=True)
class Options:
    seconds: float = 10.0
    seed: int = 0
    threads: int = 4
    device: str | ProvidesSessions = "cpu"
    placement: str = "thread"
    hang_seconds: float = 30.0
    leak_seconds: float = 10.0


def open_sessions(devices: list[Device]) -> list[Session]:
    return [
        each.session(max_pending_ops=ops, max_pending_bytes=nbytes)
        for each in devices
        for ops, nbytes in QUEUES
    ]


def warm_up(devices: list[Device]) -> None:
    """A GPU's driver and Ray open descriptors on first use and keep them, which is no leak."""
    for session in open_sessions(devices):
        with session:
            x = session.tensor([[1.0, 2.0], [3.0, 4.0]])
            (x @ x + x).get()


def stress(
    options: Options, on_progress: Callable[[dict[str, Any]], None] | None = None
) -> dict[str, Any]:
    """Run the test and return its summary. After a hang, the stuck daemon threads remain."""
    return _Run(options).watch(on_progress)


class _Run:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._report = Report(options.seed)
        self._stop = threading.Event()
        self._finished = threading.Event()
        self._workers: list[Worker] = []
        self._error: Exception | None = None
        self._begin("starting")

    def watch(self, on_progress: Callable[[dict[str, Any]], None] | None) -> dict[str, Any]:
        threading.Thread(target=self._conduct, name="stress", daemon=True).start()
        while True:
            try:
                if self._finished.wait(0.1) or self._found_hang():
                    break
                if on_progress is not None:
                    on_progress(self._report.summary())
            except KeyboardInterrupt:
                if self._report.interrupted:
                    break
                self._report.interrupted = True
                self._stop.set()
        self._stop.set()
        if self._error is not None:
            raise self._error
        return self._report.summary()

    def _begin(self, phase: str, allowance: float = 0.0) -> None:
        self._phase = phase, time.monotonic() + allowance + self._options.hang_seconds

    def _found_hang(self) -> bool:
        now, limit = time.monotonic(), self._options.hang_seconds
        running = [current for worker in self._workers if (current := worker.current)]
        stuck = [p for began, p in running if now - began > limit]
        for p in stuck:
            message = f"a program did not finish in {limit:g} s"
            self._report.add_fault("hangs", message, seed=p.seed, program=list(p.lines))
        phase, deadline = self._phase
        if not running and now > deadline:
            self._report.add_fault("hangs", f"the runtime hung while {phase}")
            return True
        return bool(stuck)

    def _conduct(self) -> None:
        options = self._options
        try:
            in_app = options.placement == "thread"
            on_gpu = isinstance(options.device, str) and options.device != "cpu"
            if (on_gpu and in_app) or options.placement == "ray":
                with Runtime() as rt:
                    warm_up(self._spawn(rt, DEVICES if in_app else 1))
            baseline = leaks.Baseline(options.placement)
            with Runtime() as rt:
                devices = self._spawn(rt, DEVICES)
                watches = [] if in_app else self._watch_workers(devices)
                sessions = open_sessions(devices)
                self._load(rt, sessions)
                self._find_leaks_while_open(rt, sessions, watches)
                self._close(rt)
            self._find_leaks(baseline.growth, *(watch.survival for watch in watches))
        except Exception as error:
            self._error = error
        finally:
            self._finished.set()

    def _spawn(self, rt: Runtime, count: int) -> list[Device]:
        devices = []
        for _ in range(count):
            self._begin("starting a device")
            devices.append(rt.spawn(self._options.device, placement=self._options.placement))
        return devices

    def _watch_workers(self, devices: list[Device]) -> list[leaks.WorkerWatch]:
        self._begin("warming up")
        warm_up(devices)
        return [leaks.WorkerWatch(device, self._options.placement) for device in devices]

    def _load(self, rt: Runtime, sessions: list[Session]) -> None:
        count, seconds, report = self._options.threads, self._options.seconds, self._report
        self._begin("running", seconds)
        self._workers = [Worker(i, sessions, report, self._stop) for i in range(2 * count)]
        targets = [worker.run for worker in self._workers[:count]]
        threads = [threading.Thread(target=target, daemon=True) for target in targets]
        coroutines = self._workers[count:]
        threads.append(threading.Thread(target=run_coroutines, args=(coroutines,), daemon=True))
        start = time.monotonic()
        for thread in threads:
            thread.start()
        while threads:
            threads[0].join(0.05)
            threads = [thread for thread in threads if thread.is_alive()]
            report.ops = sum(session.completed_ops for session in rt.stats().sessions)
            report.seconds = time.monotonic() - start
            if report.seconds >= seconds and not self._stop.is_set():
                self._stop.set()
            if self._stop.is_set() and any(worker.current for worker in self._workers):
                self._begin("stopping")

    def _close(self, handle: Runtime | Session) -> None:
        self._begin("closing")
        try:
            handle.close()
        except Exception as error:
            self._report.add_fault("wrong_results", f"close raised {error!r}")

    def _find_leaks_while_open(
        self, rt: Runtime, sessions: list[Session], watches: list[leaks.WorkerWatch]
    ) -> None:
        self._find_leaks(partial(leaks.held_memory, rt), *(watch.held_tensors for watch in watches))
        if watches:
            for session in sessions:
                self._close(session)
            self._find_leaks(*(watch.growth for watch in watches))

    def _find_leaks(self, *finders: Callable[[], list[str]]) -> None:
        grace = self._options.leak_seconds
        self._begin("looking for leaks", grace)
        try:
            found = leaks.lasting(lambda: [each for find in finders for each in find()], grace)
        except TensactError as error:  # A worker has died, and cannot be asked.
            self._report.add_fault("wrong_results", f"{type(error).__name__}: {error}")
            return
        for message in found:
            self._report.add_fault("leaks", message)
