import gc
import logging
import os
import threading

import numpy as np
import pykka
import pytest

import tensact as ta
from tensact.testing import simulate
from tensact.testing.simulation import scheduler, watchdog


def add_ones(scene):
    s, t = (device.session(max_pending_ops=1) for device in scene.devices)
    total = s.zeros(3)
    for client in [scene.start(lambda: s.add(total, t.ones(3).to(s), out=total)) for _ in range(2)]:
        client.result()
    assert total.get().tolist() == [2, 2, 2]


def test_a_seed_decides_the_schedule():
    digests = [simulate(add_ones, seed=seed, schedules=1) for seed in range(20)]
    assert len(set(digests)) == 20
    assert [simulate(add_ones, seed=seed, schedules=1) for seed in range(20)] == digests


def test_actors_and_clients_share_one_thread_and_take_every_order():
    orders = set()

    def scenario(scene):
        order, threads = [], {threading.get_native_id()}

        def note(name):
            order.append(name)
            threads.add(threading.get_native_id())

        s, t = scene.devices[0].session(), scene.devices[0].session()
        futures = [s.submit(lambda _: note("s")), t.submit(lambda _: note("t"))]
        for future in (*futures, scene.start(note, "c")):
            future.result()
        assert len(threads) == 1
        orders.add("".join(order))

    simulate(scenario, schedules=150, devices=1)
    assert len(orders) == 6


def test_an_actor_still_may_not_wait_while_a_client_may():
    def scenario(scene):
        s = scene.devices[0].session()
        x = s.ones(())
        future = s.submit(lambda _: x.get())
        assert x.item() == 1
        assert isinstance(future.exception(), ta.SessionEntryError)

    simulate(scenario, schedules=10)


def test_time_is_virtual():
    def scenario(scene):
        woken = []
        sleepers = [
            scene.start(lambda h: woken.append(scene.sleep(3600 * h) or h), h) for h in (2, 1)
        ]
        with pytest.raises(TimeoutError):
            sleepers[1].result(timeout=3599)
        sleepers[0].result()
        assert woken == [1, 2]

    simulate(scenario, schedules=10)


def test_a_short_timeout_races_with_the_answer():
    outcomes = set()

    def scenario(scene):
        try:
            outcomes.add(scene.devices[0].session().ones(()).get(timeout=0.001).item())
        except TimeoutError:
            outcomes.add("late")

    simulate(scenario, schedules=60, devices=1)
    assert outcomes == {1, "late"}


def test_a_batcher_runs_on_the_virtual_clock():
    def scenario(scene):
        s = scene.devices[0].session()
        with ta.Batcher(s, lambda rows: 2 * s.tensor(np.stack(rows)), max_delay=3600) as batcher:
            ask = lambda n: batcher.submit(np.full(2, n)).result().tolist()  # noqa: E731
            clients = [scene.start(ask, n) for n in range(3)]
            assert [client.result() for client in clients] == [[0, 0], [2, 2], [4, 4]]

    simulate(scenario, schedules=30, faults=True)


def test_files_and_traces_repeat_too(tmp_path):
    def scenario(scene):
        s, t = (device.session(max_pending_ops=4) for device in scene.devices)
        with scene.runtime.trace(tmp_path / "trace.json"):
            other = scene.start(lambda: scene.devices[0].session().ones(1).to(t).get())
            ta.save(tmp_path / "saved.safetensors", {"x": s.ones(3)})
            assert t.load(tmp_path / "saved.safetensors")["x"].sum().item() == 3
        other.result()

    assert simulate(scenario, schedules=15) == simulate(scenario, schedules=15)


def test_a_hang_says_who_waits_for_what_and_leaves_nothing_behind(caplog):
    def scenario(scene):
        s, clients = scene.devices[0].session(), []
        clients.append(scene.start(lambda: scene.sleep(1) or clients[0].result()))
        s.sync()

    actors, threads = pykka.ActorRegistry.get_all(), threading.enumerate()
    with caplog.at_level(logging.WARNING), pytest.raises(AssertionError) as caught:
        simulate(scenario, seed=5)
    for expected in (
        "main waits for client-0 (<lambda>) to end",
        "client-0 (<lambda>) waits for a future, at test_simulate.py:",
        "seed=5",
    ):
        assert expected in str(caught.value)
    assert set(pykka.ActorRegistry.get_all()) <= set(actors)
    assert set(threading.enumerate()) <= set(threads)
    assert (caplog.records, gc.isenabled()) == ([], True)


def test_endless_polling_is_a_hang(monkeypatch):
    def scenario(scene):
        while True:
            scene.sleep(1)

    monkeypatch.setattr(scheduler, "MAX_TURNS", 1000)
    with pytest.raises(AssertionError, match="no end after 1,000 turns"):
        simulate(scenario)


def test_a_clients_error_an_unseen_error_and_a_leak_each_fail():
    kept = []
    for scenario, message in (
        (lambda scene: scene.start(lambda: 1 / 0), "ZeroDivisionError"),
        (lambda scene: scene.devices[0].session().submit(lambda _: [][0]), "IndexError"),
        (lambda scene: kept.append(scene.devices[0].session().ones(5)), "1 tensor, 40 bytes"),
        (lambda scene: kept.append(ta.Runtime()), "threads outlive the runtime"),
    ):
        with pytest.raises(AssertionError, match=message):
            simulate(scenario)
    with pytest.raises(ta.RuntimeStateError):
        kept[0].get()


def test_faults_reach_the_scenario_and_excuse_only_their_own_error():
    def scenario(scene):
        try:
            add_ones(scene)
        except ta.DeviceLost as error:
            raise KeyError("cleanup") from error

    simulate(add_ones, schedules=40, faults=True)
    with pytest.raises(AssertionError, match=r"(?s)KeyError.*Fault: cpu#\d was lost"):
        simulate(scenario, faults=True)


def test_what_cannot_be_simulated_is_refused():
    def yields(scene):
        yield

    for scenario, message in (
        (lambda scene: scene.runtime.spawn(placement="process"), "placement='process'"),
        (lambda scene: scene.runtime.spawn(placement="ray"), "placement='ray'"),
    ):
        with pytest.raises(ta.Unsupported, match=message):
            simulate(scenario)
    for scenario, options in (
        (yields, {}),
        (3, {}),
        (add_ones, {"schedules": 0}),
        (add_ones, {"faults": ["fire"]}),
    ):
        with pytest.raises(ta.InvalidArgument):
            simulate(scenario, **options)
    with pytest.raises(ta.InvalidArgument, match="'gpu' is not"):
        simulate(add_ones, device="gpu")


def test_a_real_wait_or_an_endless_loop_is_an_error(monkeypatch):
    def spin(scene):
        while True:
            pass

    (source, sink), threads = os.pipe(), set(threading.enumerate())
    actors = pykka.ActorRegistry.get_all()
    monkeypatch.setattr(watchdog, "ASLEEP_SECONDS", 0.3)
    with pytest.raises(ta.Unsupported, match=r"main waits for something outside.*os.read"):
        simulate(lambda scene: os.read(source, 1))
    assert set(pykka.ActorRegistry.get_all()) <= set(actors)
    os.close(sink)
    monkeypatch.setattr(watchdog, "ASLEEP_SECONDS", 60)
    monkeypatch.setattr(watchdog, "BUSY_SECONDS", 0.3)
    with pytest.raises(ta.Unsupported, match="has let nobody else run"):
        simulate(spin)
    for thread in set(threading.enumerate()) - threads:
        thread.join(30)
        assert not thread.is_alive()
    os.close(source)
    assert gc.isenabled()


def test_a_real_runtime_is_left_alone():
    expected, stop, counts = simulate(add_ones, schedules=20), threading.Event(), []

    def count(device):
        while not (stop.is_set() and counts):
            with device.session() as session:
                counts.append(session.ones(3).sum().item())

    with ta.Runtime() as rt:
        thread = threading.Thread(target=count, args=(rt.spawn(),))
        thread.start()
        try:
            assert simulate(add_ones, schedules=20) == expected
        finally:
            stop.set()
            thread.join()
        x = rt.spawn().session().ones(1)
        with pytest.raises(ta.Unsupported, match="made outside"):
            simulate(lambda scene: x.get())
        assert x.item() == 1
    assert set(counts) == {3}


def test_hosted_actors_get_their_tensors_on_their_own_sessions():
    class Owner:
        def __init__(self, session):
            self._session = session

        def owns(self, *tensors):
            return [tensor.session is self._session for tensor in tensors]

    def two_at_once(scene):
        x = scene.devices[0].session().ones(2)
        owners = [device.host(Owner) for device in scene.devices]
        for call in [owner.owns(x, x + 1) for owner in owners for _ in range(3)]:
            assert call.result() == [True, True]

    assert simulate(two_at_once, schedules=30) == simulate(two_at_once, schedules=30)
