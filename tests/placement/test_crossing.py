"""Transfers between any two placements."""

import os
import signal
import tracemalloc

import numpy as np
import pytest

import tensact as ta


@pytest.fixture(params=["thread", "process", "same device"])
def other(request, rt, device):
    """With `session`, and a test's two directions, every pair of placements."""
    if request.param == "same device":
        return device.session()
    return rt.spawn("cpu", placement=request.param).session()


@pytest.fixture
def directions(session, other):
    return [(session, other), (other, session)]


def test_values_cross_at_any_size_in_any_layout_and_dtype(directions):
    for source, target in directions:
        for shape in [(), (0, 3), (3, 4), (300, 200), (1100, 1000)]:
            data = np.random.default_rng(0).normal(size=shape)
            x = source.tensor(data)
            cases = [(x.to(target), data), (x.to(target, np.float32), data.astype(np.float32))]
            if shape:
                view, expected = x.T[::-2, 1:], data.T[::-2, 1:]
                cases += [(view.to(target), expected)]
                cases += [(view.to(target, np.complex128), expected.astype(np.complex128))]
            changed = x.to(target)
            changed += 1
            x *= 2
            for tensor, expected in [*cases, (changed, data + 1), (x, data * 2)]:
                np.testing.assert_array_equal(tensor.get(20), expected, strict=True)


def test_a_frozen_tensor_arrives_frozen_and_outlives_its_source(directions):
    data = np.arange(100_000.0)
    for source, target in directions:
        with source.device.session() as passing:
            x = passing.tensor(data).freeze()
            cases = [(x.to(target), data), (x[::3].to(target), data[::3])]
            cases += [(x.to(target, np.float32), data)]
        for tensor, expected in cases:
            with pytest.raises(ta.InvalidArgument, match="frozen"):
                tensor += 1
            np.testing.assert_array_equal(tensor.get(20), expected)


def test_a_failure_crosses_with_its_cause_and_is_seen_once(directions):
    for source, target in directions:
        x = source.ones(100_000)
        source.submit(lambda *_: 1 / 0, x, writes=x)
        with pytest.raises(ta.BackendError, match="ZeroDivisionError") as caught:
            (x.to(target) + 1).to(source).get(20)
        assert type(caught.value.__cause__) is ZeroDivisionError
        source.sync(20)
        target.sync(20)


def test_cancelling_either_end_fails_only_what_depends_on_it(directions, tmp_path):
    for number, (source, target) in enumerate(directions):
        os.mkfifo(gate := tmp_path / str(number))
        x = source.ones(100_000)
        source.submit(lambda _, gate=gate: gate.read_bytes())
        never_made = x + 1
        never_sent, never_received, kept = (each.to(target) for each in (never_made, x, x))
        cancelled = [never_made.cancel(), never_received.cancel()]
        gate.write_bytes(b"")
        assert cancelled == [True, True]
        for tensor in (never_sent, never_received + 1):
            with pytest.raises(ta.Cancelled):
                tensor.get(20)
        assert kept.sum().item() == 100_000


def test_a_parked_session_does_not_stall_its_link(rt, worker, far, stop):
    source = rt.spawn("cpu", placement="process")
    x, sibling = source.session().ones(2), worker.session()
    stop(source.pid)
    parked = x.to(far)
    outcome = sibling.ones(3).sum().get(20), parked.done()
    os.kill(source.pid, signal.SIGCONT)
    assert outcome == (3, False)
    assert parked.sum().item() == 2


def test_between_workers_the_app_never_touches_the_payload(rt, far, watch, traffic):
    def shared_bytes():
        return int(watch.status("self")["RssShmem"].split()[0]) << 10

    target, size = rt.spawn("cpu", placement="process").session(), 32 << 20
    x, before = far.full(size, 7, dtype=np.uint8), shared_bytes()
    tracemalloc.start()
    try:
        y = x.to(target)
        target.sync(20)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert max(peak, shared_bytes() - before, traffic.inline_bytes) < size / 10
    assert (y.get(20) == 7).all()


@pytest.mark.timeout(600)
def test_a_tensor_over_4_gib_crosses(rt, far, slow):
    if not slow:
        pytest.skip("needs 13 GiB of memory; set TENSACT_SLOW=1")
    rows = 4100
    line = np.random.default_rng(0).integers(256, size=1 << 20, dtype=np.uint8)
    offsets = (np.arange(rows) % 251).astype(np.uint8)
    x = far.tensor(line) + far.tensor(offsets[:, None])
    near = rt.spawn("cpu").session()
    for target in (rt.spawn("cpu", placement="process").session(), near, far):
        x = x.to(target)
        target.sync()

    def count_right(_, array):
        return sum(np.array_equal(row, line + k) for row, k in zip(array, offsets, strict=True))

    assert far.submit(count_right, x).result() == rows
