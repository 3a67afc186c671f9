"""Arrays to and from other GPU libraries, and those lent to a user's function."""

import numpy as np
import pytest
from stream_control import WAIT, CudaArrayInterface, DLPack, launched

import tensact as ta

VALUES = np.arange(12.0).reshape(3, 4)
PRODUCERS = {"cupy": None, "dlpack": DLPack, "interface": CudaArrayInterface}


@pytest.fixture
def cp(cuda):
    import cupy

    return cupy


@pytest.fixture
def on_gpu(cuda, rt):
    return rt.spawn(cuda).session()


def raw(backend, array):
    return ta.with_cuda_session(backend.native_session(), lambda cuda: cuda.raw(array))


@pytest.mark.parametrize("producer", PRODUCERS.values(), ids=PRODUCERS)
@pytest.mark.parametrize("target", ["cuda:0", "cpu"])
def test_a_producer_may_overwrite_its_array_at_once(cp, rt, producer, target):
    s, stream = rt.spawn(target).session(), cp.cuda.Stream(non_blocking=True)
    with stream:
        x = cp.asarray(VALUES)[::-1, 1::2]
        if producer is None:
            y = s.tensor(x, np.float32)
            assert cp.cuda.get_current_stream() == stream
    if producer is not None:
        y = s.tensor(producer(x, stream), np.float32)
    with stream:
        x.fill(-1)
    stream.synchronize()
    np.testing.assert_array_equal(y.get(WAIT), VALUES[::-1, 1::2].astype(np.float32), strict=True)


def test_a_cupy_array_is_taken_without_waiting_or_the_host(double, rt):
    cp, s = double.cupy, rt.spawn("cuda:0").session()
    with cp.cuda.Device(1):
        stream = cp.cuda.Stream(non_blocking=True).use()
        double.hold(stream)
        x = cp.asarray(VALUES)
    y = s.tensor(x)
    launched(s)
    assert (cp.cuda.Device().id, y.done(), dict(double.copies)) == (0, False, {"peer": 1})
    double.release()
    np.testing.assert_array_equal(y.get(WAIT), VALUES)


@pytest.mark.parametrize("shape", [(), (0, 3)])
def test_rank_0_and_empty_arrays_go_in_and_out(cp, on_gpu, shape):
    values = np.full(shape, 7, np.int16)
    result = cp.from_dlpack(on_gpu.tensor(cp.asarray(values))).get()
    np.testing.assert_array_equal(result, values, strict=True)


def test_bad_gpu_input_is_refused_at_the_call(cp, on_gpu):
    with pytest.raises(ta.DTypeMismatch, match="imaginary"):
        on_gpu.tensor(cp.asarray(VALUES + 1j), np.float32)
    memory = cp.cuda.alloc(64)
    with pytest.raises(ta.InvalidArgument, match="aligned"):
        on_gpu.tensor(cp.ndarray((4,), np.float32, memory + 1))


def test_a_host_producer_with_only_dlpack_is_read(session):
    class Producer:
        __dlpack__, __dlpack_device__ = VALUES.__dlpack__, VALUES.__dlpack_device__

    np.testing.assert_array_equal(session.tensor(Producer()).get(WAIT), VALUES)


def test_dlpack_gives_a_device_snapshot_that_outlives_the_runtime(cp, rt, on_gpu):
    x = on_gpu.tensor(VALUES)
    assert (x.memory, x.__dlpack_device__()) == ("device", (2, 0))
    snapshot, scribbled = cp.from_dlpack(x.T), cp.from_dlpack(x)
    scribbled.fill(0)
    cp.cuda.get_current_stream().synchronize()
    np.testing.assert_array_equal(np.from_dlpack(x, device="cpu"), VALUES)
    with pytest.raises(BufferError, match="DLPack device"):
        x.__dlpack__(dl_device=(2, 5))
    x += 1
    rt.close(WAIT)
    np.testing.assert_array_equal(snapshot.get(), VALUES.T)


def test_a_dropped_snapshot_is_not_reused_under_its_reader(double, rt):
    cp, s = double.cupy, rt.spawn("cuda:0").session()
    double.eagerness = 0
    x = s.tensor(VALUES)
    with cp.cuda.Stream(non_blocking=True):
        copy = cp.from_dlpack(x).copy()
        (x + 1).get(WAIT)
        np.testing.assert_array_equal(copy.get(), VALUES)


def test_submit_writes_only_what_it_was_lent_for_writing(on_gpu):
    x = on_gpu.tensor(VALUES)
    with pytest.raises(ta.InvalidArgument, match="read-only"):
        on_gpu.submit(lambda b, x: b.assign(b.reshape(x, (12,)), 0.0), x).result(WAIT)
    row = x[1]
    on_gpu.submit(lambda b, row: raw(b, row).fill(-1), row, writes=row)
    np.testing.assert_array_equal(x.get(WAIT), np.where([[0], [1], [0]], -1, VALUES))


@pytest.mark.parametrize("frozen", [False, True])
def test_a_result_never_aliases_a_tensor(cp, on_gpu, frozen):
    x = on_gpu.tensor(VALUES)
    x = x.freeze() if frozen else x
    result = on_gpu.submit(lambda b, x: {"raw": [raw(b, x)[1]], "lent": x}, x).result(WAIT)
    np.testing.assert_array_equal(result["raw"][0].get(), VALUES[1])
    result["raw"][0].fill(0)
    cp.cuda.get_current_stream().synchronize()
    on_gpu.submit(lambda b: b.assign(result["lent"], 0.0)).result(WAIT)
    np.testing.assert_array_equal(x.get(WAIT), VALUES)


def test_a_kept_view_is_cut_off_from_its_tensor(on_gpu):
    x, kept = on_gpu.tensor(VALUES), []
    on_gpu.submit(lambda b, x: kept.append(raw(b, x)), x)
    x += 1
    np.testing.assert_array_equal(x.get(WAIT), VALUES + 1)
    np.testing.assert_array_equal(kept[0].get(), VALUES)


def test_lending_copies_nothing(double, rt):
    s = rt.spawn("cuda:0").session()
    shape = s.submit(lambda b, x: raw(b, x).shape, s.tensor(VALUES).T).result(WAIT)
    assert (shape, dict(double.launches)) == ((4, 3), {})


def test_another_gpus_array_is_out_of_reach(double, rt):
    s, t = rt.spawn("cuda:0").session(), rt.spawn("cuda:1").session()
    array = s.submit(lambda b: b.ones((2,))).result(WAIT)
    with pytest.raises(ta.RuntimeStateError, match="cannot reach"):
        t.submit(lambda b: b.negative(array)).result(WAIT)
