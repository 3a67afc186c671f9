"""Work that is cancelled, or whose transfer fails, ends alike on a thread and in a worker."""

import contextlib
import threading

import numpy as np
import pytest

import tensact as ta

PATIENCE = 20


@contextlib.contextmanager
def parked(rt, session):
    """Gives a tensor whose transfer the session waits for, until the block ends."""
    gate, source = threading.Event(), rt.spawn("cpu").session()
    x = source.ones(2)
    source.submit(lambda _: gate.wait(PATIENCE))
    try:
        yield x.to(session)
    finally:
        gate.set()


@pytest.fixture(params=["thread", "process"])
def target(rt, request):
    return rt.spawn("cpu", placement=request.param).session()


def test_cancelled_work_fails_what_it_writes_only_in_its_turn(rt, target):
    x, read_only = target.ones(2), target.ones(2)
    with parked(rt, target):
        before = x + 1
        submitted = target.submit(lambda *_: None, x, read_only, writes=x)
        after, (q, r) = x + 1, target.qr(target.ones((2, 2)))
        assert submitted.cancel()
        assert r.cancel()
    assert (before.get(PATIENCE) + read_only.get(PATIENCE)).tolist() == [3, 3]
    for tensor in (x, after, q, r):
        with pytest.raises(ta.Cancelled):
            tensor.get(PATIENCE)
    target.sync(PATIENCE)  # A cancellation is no error of the session's.
    assert [each.pending_ops for each in rt.stats().sessions if each.name == target.name] == [0]


def test_a_failed_transfer_is_reported_once_by_its_target(rt, target):
    source = rt.spawn("cpu").session()
    x = source.ones(2)
    source.submit(lambda *_: 1 / 0, x, writes=x)
    y = x.to(target) + np.ones(2)
    with pytest.raises(ta.BackendError, match="ZeroDivisionError"):
        target.sync(PATIENCE)
    target.sync(PATIENCE)
    with pytest.raises(ta.BackendError, match="ZeroDivisionError"):
        y.get(PATIENCE)
