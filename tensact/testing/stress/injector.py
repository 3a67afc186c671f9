"""The thread that fires faults in real time, and the faults that need a clock or a signal."""

import contextlib
import os
import random
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from tensact.device import Device
from tensact.tensors.errors import RuntimeStateError
from tensact.testing.stress import leaks
from tensact.testing.stress.faults import FAULTS, Fault
from tensact.testing.stress.rig import Rig
from tensact.testing.stress.workers import Activity, Job

# The longest that a session stalls or a worker stays frozen, and the mean gap between faults.
PAUSE_SECONDS = 0.3
GAP_SECONDS = 0.2
_POLL_SECONDS = 0.005


def stall_session(rig: Rig, rng: random.Random) -> None:
    """Its queue fills behind a slow function, and sessions that await its transfers park."""
    with contextlib.suppress(RuntimeStateError):  # It is full, and does not block.
        rng.choice(rig.sessions).submit(partial(_sleep, rng.uniform(0, PAUSE_SECONDS)))


def _sleep(seconds: float, _: Any) -> None:
    time.sleep(seconds)


def kill_worker(rig: Rig, rng: random.Random) -> None:
    device = rng.choice(rig.mortal)
    worker = leaks.worker_of(device)
    rig.note_loss(device)
    if worker.is_here():
        os.kill(worker.pid, signal.SIGKILL)
    else:
        device.session().submit(lambda _: os.kill(os.getpid(), signal.SIGKILL))


def freeze_worker(rig: Rig, rng: random.Random) -> None:
    """Nothing may fail for it."""
    with _frozen(leaks.worker_of(rng.choice(rig.devices))):
        time.sleep(rng.uniform(0, PAUSE_SECONDS))


def kill_frozen_worker(rig: Rig, rng: random.Random) -> None:
    """By then its link is full, and senders are blocked on its sessions."""
    device = rng.choice(rig.mortal)
    worker = leaks.worker_of(device)
    with _frozen(worker):
        time.sleep(rng.uniform(0, PAUSE_SECONDS))
        if worker.is_here():
            rig.note_loss(device)
            os.kill(worker.pid, signal.SIGKILL)


@contextlib.contextmanager
def _frozen(worker: leaks.Process) -> Iterator[None]:
    """A worker on another machine is out of a signal's reach, and is left alone."""
    if worker.is_here():
        os.kill(worker.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        if worker.is_here():
            with contextlib.suppress(ProcessLookupError):
                os.kill(worker.pid, signal.SIGCONT)


def faults_for(devices: list[Device], placement: str) -> dict[str, Fault]:
    """Only those that can strike, so that the summary counts none that did nothing."""
    timed = [(stall_session, 2)]
    if placement != "thread":
        timed.append((kill_worker, 1))
        if all(leaks.worker_of(device).is_here() for device in devices):
            timed += [(freeze_worker, 2), (kill_frozen_worker, 1)]
    return {**FAULTS, **{strike.__name__: Fault(strike, weight) for strike, weight in timed}}


@dataclass(eq=False)
class Injector(Job):
    faults: dict[str, Fault]

    def run(self) -> None:
        rng = random.Random(f"faults {self.report.seed}")
        for kind in self._kinds(rng):
            if self.stop.wait(rng.uniform(0, 2 * GAP_SECONDS)):
                return
            self.current = Activity(f"the fault {kind}")
            self.report.add_injected(kind)
            try:
                self.faults[kind].strike(self.rig, rng)
                while self.rig.is_losing_a_device():
                    time.sleep(_POLL_SECONDS)
                self.rig.repair()
            except Exception as error:
                message = f"the fault {kind} raised {type(error).__name__}: {error}"
                self.report.add_fault("wrong_results", message)
            finally:
                self.current = None

    def _kinds(self, rng: random.Random) -> Iterator[str]:
        """Each once, so that a short run has them all, and then by weight."""
        kinds = list(self.faults)
        yield from rng.sample(kinds, len(kinds))
        while True:
            yield rng.choices(kinds, [fault.weight for fault in self.faults.values()])[0]
