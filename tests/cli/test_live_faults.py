"""Runs with faults in real time, a user's scenario under them, and the account of a hang."""

import contextlib
import itertools
import os
import re
import signal
import sys
import threading

import numpy as np
import pytest

import tensact as ta
from tensact.testing import soak
from tensact.testing.stress import injector
from tensact.testing.stress.hangs import describe_waits
from tensact.testing.stress.runner import Options, Run, stress

IN_APP = {"close_session", "abort_session", "crash_session", "stall_session", "drop_session"}
IN_APP |= {"quota", "full_mailbox", "change_selector"}
IN_WORKERS = {"kill_worker", "freeze_worker", "kill_frozen_worker"}


@pytest.fixture(autouse=True)
def quick_faults(monkeypatch):
    monkeypatch.setattr(injector, "GAP_SECONDS", 0.03)
    monkeypatch.setattr(injector, "PAUSE_SECONDS", 0.1)


def test_a_run_with_every_fault_is_clean(placement, monkeypatch, caplog):
    kinds = injector.Injector._kinds
    wanted = IN_APP if placement == "thread" else IN_APP | IN_WORKERS
    if placement == "ray":  # Each restart takes seconds there.
        wanted -= {"crash_session", "kill_worker"}

    def each_once(self, rng):
        yield from filter(wanted.__contains__, itertools.islice(kinds(self, rng), len(self.faults)))
        self.stop.set()

    monkeypatch.setattr(injector.Injector, "_kinds", each_once)
    summary = stress(Options(120, threads=2, placement=placement, faults=True, devices=2))
    assert summary["faults"] == []
    assert set(summary["injected"]) >= wanted
    shares = placement == "process" and sys.platform == "linux"
    assert ("kill_app" in summary["injected"]) == shares
    assert 0 < summary["errors"] < summary["checks"]
    assert "restart" not in caplog.text


def adds_up(scene):
    here, there = (device.session() for device in scene.devices)
    x = scene.rng.integers(9, size=4)
    np.testing.assert_array_equal((here.tensor(x).to(there) * 2).get(), 2 * x)


def test_a_scenario_may_let_an_injected_loss_through(monkeypatch):
    opened, lost = threading.Event(), []

    def one_crash(self, rng):
        self.stop = threading.Event()  # The end of the run does not call it off.
        assert opened.wait(20)
        yield "crash_session"

    monkeypatch.setattr(injector.Injector, "_kinds", one_crash)

    def outlives_a_loss(scene):
        sessions = [device.session() for device in scene.devices]
        opened.set()
        try:
            while not any(device.restarts for device in scene.runtime.stats().devices) or not lost:
                for session in sessions:
                    session.ones(1).get()
        except ta.DeviceLost:
            lost.append(True)
            raise
        adds_up(scene)

    assert soak(outlives_a_loss, seconds=0.1, faults=True, load=0) > 0
    assert lost


def test_a_scenarios_failure_comes_with_its_round_seed_and_cause():
    rounds = itertools.count(1)

    def fails_in_a_client(scene):
        adds_up(scene)
        if next(rounds) == 3:
            scene.start(pytest.fail, "<mine>")

    with pytest.raises(AssertionError, match=r"round 3 .* Failed: <mine>\n  seed 12\n") as caught:
        soak(fails_in_a_client, seconds=60, seed=10)
    assert isinstance(caught.value.__cause__, pytest.fail.Exception)


def test_a_loss_that_was_not_injected_fails_a_scenario():
    def loses_a_device(scene):
        raise ta.DeviceLost("of its own accord")

    with pytest.raises(AssertionError, match="of its own accord"):
        soak(loses_a_device, load=0)


def test_a_scenario_that_leaks_is_told_so(monkeypatch):
    monkeypatch.setattr(Options, "leak_seconds", 0.1)
    kept = []

    def hoards(scene):
        if not kept:
            kept.append(scene.devices[0].session().ones(4))
        kept[0].session.sync()

    with pytest.raises(AssertionError, match="cpu#0 still holds 1 tensor, 32 bytes"):
        soak(hoards, seconds=0.01, load=0)


def test_a_scenario_that_hangs_is_told_so(monkeypatch):
    stuck, release, found_hang = threading.Event(), threading.Event(), Run._found_hang

    def wait_for_ever(_):
        stuck.set()
        release.wait(30)

    # With so short a limit, a slow start would be a hang too.
    monkeypatch.setattr(Run, "_found_hang", lambda run: stuck.is_set() and found_hang(run))
    with pytest.raises(AssertionError, match=r"(?s)did not finish.*submit\(wait_for_ever\)"):
        soak(
            lambda scene: scene.devices[0].session().submit(wait_for_ever).result(),
            load=0,
            hang_seconds=0.5,
        )
    release.set()


def test_a_back_end_with_few_ops_can_be_soaked_in_a_worker():
    class OnlyCopies(ta.BackendSession):
        def upload(self, array, /):
            return np.array(array)

        def download(self, x, /):
            return np.array(x)

    class Small(ta.Backend):
        def scope(self):
            return contextlib.nullcontext(OnlyCopies())

    def scenario(scene):
        assert scene.devices[0].session().tensor([1, 2]).get().tolist() == [1, 2]

    assert soak(scenario, device=Small(), devices=1, placement="process", load=0, seconds=0.1) > 0


def test_soak_refuses_bad_arguments():
    for bad in ({"seconds": 0}, {"load": -1}, {"devices": 0}, {"placement": "moon"}):
        with pytest.raises(ta.InvalidArgument, match=next(iter(bad))):
            soak(adds_up, **bad)


def test_a_hang_names_who_waits_for_whom(rt, eventually):
    release = threading.Event()

    class Stuck(ta.BackendSession):
        def negative(self, *operands, **options):
            release.wait(30)
            return super().negative(*operands, **options)

    class Sticking(ta.CpuBackend):
        def with_backend_session(self, fn):
            return super().with_backend_session(lambda session: fn(Stuck(session)))

    source, target = rt.spawn(Sticking()).session(), rt.spawn("cpu").session(max_pending_ops=1)
    eventually(lambda: describe_waits(rt) == ["every actor is idle, with nothing queued"])
    (-source.ones(3)).to(target)
    sender = threading.Thread(target=target.ones, args=(1,))
    sender.start()
    expected = (
        rf"{source.name}: running negative.* in wait .*\n"
        rf"{target.name}: parked on a transfer of .* from {source.name}.*1 sender blocked"
    )
    try:
        eventually(lambda: re.search(expected, "\n".join(describe_waits(rt))))
    finally:
        release.set()
        sender.join()


def test_a_hang_names_a_hosted_actors_calls(rt, eventually):
    release = threading.Event()
    stuck = rt.spawn("cpu").host(lambda s: release, name="stuck")
    calls = [stuck.wait(30), stuck.is_set(), stuck.is_set()]
    expected = (
        r"cpu#0/stuck: awaits answers to wait; holds back 2 x is_set",
        r"cpu#0/stuck: running a method; its thread is in wait",
    )
    try:
        eventually(lambda: all(re.search(x, "\n".join(describe_waits(rt))) for x in expected))
    finally:
        release.set()
    assert [call.result(20) for call in calls] == [True] * 3


def test_a_hang_names_the_answers_that_a_frozen_worker_owes(rt, eventually):
    device = rt.spawn("cpu", placement="process")
    x = device.session().ones(2)
    os.kill(device.pid, signal.SIGSTOP)
    try:
        os.waitid(os.P_PID, device.pid, os.WSTOPPED | os.WNOWAIT)
        x.fetch()
        expected = rf"awaits answers to .*fetch from its worker, process {device.pid}"
        eventually(lambda: re.search(expected, "\n".join(describe_waits(rt))))
    finally:
        os.kill(device.pid, signal.SIGCONT)
