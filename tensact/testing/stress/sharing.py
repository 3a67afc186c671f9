"""Kills a named device and the apps that share it, and checks that all goes on as it should."""

import contextlib
import json
import os
import queue
import random
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass, field
from typing import Any

from tensact.testing.stress import leaks
from tensact.testing.stress.report import Report

APPS = 3
# The longest pause between the kills of a burst. Later ones meet an app or a device as it starts.
_MAX_GAP_SECONDS = 0.3
_TICK_SECONDS = 0.05
_START = (
    "import sys; sys.path[:] = sys.argv[4:]; "
    "from tensact.testing.stress.shared_app import main; main(*sys.argv[1:4])"
)


class _Failed(Exception):
    """A finding that ends the run has been reported."""


@dataclass(eq=False)
class _App:
    name: str
    process: subprocess.Popen[str]
    reader: threading.Thread = field(init=False)
    answers: queue.SimpleQueue[Any] = field(default_factory=queue.SimpleQueue)
    waits: queue.SimpleQueue[list[str]] = field(default_factory=queue.SimpleQueue)
    # What it must do before anything else, unless it has been told to.
    opening: str = ""

    def tell(self, line: str) -> None:
        assert self.process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # The wait for its answer reports that.
            os.write(self.process.stdin.fileno(), f"{line}\n".encode())

    def end(self) -> None:
        with self.process:
            self.process.kill()
            self.reader.join()


class Sharing:
    """It signals only the apps that it started, and the workers that those have reported."""

    def __init__(
        self,
        report: Report,
        stop: threading.Event,
        device: str,
        kills: int,
        hang_seconds: float,
        leak_seconds: float,
    ) -> None:
        self._report, self._stop, self._device = report, stop, device
        self._hang_seconds, self._leak_seconds = hang_seconds, leak_seconds
        self._rng = random.Random(f"sharing {report.seed}")
        self._apps: list[_App] = []
        self._started = 0
        self._workers: dict[leaks.Process, None] = {}
        self._killed: set[int] = set()
        self._has_failed = False
        self._kills_left = kills
        self.is_over = False
        # The apps run in it, and so their workers do, which is how strays are found.
        self._folder = os.path.realpath(tempfile.mkdtemp(prefix="tensact-stress-"))

    def run(self) -> None:
        try:
            self._recover()
            while self._goes_on():
                self._strike()
                self._recover()
                if self._rng.random() < 0.1:
                    self._close(self._apps[0])
                    self._recover()
            self._check_memory()
            self._check_leftovers()
        except _Failed:
            pass
        except Exception as error:
            self._report.add_fault("wrong_results", f"the shared device's tester raised {error!r}")
        finally:
            self._stop.set()
            self.clean_up()

    def _goes_on(self) -> bool:
        owes_kills = self._kills_left > 0 and not self._report.interrupted
        return owes_kills or not self._stop.is_set()

    def clean_up(self) -> None:
        """For any thread."""
        self.is_over = self._has_failed = True
        for app in list(self._apps):
            app.end()
        for worker in list(self._workers):
            worker.kill()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _start_app(self, commands: str = "attach load") -> _App:
        from tensact.actors.sharing.folder import VARIABLE  # It needs Linux.

        self._started += 1
        settings = self._device, self._rng.getrandbits(32), self._leak_seconds
        process = subprocess.Popen(
            [sys.executable, "-c", _START, *map(str, settings), *map(os.path.abspath, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            cwd=self._folder,
            env={**os.environ, VARIABLE: self._folder},
            start_new_session=True,  # Ctrl-C is for the tester alone.
        )
        app = _App(f"app {self._started}", process, opening=commands)
        app.reader = threading.Thread(target=self._read, args=(app,), daemon=True)
        app.reader.start()
        self._apps.append(app)
        app.tell(commands)
        return app

    def _read(self, app: _App) -> None:
        assert app.process.stdout is not None
        for line in app.process.stdout:
            try:
                kind, *facts = json.loads(line)
            except ValueError:
                if line.endswith("\n"):  # Or else a kill has cut it short.
                    self._find(app, "wrong_results", f"it printed {line.strip()!r}")
            else:
                self._hear(app, kind, *facts)

    def _hear(self, app: _App, kind: str, fact: Any, more: Any = None) -> None:
        if kind == "done":
            app.answers.put(fact)
        elif kind == "waits":
            app.waits.put(fact)
        elif kind == "device":
            self._workers[leaks.Process(fact, more and tuple(more))] = None
        elif kind == "lost":
            if fact not in self._killed:
                self._find(app, "wrong_results", f"it lost process {fact}, which nobody killed")
        elif kind == "interrupted":
            if not any(f"process {pid} " in fact for pid in list(self._killed)):
                self._find(app, "wrong_results", f"with no kill to explain it, {fact}")
        else:
            self._find(app, kind, fact, traceback=(more or "").splitlines())

    def _find(self, app: _App, kind: str, message: str, **context: Any) -> None:
        if not self.is_over:
            self._report.add_fault(
                kind, f"in {app.name} of the shared device, {message}", **context
            )
        self._has_failed |= kind != "leaks"

    def _ask(self, app: _App, commands: str) -> Any:
        if app.opening:
            self._answer(app, app.opening)
            app.opening = ""
        app.tell(commands)
        return self._answer(app, commands)

    def _answer(self, app: _App, commands: str) -> Any:
        deadline = time.monotonic() + self._hang_seconds + self._leak_seconds
        while not self._has_failed:
            with contextlib.suppress(queue.Empty):
                return app.answers.get(timeout=_TICK_SECONDS)
            if (status := app.process.poll()) is not None:
                self._find(app, "wrong_results", f"the process ended with status {status}")
            elif time.monotonic() > deadline:
                app.tell("describe")
                waits = ["it does not answer"]
                with contextlib.suppress(queue.Empty):
                    waits = app.waits.get(timeout=2)
                self._find(app, "hangs", f"'{commands}' did not finish", waits=waits)
        raise _Failed

    def _recover(self) -> None:
        """Every app must get all its work done again, and on one and the same object."""
        while len(self._apps) < APPS:
            self._start_app()
        lives, checks = zip(*(self._ask(app, "check_up") for app in self._apps), strict=True)
        self._report.count(checks=sum(checks))
        if len(set(lives)) > 1:
            self._find(self._apps[0], "wrong_results", "the named object is not the other apps'")

    def _strike(self) -> None:
        rng = self._rng
        for app in self._apps:
            self._ask(app, "hurry")
        for number in range(rng.choice([1, 2, 3, 4])):
            time.sleep(rng.uniform(0, _MAX_GAP_SECONDS if number else _TICK_SECONDS))
            if (draw := rng.random()) < 0.6:
                self._kill_device()
                continue
            for app in list(self._apps) if draw > 0.96 else [rng.choice(self._apps)]:
                self._kill_app(app)
            while len(self._apps) < APPS:
                self._start_app()

    def _count(self, kind: str) -> None:
        self._kills_left -= 1
        self._report.add_injected(kind)

    def _kill_device(self) -> None:
        """If it is restarting, the kill follows as soon as an app has attached."""
        deadline = time.monotonic() + self._hang_seconds
        while not (running := [each for each in list(self._workers) if each.is_running()]):
            if time.monotonic() > deadline or self._has_failed:
                return
            time.sleep(0.005)
        worker = running[-1]
        self._killed.add(worker.pid)
        worker.kill()
        self._count("kill_shared_device")
        leaks.lasting(lambda: ["running"] * worker.is_running(), self._hang_seconds)
        del self._workers[worker]

    def _kill_app(self, app: _App) -> None:
        self._count("kill_app")
        app.end()
        self._apps.remove(app)

    def _close(self, app: _App) -> None:
        self._ask(app, "close find_own_leaks")
        app.end()
        self._apps.remove(app)

    def _check_memory(self) -> None:
        """A new device has one idle app, and must be as it was once the others have died."""
        while self._apps:
            self._close(self._apps[0])
        self._check_leftovers()
        observer = self._start_app("attach")
        self._ask(observer, "note_base")
        for app in [self._start_app() for _ in range(APPS)]:
            self._ask(app, "check_up")
        for app in self._apps[1:]:
            self._kill_app(app)
        self._ask(observer, "compare_with_base")
        self._kill_app(observer)

    def _check_leftovers(self) -> None:
        for message in leaks.lasting(self._leftovers, self._leak_seconds):
            self._report.add_fault("leaks", f"after the shared device's last app, {message}")

    def _leftovers(self) -> list[str]:
        """A segment has no name, so none outlives the processes."""
        pids = {each.pid for each in self._workers if each.is_running()}
        pids.update(leaks.processes_in(self._folder))
        return [
            *(f"process {pid} is still there" for pid in sorted(pids)),
            *(f"the file {name} is still there" for name in sorted(os.listdir(self._folder))),
        ]
