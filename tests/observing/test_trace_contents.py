"""What a trace shows, on every placement."""

import os
import signal
import time

import numpy as np
import pytest

import tensact as ta
from tensact.backends.fusion.settings import FusionSettings


def test_spans_arrows_and_parking(rt, device, path, read, stalled, eventually):
    @ta.register("traced_copy")
    def copy(result: ta.FusedOutputTensor, source: ta.FusedInputTensor, *, fail: bool) -> None:
        if fail:
            raise ArithmeticError("no good")
        ta.foreach(lambda i: source[i], result)

    home, s = rt.spawn().session(), device.session()
    s.zeros(1).get()
    with rt.trace(path):
        t = device.session()
        with stalled(home):
            x = home.ones((2, 3), np.float32).to(s)
            eventually(lambda: s._mailbox.track_switch.track._parked_for is not None)
        y = s.call(copy, x + x, fail=False) * 2
        assert (y.to(t).to(home).get() == 4).all()
        with pytest.raises(ta.BackendError):
            s.call(copy, x, fail=True).get()
        y.sum()  # Nobody waits for it but the trace.
    s.zeros(1).get()
    trace = read()
    assert trace.names(home.name) == ["submit: stall", "ones", "send", "receive", "fetch"]
    work = ["receive", "add", "traced_copy", "multiply", "send", "traced_copy", "fetch", "sum"]
    assert trace.names(s.name) == work
    assert trace.names(t.name) == ["receive", "send"]
    assert trace.arrows == [(home.name, s.name), (s.name, t.name), (t.name, home.name)]
    parked, receive, add, kernel, multiply, *_ = trace.spans(s.name)
    assert (parked["name"], parked["args"]) == ("parked", {"from": home.name})
    assert receive["args"] == {"tensors": "a=2x3xfloat32", "from": home.name}
    assert add["args"] == {"tensors": "a=2x3xfloat32, b=2x3xfloat32, out=2x3xfloat32"}
    assert kernel["args"] == {"tensors": "result=2x3xfloat32, source=2x3xfloat32"}
    assert multiply["args"] == {"tensors": "a=2x3xfloat32, out=2x3xfloat32"}
    assert "no good" in trace.marks(s.name)["failed"]["error"]
    assert trace.marks(t.name).keys() == {"opened", "recording"}
    assert trace.marks(t.name)["recording"] == {"process": str(device.pid)}
    assert (trace.about["dropped_events"], trace.notes) == (0, [])


@pytest.mark.parametrize("placement", ["thread", "process"])
def test_fusion_is_named_and_unchanged(rt, placement, path, read, stalled):
    @ta.register("traced_twice")
    def twice(out: ta.FusedOutputTensor, x: ta.FusedInputTensor) -> None:
        ta.foreach(lambda i: 2 * x[i], out)

    rt.selector.configure(ta.TensorConfig(force_strided=True))
    rt._fusion = FusionSettings(1, eager=True, hold_seconds=600)  # Only a flush ends a run.
    s = rt.spawn(placement=placement).session()
    x = s.ones(8)
    s.call(twice, x).get()  # A kernel's first call to a worker goes in a packet of its own.

    def fused_counts():
        (before,) = rt.stats().sessions
        with stalled(s):
            total = (x * 3 - x).sum()
            folded = s.call(twice, x + 1) - 1
        assert (total.item(), folded.get()[0]) == (16, 3)
        (after,) = rt.stats().sessions
        return after.fused_loops - before.fused_loops, after.fused_ops - before.fused_ops

    untraced = fused_counts()
    with rt.trace(path):
        assert fused_counts() == untraced == (2, 6)
    loops = [each for each in read().spans(s.name) if each["cat"] == "fused"]
    names = ["fused: multiply, subtract, sum", "fused: add, traced_twice, subtract"]
    assert [each["name"] for each in loops] == names
    assert loops[0]["args"]["op02"] == "sum(a=8xfloat64, out=float64)"


@pytest.mark.usefixtures("patient_link")
def test_a_worker_that_dies_restarts_and_freezes(rt, path, read, eventually):
    home = rt.spawn().session()
    recording = rt.trace(path)
    device = rt.spawn(placement="process")
    doomed = device.session()
    x = doomed.ones(3)
    x.get()
    doomed.submit(lambda _: os._exit(3))
    with pytest.raises(ta.DeviceLost):
        x.to(home).get(20)
    frozen, pid = device.session(), device.pid
    y = frozen.ones(3)
    frozen.sync()
    os.kill(pid, signal.SIGSTOP)
    try:
        os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOWAIT)
        track = home._mailbox.track_switch.track
        earlier = track._parked_for
        y.to(home)
        eventually(lambda: track._parked_for != earlier)
        recording.close(timeout=0.2)
    finally:
        os.kill(pid, signal.SIGCONT)
    trace = read()
    assert list(trace.marks(device.name)) == ["started", "lost", "restarted"]
    assert "exited with code 3" in trace.marks(doomed.name)["lost"]["reason"]
    assert trace.names(doomed.name) == ["ones", "fetch", "submit: <lambda>"]
    assert trace.spans(doomed.name)[-1]["args"]["unfinished"] == "true"
    assert trace.names(frozen.name) == ["ones"]
    assert "not waited for" in trace.marks(frozen.name).keys() & trace.marks(home.name).keys()
    assert trace.spans(home.name)[-1]["name"] == "parked"
    assert trace.arrows == []


def test_a_worker_with_another_clock_is_put_on_the_apps(rt, path, read):
    home, far = rt.spawn().session(), rt.spawn(placement="process").session()

    def skew(_, hours):
        read_clock = time.perf_counter_ns
        time.perf_counter_ns = lambda: read_clock() + hours * 3600 * 10**9

    for hours in (1, -2):
        far.submit(lambda session, hours=hours: skew(session, hours)).result()
        with rt.trace(path):
            home.ones(2).to(far).to(home).get()
        assert read().arrows == [(home.name, far.name), (far.name, home.name)]


def test_gpu_tracks_say_that_spans_are_launches(cuda, rt, path, read):
    with rt.trace(path):
        s = rt.spawn(cuda).session()
        s.tensor([1.0]).get()
    assert read().names(f"{s.name} (launches, not time on the GPU)") == ["upload", "fetch"]
