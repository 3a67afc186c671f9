"""Random programs keep to their own tensors and sessions. These clients share everything."""

import contextlib
from concurrent.futures import CancelledError

import numpy as np
import pytest

import tensact as ta
from tensact import collectives
from tensact.actors.core.address import WAKE
from tensact.tensors.failure import Failure
from tensact.testing import simulate
from tensact.testing.simulation import watchdog


def free_for_all(scene):
    """Whatever closes under whom, each call ends, with its value or with a RuntimeStateError."""
    rt, devices = scene.runtime, list(scene.devices)
    sessions = [device.session(max_pending_ops=2) for device in devices]
    ones = [session.ones(3) for session in sessions]

    def pick(among):
        return among[scene.rng.integers(len(among))]

    def check(array, value=1):
        assert array.tolist() == [value] * 3

    def spawn():
        devices.append(rt.spawn(on_restart=lambda device: device.session().ones(3).get()))

    def open_session():
        sessions.append(pick(devices).session(max_pending_ops=1))

    def move():
        ones.append(pick(ones).to(pick(sessions)))

    def rewrite():
        x = pick(ones)
        with contextlib.suppress(ta.InvalidArgument):  # It is frozen.
            x *= 1

    def copy_in_context():
        source = pick(ones)
        destination = pick(sessions).zeros(3)
        ta.copy(source, destination, source.session)
        source.session.sync()
        check(destination.get())

    def batch():
        s = pick(sessions)
        with ta.Batcher(s, lambda rows: s.tensor(np.stack(rows)) + 1) as batcher:
            futures = [batcher.submit(np.zeros(3), timeout=pick([None, 0.001])) for _ in range(3)]
            futures[0].cancel()
            for future in futures:
                with contextlib.suppress(TimeoutError, CancelledError):
                    check(future.result())

    def reduce():
        check(collectives.all_reduce([s.ones(3) for s in sessions[:2]])[0].get(), 2)

    def close(handle):
        with contextlib.suppress(TimeoutError):
            handle.close(pick([None, 0]))

    actions = (
        *(spawn, open_session, move, move, rewrite, copy_in_context, batch, reduce),
        lambda: check(pick(ones).get()),
        lambda: check(pick(ones).fetch().result()),
        lambda: pick(ones).freeze(),
        lambda: pick(ones).cancel(),
        lambda: pick(sessions).sync(),
        lambda: pick(devices).watch(lambda _: rt.stats()),
        lambda: rt.selector.configure(None),
        lambda: rt.stats(),
        lambda: close(pick(sessions)),
        lambda: close(pick([*devices, rt])),
    )

    def tolerate(action):
        try:
            action()
        except (ta.RuntimeStateError, ta.InvalidArgument) as error:
            if isinstance(error, ta.InvalidArgument) and "frozen meanwhile" not in str(error):
                raise

    def client():
        for _ in range(4):
            tolerate(pick(actions))

    for finished in [scene.start(client) for _ in range(3)]:
        finished.result()
    tolerate(lambda: rt.close(None))


def test_every_call_ends_whatever_closes_under_it():
    simulate(free_for_all, schedules=120, faults=True)


def test_a_device_that_wakes_halfway_through_its_kill_passes_on_the_first_cause():
    with ta.Runtime() as rt:
        device = rt.spawn(max_restarts=0)
        session, address = device.session(), device._slot.address
        address.mark_dead(Failure(ta.DeviceLost("the first cause")))  # Its killer gets no further.
        address.inbox.put(WAKE)
        address.thread.join()
        with pytest.raises(ta.DeviceLost, match="the first cause"):
            session.sync()


def test_a_batcher_does_not_spin_on_a_request_that_is_being_cancelled(monkeypatch):
    def scenario(scene):
        s = scene.devices[0].session()
        with ta.Batcher(s, lambda rows: s.tensor(np.stack(rows)), max_delay=0) as batcher:
            batcher.submit(np.zeros(3)).cancel()

    monkeypatch.setattr(watchdog, "BUSY_SECONDS", 10)
    simulate(scenario, schedules=30, devices=1)
