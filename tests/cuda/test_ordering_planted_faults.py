"""Each scenario passes as the code stands, and goes wrong once one safeguard is taken out."""

import numpy as np
import pytest
from stream_control import WAIT, DLPack, launched, stream_of

import tensact as ta
from tensact.backends.cuda import interop, launch
from tensact.backends.cuda.stream import Mark, SessionStream

VALUES = np.arange(12.0)


def read_before_the_source_ran(double, rt, target, frozen):
    device = rt.spawn("cuda:0")
    s, t = device.session(), (rt.spawn(target) if target else device).session()
    double.hold(stream_of(s))
    x = s.arange(12.0)
    result = ((x.freeze() if frozen else x).to(t) + 0).fetch()
    launched(t)
    double.drain()
    double.release()
    return result


def read_after_the_source_is_gone(double, rt, target, frozen):
    device = rt.spawn("cuda:0")
    s, t = device.session(), (rt.spawn(target) if target else device).session()
    double.hold(stream_of(t))
    x = s.arange(12.0)
    result = ((x.freeze() if frozen else x).to(t) + 0).fetch()
    del x
    launched(t)
    s.ones((12,))
    s.sync(WAIT)
    double.drain()
    double.release()
    return result


def upload_twice(double, rt):
    s = rt.spawn("cuda:0").session()
    double.hold(stream_of(s))
    first = s.tensor(VALUES)
    launched(s)
    s.tensor(-VALUES)
    launched(s)
    double.release()
    return first.fetch()


def fetch_from_a_late_stream(double, rt):
    double.eagerness = 0
    return rt.spawn("cuda:0").session().arange(12.0).fetch()


def overwrite_a_producers_array(double, rt):
    double.eagerness = 0
    s, stream = rt.spawn("cuda:0").session(), double.cupy.cuda.Stream(non_blocking=True)
    with stream:
        x = double.cupy.asarray(VALUES)
    y = s.tensor(DLPack(x, stream))
    with stream:
        x.fill(-1)
    stream.synchronize()
    return y.fetch()


def return_before_the_copy(monkeypatch):
    record = interop.record

    def hasty(stream):
        event = record(stream)
        event.synchronize = lambda: None
        return event

    monkeypatch.setattr(interop, "record", hasty)


def skip_event_wait(monkeypatch):
    monkeypatch.setattr(SessionStream, "wait_for", lambda self, handover: handover.data)


def drop_buffers_early(monkeypatch):
    monkeypatch.setattr(SessionStream, "hold", lambda self, owner: None)


def reuse_pinned_buffers_early(monkeypatch):
    upload = SessionStream.upload

    def hasty(self, array):
        result = upload(self, array)
        self.pinned.give(self._next.uploads.pop()[0])
        return result

    monkeypatch.setattr(SessionStream, "upload", hasty)


def skip_host_wait(monkeypatch):
    wait = Mark.wait

    def hasty(self):
        if self.downloads:
            self.event.synchronize = lambda: None
        wait(self)

    monkeypatch.setattr(Mark, "wait", hasty)


ROUTES = {
    "copy": (None, False),
    "frozen": (None, True),
    "two-devices": ("cuda:0", False),
    "two-gpus": ("cuda:1", False),
}
CASES = [
    *(
        pytest.param(scenario, route, fault, id=f"{fault.__name__}-{name}")
        for scenario, fault in [
            (read_before_the_source_ran, skip_event_wait),
            (read_after_the_source_is_gone, drop_buffers_early),
        ]
        for name, route in ROUTES.items()
    ),
    pytest.param(upload_twice, (), reuse_pinned_buffers_early, id="pinned"),
    pytest.param(fetch_from_a_late_stream, (), skip_host_wait, id="fetch"),
    pytest.param(overwrite_a_producers_array, (), return_before_the_copy, id="producer"),
]


def check(double, scenario, route):
    with ta.Runtime() as rt:
        result = scenario(double, rt, *route).result(WAIT)
    np.testing.assert_array_equal(result, VALUES)


@pytest.mark.parametrize(("scenario", "route", "fault"), CASES)
def test_the_scenario_passes(double, scenario, route, fault):
    check(double, scenario, route)


@pytest.mark.parametrize(("scenario", "route", "fault"), CASES)
def test_the_fault_turns_it_red(double, monkeypatch, scenario, route, fault):
    fault(monkeypatch)
    with pytest.raises(AssertionError, match="not equal"):
        check(double, scenario, route)
    double.drain()
    double.hazards.clear()


@pytest.mark.parametrize("removed", [None, 0, 1], ids=["intact", "in-the-loop", "after-the-loop"])
def test_a_sum_needs_each_of_its_barriers(double, rt, monkeypatch, removed):
    barrier = "__syncthreads();"
    first, *rest = launch.PRELUDE.split(barrier)
    kept = [part if at == removed else barrier + part for at, part in enumerate(rest)]
    monkeypatch.setattr(launch, "PRELUDE", first + "".join(kept))
    monkeypatch.setattr(launch, "MAX_BLOCKS", 2)  # So that each block reuses its shared memory.
    values = np.arange(600 * 8.0).reshape(600, 8)
    sums = rt.spawn("cuda:0").session().tensor(values).sum(axis=1).get(WAIT)
    assert np.array_equal(sums, values.sum(axis=1)) == (removed is None)
