"""Runs the workers against several devices. The caller's thread only watches, so cannot hang."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from tensact.actors.core.stopping import abort
from tensact.backends.fusion.settings import FUSION_ON, FusionSettings
from tensact.backends.interface.backend import ProvidesSessions
from tensact.closable import Closable
from tensact.device import Device, slot_of
from tensact.runtime import Runtime, set_fusion, supervisor_of
from tensact.sender import sender_of
from tensact.tensors.errors import InvalidArgument, TensactError, Unsupported
from tensact.testing.stress import leaks
from tensact.testing.stress.hangs import describe_client, describe_waits
from tensact.testing.stress.injector import PAUSE_SECONDS, Injector, faults_for
from tensact.testing.stress.memory_measure import held_bytes, private_bytes
from tensact.testing.stress.report import Report
from tensact.testing.stress.rig import MAX_RESTARTS, Rig, is_planted
from tensact.testing.stress.scenario import Scenario
from tensact.testing.stress.sharing import Sharing
from tensact.testing.stress.stacks import describe_stacks
from tensact.testing.stress.workers import Job, Player, Worker, run_coroutines

OnProgress = Callable[[dict[str, Any]], None]

# By device. Most tensors are small, so two hold small ops too. The last compiles every run and
# recording, and replays the series that it does not hold.
FUSIONS = (FUSION_ON, FusionSettings(1), FusionSettings(128, eager=True, replays_from=1))
_WAITING_WORKERS = 2
_APP = "the app"


@dataclass(frozen=True)
class Options:
    seconds: float = 10.0
    seed: int = 0
    threads: int = 4
    device: str | ProvidesSessions = "cpu"
    placement: str = "thread"
    hang_seconds: float = 30.0
    leak_seconds: float = 10.0
    faults: bool = False
    devices: int = 3
    # Caches of plans and compiled loops are still filling in a run of fewer ops.
    memory_ops: int = 500_000
    # A slow machine may never get that far, so a run of this length is judged in any case.
    memory_seconds: float = 1200.0
    # The shared device and its apps are killed at least so many times, however long that takes.
    kills: int = 0


def warm_up(devices: list[Device]) -> None:
    """A GPU's driver and Ray open descriptors on first use and keep them, which is no leak."""
    for device in devices:
        with device.session() as first, device.session() as second:
            for session in (first, second):
                x = session.tensor([[1.0, 2.0], [3.0, 4.0]])
                with contextlib.suppress(Unsupported):  # A user's back end may lack ops.
                    (x @ x + x).get()


def stress(options: Options, on_progress: OnProgress | None = None) -> dict[str, Any]:
    """Run the test and return its summary. After a hang, any stuck daemon threads remain."""
    return Run(options).watch(on_progress)


class Run:
    def __init__(self, options: Options, scenario: Scenario | None = None) -> None:
        self._options = options
        self._scenario = scenario
        can_share = sys.platform == "linux" and isinstance(options.device, str) and not scenario
        self._shares = can_share and options.faults and options.placement == "process"
        if options.kills and not self._shares:
            raise InvalidArgument("--kills needs --faults and --placement process, on Linux")
        self._sharing: Sharing | None = None
        self._report = Report(options.seed)
        self._stop = threading.Event()
        self._finished = threading.Event()
        self._rt: Runtime | None = None
        self._busy: list[Job] = []
        self._counted: dict[str, tuple[int, int]] = {}
        self._error: Exception | None = None
        self._older_threads = set(threading.enumerate())
        self._begin("starting")

    @property
    def scenario_error(self) -> BaseException | None:
        return next((each.error for each in self._busy if isinstance(each, Player)), None)

    def watch(self, on_progress: OnProgress | None = None) -> dict[str, Any]:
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
        summary = self._report.summary(timeline=True)
        if not self._finished.is_set() and self._rt is not None:
            time.sleep(PAUSE_SECONDS * self._options.faults)  # No worker is left frozen.
            abort(supervisor_of(self._rt), "was abandoned by the stress tester")
            if self._sharing is not None:
                self._sharing.clean_up()
        return summary

    def _begin(self, phase: str, allowance: float = 0.0) -> None:
        self._phase = phase, time.monotonic() + allowance + self._options.hang_seconds

    def _found_hang(self) -> bool:
        now, limit = time.monotonic(), self._options.hang_seconds
        running = [current for each in self._busy if (current := each.current)]
        phase, deadline = self._phase
        context: dict[str, Any] = {}
        client: list[str] = []
        if running and now - (first := min(running, key=lambda each: each.began)).began > limit:
            message = f"{first.what} did not finish in {limit:g} s"
            context = {key: _copied(value) for key, value in first.context.items()}
            client = describe_client(first.thread) if "program" in context else []
        elif not running and now > deadline:
            message = f"the runtime hung while {phase}"
        else:
            return False
        self._report.add_fault("hangs", message, waits=client + self._describe_waits(), **context)
        return True

    def _describe_waits(self) -> list[str]:
        scenario, rt = self._scenario, self._rt
        stacks = [] if scenario is None else describe_stacks(scenario, self._older_threads)
        return stacks if rt is None else stacks + describe_waits(rt)

    def _conduct(self) -> None:
        options = self._options
        try:
            in_app = options.placement == "thread"
            on_gpu = isinstance(options.device, str) and options.device != "cpu"
            if (on_gpu and in_app) or options.placement == "ray":
                with Runtime() as rt:
                    warm_up(self._spawn(rt, options.devices if in_app else 1))
            baseline = leaks.Baseline(options.placement)
            with Runtime() as rt:
                devices = self._spawn(rt, options.devices)
                watches = [] if in_app else self._watch_workers(devices)
                rig = Rig(rt, devices)
                if options.threads:
                    rig.add_session(devices[-1])
                    rig.add_hosts([*devices, devices[-1]])
                try:
                    self._load(rig, watches)
                finally:
                    self._stop.set()  # Before an error closes the runtime under the workers.
                lost = [
                    watch for watch in watches if sender_of(watch.session).mailbox.dead is not None
                ]
                watches = [watch for watch in watches if watch not in lost]
                watches += self._watch_workers([watch.session.device for watch in lost])
                self._find_leaks_while_open(rig, watches)
                self._close(rt)
            self._find_leaks(baseline.growth, *(watch.survival for watch in (*lost, *watches)))
        except Exception as error:
            if self._report.seconds:  # Such as a worker that has died, and cannot be asked.
                self._report.add_fault("wrong_results", f"{type(error).__name__}: {error}")
            else:
                self._error = error
        finally:
            self._finished.set()

    def _spawn(self, rt: Runtime, count: int) -> list[Device]:
        self._rt, options, devices = rt, self._options, []
        for number in range(count):
            if self._scenario is None:  # A user's code gets the runtime that it will run on.
                set_fusion(rt, FUSIONS[number % len(FUSIONS)])
            self._begin("starting a device")
            devices.append(
                rt.spawn(options.device, placement=options.placement, max_restarts=MAX_RESTARTS)
            )
        return devices

    def _watch_workers(self, devices: list[Device]) -> list[leaks.WorkerWatch]:
        self._begin("warming up")
        warm_up(devices)
        return [leaks.WorkerWatch(device, self._options.placement) for device in devices]

    def _load(self, rig: Rig, watches: list[leaks.WorkerWatch]) -> None:
        options, report = self._options, self._report
        threads = [threading.Thread(target=job, daemon=True) for job in self._jobs(rig)]
        measured = [watch for watch in watches if watch.process.is_here()]
        self._begin("running", options.seconds)
        start = time.monotonic()
        for thread in threads:
            thread.start()
        while threads:
            threads[0].join(0.05)
            threads = [thread for thread in threads if thread.is_alive()]
            self._count_ops(rig.rt)
            report.advance(time.monotonic() - start, partial(_memory, measured))
            if report.seconds >= options.seconds:
                self._stop.set()
            if self._sharing is not None and not self._sharing.is_over:  # It times its own waits.
                self._begin("running")
            elif self._stop.is_set() and any(each.current for each in self._busy):
                self._begin("stopping")
        has_ops = report.summary()["ops"] >= options.memory_ops
        if (has_ops or report.seconds >= options.memory_seconds) and held_bytes():
            lasting = [each for each in measured if not slot_of(each.session.device).restarts]
            report.judge_memory([_APP, *(each.name for each in lasting)])

    def _jobs(self, rig: Rig) -> list[Callable[[], None]]:
        options, shared = self._options, (rig, self._report, self._stop)
        count = options.threads
        workers = [Worker(*shared, number, options.faults) for number in range(2 * count)]
        others: list[Worker | Player | Injector] = [
            Worker(*shared, 2 * count + number, options.faults, waits=True)
            for number in range(_WAITING_WORKERS if count else 0)
        ]
        if self._scenario is not None:
            rig.mortal = rig.devices  # It may use only the first.
            others.append(Player(*shared, self._scenario))
        if options.faults:
            others.append(Injector(*shared, faults_for(rig.devices, options.placement)))
        self._busy = [*workers, *others]
        on_threads: list[Worker | Player | Injector | Sharing] = [*workers[:count], *others]
        if self._shares:
            limits = options.kills, options.hang_seconds, options.leak_seconds
            self._sharing = Sharing(self._report, self._stop, str(options.device), *limits)
            on_threads.append(self._sharing)
        return [*(each.run for each in on_threads), partial(run_coroutines, workers[count:])]

    def _count_ops(self, rt: Runtime) -> None:
        """Sessions come and go, so each one's count is followed."""
        now = {each.name: (each.completed_ops, each.fused_ops) for each in rt.stats().sessions}
        for name, (ops, fused) in now.items():
            ops_before, fused_before = self._counted.get(name, (0, 0))
            self._report.count(ops=ops - ops_before, fused_ops=fused - fused_before)
        self._counted = now

    def _close(self, handle: Closable) -> None:
        self._begin("closing")
        try:
            handle.close(None)
        except Exception as error:
            if not (self._options.faults and isinstance(error, TensactError) and is_planted(error)):
                self._report.add_fault("wrong_results", f"close raised {error!r}")

    def _find_leaks_while_open(self, rig: Rig, watches: list[leaks.WorkerWatch]) -> None:
        if self.scenario_error is not None:  # Its traceback holds the scenario's tensors.
            return
        ours = [*rig.sessions, *(watch.session for watch in watches)]
        self._find_leaks(
            partial(leaks.held_memory, rig.rt),
            lambda: leaks.held_room(leaks.open_mailboxes(rig.rt)),
            partial(leaks.open_sessions, rig.rt, ours, rig.hosts),
            partial(leaks.held_calls, rig.hosts),
            *(watch.held_tensors for watch in watches),
        )
        if watches:
            for handle in (*rig.sessions, *(host.handle for host in rig.hosts)):
                self._close(handle)
            self._find_leaks(*(watch.growth for watch in watches))

    def _find_leaks(self, *finders: Callable[[], list[str]]) -> None:
        grace = self._options.leak_seconds
        self._begin("looking for leaks", grace)
        for message in leaks.lasting(lambda: [each for find in finders for each in find()], grace):
            self._report.add_fault("leaks", message)


def _copied(value: Any) -> Any:
    return list(value) if isinstance(value, list) else value


def _memory(watches: list[leaks.WorkerWatch]) -> dict[str, int]:
    """By process. One that cannot be asked, such as a restarted worker, is seen from outside."""
    sizes = {_APP: held_bytes() or private_bytes(os.getpid())}
    for watch in watches:
        pid = slot_of(watch.session.device).address.pid
        sizes[watch.name] = watch.last_held_bytes() or (pid and private_bytes(pid))
    return {name: size for name, size in sizes.items() if size}
