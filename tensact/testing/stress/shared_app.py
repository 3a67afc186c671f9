"""One app of the shared device, as a process. It obeys lines on stdin, and reports in JSON."""

import json
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tensact.actors.core.unseen_errors import NEVER_SEEN
from tensact.device import Device, slot_of
from tensact.runtime import Runtime
from tensact.tensors.errors import DeviceLost
from tensact.testing.stress import leaks
from tensact.testing.stress.hangs import describe_waits
from tensact.testing.stress.journal import Journal
from tensact.testing.stress.memory_measure import held_bytes, private_bytes
from tensact.testing.stress.rig import MAX_RESTARTS, expect_losses
from tensact.testing.stress.shared_loads import BALLAST_BYTES, Loads

NAME = "stress"
_REST_SECONDS = 0.1


def tell(kind: str, *facts: Any) -> None:
    os.write(1, f"{json.dumps([kind, *facts])}\n".encode())


class _ErrorLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not (text := self.format(record)).startswith(NEVER_SEEN):
            tell("wrong_results", f"it logged: {text}")


class _App:
    def __init__(self, kind: str, seed: int, leak_seconds: float) -> None:
        self._kind, self._seed, self._leak_seconds = kind, seed, leak_seconds
        self._baseline = leaks.Baseline("process")
        self.rt = Runtime()
        self._threads: list[threading.Thread] = []
        self._is_stopping = False
        # Between strikes the loads rest after each round, so that processes start sooner.
        self._is_hurried = False
        self._progress = threading.Condition()
        self._checks = 0
        # How many check-ups there have been, and for each load, how many before its last round.
        self._check_ups = 0
        self._passed: dict[str, int] = {}

    def attach(self) -> None:
        """The device may be killed during either step, which then fails."""
        self._device: Device = _again_if_lost(
            lambda: self.rt.spawn(
                self._kind, placement="process", name=NAME, max_restarts=MAX_RESTARTS
            )
        )
        expect_losses(self._device)
        self._device.watch(lambda event: self._tell_of(event.kind, event.pid))
        self._tell_of("started", self._device.pid)
        self._journal: Any = _again_if_lost(lambda: self._device.host(Journal, name="journal"))

    def _tell_of(self, kind: str, pid: int | None) -> None:
        if pid is not None and kind != "stopped":
            tell("lost" if kind == "lost" else "device", *leaks.Process.of(pid))

    def load(self) -> None:
        loads = Loads(self._device, self._journal)
        for number, one_round in enumerate((loads.ops, loads.calls, loads.batches)):
            self._passed[one_round.__name__] = 0
            rng = np.random.default_rng([self._seed, number])
            thread = threading.Thread(target=self._repeat, args=(one_round, rng), daemon=True)
            self._threads.append(thread)
            thread.start()

    def _repeat(self, one_round: Callable[[Any], int], rng: np.random.Generator) -> None:
        name, slot = one_round.__name__, slot_of(self._device)
        # A round may use what the one before it has left on the device.
        lives = [slot.address]
        while not self._is_stopping:
            check_ups, lives = self._check_ups, [lives[-1], slot.address]
            try:
                checks = one_round(rng)
            except Exception as error:
                if not isinstance(error, DeviceLost) or all(life.dead is None for life in lives):
                    tell("wrong_results", f"{name} raised {error!r}", traceback.format_exc())
                    return
            else:
                with self._progress:
                    self._checks += checks
                    self._passed[name] = check_ups
                    self._progress.notify_all()
                    self._progress.wait_for(partial(self._is_needed, name), _REST_SECONDS)

    def _is_needed(self, name: str) -> bool:
        return self._is_hurried or self._passed[name] < self._check_ups

    def hurry(self) -> None:
        with self._progress:
            self._is_hurried = True
            self._progress.notify_all()

    def check_up(self) -> tuple[Any, ...]:
        """Wait for a whole round of each load. Gives the object's life, and the results checked."""
        with self._progress:
            self._check_ups, self._is_hurried = self._check_ups + 1, False
            self._progress.notify_all()
            self._progress.wait_for(lambda: set(self._passed.values()) <= {self._check_ups})
            checks, self._checks = self._checks, 0
        return _again_if_lost(lambda: self._journal.life.result()), checks

    def note_base(self) -> None:
        self._watch = leaks.WorkerWatch(self._device, "process")
        self._base = self._watch.session.submit(_memory).result()

    def compare_with_base(self) -> None:
        for message in leaks.lasting(self._beyond_base, self._leak_seconds):
            tell("leaks", f"after its other apps died, {message}")

    def _beyond_base(self) -> list[str]:
        found = [*self._watch.held_tensors(), *self._watch.growth()]
        nbytes, segments = self._watch.session.submit(_memory).result()
        if nbytes - self._base[0] > 2 * BALLAST_BYTES:
            found.append(f"the worker holds {(nbytes - self._base[0]) >> 20} MiB more than before")
        if segments > self._base[1]:
            found.append("the worker still has shared segments open or mapped")
        return found + [each for each in self._journal.held().result() if "generator" in each]

    def close(self) -> None:
        self._is_stopping = True
        for thread in self._threads:
            thread.join()
        try:
            self.rt.close()
        except DeviceLost:  # An op that was lost, and that nobody then asked about.
            if not slot_of(self._device).restarts:
                raise

    def find_own_leaks(self) -> None:
        # An app that started the worker keeps a thread to reap it, for as long as that lives.
        # The main thread took the baseline, and so is not in it.
        def growth() -> list[str]:
            found = self._baseline.growth()
            return [each for each in found if "-reaper" not in each and "MainThread" not in each]

        for message in leaks.lasting(growth, self._leak_seconds):
            tell("leaks", f"after it closed its runtime, {message}")


def _again_if_lost(step: Callable[[], Any]) -> Any:
    while True:
        try:
            return step()
        except DeviceLost as error:
            tell("interrupted", str(error))


def _memory(_: object) -> tuple[int, int]:
    segments = leaks.Census.take().segments
    return held_bytes() or private_bytes(os.getpid()) or 0, segments


def _obey(app: _App, commands: list[str]) -> None:
    try:
        results = [getattr(app, command)() for command in commands]
    except Exception as error:
        tell("wrong_results", f"{' '.join(commands)} raised {error!r}", traceback.format_exc())
    else:
        tell("done", results[-1])


def main(kind: str, seed: str, leak_seconds: str) -> None:
    """A line names methods of the app to call. Each line has a thread, so a hang can be described.

    The app ends with its input, so it cannot outlive the tester.
    """
    logging.getLogger().addHandler(_ErrorLog(logging.ERROR))
    app = _App(kind, int(seed), float(leak_seconds))
    for line in sys.stdin:
        if line.strip() == "describe":
            tell("waits", describe_waits(app.rt))
        else:
            threading.Thread(target=_obey, args=(app, line.split()), daemon=True).start()
    os._exit(0)
