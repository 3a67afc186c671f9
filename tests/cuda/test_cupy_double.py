"""The double is as awkward as it claims, or the tests that lean on it would prove nothing."""

import threading

import numpy as np
import pytest
from cupy_double import POISON

BLOCK_SUM = """
extern "C" __global__ void block_sum(const float *x, float *out) {
    __shared__ float part[64];
    part[threadIdx.x] = x[blockIdx.x * blockDim.x + threadIdx.x];
    for (unsigned half = 32; half; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) part[threadIdx.x] += part[threadIdx.x + half];
    }
    if (threadIdx.x == 0) out[blockIdx.x] = part[0];
}
"""


@pytest.fixture
def cupy(double):
    double.eagerness = 0
    return double.cupy


def two_streams(cupy):
    return cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)


def take_hazards(double):
    double.drain()
    found, double.hazards[:] = " ".join(double.hazards), []
    return found


def test_kernels_run_with_barriers_and_shared_memory(cupy):
    values = np.arange(192, dtype=np.float32)
    x, out = cupy.asarray(values), cupy.ndarray(3, np.float32)
    cupy.RawKernel(BLOCK_SUM, "block_sum")((3,), (64,), (x, np.uint64(out.data.ptr)))
    np.testing.assert_array_equal(out.get(), values.reshape(3, 64).sum(axis=1))


@pytest.mark.parametrize("neighbour", ["threadIdx.x + 1", "threadIdx.x + 63"])
def test_a_missing_barrier_shows_whichever_way_a_thread_reads(cupy, neighbour):
    source = f"""extern "C" __global__ void k(int *out) {{
        __shared__ int part[64];
        part[threadIdx.x] = blockIdx.x + 1;
        const int seen = part[({neighbour}) % 64];
        if (threadIdx.x == 32) out[blockIdx.x] = seen;
    }}"""
    out = cupy.ndarray(2, np.int32)
    cupy.RawKernel(source, "k")((2,), (64,), (out,))
    assert out.get().tolist() != [1, 2]


@pytest.mark.parametrize(
    ("body", "hazard"),
    [
        ("x[128] = 1;", "outside an allocation"),
        ("*(float *)((char *)x + 2) = 1;", "misaligned"),
        ("if (threadIdx.x) __syncthreads();", "barrier"),
    ],
)
def test_a_faulty_kernel_is_a_hazard(double, cupy, body, hazard):
    x = cupy.ndarray(128, np.float32)
    cupy.RawKernel(f'extern "C" __global__ void k(float *x) {{ {body} }}', "k")((1,), (2,), (x,))
    assert hazard in take_hazards(double)


def test_an_argument_of_the_wrong_size_is_refused(double, cupy):
    with pytest.raises(cupy.cuda.driver.CUDADriverError):
        cupy.RawKernel(BLOCK_SUM, "block_sum")((1,), (64,), (np.uint64(0), np.int32(0)))
    assert "[8, 8] bytes, not [8, 4]" in take_hazards(double)


@pytest.mark.parametrize("waits", [True, False])
def test_only_an_event_orders_two_streams(double, cupy, waits):
    first, second = two_streams(cupy)
    with first:
        x = cupy.asarray(np.ones(4, np.uint8))
    if waits:
        second.wait_event(first.record())
    with second:
        assert x.get().tolist() == [1 if waits else POISON] * 4
    assert ("races" in take_hazards(double)) != waits


def test_a_freed_block_is_poisoned_and_reused_under_a_late_reader(double, cupy):
    first, second = two_streams(cupy)
    with first:
        x = cupy.asarray(np.ones(4, np.uint8))
    second.wait_event(first.record())
    with second:
        late = x.copy()
    address = x.data.ptr
    del x
    with first:
        assert cupy.cuda.alloc(4).ptr == address
    first.synchronize()
    with second:
        assert late.get().tolist() == [POISON] * 4
    assert "freed block" in take_hazards(double)


def test_the_pool_splits_an_idle_block_and_then_cannot_free_it(double, cupy):
    double.capacity = 8192
    cupy.cuda.alloc(6144)
    piece = cupy.cuda.alloc(8)
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        cupy.cuda.alloc(7168)
    del piece
    assert cupy.cuda.alloc(7168).ptr


def test_a_copy_reads_pinned_memory_late(double, cupy):
    runtime, x = cupy.cuda.runtime, cupy.ndarray(4, np.uint8)
    pinned = runtime.hostAlloc(4, 0)
    runtime.memcpyAsync(x.data.ptr, pinned, 4, runtime.memcpyHostToDevice, 0)
    double.block_at(pinned).bytes[:] = 7
    assert x.get().tolist() == [7] * 4
    assert "overwrote" in take_hazards(double)


def test_a_held_stream_finishes_only_once_released(double, cupy):
    stream, _ = two_streams(cupy)
    double.hold(stream)
    event = stream.record()
    assert not any(event.done for _ in range(100))
    double.release(stream)
    assert any(event.done for _ in range(100))


def test_the_current_device_and_stream_are_per_thread(cupy):
    seen = []

    def look():
        seen.append((cupy.cuda.Device().id, cupy.cuda.get_current_stream().ptr))

    with cupy.cuda.Device(1), cupy.cuda.Stream() as stream:
        thread = threading.Thread(target=look)
        thread.start()
        thread.join(10)
        look()
    assert seen == [(0, 0), (1, stream.ptr)]


def test_a_sticky_error_shows_late_and_stays(double, cupy):
    x = cupy.ndarray(4, np.uint8)
    double.fail_next_launch()
    x.fill(0)
    for _ in range(2):
        with pytest.raises(cupy.cuda.runtime.CUDARuntimeError, match="IllegalAddress"):
            cupy.cuda.Device().synchronize()
    assert not cupy.cuda.Stream.null.done


def capture_a_sum(cupy, stream, x, out, meanwhile=lambda: None):
    with stream:
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeThreadLocal)
        cupy.RawKernel(BLOCK_SUM, "block_sum")((1,), (64,), (x, out))
        meanwhile()
        return stream.end_capture()


def test_a_graph_runs_only_when_launched_and_needs_its_memory(cupy, double):
    stream, _ = two_streams(cupy)
    with stream:
        x, out = cupy.ones(64, np.float32), cupy.zeros(1, np.float32)
        graph = capture_a_sum(cupy, stream, x, out)
        assert out.get() == 0
        graph.launch()
        assert (out.get(), take_hazards(double)) == (64, "")
        del x
        reused = cupy.ones(64, np.float32)
        graph.launch()
    assert "freed since its capture" in take_hazards(double)
    del reused


@pytest.mark.parametrize(
    "call",
    ["cuda.Memory(8)", "cuda.PinnedMemory(8)", "cuda.Event().synchronize()", "cuda.Event().done",
     "cuda.get_current_stream().synchronize()", "cuda.Device().synchronize()"],
)  # fmt: skip
def test_a_forbidden_call_fails_and_spoils_a_capture(cupy, call):
    error = cupy.cuda.runtime.CUDARuntimeError
    x, out = cupy.ones(64, np.float32), cupy.zeros(1, np.float32)

    def forbidden():
        with pytest.raises(error, match="900"):
            eval(call, {"cuda": cupy.cuda})

    with pytest.raises(error, match="901"):
        capture_a_sum(cupy, two_streams(cupy)[0], x, out, forbidden)
