"""Users' kernels and fused chains on a GPU session, and on streams that run late."""

import contextlib
import threading

import numpy as np
import pytest
from stream_control import WAIT, launched, stream_of

import tensact as ta
from tensact.backends.fusion.settings import FusionSettings

X, Y, Z = np.random.default_rng(0).standard_normal((3, 20, 31), np.float32)


@pytest.fixture
def spawn(rt):
    """Its devices fuse every chain at once, however small."""
    rt._fusion = FusionSettings(1, eager=True)
    return rt.spawn


@contextlib.contextmanager
def sent_together(session):
    """The actor finds all that is sent inside, and no handle that was dropped there."""
    gate = threading.Event()
    session.submit(lambda _: gate.wait(WAIT))
    try:
        yield
    finally:
        gate.set()


def chain(ops, x, y, z):
    return ops.maximum((x * y + z) * 0.5 - x, 0)


def address(tensor):
    return tensor.session.submit(lambda _, array: array.address, tensor).result(WAIT)


def loops(double):
    return double.launches["loop_packed"] + double.launches["loop_strided"]


def smooth(out: ta.OutputTensor, u: ta.InputTensor, *, rate: float):
    def at(i, j):
        around = u[i, j + 1] + u[i + 2, j + 1] + u[i + 1, j] + u[i + 1, j + 2]
        return u[i + 1, j + 1] + rate * around

    ta.foreach(at, out[1:-1, 1:-1])


def pick(out: ta.OutputTensor, places: ta.InputTensor, table: ta.InputTensor):
    ta.foreach(lambda i: table[places[i]], out)


def test_a_stencil_is_one_launch_that_waits_for_nothing(double, rt):
    s = rt.spawn("cuda:0").session()
    double.hold(stream_of(s))
    smoothed = s.call(smooth, s.tensor(X), rate=0.25)
    launched(s)
    double.release()
    expected = np.zeros_like(X)
    around = X[:-2, 1:-1] + X[2:, 1:-1] + X[1:-1, :-2] + X[1:-1, 2:]
    expected[1:-1, 1:-1] = X[1:-1, 1:-1] + 0.25 * around
    np.testing.assert_array_equal(smoothed.get(WAIT), expected)
    assert loops(double) == 1


def test_a_lookup_out_of_range_fails_its_call_alone(cuda, rt):
    s = rt.spawn(cuda).session()
    table = s.arange(5) * 10
    for place in (5, 1 << 40, -(1 << 62)):
        with pytest.raises(ta.InvalidArgument, match=r"'pick'.*'table'"):
            (s.call(pick, s.tensor([0, place, 2]), table) + 1).get(WAIT)
    assert s.call(pick, s.tensor([4, 0, 2]), table).get(WAIT).tolist() == [40, 0, 20]


def test_a_checked_kernel_waits_for_no_other_stream(double, rt):
    device = rt.spawn("cuda:0")
    other, s = device.session(), device.session()
    double.hold(stream_of(other))
    stuck = other.ones((3,))
    assert s.call(pick, s.tensor([3, 1]), s.arange(5)).get(WAIT).tolist() == [3, 1]
    assert not stuck.done()
    double.release()


def test_a_raw_view_is_cupys_and_one_that_is_kept_is_cut_off(cuda, rt):
    import cupy

    kept = []

    def square_plus_one(out: ta.OutputTensor, x: ta.InputTensor):
        kept.append(cupy.multiply(x.raw, x.raw, out=out.raw))
        cupy.add(kept[0], 1, out=kept[0])

    s = rt.spawn(cuda).session()
    result = s.call(square_plus_one, s.tensor(X).T)
    s.submit(lambda _: cupy.add(kept[0], 5, out=kept[0]).shape).result(WAIT)
    np.testing.assert_array_equal(result.get(WAIT), X.T * X.T + 1)


def test_a_chain_and_its_reduction_are_one_loop(cuda, rt, spawn):
    s = spawn(cuda).session()
    x, y, z = s.tensor(X), s.tensor(Y[0]), s.tensor(Z.astype(np.float16))
    with sent_together(s):
        kept = chain(s, x, y, z)
        sums = s.sum(kept * kept, axis=0)
    expected = chain(np, X, Y[0], Z.astype(np.float16))
    np.testing.assert_array_equal(kept.get(WAIT), expected, strict=True)
    np.testing.assert_allclose(sums.get(WAIT), (expected.astype(float) ** 2).sum(0), 20 * 2**-23)
    (stats,) = rt.stats().devices[0].sessions
    assert (stats.fused_loops, stats.fused_ops) == (1, 7)


def test_a_dead_input_is_overwritten_only_after_its_earlier_readers(double, spawn):
    device = spawn("cuda:0")
    s, t = device.session(), device.session()
    x, y, z = map(s.tensor, (X, Y, Z))
    home = address(x)
    double.hold(stream_of(s))
    fetched, moved = x.fetch(), x.to(t)
    with sent_together(s):
        x = chain(s, x, y, z)
    launched(s)
    double.release()
    np.testing.assert_array_equal(x.get(WAIT), chain(np, X, Y, Z))
    np.testing.assert_array_equal([fetched.result(WAIT), moved.get(WAIT)], [X, X])
    assert (address(x), loops(double)) == (home, 1)


@pytest.mark.parametrize("origin", ["frozen", "moved"])
@pytest.mark.parametrize("reader", ["chain", "kernel"])
def test_another_streams_buffer_is_held_and_never_overwritten(double, spawn, origin, reader):
    device = spawn("cuda:0")
    s, t = device.session(), device.session()
    source = t.tensor(X).freeze() if origin == "frozen" else t.tensor(X)
    x, y, z = source.to(s), s.tensor(Y), s.tensor(Z)
    home = address(x)
    double.hold(stream_of(s))
    with sent_together(s):
        x = chain(s, x, y, z) if reader == "chain" else s.call("relu", x)
    launched(s)
    del source
    t.sync(WAIT)
    scribbles = [t.full(X.shape, 7, np.float32) for _ in range(3)]
    reused = home in map(address, scribbles)
    double.release()
    assert not reused
    expected = chain(np, X, Y, Z) if reader == "chain" else np.maximum(X, 0)
    np.testing.assert_array_equal(x.get(WAIT), expected)
    assert address(x) != home
    assert loops(double) == 1


def test_a_result_is_not_left_in_a_dead_inputs_pinned_or_frozen_buffer(cuda, spawn):
    device = spawn(cuda)
    s, t = device.session(), device.session()
    frozen, y, z = map(s.tensor, (X, Y, Z))
    shared, pinned = frozen.freeze().to(t), s.tensor(X, memory="pinned")
    homes = {address(frozen), address(pinned)}
    with sent_together(s):
        frozen, pinned = chain(s, frozen, y, z), chain(s, pinned, y, z)
    assert not homes & {address(frozen), address(pinned)}
    np.testing.assert_array_equal(shared.get(WAIT), X)


def test_ops_around_a_kernel_fold_into_its_launch(double, spawn):
    s = spawn("cuda:0").session()
    x, y = s.tensor(X), s.tensor(Y)
    with sent_together(s):
        result = s.call("relu", x * y) + x
    np.testing.assert_array_equal(result.get(WAIT), np.maximum(X * Y, 0) + X)
    assert double.launches.total() == loops(double) == 1


def test_no_memory_for_a_reductions_second_kernel_repeats_no_update(double, spawn, monkeypatch):
    def load(kernel):
        if kernel.name.startswith("finish_sum"):
            raise double.cupy.cuda.driver.CUDADriverError(2)

    s, launch = spawn("cuda:0").session(), double.cupy.RawKernel.__call__
    monkeypatch.setattr(double.cupy.RawKernel, "compile", load)
    monkeypatch.setattr(double.cupy.RawKernel, "__call__", lambda k, *a: load(k) or launch(k, *a))
    y = s.zeros(1 << 15, np.int64)
    with sent_together(s):
        y -= 3
        total = y.sum()
    assert (y.get(WAIT) == -3).all()
    with pytest.raises(ta.OutOfMemory):
        total.get(WAIT)


def test_a_chain_with_a_complex_sine_runs_op_by_op(double, spawn):
    s, z = spawn("cuda:0").session(), X + 1j * Y
    x = s.tensor(z)
    with sent_together(s):
        result = s.sin(x * 0.01) + x
    np.testing.assert_allclose(result.get(WAIT), np.sin(z * 0.01) + z, 1e-5)
    assert (loops(double), double.launches["sin"]) == (0, 1)
