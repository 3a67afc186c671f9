"""A system with no thread or descriptor to give gets a clear error, and nothing is left behind."""

import gc
import itertools
import os
import resource
import threading

import numpy as np
import pytest

import tensact as ta


@pytest.fixture
def refuse(monkeypatch):
    """Refuses each thread that a test picks by its name, and lists those."""

    def install(is_picked):
        refused = []

        def start_unless_picked(thread):
            if is_picked(thread.name):
                refused.append(thread.name)
                raise RuntimeError("can't start new thread")
            start(thread)

        monkeypatch.setattr(threading.Thread, "start", start_unless_picked)
        return refused

    start = threading.Thread.start
    return install


def is_needed(name):
    """A step that gets no thread against Ctrl-C runs on its caller's, and a line can be shared."""
    return name.startswith("tensact") and not name.startswith(("tensact-unint", "tensact-line"))


def children():
    found = set()
    for entry in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{entry}/stat") as stat:
                parent = int(stat.read().rpartition(")")[2].split()[1])
        except OSError:
            continue
        if parent == os.getpid():
            found.add(entry)
    return found


@pytest.mark.parametrize(("where", "threads"), [("thread", 4), ("process", 7)])
def test_whichever_thread_is_refused(where, threads, refuse, watch, eventually):
    gc.collect()
    before = set(threading.enumerate()), children(), set(watch.descriptors())
    for place in range(threads):
        picks = itertools.chain([False] * place, [True], itertools.repeat(False))
        refused = refuse(lambda name, picks=picks: is_needed(name) and next(picks))
        with (
            pytest.raises(ta.TensactError, match="can't start new thread"),
            ta.Runtime() as rt,
        ):
            rt.spawn("cpu", placement=where).session()
        assert len(refused) == 1
        eventually(lambda: set(threading.enumerate()) <= before[0])
        assert children() <= before[1]
        assert {each for each in watch.descriptors() if each.startswith("socket")} <= before[2]


def test_a_session_that_got_no_thread_ends_in_its_worker_too(worker, far, refuse, eventually):
    refuse(lambda name: name.endswith("/session-1"))
    with pytest.raises(ta.RuntimeStateError, match="session-1 could not start"):
        worker.session()
    last = worker.session()

    def sessions(_):
        return {each.name for each in threading.enumerate() if "/session-" in each.name}

    expected = {f"tensact-{far.name}", f"tensact-{last.name}"}
    eventually(lambda: far.submit(sessions).result(20) == expected)


def test_an_app_that_is_out_of_descriptors_can_still_submit(python):
    printed = python("""
        import resource
        with ta.Runtime() as rt:
            s = rt.spawn("cpu", placement="process").session()
            x, limits = s.ones(3), resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
            print(s.submit(lambda _, a: a.sum(), x).result(20))
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    """)
    assert printed == ["3.0"]


def test_an_app_that_is_out_of_descriptors_loses_only_a_large_result(python):
    printed = python("""
        import resource
        with ta.Runtime() as rt:
            ones = rt.spawn("cpu", placement="process").host(lambda s: lambda n: np.ones(n))
            limits = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
            print("no descriptor left" in str(ones(1 << 18).exception(20)), ones(1).result(20))
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            print(ones(1 << 18).result(20).sum())
    """)
    assert printed == ["True [1.]", "262144.0"]


def test_a_worker_that_has_no_descriptor_for_a_segment_says_so(rt, capfd):
    device = rt.spawn("cpu", placement="process")
    session = device.session()
    resource.prlimit(device.pid, resource.RLIMIT_NOFILE, (3, 3))
    with pytest.raises(ta.DeviceLost):
        session.tensor(np.ones(1 << 18)).get(20)
    assert "no descriptor left for a shared segment" in capfd.readouterr().err
