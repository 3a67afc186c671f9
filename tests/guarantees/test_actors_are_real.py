"""Supervisor, devices, sessions and the selector are Pykka actors, each with its own job."""

import threading

import numpy as np
import pykka
import pytest

import tensact as ta


def test_each_part_is_a_registered_pykka_actor():
    before = set(pykka.ActorRegistry.get_all())
    with ta.Runtime() as rt:
        device = rt.spawn("cpu")
        sessions = device.session(), device.session()
        refs = set(pykka.ActorRegistry.get_all()) - before
        kinds = sorted(ref.actor_class.__name__ for ref in refs)
        assert kinds == ["DeviceActor", "SelectorActor", *["SessionActor"] * 2, "Supervisor"]
        assert sessions[0].name != sessions[1].name
    assert not any(ref.is_alive() for ref in refs)


def test_ops_run_on_their_sessions_own_thread(rt):
    threads = []

    class Watching(ta.BackendSession):
        def add(self, x, y, **options):
            threads.append(threading.get_ident())
            return super().add(x, y, **options)

    class Backend:
        def with_backend_session(self, fn):
            return ta.CpuBackend().with_backend_session(lambda inner: fn(Watching(inner)))

    device = rt.spawn(Backend())
    first, second = device.session(), device.session()
    for session in (first, first, second):
        assert (session.ones(1) + 1).item() == 2
    assert threads[0] == threads[1] != threads[2]
    assert threading.get_ident() not in threads


def test_a_device_owns_its_sessions_lives(rt, device, session):
    x = session.ones(3)
    device.close()
    for use in (x.get, lambda: session.ones(1), device.session):
        with pytest.raises(ta.RuntimeStateError, match="closed"):
            use()
    assert rt.stats().devices == ()


def test_a_device_accounts_for_its_sessions_memory(rt, device):
    tensors = [device.session().zeros(1000), device.session().zeros(500)]
    for tensor in tensors:
        tensor.session.sync()
    assert rt.stats().devices[0].live_bytes == 1500 * 8


def test_a_session_owns_its_thread_policy(device):
    def threads(backend):
        return ta.with_cpu_session(backend.native_session(), lambda policy: policy.threads)

    sessions = [device.session(threads=n) for n in (1, 3)]
    assert [session.submit(threads).result(20) for session in sessions] == [1, 3]


def test_ops_and_transfers_pass_through_no_other_actor(rt, monkeypatch):
    device = rt.spawn("cpu")
    s, t = device.session(), device.session()
    seen = []
    for ref in pykka.ActorRegistry.get_all():
        if ref.actor_class.__name__ != "SessionActor":
            monkeypatch.setattr(ref.actor_class, "on_receive", lambda _, m: seen.append(m))
    result = ((s.arange(4.0) + 1).to(t) * 2).get(20)
    monkeypatch.undo()
    np.testing.assert_array_equal(result, [2, 4, 6, 8])
    assert seen == []
