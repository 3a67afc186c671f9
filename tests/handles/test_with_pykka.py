"""Tensact beside an app's own Pykka actors: `stop_all`, and futures in messages."""

import logging
import random
import threading

import numpy as np
import pykka
import pytest
from held_session import PATIENCE, Held

import tensact as ta


@pytest.fixture(autouse=True)
def _only_this_tests_actors(monkeypatch):
    get_all = pykka.ActorRegistry.get_all
    earlier = get_all()
    monkeypatch.setattr(
        pykka.ActorRegistry, "get_all", lambda: [ref for ref in get_all() if ref not in earlier]
    )


@pytest.mark.parametrize("order", ["newest first", "oldest first", "shuffled"])
@pytest.mark.parametrize("how", ["blocking", "not blocking", "timed out"])
@pytest.mark.parametrize("where", ["thread", "process"])
def test_stop_all_finishes_queued_work(rt, where, how, order, tmp_path, caplog, monkeypatch):
    devices = rt.spawn(placement=where), rt.spawn()
    source, target = (device.session() for device in devices)
    # Its requests are sent only once closing begins, and pass through both sessions.
    batcher = ta.Batcher(
        target, lambda rows: (source.tensor(rows) * 2).to(target), max_delay=600, max_batch_size=99
    )
    held = Held(source, tmp_path)
    x = source.zeros(3)
    for _ in range(50):
        x += 1
    futures = [(x.to(target) + 1).to(source).fetch(), *map(batcher.submit, range(5))]

    refs = pykka.ActorRegistry.get_all()
    if order == "oldest first":
        refs.reverse()
    elif order == "shuffled":
        random.Random(how).shuffle(refs)
    monkeypatch.setattr(pykka.ActorRegistry, "get_all", lambda: refs)
    with caplog.at_level(logging.WARNING, "tensact"):
        if how == "blocking":
            threading.Timer(0.05, held.open).start()
            pykka.ActorRegistry.stop_all()
        elif how == "not blocking":
            stops = pykka.ActorRegistry.stop_all(block=False)
            held.open()
            pykka.get_all(stops, timeout=PATIENCE)
        else:
            with pytest.raises(pykka.Timeout):
                pykka.ActorRegistry.stop_all(timeout=0.02)
            held.open()
            assert all(ref.actor_stopped.wait(PATIENCE) for ref in refs)
    held.close()
    assert [f.result(0).tolist() for f in futures] == [[51] * 3, 0, 2, 4, 6, 8]
    assert not any(ref.is_alive() for ref in refs)
    assert caplog.text == ""
    with pytest.raises(ta.RuntimeStateError, match="closed"):
        source.ones(1)


class Summer(pykka.ThreadingActor):
    """Its session is newer than it is, so `stop_all` comes to that first."""

    def __init__(self, device):
        super().__init__()
        self._device, self._session = device, None

    def on_start(self):
        self._session = self._device.session()

    def total(self, count):
        return self._session.arange(count).sum().fetch()

    def doubled(self, future):
        return 2 * future.get(timeout=PATIENCE)

    def pause(self, until):
        until.wait(PATIENCE)


def test_stop_all_lets_the_apps_newer_actors_finish_first(rt):
    actor, go = Summer.start(rt.spawn()).proxy(), threading.Event()
    actor.total(1).get(timeout=PATIENCE)
    actor.pause(go)
    late = actor.total(5)
    threading.Timer(0.05, go.set).start()
    pykka.ActorRegistry.stop_all(timeout=PATIENCE)
    assert late.get(timeout=0).result(0) == 10


def test_stop_all_from_a_session_does_not_wait_for_itself(rt, local, eventually):
    stopped = local.submit(lambda _: pykka.ActorRegistry.stop_all(timeout=PATIENCE))
    assert all(stopped.result(PATIENCE))
    eventually(lambda: not rt.stats().devices)


def test_futures_travel_to_and_from_an_actor(device, session):
    ref = Summer.start(device)
    try:
        totals = pykka.get_all([ref.proxy().total(n) for n in (3, 5)], timeout=PATIENCE)
        doubled = ref.proxy().doubled(session.arange(2).fetch())
        mixed = pykka.get_all([*totals, doubled], timeout=PATIENCE)
    finally:
        ref.stop(timeout=PATIENCE)
    assert [np.asarray(each).tolist() for each in mixed] == [3, 10, [0, 2]]


def test_get_raises_both_kinds_of_timeout_and_the_works_own_error(local, tmp_path):
    def late(_):
        raise TimeoutError("the function's own")

    with Held(local, tmp_path):
        future = local.submit(late)
        for kind in (TimeoutError, pykka.Timeout):
            with pytest.raises(kind, match="no answer within"):
                pykka.get_all([future], timeout=0.001)
    with pytest.raises(TimeoutError, match="function's own") as caught:
        future.get()
    assert not isinstance(caught.value, pykka.Timeout)
