"""`memory=`, and which session a copy between two kinds of memory runs on."""

import contextlib
import itertools
import sys

import numpy as np
import pytest

import tensact as ta

KINDS = ("device", "pinned", "managed")


def creations(s, memory):
    """Each way to make a tensor, with its values."""
    yield s.tensor([1.0, 2.0], memory=memory), [1, 2]
    yield s.zeros(2, memory=memory), [0, 0]
    yield s.ones(2, memory=memory), [1, 1]
    yield s.full(2, np.float32(2.5), "float64", memory=memory), [2.5, 2.5]
    yield s.arange(2.0, memory=memory), [0, 1]
    yield s.arange(2, memory=memory), [0, 1]


def allocated_as(x):
    """What the driver says of its address."""

    def ask(backend, array):
        runtime = sys.modules["cupy"].cuda.runtime
        return runtime.pointerGetAttributes(array.address).type

    return {1: "pinned", 2: "device", 3: "managed"}[x.session.submit(ask, x).result(30)]


def check_kinds(s):
    for memory in KINDS:
        for x, values in creations(s, memory):
            assert x.get().tolist() == values
            x += x
            assert x[::-1].get().tolist() == [2 * value for value in values[::-1]]
            assert x.memory == x[1:].memory == allocated_as(x) == memory
            assert (x + x).memory == allocated_as(x + x) == "device"
        empty = s.zeros((0, 2), memory=memory)
        assert (empty.memory, empty.get().shape) == (memory, (0, 2))


def test_the_host_has_one_kind(open_session):
    s = open_session()
    for x, values in creations(s, "host"):
        assert (x.memory, x.get().tolist()) == ("host", values)
    for memory in KINDS:
        with pytest.raises(ta.Unsupported, match=f"no '{memory}' memory, only 'host'"):
            s.zeros(2, memory=memory)
        with pytest.raises(ta.Unsupported, match="tensor"):
            s.tensor([1], memory=memory)
    with pytest.raises(ta.InvalidArgument, match="memory is one of"):
        s.arange(2, memory="shared")
    with pytest.raises(ta.Unsupported, match="only a Session"):
        ta.CpuBackend().with_backend_session(lambda backend: backend.ones(1, memory="host"))


def test_a_gpu_allocates_the_kind_asked_for(cuda, rt, placement):
    s = rt.spawn(cuda, placement=placement).session()
    check_kinds(s)
    with pytest.raises(ta.Unsupported, match="no 'host' memory, only 'device', 'pinned'"):
        s.zeros(2, memory="host")


def test_so_does_a_wrapper_in_a_worker(double, rt):
    class DoubleInWorker:
        def with_backend_session(self, fn):
            from cupy_double import make_double

            from tensact.backends.cuda.backend import CudaBackend

            sys.modules["cupy"] = make_double().cupy
            return CudaBackend().with_backend_session(lambda s: fn(ta.BackendSession(s)))

    def ask(backend, array):
        return sys.modules["cupy"].cuda.runtime.pointerGetAttributes(array.address).type

    s = rt.spawn(DoubleInWorker(), placement="process").session()
    for memory, code in ("pinned", 1), ("device", 2), ("managed", 3):
        for x, values in creations(s, memory):
            assert (x.memory, s.submit(ask, x).result(30)) == (memory, code)
            assert ta.to_host(x).tolist() == values


def test_a_tensor_keeps_its_kind(cuda, rt):
    device = rt.spawn(cuda)
    t = device.session()
    for memory in KINDS:
        s, kept = device.session(), []
        x = s.tensor(sys.modules["cupy"].asarray([1.0, 2.0]), memory=memory)
        assert allocated_as(x) == memory
        s.submit(lambda backend, lent, kept=kept: kept.append(lent), x)
        assert allocated_as(x) == memory
        assert s.submit(lambda backend, lent: 1 / 0, x, writes=x).exception(30)
        ta.copy(np.array([3, 4]), x)
        assert allocated_as(x) == memory
        copied, shared = x.to(t), x.freeze().to(t)
        del x
        s.close()
        assert copied.memory == allocated_as(copied) == "device"
        assert shared.memory == allocated_as(shared) == memory
        assert shared.get().tolist() == copied.get().tolist() == [3, 4]


def test_the_context_is_the_session_that_the_copy_runs_on(cuda, rt):
    gpu, cpu = rt.spawn(cuda), rt.spawn("cpu")
    third, on_gpu, on_cpu = cpu.session(), [gpu.session(), gpu.session()], cpu.session()

    def make(kind, side, values):
        if kind == "array":
            return np.array(values)
        return (on_cpu if kind == "host" else on_gpu[side]).tensor(values, memory=kind)

    for kinds in itertools.product(("array", "host", *KINDS), repeat=2):
        runs_on = on_gpu[kinds.index("device")] if "device" in kinds else None
        for context in None, third, *on_gpu:
            src, dst = make(kinds[0], 0, [1.5, 2.5]), make(kinds[1], 1, [0, 0])
            allowed = context is None or runs_on in (None, context)
            refusal = pytest.raises(ta.InvalidArgument, match="device-only")
            with contextlib.nullcontext() if allowed else refusal:
                ta.copy(src, dst, context)
            if context is not None:
                context.sync()
            assert np.asarray(dst).tolist() == ([1, 2] if allowed else [0, 0])
    with pytest.raises(ta.InvalidArgument, match=on_gpu[0].name):
        ta.copy_from_blob(ta.Blob("uint8", 1, b"1"), on_gpu[0].zeros(1, "uint8"), third)


def test_copies_reach_another_gpu_and_wait_for_its_stream(double, rt):
    s, t = rt.spawn("cuda:0").session(), rt.spawn("cuda:1").session()
    x, y = s.arange(3.0), t.zeros(3, memory="pinned")
    double.hold(double.streams[1])
    ta.copy(x, y, s)
    with pytest.raises(TimeoutError):
        s.sync(0.05)
    double.release()
    s.sync()
    assert y.done()
    z = t.tensor(double.cupy.asarray([4.0]), memory="pinned")
    assert (y.get().tolist(), z.item(), allocated_as(z)) == ([0, 1, 2], 4, "pinned")


def test_a_pinned_tensor_takes_no_device_memory_and_is_freed(double, rt, eventually):
    s = rt.spawn("cuda:0").session()
    double.capacity = 0
    x = s.tensor(np.arange(1000.0), memory="pinned")
    assert x.get()[-1] == 999
    assert double.used_bytes(None) >= 8000
    with pytest.raises(ta.OutOfMemory):
        s.zeros(1000, memory="managed").get()
    del x
    eventually(lambda: not double.used_bytes(None))
