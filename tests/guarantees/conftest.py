"""Ways to stall, fail and watch a session that do not depend on where it runs."""

import subprocess
import sys
import tempfile
import textwrap
import threading
from concurrent.futures import Future

import pytest
from held_session import PATIENCE, Held


@pytest.fixture
def gate(rt, tmp_path, eventually, stats_of):
    """`gate(session)` returns once the session is stuck. Gates open before the runtime closes."""
    gates = []

    def hold(session):
        gates.append(Held(session, tempfile.mkdtemp(dir=tmp_path)))
        # A worker's word that earlier ops are complete can come later than the pipe's.
        eventually(lambda: stats_of(session).pending_ops == 1)
        return gates[-1]

    yield hold
    for held in gates:
        held.close()


@pytest.fixture
def spoil():
    """`spoil(tensor)` queues an in-place update that fails with "spoilt", and gives its future."""

    def update(*_):
        raise ArithmeticError("spoilt")

    return lambda tensor: tensor.session.submit(update, tensor, writes=[tensor])


@pytest.fixture
def stats_of(rt):
    return lambda session: next(s for s in rt.stats().sessions if s.name == session.name)


@pytest.fixture
def background():
    """`background(fn)` runs it on a daemon thread, so that a hang fails only its own test."""

    def start(fn, *arguments):
        future = Future()

        def run():
            try:
                future.set_result(fn(*arguments))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future

    return start


@pytest.fixture
def run_app(placement, app_prelude):
    """Runs a script with `PLACEMENT` set, requires a clean exit, and gives what it printed."""

    def run(source):
        header = f"{app_prelude}import numpy as np, tensact as ta\nPLACEMENT = {placement!r}\n"
        done = subprocess.run(
            [sys.executable, "-W", "error", "-c", header + textwrap.dedent(source)],
            capture_output=True,
            text=True,
            timeout=3 * PATIENCE,
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.strip()

    return run
