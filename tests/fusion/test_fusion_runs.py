"""What becomes one loop, what that costs in memory, and what holds a run back or lets it go."""

import os
import threading
import tracemalloc

import numpy as np
import pytest

import tensact as ta
from tensact.backends.fusion.settings import MAX_RUN_OPS, FusionSettings

LARGE = 1 << 20  # The float32 elements from which an op is held by default.
X = np.linspace(-2, 2, 600, dtype=np.float32).reshape(20, 30)


def headline(xp, x, y, z):
    return xp.maximum((x * y + z) * 0.5 - x, 0)


def gelu(xp, x):
    return 0.5 * x * (1 + xp.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))


def fused(stats):
    return stats.fused_loops, stats.fused_ops


def peak_of(session, send):
    """What `send` gives, and the most bytes that the session's process allocated meanwhile."""
    session.submit(lambda _: tracemalloc.start()).result()
    try:
        result = send()
        return result, session.submit(lambda _: tracemalloc.get_traced_memory()[1]).result()
    finally:
        session.submit(lambda _: tracemalloc.stop()).result()


@pytest.mark.parametrize("placement", ["thread", "process"])
def test_neither_back_pressure_nor_the_window_cuts_a_chain_of_16m(devices, placement, counts):
    with devices("patient", placement).session() as s:
        x = s.full(1 << 24, 1.5, np.float32)
        s.sync()
        result, peak = peak_of(s, lambda: gelu(s, x))
        assert fused(counts(s)) == (1, 9)
        assert peak < 1.5 * 4 * x.size
        np.testing.assert_allclose(result[::4097].get(), gelu(np, np.float32(1.5)), 1e-6)


@pytest.mark.traces_memory
def test_a_chain_needs_no_memory_beyond_its_result(eager, counts, queued):
    arrays = np.random.default_rng(0).standard_normal((3, LARGE), np.float32)
    x, y, z = map(eager.tensor, arrays)

    def send():
        with queued(eager):
            return headline(eager, x, y, z)

    send().get()  # It compiles.
    result, peak = peak_of(eager, send)
    assert 4 * LARGE <= peak < 1.1 * 4 * LARGE
    np.testing.assert_array_equal(result.get(), headline(np, *arrays))
    stats = counts(eager)
    assert fused(stats) == (2, 10)
    assert (stats.live_tensors, stats.live_bytes) == (4, 16 * LARGE)


@pytest.mark.parametrize("mode", ["eager", "default"])
def test_a_dead_inputs_buffer_is_reused_fused_or_not(devices, mode, counts, queued):
    with devices(mode).session() as s:
        for _ in range(2 if mode == "eager" else 1):  # A first loop compiles.
            held = [s.ones(LARGE, np.float32)]

            def send(held=held):
                with queued(s):
                    return (held.pop() + 2) * 3 - 2

            result, peak = peak_of(s, send)
            assert (result.get() == 7).all()
        assert peak < 0.1 * 4 * LARGE
        assert counts(s).fused_loops == (2 if mode == "eager" else 0)


def test_a_buffer_that_somebody_can_still_see_is_not_reused(eager, queued):
    other = eager.device.session()
    for last in (lambda x: x + 1, lambda x: (x + 1) * 2):
        viewed, shared, lent = (eager.tensor(X) + 0 for _ in range(3))
        view, copy = viewed[3], shared.freeze().to(other)
        eager.submit(lambda _, x: setattr(threading.current_thread(), "kept", x), lent).result()
        with queued(eager):
            results = [last(x) for x in (viewed, shared, lent)]
            del viewed, shared, lent
        for result in results:
            np.testing.assert_array_equal(result.get(), last(X))
        np.testing.assert_array_equal(view.get(), X[3])
        np.testing.assert_array_equal(copy.get(), X)
        kept = eager.submit(lambda _: threading.current_thread().kept.copy())
        np.testing.assert_array_equal(kept.result(), X)
    other.close()


@pytest.mark.parametrize("placement", ["thread"])
def test_what_shares_a_loop(eager, counts, queued):
    def in_place(xp, x):
        x += 1
        x *= x
        return x

    def shifted(xp, x):
        x[1:] += x[:-1] * 2
        x[:-1] *= x[1:]
        return x

    def long(xp, x):
        for _ in range(MAX_RUN_OPS + 4):
            x = x + 1
        return x

    cases = [
        (lambda xp, x: xp.sum((x - 1) ** 2), (1, 3)),
        (lambda xp, x: (x * 2 + 1).argmax(0), (1, 2)),  # The back end declines that reduction.
        (lambda xp, x: xp.exp(x[0] * 2) + x * 3, (2, 4)),  # The row's ops run once, by themselves.
        (lambda xp, x: (x * 2)[::-1] + 1, (0, 0)),
        (lambda xp, x: (x + 1, x + 2)[1], (0, 0)),
        (in_place, (1, 2)),
        (shifted, None),
        (long, (2, MAX_RUN_OPS + 4)),
    ]
    for formula, expected in cases:
        x, before = eager.tensor(X), fused(counts(eager))
        with queued(eager):
            result = formula(eager, x)
        np.testing.assert_allclose(result.get(), formula(np, X.copy()), 1e-5, 1e-6)
        assert expected in (None, tuple(np.subtract(fused(counts(eager)), before)))
    with queued(eager):
        result = eager.norm_squared(x - 1)
    np.testing.assert_allclose(result.get(), np.sum((X - 1) ** 2), 1e-6)
    assert counts(eager).fused_ops - before[1] == MAX_RUN_OPS + 6


def test_ops_behind_a_transfer_fuse_too(eager, counts, queued, devices):
    with devices("off").session() as source:
        sent = source.tensor(X)
        with queued(source):
            result = sent.to(eager) * 2 + 1
        np.testing.assert_array_equal(result.get(), X * 2 + 1)
    assert fused(counts(eager)) == (1, 2)


def test_a_held_op_runs_though_nobody_waits(eager, eventually):
    eventually((eager.tensor(X) + 1).done)


@pytest.mark.parametrize("placement", ["thread", "process"])
def test_small_ops_are_never_held_and_any_wait_flushes(devices, placement, eventually):
    s = devices("patient", placement).session(max_pending_ops=2)
    x = s.ones(LARGE, np.float32)
    eventually((s.ones(LARGE // 2, np.float32) + 1).done)
    assert (x + 1)[-1].get(20) == 2
    for _ in range(3):  # The third finds the session full.
        x = x + 1
    s.close(20)
    assert x.done()


def test_only_a_run_passes_the_bound_on_bytes_and_only_if_the_session_blocks(
    devices, queued, counts
):
    with devices("default").session(max_pending_bytes=4 * LARGE) as s:
        x = s.ones(LARGE, np.float32)
        s.sync()
        with queued(s):
            chained = (x + 1) * 2 - 1
            unrelated = threading.Thread(target=s.negative, args=(x,))
            unrelated.start()
            while unrelated.is_alive() and not s._mailbox.blocked:
                unrelated.join(0.001)
            assert unrelated.is_alive()
        unrelated.join(20)
        assert chained[0].item() == 3
    with devices("default").session(max_pending_bytes=4 * LARGE, on_full="raise") as s:
        x = s.ones(LARGE, np.float32)
        s.sync()
        with queued(s), pytest.raises(ta.Overloaded):
            _ = (x + 1) * 2


def test_fusion_off_reaches_a_worker_and_its_restart():
    with ta.Runtime(fusion=False) as rt:
        for placement in ("thread", "process"):
            device = rt.spawn("cpu", placement=placement)
            if placement == "process":
                with pytest.raises(ta.DeviceLost):
                    device.session().submit(lambda _: os._exit(1)).result(20)
            s = device.session()
            x = s.ones(LARGE, np.float32)
            # Fusion would put all three results in one buffer.
            _, peak = peak_of(s, lambda x=x: (x + 1) * 2 - 1)
            assert peak >= 8 * LARGE
        for device in rt.stats().devices:
            assert fused(device.sessions[0]) == (0, 0)
    with pytest.raises(ta.InvalidArgument, match="fusion is True or False"):
        ta.Runtime(fusion="no")


class Wrapping(ta.Backend):
    def __init__(self, kind):
        self._kind = kind

    def with_backend_session(self, fn):
        return ta.CpuBackend().with_backend_session(lambda inner: fn(self._kind(inner)))


def test_a_wrapper_sees_every_op_unless_it_takes_loops(counts, queued):
    seen = []

    class Watching(ta.BackendSession):
        def add(self, x, y, /, *, out=None):
            seen.append("add")
            return super().add(x, y, out=out)

    class Forwarding(Watching):
        def run_loop(self, call, /):
            seen.append("loop")
            return self._delegate.run_loop(call)

    class Broken(Watching):
        def run_loop(self, call, /):
            raise RuntimeError("no compiler")

    with ta.Runtime() as rt:
        rt._fusion = FusionSettings(1, eager=True)
        for kind, calls in ((Watching, ["add"]), (Forwarding, ["loop"]), (Broken, ["add"])):
            s = rt.spawn(Wrapping(kind)).session()
            x = s.tensor(X)
            with queued(s):
                result = (x + 1) * 2
            np.testing.assert_array_equal(result.get(), (X + 1) * 2)
            assert (seen, counts(s).fused_loops) == (calls, kind is Forwarding)
            seen.clear()


def test_a_loop_that_fails_after_its_first_run_is_not_repeated(queued):
    class FailingLate(ta.BackendSession):
        def run_loop(self, call, /):
            self._delegate.run_loop(call)
            raise RuntimeError("too late")

    with ta.Runtime() as rt:
        rt._fusion = FusionSettings(1, eager=True)
        s = rt.spawn(Wrapping(FailingLate)).session()
        y = s.ones(600, np.uint16)  # No other test compiles this loop.
        with queued(s):
            y += 2
            y *= y
        with pytest.raises(ta.BackendError, match="too late"):
            y.get()


def test_a_config_that_asks_for_lists_is_followed(counts, queued):
    with ta.Runtime(selector=ta.TensorConfig(force_list=True)) as rt:
        rt._fusion = FusionSettings(1, eager=True)
        s = rt.spawn("cpu").session()
        with queued(s):
            result = (s.tensor(X) + 1) * 2
        np.testing.assert_array_equal(result.get(), (X + 1) * 2)
        assert (result.representation(), counts(s).fused_loops) == ("list", 0)


def test_a_chain_fuses_on_cuda(cuda, rt, counts, queued):
    rt._fusion = FusionSettings(1, eager=True)
    s = rt.spawn(cuda).session()
    x, y = s.tensor(X), s.tensor(X[0]).freeze()
    with queued(s):
        x += headline(s, x, y, x)
    np.testing.assert_array_equal(x.get(), X + headline(np, X, X[0], X))
    assert fused(counts(s)) == (1, 6)


def test_rounding_tests_and_bitwise_ops_join_one_loop(eager, counts, queued):
    def hashed(x):
        whole = np.floor(np.copysign(x, -x) * 100).astype(np.int32)
        return np.where(np.isfinite(x) & ~np.signbit(x), (whole << 3) ^ (whole >> 1), whole | 1)

    x = eager.tensor(X)
    with queued(eager):
        result = hashed(x)
    np.testing.assert_array_equal(result.get(), hashed(X), strict=True)
    assert fused(counts(eager)) == (1, 14)
