"""A split runs each part exactly once, whatever becomes of its threads."""

import threading

import numpy as np
import pytest

import tensact as ta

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
