"""A dead device is restarted, up to a limit, and nothing else notices."""

import contextlib
import logging
import queue
import threading

import pykka
import pytest

import tensact as ta
from tensact.actors.core import log_relay
from tensact.actors.core.scheduling import scheduling
from tensact.actors.supervision import restarts, supervisor
from tensact.tensors.failure import Failure
from tensact.testing import simulate


class Fragile:
    """The CPU back end, but that `negative` loses the device."""

    def __init__(self):
        self.crashes = 0

    def with_backend_session(self, fn):
        backend = self

        class Session(ta.BackendSession):
            def negative(self, x, **_):
                backend.crashes += 1
                raise ta.DeviceLost("it fell off the bus")

        return ta.CpuBackend().with_backend_session(lambda inner: fn(Session(inner)))


def crash(device):
    with pytest.raises(ta.DeviceLost, match="fell off the bus"):
        (-device.session().ones(1)).get(20)


@pytest.fixture
def no_delay(monkeypatch):
    monkeypatch.setattr(restarts, "FIRST_DELAY_SECONDS", 0.0)


def waits_after(spells, **options):
    """The simulated seconds that `session` waits, after a crash at the end of each spell."""
    waits = []

    def scenario(scene):
        waits.clear()
        device = scene.runtime.spawn(Fragile(), **options)
        for seconds in spells:
            scene.sleep(seconds)
            crash(device)
            lost_at = scheduling.monotonic()
            device.session().close()
            waits.append(round(scheduling.monotonic() - lost_at, 2))

    simulate(scenario, schedules=5, devices=1)
    return waits


def test_restarts_back_off_until_a_healthy_spell():
    waits = waits_after([0] * 9 + [9, 11, 0], max_restarts=100)
    assert waits == [0, 0.25, 0.5, 1, 2, 4, 8, 10, 10, 10, 0, 0.25]


def test_waiting_does_not_put_off_the_limit():
    with pytest.raises(AssertionError, match="stays down after 20 restarts"):
        waits_after([0] * 21, max_restarts=20)


@pytest.mark.parametrize("closed", ["device", "runtime"])
def test_closing_ends_a_back_off_and_the_waits_for_it(closed):
    def scenario(scene):
        device = scene.runtime.spawn(Fragile())
        for _ in range(3):
            crash(device)

        def wait(use):
            with pytest.raises(ta.RuntimeStateError, match="closed"):
                use()

        start = scheduling.monotonic()
        waits = [scene.start(wait, use) for use in (device.session, device.session)]
        scene.sleep(0.1)
        assert not any(each.done() for each in waits)
        (device if closed == "device" else scene.runtime).close()
        for each in waits:
            each.result()
        assert scheduling.monotonic() - start < 0.2
        scene.sleep(5)
        assert device._slot.restarts == 2

    simulate(scenario, schedules=20, devices=1)


def test_a_hook_starts_only_once_the_last_has_ended():
    def scenario(scene):
        events = []

        def load(_):
            events.append("start")
            scene.sleep(5)
            events.append("end")

        device = scene.runtime.spawn(Fragile(), on_restart=load)
        for _ in range(3):
            crash(device)
        scene.sleep(20)
        assert events == ["start", "end"] * 2

    simulate(scenario, schedules=20, devices=1)


@pytest.mark.parametrize("error", [KeyError("weights"), ta.Overloaded("full")], ids=repr)
def test_a_hook_that_keeps_failing_takes_the_device_down_however_slow_it_is(error):
    def scenario(scene):
        runs = []

        def load(_):
            runs.append(None)
            scene.sleep(70)
            raise error

        device = scene.runtime.spawn(Fragile(), max_restarts=3, on_restart=load)
        crash(device)
        scene.sleep(1000)
        with pytest.raises(ta.DeviceLost, match=r"on_restart raised .* stays down after 3"):
            device.session()
        assert len(runs) == 3
        with contextlib.suppress(ta.BackendError):
            scene.runtime.close()

    simulate(scenario, schedules=5, devices=1)


@pytest.mark.parametrize("app_has_work", [False, True])
def test_work_that_is_lost_with_a_running_hook_is_left_to_its_next_run(app_has_work):
    def scenario(scene):
        def load(device):
            device.session().submit(lambda _: scene.sleep(2))
            scene.sleep(3)

        device = scene.runtime.spawn(Fragile(), on_restart=load)
        crash(device)
        session = device.session()
        if app_has_work:
            session.submit(lambda _: scene.sleep(2))
        scene.sleep(1)
        device._slot.address.kill(Failure(ta.DeviceLost("it fell off again")))
        scene.sleep(10)
        with pytest.raises(ta.DeviceLost) if app_has_work else contextlib.nullcontext():
            scene.runtime.close()

    simulate(scenario, schedules=10, devices=1)


def test_each_loss_restart_and_final_stop_is_a_warning(rt, caplog):
    device = rt.spawn(Fragile(), max_restarts=1)
    crash(device)
    crash(device)
    rt.spawn("cpu").close()
    rt.close()
    lost, restarted, stopped = (r.getMessage() for r in caplog.records if r.levelname == "WARNING")
    assert all(text.startswith(device.name) for text in (lost, restarted, stopped))
    assert "fell off the bus; restarting it now" in lost
    assert "was restarted" in restarted
    assert "fell off the bus; it stays down" in stopped


def test_a_handler_that_is_stuck_does_not_hold_up_a_restart(rt, monkeypatch):
    monkeypatch.setattr(log_relay, "_CATCH_UP_SECONDS", 0.01)
    release, seen, handler = threading.Event(), queue.SimpleQueue(), logging.Handler()
    handler.emit = lambda record: release.wait(60) and seen.put(record.getMessage())
    monkeypatch.setattr(logging.getLogger("tensact"), "handlers", [handler])
    device = rt.spawn(Fragile())
    try:
        crash(device)
        assert device.session(timeout=20).ones(1).item() == 1
    finally:
        release.set()
    assert "fell off the bus" in seen.get(timeout=20)


def test_old_handles_are_lost_new_sessions_work_and_nothing_is_replayed(rt, gate):
    backend, ran = Fragile(), []
    device = rt.spawn(backend)
    sibling = device.session()
    x = sibling.ones(2)
    held = gate(sibling)
    queued = sibling.submit(ran.append)
    crash(device)
    for use in (x.get, sibling.sync, lambda: x + 1, queued.result, held.future.result):
        with pytest.raises(ta.DeviceLost):
            use()
    held.open()
    assert device.session().ones(2).sum().item() == 2
    (stats,) = rt.stats().devices
    assert (stats.alive, stats.restarts, backend.crashes, ran) == (True, 1, 1, [])


def test_a_stopped_device_actor_is_restarted(rt):
    before = set(pykka.ActorRegistry.get_by_class_name("DeviceActor"))
    device = rt.spawn("cpu")
    x = device.session().ones(1)
    (actor,) = set(pykka.ActorRegistry.get_by_class_name("DeviceActor")) - before
    actor.stop(timeout=20)
    with pytest.raises(ta.DeviceLost):
        x.get(20)
    assert device.session().ones(1).item() == 1


@pytest.mark.usefixtures("no_delay")
def test_a_device_stays_down_past_the_limit(rt):
    device = rt.spawn(Fragile())
    for _ in range(supervisor.MAX_RESTARTS + 1):
        crash(device)
    with pytest.raises(ta.DeviceLost, match="stays down"):
        device.session()
    assert not rt.stats().devices[0].alive


def test_restarts_outside_the_period_do_not_count():
    assert waits_after([13] * 12) == [0] * 12


def test_other_devices_and_the_apps_actors_never_notice(rt, session):
    class Echo(pykka.ThreadingActor):
        def on_receive(self, message):
            return message

    x, echo = session.ones(2), Echo.start()
    try:
        crash(rt.spawn(Fragile()))
        assert echo.ask("here", timeout=20) == "here"
    finally:
        echo.stop()
    assert x.sum().item() == 2
    session.sync()


def test_a_transfer_from_a_lost_device_fails_only_its_result(rt, session, gate):
    device = rt.spawn(Fragile())
    source = device.session()
    gate(source)
    y = source.ones(1).to(session)
    crash(device)
    with pytest.raises(ta.DeviceLost):
        y.get(20)
    assert session.ones(1).item() == 1


def test_work_lost_unseen_is_reported_on_close(rt):
    session = rt.spawn(Fragile()).session()
    session.negative(session.ones(1))
    with pytest.raises(ta.DeviceLost):
        rt.close()


def test_a_refused_entry_fails_only_that_session(rt):
    backend = ta.CpuBackend()
    device = rt.spawn(backend)
    earlier = device.session()
    backend.close()
    with pytest.raises(ta.SessionEntryError, match="closed"):
        device.session()
    assert earlier.ones(1).item() == 1
