"""A split runs each part exactly once, whatever becomes of its threads."""

import gc
import os
import threading

import numpy as np
import proclimits
import pytest
from fresh_process import run_program

import tensact as ta
from tensact.backends.system import threads

SIZE = 1 << 20


def with_policy(threads, fn):
    return ta.CpuBackend(threads).with_backend_session(lambda s: ta.with_cpu_session(s, fn))


@pytest.mark.parametrize("granted", [0, 1])
def test_an_update_is_applied_once_when_the_system_refuses_a_thread(monkeypatch, granted):
    start, started = threading.Thread.start, []

    def start_within_limit(thread):
        if len(started) == granted:
            raise RuntimeError("can't start new thread")
        started.append(thread)
        start(thread)

    def update_twice(session):
        x = np.zeros(4 * SIZE)
        with monkeypatch.context() as limited:
            limited.setattr(threading.Thread, "start", start_within_limit)
            session.add(x, 1, out=x)
        return session.add(x, 1, out=x)

    assert np.all(ta.CpuBackend(4).with_backend_session(update_twice) == 2)


@pytest.mark.timeout(30, method="thread")  # A deadlocked pool outlives a signal.
def test_a_part_may_split_again():
    def nested(policy):
        return policy.split(SIZE, lambda *_: policy.split(SIZE, lambda *bounds: bounds))

    assert with_policy(2, nested) == [[(0, SIZE // 2), (SIZE // 2, SIZE)]] * 2


@pytest.mark.parametrize("failing", [0, SIZE // 2])
def test_a_parts_error_reaches_the_caller_after_the_others_end(failing):
    ended = []

    def work(start, stop):
        if start == failing:
            raise KeyError(start)
        ended.append(start)

    def split(policy):
        with pytest.raises(KeyError):
            policy.split(SIZE, work)
        assert len(ended) == 1

    with_policy(2, split)


def test_a_policy_that_is_dropped_ends_its_threads():
    policy = threads.ThreadPolicy(2)
    helper = policy.split(SIZE, lambda *_: threading.current_thread())[1]
    assert helper is not threading.current_thread()
    del policy
    gc.collect()
    helper.join(20)
    assert not helper.is_alive()


def test_a_closed_policy_runs_every_part_on_its_caller():
    policy = with_policy(2, lambda policy: policy.split(SIZE, max) and policy)
    assert policy.split(SIZE, lambda *_: threading.get_ident()) == [threading.get_ident()] * 2


def test_work_is_split_and_llvmlite_is_imported_while_the_interpreter_exits():
    printed = run_program("""
        import atexit, threading, numpy as np, tensact as ta

        @atexit.register
        def last_work():
            print(len(set(policy.split(1 << 20, lambda *_: threading.get_ident()))))
            print(ta.CpuBackend().with_backend_session(lambda s: s.norm_squared(np.ones(1 << 20))))

        scope = ta.CpuBackend(2).scope()
        policy = ta.with_cpu_session(scope.__enter__(), lambda policy: policy)
        policy.split(1 << 20, max)
    """)
    assert printed == ["2", "1048576.0"]


@pytest.mark.parametrize(
    ("quota", "variables", "expected"),
    [
        (None, {}, 8),
        (2.5, {}, 3),
        (0.1, {}, 1),
        (64.0, {"OMP_NUM_THREADS": "32"}, 8),
        (6.0, {"OMP_NUM_THREADS": " 4,2"}, 4),
        (None, {"OMP_NUM_THREADS": "6", "SLURM_CPUS_PER_TASK": "5"}, 5),
        (None, {"NSLOTS": "1"}, 1),
        (None, {"OMP_NUM_THREADS": "0", "SLURM_CPUS_PER_TASK": "", "NSLOTS": "all"}, 8),
    ],
)
def test_the_default_is_the_tightest_limit(monkeypatch, quota, variables, expected):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(proclimits, "get_cpu_limit", lambda: quota)
    monkeypatch.setattr(threads, "_cpu_quota", threads._cpu_quota.__wrapped__)
    assert with_policy(None, lambda policy: policy.threads) == expected
    assert with_policy(16, lambda policy: policy.threads) == 16


def test_small_work_does_not_wait_for_the_cores_to_be_counted():
    printed = run_program("""
        import sys, tensact as ta
        with ta.Runtime() as rt:
            x = rt.spawn("cpu").session().ones(16)
            print((x + x).sum().item(), "proclimits" in sys.modules)
    """)
    assert printed == ["32.0 False"]
