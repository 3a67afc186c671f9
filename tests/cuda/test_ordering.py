"""What a CUDA session waits for, and what it does not."""

import concurrent.futures
import threading
from contextlib import contextmanager

import numpy as np
import pytest
from stream_control import WAIT, launched, stream_of

import tensact as ta
from tensact.backends.cuda import pinned
from tensact.backends.cuda.backend import CudaBackend

VALUES = np.arange(12.0)


@pytest.fixture
def gpu0(double, rt):
    yield rt.spawn("cuda:0")
    double.release()


def test_each_session_has_its_own_non_blocking_stream(double, rt):
    cuda, device = double.cupy.cuda, rt.spawn("cuda:1")
    s, t = device.session(), device.session()
    assert stream_of(s) == stream_of(s) != stream_of(t)
    assert stream_of(s).is_non_blocking
    current = s.submit(lambda _: (cuda.Device().id, cuda.get_current_stream())).result(WAIT)
    assert current == (1, stream_of(s))
    assert (cuda.Device().id, cuda.get_current_stream()) == (0, cuda.Stream.null)


def test_a_direct_scope_restores_the_callers_device_and_stream(double):
    cuda = double.cupy.cuda
    own = cuda.Stream(non_blocking=True).use()
    for index in (0, 1):
        result = CudaBackend(index).with_backend_session(
            lambda b: b.download(b.add(b.upload(VALUES), 1.0))
        )
        np.testing.assert_array_equal(result, VALUES + 1)
        assert (cuda.Device().id, cuda.get_current_stream()) == (0, own)


def test_the_actor_runs_ahead_and_nothing_settles_before_the_stream(double, rt, gpu0):
    s, host = gpu0.session(), rt.spawn("cpu").session()
    double.hold(stream_of(s))
    y = s.tensor(VALUES) * 2
    futures = [y.fetch(), s.submit(lambda _: None), y[::2].fetch()]
    on_host = y.to(host)
    settled = []
    for future in futures:
        future.add_done_callback(settled.append)
    launched(s)
    with pytest.raises(TimeoutError):
        s.sync(0.05)
    assert (y.done(), on_host.done(), settled) == (False, False, [])
    double.release()
    s.sync(WAIT)
    assert y.done()
    assert settled == futures
    np.testing.assert_array_equal(futures[2].result(), VALUES[::2] * 2)
    np.testing.assert_array_equal(on_host.get(WAIT), VALUES * 2)
    assert set(double.host_syncs) == {"event"}


def test_a_held_stream_holds_up_no_other_session(double, gpu0):
    s, t = gpu0.session(), gpu0.session()
    double.hold(stream_of(s))
    stuck = s.tensor(VALUES).fetch()
    np.testing.assert_array_equal((t.tensor(VALUES) + 1).get(WAIT), VALUES + 1)
    t.close(WAIT)
    assert not stuck.done()


@pytest.mark.parametrize("limit", [{"max_pending_ops": 4}, {"max_pending_bytes": 3 * 96}])
def test_back_pressure_counts_work_in_flight(double, gpu0, limit):
    s = gpu0.session(on_full="raise", **limit)
    double.hold(stream_of(s))
    for _ in range(3):
        s.ones((12,))
    launched(s)
    with pytest.raises(ta.Overloaded):
        s.ones((12,))
    double.release()
    s.sync(WAIT)
    assert s.ones((12,)).sum().item() == 12


def test_a_flood_gets_its_room_back_with_no_read(gpu0):
    s = gpu0.session(max_pending_ops=8)
    x = s.zeros(())
    for _ in range(200):
        x += 1
    assert x.item() == 200


def test_ops_share_events(double, gpu0):
    s, gate = gpu0.session(), threading.Event()
    x = s.zeros(())
    s.submit(lambda _: gate.wait(WAIT))
    for _ in range(256):
        x += 1
    gate.set()
    assert x.item() == 256
    assert double.host_syncs["event"] < 10


@pytest.mark.parametrize(("target", "peer_copies"), [("cuda:0", 0), ("cuda:1", 1)])
def test_transfers_between_gpu_sessions_avoid_the_host(double, rt, gpu0, target, peer_copies):
    s, t = gpu0.session(), rt.spawn(target).session()
    double.hold(stream_of(s))
    y = s.arange(12.0)[::-2].to(t, np.float32) + 1
    launched(t)  # The target's actor has gone on, while the source's stream stands still.
    assert (double.copies["h2d"], double.copies["d2h"]) == (0, 0)
    assert double.copies["peer"] == peer_copies
    double.release()
    np.testing.assert_array_equal(y.get(WAIT), (VALUES[::-2] + 1).astype(np.float32), strict=True)


def test_a_frozen_tensor_is_shared_and_outlives_its_session(double, gpu0):
    s, t = gpu0.session(), gpu0.session()
    shared = s.tensor(VALUES).freeze().to(t)
    t.sync(WAIT)
    assert not double.launches
    s.close(WAIT)
    np.testing.assert_array_equal(shared.get(WAIT), VALUES)
    del shared
    t.sync(WAIT)
    assert double.used_bytes() == 0


@pytest.mark.parametrize("seed", range(5))
def test_random_traffic_matches_numpy(double, rt, gpu0, seed):
    double.seed(seed)
    rng = np.random.default_rng(seed)
    devices = gpu0, gpu0, gpu0, rt.spawn("cuda:1"), rt.spawn("cpu")
    sessions = [device.session(max_pending_ops=16) for device in devices]
    live = [(session.tensor(VALUES), VALUES) for session in sessions]
    fetched = []
    for _ in range(150):
        (x, expected), slot = live[rng.integers(5)], rng.integers(5)
        step, target = rng.integers(4), sessions[rng.integers(5)]
        if step == 0:
            live[slot] = x + x[::-1] * 0.5 + VALUES, expected + expected[::-1] * 0.5 + VALUES
        elif step == 1:
            live[slot] = x.to(target), expected
        elif step == 2:
            live[slot] = (x + 1).freeze().to(target), expected + 1
        else:
            fetched.append((x.fetch(), expected))
    for future, expected in fetched:
        np.testing.assert_array_equal(future.result(WAIT), expected)
    rt.close(WAIT)
    assert (double.used_bytes(0), double.used_bytes(1)) == (0, 0)


def test_pinned_buffers_are_reused(double, gpu0):
    s = gpu0.session()
    for step in range(20):
        np.testing.assert_array_equal(s.tensor(VALUES + step).get(WAIT), VALUES + step)
    assert double.pinned_allocations <= 2


def test_the_pinned_pool_keeps_no_more_than_its_bound(double, monkeypatch):
    monkeypatch.setattr(pinned, "MAX_IDLE_BYTES", 20_000)
    pool = pinned.PinnedPool()
    buffers = [pool.take(size) for size in (4096, 8192, 8000, 4000, 100_000)]
    for buffer in buffers:
        pool.give(buffer)
    pool.trim()
    kept = [buffer.size for buffer in buffers if double.block_at(buffer.address).live]
    assert 0 < sum(kept) <= 20_000


def test_close_drains_the_stream(double, gpu0):
    s = gpu0.session()
    double.hold(stream_of(s))
    future = s.tensor(VALUES).fetch()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        closing = pool.submit(s.close, WAIT)
        assert not concurrent.futures.wait([closing], 0.05).done
        double.release()
        closing.result(WAIT)
    np.testing.assert_array_equal(future.result(0), VALUES)
    assert not [thread for thread in threading.enumerate() if s.name in thread.name]


def test_a_kill_answers_everyone_without_the_gpu(double, rt, gpu0):
    s, host = gpu0.session(), rt.spawn("cpu").session()
    double.hold(stream_of(s))
    x = s.tensor(VALUES)
    futures = [x.fetch(), s.submit(lambda _: None), x.to(host).fetch()]
    launched(s)
    with pytest.raises(TimeoutError):
        s.close(0)
    for future in futures:
        assert isinstance(future.exception(WAIT), ta.RuntimeStateError)


def test_a_callback_on_the_watcher_may_not_wait(double, gpu0):
    s, outcome = gpu0.session(), concurrent.futures.Future()

    def wait(_):
        with pytest.raises(ta.SessionEntryError) as caught:
            s.sync(1)
        outcome.set_result(caught.value)

    double.hold(stream_of(s))
    s.ones(()).fetch().add_done_callback(wait)
    double.release()
    assert "sync" in str(outcome.result(WAIT))


class Wrapped(ta.Backend):
    def __init__(self):
        self.added = 0
        self._cuda = CudaBackend(0)

    @contextmanager
    def scope(self):
        backend = self

        class Counting(ta.BackendSession):
            def add(self, x1, x2, /, *, out=None):
                backend.added += 1
                return super().add(x1, x2, out=out)

        with self._cuda.scope() as cuda:
            yield Counting(cuda)


def test_a_wrapper_sees_its_ops_and_keeps_the_guarantees(double, rt, gpu0):
    backend = Wrapped()
    device, native = rt.spawn(backend), gpu0.session()
    s, t = device.session(), device.session()
    double.hold(s.submit(lambda _: double.cupy.cuda.get_current_stream()).result(WAIT))
    x = s.tensor(VALUES) + 1
    y = x.freeze().to(t)[::-1] + 1
    launched(t)
    assert (x.done(), y.done()) == (False, False)
    del x
    double.release()
    np.testing.assert_array_equal(y.to(native).to(s).get(WAIT), VALUES[::-1] + 2)
    assert (backend.added, y.memory) == (2, "device")
    with pytest.raises(ta.Unsupported, match="with_cuda_session"):
        stream_of(s)
