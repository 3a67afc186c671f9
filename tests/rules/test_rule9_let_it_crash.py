"""A dead device is restarted, up to a limit, and nothing else notices."""

import pykka
import pytest

import tensact as ta
from tensact.actors import supervisor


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


def test_a_device_stays_down_past_the_limit(rt):
    device = rt.spawn(Fragile())
    for _ in range(supervisor.MAX_RESTARTS + 1):
        crash(device)
    with pytest.raises(ta.DeviceLost, match="stays down"):
        device.session()
    assert not rt.stats().devices[0].alive


def test_restarts_outside_the_period_do_not_count(rt, monkeypatch):
    monkeypatch.setattr(supervisor, "RESTART_PERIOD_SECONDS", 0.0)
    device = rt.spawn(Fragile())
    for _ in range(supervisor.MAX_RESTARTS + 2):
        crash(device)
    assert device.session().ones(1).item() == 1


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
