"""`device.watch` reports each loss, each restart and the final stop."""

import asyncio
import dataclasses
import gc
import os
import queue
import subprocess
import sys
import threading
import weakref

import pykka
import pytest
from held_session import PATIENCE

import tensact as ta
from tensact.actors.core import stopping
from tensact.testing import simulate


class Fragile:
    """The CPU back end, but that `negative` loses the device."""

    def with_backend_session(self, fn):
        class Session(ta.BackendSession):
            def negative(self, x, **_):
                raise ta.DeviceLost("it fell off the bus")

        return ta.CpuBackend().with_backend_session(lambda inner: fn(Session(inner)))


def crash(device):
    with pytest.raises(ta.DeviceLost):
        (-device.session().ones(1)).get(PATIENCE)


def kinds(events):
    return [event.kind for event in events]


@pytest.fixture(autouse=True)
def _patient_close(monkeypatch, patient_abort):
    monkeypatch.setattr(stopping, "_WATCH_SECONDS", 600)


def test_each_change_is_reported_once_and_in_order(rt, placement):
    device, events = rt.spawn(placement=placement, max_restarts=1), queue.SimpleQueue()
    device.watch(events.put)
    pids = []
    for _ in range(2):
        session = device.session()
        pids.append(session.submit(lambda _: os.getpid()).result(PATIENCE))
        if placement == "thread":
            pykka.ActorRegistry.get_by_class_name("DeviceActor")[-1].stop(timeout=PATIENCE)
        else:
            session.submit(lambda _: os._exit(1)).exception(PATIENCE)
    seen = [events.get(timeout=PATIENCE) for _ in range(4)]
    assert [(e.kind, e.device, e.pid, type(e.error), e.restarts) for e in seen] == [
        ("lost", "cpu#0", pids[0], ta.DeviceLost, 0),
        ("restarted", "cpu#0", pids[1], type(None), 1),
        ("lost", "cpu#0", pids[1], ta.DeviceLost, 1),
        ("stopped", "cpu#0", pids[1], ta.DeviceLost, 1),
    ]
    with pytest.raises(dataclasses.FrozenInstanceError):
        seen[0].kind = "fine"
    rt.close()
    assert events.empty()
    device.watch(events.put)
    assert "stays down" in str(events.get(timeout=PATIENCE).error)


@pytest.mark.parametrize("how", ["device", "runtime", "error", "stop_all"])
@pytest.mark.parametrize("is_down", [False, True])
def test_closing_returns_after_the_stop_was_delivered(how, is_down):
    rt, events = ta.Runtime(), []
    device = rt.spawn(Fragile())
    device.watch(lambda event: threading.Event().wait(0.01) or events.append(event))
    for _ in range(2 * is_down):
        crash(device)
    {
        "device": device.close,
        "runtime": rt.close,
        "error": lambda: rt.__exit__(KeyError, KeyError(), None),
        "stop_all": pykka.ActorRegistry.stop_all,
    }[how]()
    assert (events[-1].kind, events[-1].error, device.pid) == ("stopped", None, None)
    rt.close()
    assert kinds(events).count("stopped") == 1


def test_stuck_and_failing_callbacks_harm_nothing(rt, caplog, monkeypatch):
    device, release, sums = rt.spawn(Fragile()), threading.Event(), queue.SimpleQueue()
    device.watch(lambda _: release.wait(PATIENCE))

    def use_and_fail(event):
        if event.kind != "stopped":
            sums.put(device.session().ones(2).sum().item())
            raise SystemExit(event.kind)

    device.watch(use_and_fail)
    crash(device)
    assert [sums.get(timeout=PATIENCE) for _ in range(2)] == [2, 2]
    monkeypatch.setattr(stopping, "_WATCH_SECONDS", 0.01)
    device.close()
    release.set()
    assert "callback failed on 'lost'" in caplog.text


def test_a_callback_may_close_the_runtime_and_a_watch_may_be_ended(rt):
    device, ended, events = rt.spawn(Fragile()), [], queue.SimpleQueue()
    unwatch = device.watch(ended.append)
    unwatch()
    unwatch()
    device.watch(lambda event: rt.close() or events.put(event))
    crash(device)
    while events.get(timeout=PATIENCE).kind != "stopped":
        pass
    assert ended == []


@pytest.mark.parametrize("closer", ["aclose", "callback", "blocking"])
def test_an_async_callback_runs_on_its_loop(rt, closer):
    device, calls = rt.spawn(Fragile()), []

    async def main():
        restarted, stopped = asyncio.Event(), asyncio.Event()

        async def note(event):
            await asyncio.sleep(0.01 if event.kind == "lost" else 0)
            calls.append((event.kind, threading.get_ident()))
            if event.kind == "restarted" and closer == "callback":
                await device.aclose()
            {"restarted": restarted, "stopped": stopped}.get(event.kind, asyncio.Event()).set()

        device.watch(note)
        crash(device)
        await restarted.wait()
        if closer == "aclose":
            await device.aclose()
            assert stopped.is_set()
        elif closer == "blocking":
            device.close()
        await stopped.wait()

    asyncio.run(asyncio.wait_for(main(), PATIENCE))
    assert calls == [(kind, threading.get_ident()) for kind in ("lost", "restarted", "stopped")]


def test_callbacks_that_cannot_run(rt, caplog):
    device = rt.spawn()

    async def note(_):
        raise AssertionError("its loop has closed")

    async def register():
        device.watch(note)

    for callback, message in ((3, "not callable"), (note, "running loop")):
        with pytest.raises(ta.InvalidArgument, match=message):
            device.watch(callback)
    asyncio.run(register())
    device.close()
    assert caplog.text == ""


def test_a_dropped_runtime_stops_and_says_so_though_the_callback_holds_it():
    events, rt = queue.SimpleQueue(), ta.Runtime()
    device, dropped = rt.spawn(), weakref.ref(rt)
    unwatch = device.watch(lambda event, device=device: events.put((event.kind, device.name)))
    del rt, device
    gc.collect()
    assert dropped() is None
    assert events.get(timeout=PATIENCE) == ("stopped", "cpu#0")
    unwatch()


def test_the_end_of_the_program_is_a_stop():
    program = """if True:
        import time, tensact as ta
        device = ta.Runtime().spawn()
        device.watch(lambda event: time.sleep(0.05) or print(event.kind))
    """
    assert subprocess.check_output([sys.executable, "-c", program], timeout=60) == b"stopped\n"


def test_every_schedule_gives_the_same_events():
    def scenario(scene):
        device, early, late = scene.runtime.spawn(Fragile()), [], []
        device.watch(early.append)
        for _ in range(2):
            crash(device)
        device.session()
        closing = scene.start(device.close)
        device.watch(late.append)
        closing.result()
        assert kinds(early) == ["lost", "restarted"] * 2 + ["stopped"]
        scene.sleep(1)
        assert kinds(late) == ["stopped"]

    simulate(scenario, schedules=40, devices=1)
