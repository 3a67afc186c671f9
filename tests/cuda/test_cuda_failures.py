"""No memory, a lost context, and no GPU to begin with."""

import asyncio
import sys
import threading

import numpy as np
import pytest
from stream_control import WAIT

import tensact as ta
from tensact.backends.cuda import kernels
from tensact.backends.cuda.probe import gpus
from tensact.tensors import ops
from tensact.tensors.dtypes import FLOAT64
from tensact.tensors.plan import plan_for
from tensact.tensors.spec import spec_of


def raising(error):
    def call(*_, **__):
        raise error

    return call


def test_running_out_of_memory_fails_only_that_op(double, rt):
    double.capacity = 1 << 16
    s = rt.spawn("cuda:0").session()
    for too_large in (s.ones((1 << 14,)) + 1, s.tensor(np.ones(1 << 14))):
        with pytest.raises(ta.OutOfMemory):
            too_large.get(WAIT)
    assert s.ones((8,)).sum().item() == 8


@pytest.mark.parametrize("need", ["snapshot", "capture", "another device"])
def test_a_pools_idle_blocks_make_room_for_others(double, rt, need):
    cp, values = double.cupy, np.arange(2048.0)
    double.capacity = 4 * values.nbytes
    s = rt.spawn("cuda:0").session()
    x, source = s.tensor(values), cp.asarray(values)
    s.ones((4096,), np.float64).get(WAIT)  # The GPU is now full, and half of it idle.
    s.sync(WAIT)
    assert double.used_bytes() == 2 * values.nbytes
    needs = {
        "snapshot": lambda: cp.from_dlpack(x),
        "capture": lambda: s.tensor(source),
        "another device": lambda: rt.spawn("cuda:0").session().tensor(values),
    }
    np.testing.assert_array_equal(needs[need]().get(), values)


@pytest.mark.parametrize("kept", [1, 600, 5000], ids="{}-elements".format)
def test_a_small_tensor_does_not_pin_a_large_idle_block(double, rt, kept):
    double.capacity = 8 * 20_000
    s = rt.spawn("cuda:0").session()
    s.ones((12_000,), np.float64).get(WAIT)
    s.sync(WAIT)
    small = s.ones((kept,), np.float64)
    assert s.ones((14_000,), np.float64).get(WAIT).sum() == 14_000
    assert small.get(WAIT).sum() == kept


def test_idle_blocks_make_room_for_a_users_cupy_code(double, rt):
    double.capacity = 1 << 16
    s = rt.spawn("cuda:0").session()
    s.ones((7000,), np.float64).get(WAIT)
    s.sync(WAIT)
    assert s.submit(lambda _: double.cupy.ndarray(4000, np.float64).size).result(WAIT) == 4000


@pytest.mark.parametrize("library", ["driver", "cuBLAS", "cuSOLVER"])
def test_idle_blocks_make_room_for_what_cuda_itself_needs(double, rt, monkeypatch, library):
    cp, double.capacity = double.cupy, 1 << 16
    s = rt.spawn("cuda:0").session()
    x = s.ones((2, 2))
    s.ones((7000,), np.float64).get(WAIT)  # The GPU is now nearly full, of idle memory.
    s.sync(WAIT)
    owner, name, error = {
        "driver": (cp.RawKernel, "__call__", cp.cuda.driver.CUDADriverError(2)),
        "cuBLAS": (cp, "matmul", type("CUBLASError", (RuntimeError,), {"status": 3})()),
        "cuSOLVER": (cp.linalg, "qr", type("CUSOLVERError", (RuntimeError,), {"status": 2})()),
    }[library]
    call = getattr(owner, name)

    def needing_room(*arguments, **options):
        if not double.has_room(1 << 15, 0):
            raise error
        return call(*arguments, **options)

    monkeypatch.setattr(owner, name, needing_room)
    assert (x @ x + x).get(WAIT).tolist() == [[3, 3], [3, 3]]
    q, r = s.qr(x)
    np.testing.assert_allclose((q @ r).get(WAIT), 1)


@pytest.mark.parametrize(("status", "expected"), [(3, ta.OutOfMemory), (2, ta.BackendError)])
def test_cublas_has_its_own_code_for_no_memory(double, rt, monkeypatch, status, expected):
    error = type("CUBLASError", (RuntimeError,), {"status": status})()
    monkeypatch.setattr(double.cupy, "matmul", raising(error))
    x = rt.spawn("cuda:0").session().ones((2, 2))
    with pytest.raises(expected):
        (x @ x).get(WAIT)
    assert x.sum().item() == 4


@pytest.mark.parametrize(
    "shapes",
    [((2**31, 1), (1,)), ((2, 2**31), (2**31,)), ((1,), (1, 2**31)), ((2**31, 1, 1), (1, 1))],
)
def test_a_product_too_long_for_cublas_is_refused(shapes):
    plan = plan_for(ops.MATMUL, (), False, *(spec_of(shape, FLOAT64) for shape in shapes))
    with pytest.raises(ta.BackendError, match="cuBLAS takes"):
        kernels.bind(plan)


@pytest.mark.parametrize("status", [810, 911], ids=["mps-client-ended", "external-device"])
def test_an_error_from_outside_the_gpu_can_be_sticky(double, rt, status):
    s = rt.spawn("cuda:0").session()
    double.fail_next_launch(status)
    with pytest.raises(ta.DeviceLost, match="only a new process recovers"):
        s.ones((4,)).get(WAIT)


def test_running_out_of_pinned_memory_fails_only_that_op(double, rt, monkeypatch):
    s, runtime = rt.spawn("cuda:0").session(), double.cupy.cuda.runtime
    x = s.ones((8,))
    with monkeypatch.context() as patch:
        patch.setattr(runtime, "hostAlloc", raising(runtime.CUDARuntimeError(2)))
        with pytest.raises(ta.OutOfMemory, match="fetch"):
            x.get(WAIT)
    assert x.get(WAIT).sum() == 8


@pytest.mark.parametrize("eagerness", [0, 1], ids=["found-by-watcher", "found-by-actor"])
def test_a_sticky_error_loses_the_device_for_good(double, rt, eagerness):
    double.eagerness = eagerness
    device, host = rt.spawn("cuda:0"), rt.spawn("cpu").session()
    s, bystander = device.session(), device.session()
    double.fail_next_launch(700)
    with pytest.raises(ta.DeviceLost, match="only a new process recovers"):
        (s.ones((4,)) + 1).get(WAIT)
    with pytest.raises(ta.DeviceLost, match="cudaErrorIllegalAddress"):
        bystander.ones((4,))
    with pytest.raises(ta.SessionEntryError, match=r"poisoned.*only a new process recovers"):
        device.session()
    with pytest.raises(ta.DeviceLost, match="only a new process recovers"):
        rt.spawn("cuda:0").session()
    assert host.ones((4,)).sum().item() == 4


def test_an_error_that_cuda_does_not_keep_fails_only_that_op(double, rt, monkeypatch):
    s, runtime = rt.spawn("cuda:0").session(), double.cupy.cuda.runtime
    with monkeypatch.context() as patch:
        patch.setattr(runtime, "memcpyAsync", raising(runtime.CUDARuntimeError(1)))
        with pytest.raises(ta.BackendError, match="cudaErrorInvalidValue"):
            s.tensor([1.0]).get(WAIT)
    assert s.tensor([2.0]).item() == 2


def check_missing(rt, message):
    with pytest.raises(ta.RuntimeStateError, match=message):
        rt.spawn("cuda:0")
    assert rt.spawn("auto").session().ones(()).memory == "host"
    assert gpus() == []


def test_spawn_says_that_cupy_is_missing(rt, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    check_missing(rt, r"CuPy, which is not installed; pip install 'tensact\[cuda12\]'")


@pytest.mark.parametrize(
    ("status", "driver", "message"),
    [
        (35, 0, "driver, and none is loaded"),
        (35, 11000, "update the driver"),
        (100, 13000, "no GPU"),
    ],
)
def test_spawn_says_that_the_driver_or_gpu_is_missing(
    double, rt, monkeypatch, status, driver, message
):
    runtime = double.cupy.cuda.runtime
    monkeypatch.setattr(runtime, "getDeviceCount", raising(runtime.CUDARuntimeError(status)))
    monkeypatch.setattr(runtime, "driverGetVersion", lambda: driver)
    check_missing(rt, message)


@pytest.mark.parametrize(
    "complaint",
    [
        "libnvrtc is not found",
        "Failed to find CUDA headers",
        "invalid value for --gpu-architecture",
    ],
)
def test_spawn_says_why_no_kernel_would_compile(double, rt, monkeypatch, complaint):
    monkeypatch.setattr(double.cupy.RawKernel, "compile", raising(RuntimeError(complaint)))
    check_missing(rt, rf"{complaint}.*CUDA Toolkit.*cupy-cuda13x\[ctk\]")


def test_each_gpu_is_probed_by_itself(double, rt, monkeypatch):
    def only_on_the_second(kernel):
        if double.cupy.cuda.runtime.getDevice() != 1:
            raise double.cupy.cuda.driver.CUDADriverError(209)  # No binary for this GPU.

    monkeypatch.setattr(double.cupy.RawKernel, "compile", only_on_the_second)
    with pytest.raises(ta.RuntimeStateError, match="cuda:0 cannot compile and load"):
        rt.spawn("cuda:0")
    assert rt.spawn("cuda:1").session().ones(()).memory == "device"
    assert len(gpus()) == 2
    assert double.cupy.cuda.runtime.getDevice() == 0


def test_a_gpu_that_is_full_for_now_is_not_taken_for_missing(double, rt, monkeypatch):
    no_memory = double.cupy.cuda.driver.CUDADriverError(2)
    monkeypatch.setattr(double.cupy.RawKernel, "compile", raising(no_memory))
    assert rt.spawn("auto").session().ones(()).memory == "device"


def test_spawn_names_the_gpus_that_exist(double, rt):
    with pytest.raises(ta.RuntimeStateError, match=r"cuda:2 does not exist.*cuda:0, cuda:1"):
        rt.spawn("cuda:2")
    for name in ("cuda:", "cuda:-1", "cuda:x", "gpu"):
        with pytest.raises(ta.InvalidArgument, match="cuda:<index>"):
            rt.spawn(name)
    assert rt.spawn("auto").session().ones(()).memory == "device"
    assert len(gpus()) == 2


def test_aspawn_probes_off_the_event_loop(double, rt, monkeypatch):
    threads = []

    def count():
        threads.append(threading.current_thread())
        return 1

    monkeypatch.setattr(double.cupy.cuda.runtime, "getDeviceCount", count)

    async def main():
        session = await (await rt.aspawn("auto")).asession()
        return await session.ones((3,)).sum()

    assert asyncio.run(main()) == 3
    assert threads
    assert threading.current_thread() not in threads
