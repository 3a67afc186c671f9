"""When a trace starts and ends, and what happens to its file."""

import asyncio
import concurrent.futures
import gc
import json
import subprocess
import sys
import weakref

import pytest

import tensact as ta


def test_a_plain_call_records_until_the_runtime_closes(path, read, monkeypatch):
    path.write_text("old")
    monkeypatch.chdir(path.parent)
    with ta.Runtime() as rt:
        rt.trace(path.name)
        monkeypatch.chdir("..")
        with rt.spawn().session() as s:
            s.ones(2)
        gc.collect()
        assert (path.read_text(), list(path.parent.iterdir())) == ("old", [path])
    assert read().names(s.name) == ["ones"]
    assert list(read().marks(s.name)) == ["opened", "recording", "closed"]
    with pytest.raises(ta.RuntimeStateError, match="closed"):
        rt.trace(path)


def test_it_is_written_at_exit_but_not_by_a_forked_child(path, read):
    script = f"""if True:
        import os, sys, warnings, tensact as ta
        assert "tensact.trace" not in sys.modules
        warnings.simplefilter("ignore")
        rt = ta.Runtime()
        trace, s = rt.trace({str(path)!r}), rt.spawn().session()
        if not os.fork():
            trace.close()
            os._exit(0)
        assert os.wait()[1] == 0 and not trace.path.exists()
        s.ones(2)
    """
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (run.returncode, run.stderr) == (0, b"")
    assert read().names("cpu#0/session-0") == ["ones"]


def test_it_is_written_when_the_body_raises(path, read):
    def fail_in(block, s):
        with block:
            s.ones(2).get()
            raise KeyError

    rt = ta.Runtime()
    s = rt.spawn().session()
    with pytest.raises(KeyError):
        fail_in(rt.trace(path), s)
    assert read().names(s.name) == ["ones", "fetch"]
    path.unlink()
    rt.trace(path)
    with pytest.raises(KeyError):
        fail_in(rt, s)
    assert read().names(s.name) == ["ones", "fetch"]


def test_bad_requests_fail_at_the_call(rt, path):
    for bad, cause in ((path / "x", "No such"), (path.parent, "regular"), ("", "path"), (3, "int")):
        with pytest.raises(ta.InvalidArgument, match=f"trace: .*{cause}"):
            rt.trace(bad)
    with pytest.raises(ta.InvalidArgument, match="no such folder"):
        rt.trace(f"{path}/")
    for limit in (0, 1.5, 1 << 70):
        with pytest.raises(ta.InvalidArgument, match="max_events"):
            rt.trace(path, max_events=limit)
    assert not list(path.parent.iterdir())
    with rt.trace(path) as trace:
        with pytest.raises(ta.RuntimeStateError, match="being traced"):
            rt.trace(path)
        with pytest.raises(ta.SessionEntryError):
            rt.spawn().session().submit(lambda _: trace.close()).result()
    path.unlink()
    trace.close()
    assert not path.exists()


def test_a_failed_write_is_raised_and_can_be_tried_again(path, read):
    rt = ta.Runtime()
    s, trace = rt.spawn().session(), rt.trace(path)
    s.ones(2)
    path.parent.rmdir()
    with pytest.raises(ta.BackendError, match=r"trace: .*No such"):
        rt.close()
    path.parent.mkdir()
    trace.close()
    assert read().names(s.name) == ["ones"]


def test_only_the_newest_events_are_kept(rt, path, read):
    s, t = (rt.spawn().session() for _ in range(2))
    x = s.ones(2)
    s.sync()
    with rt.trace(path, max_events=10):
        x.to(t).get()
        t.sync()
        for _ in range(100):
            x + x
        x.sum()
    trace = read()
    assert (trace.names(s.name), trace.arrows) == (["add"] * 9 + ["sum"], [])
    # Two marks, a send, a receive, a fetch and 91 adds; and the target may have parked.
    assert trace.about["dropped_events"] in (96, 97)
    assert f"{trace.about['dropped_events']} oldest events were dropped" in trace.notes[0]


def test_a_stuck_session_is_shown_and_not_waited_for(rt, path, read, stalled, eventually):
    s, t = (rt.spawn().session() for _ in range(2))
    first = rt.trace(path)
    with stalled(s):
        moved = s.ones(2).to(t)
        eventually(lambda: t._mailbox.track_switch.track._parked_for is not None)
        first.close(timeout=0.05)
        assert [each["args"]["unfinished"] for each in read().spans(s.name)] == ["true"]
        second = rt.trace(path)  # It takes in what is already queued.
    moved.get()
    second.close()
    assert [each["name"] for each in read().spans(t.name)] == ["parked", "receive", "fetch"]
    assert read().arrows == [(s.name, t.name)]


def test_it_keeps_no_tensor_and_hides_no_error(rt, path):
    s = rt.spawn().session()
    with rt.trace(path):
        x = s.ones(1000)
        storage = weakref.ref(x._ref)
        s.submit(lambda _, x: x.sum(), x + x).result()
        del x
        s.sync()
        assert (storage(), rt.stats().devices[0].live_bytes) == (None, 0)
        s.submit(lambda _: 1 / 0)
    with pytest.raises(ta.BackendError, match="ZeroDivision"):
        s.sync()


def test_traces_come_and_go_while_sessions_do(rt, path, read):
    device = rt.spawn()

    def churn():
        for _ in range(100):
            with device.session() as s, device.session() as t:
                assert (s.ones(2).to(t) + 1).sum().item() == 4

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        churning = pool.submit(churn)
        while not churning.done():
            rt.trace(path).close()
            assert device.name in read().tracks
        churning.result()


def test_async_with_and_odd_names(rt, path):
    def odd(_):
        pass

    odd.__name__ = '"\\\n\ud800' + "x" * 1000

    async def main():
        async with rt.trace(path):
            await (await rt.spawn().asession()).submit(odd)

    asyncio.run(main())
    (name,) = (e["name"] for e in json.loads(path.read_text())["traceEvents"] if e["ph"] == "X")
    assert name == f"submit: {odd.__name__}"[:397] + "..."
