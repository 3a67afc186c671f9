"""Apps in processes of their own, which a test drives one expression at a time."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import tensact as ta

WAIT = 30
NAME = "models"

_APP = """
import json, os, sys, numpy as np, tensact as ta
from sharing_rig import *
rt = ta.Runtime()
for line in sys.stdin:
    try:
        try:
            code = compile(json.loads(line), "<test>", "eval")
        except SyntaxError:
            code = json.loads(line)
            answer = {"value": exec(code)}
        else:
            answer = {"value": eval(code)}
    except Exception as error:
        answer = {"error": f"{type(error).__name__}: {error}"}
    print(json.dumps(answer, default=repr), flush=True)
"""


class App:
    def __init__(self):
        path = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
        self.process = subprocess.Popen(
            [sys.executable, "-c", _APP],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": path},
            text=True,
        )
        self.pid = self.process.pid

    def begin(self, code):
        print(json.dumps(code), file=self.process.stdin, flush=True)

    def result(self):
        assert select.select([self.process.stdout], [], [], WAIT)[0], "the app did not answer"
        answer = json.loads(self.process.stdout.readline())
        assert "error" not in answer, answer["error"]
        return answer["value"]

    def __call__(self, code):
        self.begin(code)
        return self.result()

    def kill(self):
        with self.process:
            self.process.kill()


def attach(rt, **options):
    return rt.spawn(placement="process", name=NAME, timeout=WAIT, **options)


class Model:
    """Notes in a file each time that it is built or closed."""

    def __init__(self, session, journal):
        self._journal, self._count = journal, 0
        self._weights = session.ones(1 << 20)
        self._note("built")

    def _note(self, event):
        with open(self._journal, "a") as file:
            print(event, file=file)

    def count(self):
        self._count += 1
        return self._count

    def echo(self, value):
        return value

    def keep(self, array):
        self._kept = array

    def kept_sum(self):
        return float(self._kept.sum())

    def run(self, function):
        return function()

    def zeros(self, count):
        return bytes(count)

    @ta.batched(max_batch_size=2, max_delay=WAIT)
    def pair(self, requests):
        return [sorted(requests)] * len(requests)

    def close(self):
        self._note("closed")


def host(device, journal):
    journal = str(journal)
    return device.host(lambda s: Model(s, journal), name="model", timeout=WAIT)


def state_of(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return None


def has_ended(pid):
    return state_of(pid) in (None, "Z")


def resident_bytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def held_by(pid):
    """Its threads and its descriptors."""
    return len(os.listdir(f"/proc/{pid}/task")), len(os.listdir(f"/proc/{pid}/fd"))


@contextlib.contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        deadline = time.monotonic() + WAIT
        while state_of(pid) != "T":
            assert time.monotonic() < deadline
            time.sleep(0.001)
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)
