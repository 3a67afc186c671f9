"""The native threads that share products: they work, rest, end, and are never waited for."""

import gc
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from fresh_process import run_program

from tensact.backends.cpu.backend import CpuBackend, CpuSession
from tensact.backends.system.threads import ThreadPolicy

W = np.random.default_rng(0).integers(-3, 4, (1000, 512)).astype(np.float16)
X = np.random.default_rng(1).integers(-3, 4, (16, 512)).astype(np.float32)
EXPECTED = X.astype(np.int64) @ W.astype(np.int64).T


def helpers():
    return {thread for thread in threading.enumerate() if thread.name.startswith("tensact-crew")}


def multiply(session, times=1):
    for at in range(times):
        assert np.array_equal(session.linear(X[at % 16], W), EXPECTED[at % 16])


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_helpers_stay_within_the_policy_and_end_with_the_session(threads):
    before = helpers()
    with CpuBackend(threads).scope() as session:
        multiply(session, 500)
        assert len(helpers() - before) == threads - 1
    multiply(session)
    assert helpers() <= before


def test_a_dropped_policy_ends_its_helpers():
    before, session = helpers(), CpuSession(ThreadPolicy(2))
    multiply(session)
    (helper,) = helpers() - before
    del session
    gc.collect()
    helper.join(30)
    assert not helper.is_alive()


@pytest.mark.skipif(not os.path.exists("/proc/self/task"), reason="it reads threads' states there")
def test_a_helper_goes_to_sleep_and_is_woken_again():
    def status(field):
        with open(f"/proc/self/task/{helper.native_id}/status") as lines:
            return next(line.split()[1] for line in lines if line.startswith(field))

    def until(condition, step):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            step()

    before = helpers()
    with CpuBackend(2).scope() as session:
        multiply(session)
        (helper,) = helpers() - before
        for _ in range(5):
            until(lambda: status("State") == "S", os.sched_yield)
            sleeps = status("voluntary")
            multiply(session)
            until(lambda: status("voluntary") != sleeps, os.sched_yield)  # noqa: B023


def test_several_threads_share_one_session():
    with CpuBackend(3).scope() as session, ThreadPoolExecutor(4) as pool:
        for done in [pool.submit(multiply, session, 300) for _ in range(4)]:
            done.result(60)


def test_a_job_is_done_when_no_thread_can_start(monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    with CpuBackend(4).scope() as session:
        monkeypatch.setattr(threading.Thread, "start", refuse)
        multiply(session, 3)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_forked_child_and_an_exit_with_the_session_open():
    program = """
import os, warnings, numpy as np
from tensact.backends.cpu.backend import CpuBackend
warnings.simplefilter("ignore", DeprecationWarning)
scope = CpuBackend(2).scope()
session = scope.__enter__()
def multiply():
    return session.linear(np.ones(512, "f4"), np.ones((2048, 512), "f2")).sum() == 1 << 20
assert multiply()
if not (child := os.fork()):
    is_right = multiply()
    scope.__exit__(None, None, None)
    os._exit(0 if is_right else 1)
assert os.waitpid(child, 0)[1] == 0 and multiply()
"""
    run_program(program)
