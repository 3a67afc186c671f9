"""What `rt.stats()` measures, and how it prints."""

import dataclasses
import time
from xml.etree import ElementTree

import numpy as np
import pytest

import tensact as ta
from tensact.actors.observing import latency


def test_latency_runs_from_the_send_to_completion(rt, device, stalled):
    held, other = device.session(), device.session()
    assert [each.latency for each in (*rt.stats().sessions, *rt.stats().devices)] == [None] * 3
    before = time.perf_counter()
    with stalled(held):
        moved = held.ones(100).to(other)
        sent = time.perf_counter()
        (busy,) = rt.stats().devices
        waited = time.perf_counter() - sent
    moved.get(20)
    held.sync()
    elapsed = time.perf_counter() - before
    assert [(x.pending_ops, x.pending_bytes) for x in (*busy.sessions, busy)] == [
        (3, 1600),
        (1, 800),
        (4, 2400),
    ]
    (idle,) = rt.stats().devices
    for stats, ops in zip((*idle.sessions, idle), (3, 1, 4), strict=True):
        p50, p90, p99, slowest, samples = dataclasses.astuple(stats.latency)
        assert samples == stats.completed_ops == ops
        assert waited <= p50 <= p90 <= p99 <= slowest <= elapsed


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(latency, "perf_counter", lambda: now[0])
    return now


def test_a_refused_send_does_not_start_the_next_ops_time(rt, stalled, clock):
    session = rt.spawn().session(max_pending_ops=1, on_full="raise")
    with stalled(session), pytest.raises(ta.Overloaded):
        session.ones(1)
    clock[0] = 100.0
    session.ones(1).get()
    assert rt.stats().sessions[0].latency == latency.Latency(0, 0, 0, 0, 2)


def _timed(durations, clock):
    """Drives a stopwatch as a mailbox does."""
    stopwatch, start_due, stop_due = latency.Stopwatch(), 0, 0
    for sent, duration in enumerate(durations):
        if sent >= start_due:
            start_due = stopwatch.start(sent + 1)
        clock[0] += duration
        if sent + 1 >= stop_due:
            stop_due = stopwatch.stop(sent + 1)
    return latency.percentiles(stopwatch.samples())


def test_percentiles_match_numpy_and_forget_the_past(clock):
    durations = np.random.default_rng(0).integers(1, 1000, 30_000).astype(float)
    for count, tolerance in ((1, 0), (100, 0), (30_000, 60)):
        got = _timed(durations[:count], clock)
        wanted = np.percentile(durations[:count], [50, 90, 99, 100], method="inverted_cdf")
        np.testing.assert_allclose(dataclasses.astuple(got)[:4], wanted, rtol=0, atol=tolerance)
    # A slow start counts for no more than its share, and then leaves the window.
    assert _timed([9.0] * 128 + [1.0] * 2000, clock).p90 == 1
    assert _timed([9.0] * 128 + [1.0] * 40_000, clock) == latency.Latency(1, 1, 1, 1, 512)


def test_no_loop_keeps_step_with_the_sample(clock):
    for period in (4, 8, 16):
        for place in (0, 1):
            got = _timed([1.0 + (at % period == place) for at in range(33_000)], clock)
            assert (got.p50, got.p99) == (1, 2)


def test_a_flood_is_sampled(rt):
    session = rt.spawn().session()
    x = session.ones(2)
    for _ in range(128 + 64 * 20 - 1):
        x + x
    session.sync()
    assert rt.stats().sessions[0].latency.samples == 128 + 20


def test_the_table_in_text_and_html(rt):
    assert str(rt.stats()).split()[:2] == ["name", "queued"]
    session = rt.spawn().session()
    x = session.ones(256)
    session.sync()
    stats = rt.stats()
    assert str(stats) == repr(stats)
    heading, device, row = str(stats).splitlines()
    assert device.split()[:5] == ["cpu#0", "0", "1", f"{x.size / 128}", "KiB"]
    assert row.startswith("  session-0")
    assert len(heading) == len(device)

    name = "<script>&\"\n'"
    odd = dataclasses.replace(stats.devices[0], name=name, alive=False, restarts=3)
    stats = dataclasses.replace(stats, devices=(odd,))
    assert len(str(stats).splitlines()) == 3
    rows = [[c.text for c in row] for row in ElementTree.XML(stats._repr_html_()).iter("tr")]
    assert {len(row) for row in rows} == {10}
    assert (rows[1][0], rows[1][-1], rows[2][0]) == (f"{name} (down)", "3", session.name)
