"""On CUDA a recording runs as fused loops, and as one graph where all its launches are ours."""

import threading

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse
import test_random_recordings as random_recordings
from stream_control import launched

import tensact as ta
from tensact.backends.cuda import generated, graphs, launch
from tensact.backends.system import process_role

START = np.arange(8.0)
# What marks the lines of a random program that go to CuPy.
FOR_CUPY = ["@", "sort", "cumsum", "[[", "hypot", "arange", "> 2]"]
GRAPH_SEEDS = [3, 4, 5, 11]


@pytest.fixture(autouse=True)
def as_in_a_worker(monkeypatch):
    monkeypatch.setattr(process_role, "is_worker", True)


@pytest.fixture
def gpu_session(rt, cuda):
    return rt.spawn(cuda).session()


@pytest.fixture
def doubled(rt, double):
    return rt.spawn("cuda:0").session()


@pytest.fixture
def captures(monkeypatch):
    """Each graph that CUDA has given, on a GPU or on the double."""
    found, capture = [], graphs._captured
    monkeypatch.setattr(graphs, "_captured", lambda x: found.append(capture(x)) or found[-1])
    return found


def smooth(x, rate):
    """Each round is a stage of its own, and all are the same loop."""
    for _ in range(6):
        x = x[::-1] * rate + x
    return x


def count_up(s, limit):
    return s.while_loop(lambda n: n < limit, lambda n: n + 1, 0)


def test_calls_in_flight_keep_their_own_inputs_numbers_and_results(gpu_session, captures):
    s, rates = gpu_session, [1.0, 1.0, -2.0, 0.0, -0.0, 3.0]
    recorded = s.record(smooth, START, 1.0)
    results = [recorded(s.tensor(START + at), rate) for at, rate in enumerate(rates)]
    for at, (result, rate) in enumerate(zip(results, rates, strict=True)):
        np.testing.assert_array_equal(result.get(), smooth(START + at, rate))
    assert len(captures) == 1


def test_nothing_is_captured_beside_the_apps_own_threads(gpu_session, captures, monkeypatch):
    monkeypatch.setattr(process_role, "is_worker", False)
    got = gpu_session.record(smooth, START, 1.0)(START, 0.5)
    assert (got.tolist(), captures) == (smooth(START, 0.5).tolist(), [])


def test_a_later_call_is_one_graph_launch_between_copies_and_does_not_wait(doubled, double):
    recorded, x = doubled.record(smooth, START, 1.0), doubled.tensor(START)
    recorded(x, 2.0).get()
    double.hold()
    before = double.launches.copy(), double.copies.copy()
    result = recorded(x, 2.0)
    launched(doubled)
    assert sorted((double.launches - before[0]).values()) == [2, 6]
    assert (double.graph_launches, double.copies) == (2, before[1])
    double.release()
    np.testing.assert_array_equal(result.get(), smooth(START, 2.0))


def test_numbers_of_every_kind_reach_a_graph(gpu_session, captures):
    def step(n, h, z, big, half, turn):
        return n + big, h * half, z * turn

    def twice(n, h, z, *numbers):
        return gpu_session.while_loop(
            lambda x: x[0] < 2, lambda x: (x[0] + 1, *step(*x[1:], *numbers)), (0, n, h, z)
        )[1:]

    start = [np.ones((), dtype) for dtype in ("uint64", ml_dtypes.bfloat16, "complex64")]
    recorded = gpu_session.record(twice, *start, 1, 1.0, 1j)
    for big, half, turn in (2**63 + 1, 0.5, 1j), (5, -3.0, 2 + 0j):
        got = [x.item() for x in recorded(*start, big, half, turn)]
        assert got == [(1 + 2 * big) % 2**64, half**2, turn**2]
    assert len(captures) == 1


def test_a_sparse_solve_is_one_graph(gpu_session, captures):
    s, dense = gpu_session, 4 * np.eye(8) - np.eye(8, k=1)
    a, b = s.sparse(scipy.sparse.csr_array(dense)), s.tensor(START)
    x = s.while_loop(lambda x: abs(b - a @ x).max() > 1e-12, lambda x: x + (b - a @ x) / 4, b)
    np.testing.assert_allclose(x.get(), np.linalg.solve(dense, START))
    assert len(captures) == 1


@pytest.mark.parametrize(
    ("line", "count"),
    [
        ("a @ x", 1),
        ("s.astype(a32 @ s.astype(x, 'f4'), 'f8')", 1),
        ("x + x @ x", 1),
        ("a.T @ x", 0),
        ("a @ x[::-1]", 0),
        ("x @ m", 0),
        ("np.sin(x * 1j).imag * 0 + x", 0),
    ],
)
def test_only_steps_that_leave_cupy_no_work_are_captured(gpu_session, captures, line, count):
    s, dense = gpu_session, np.eye(8, k=1)
    sparse = scipy.sparse.csr_array(dense)
    ours = {"s": s, "a": s.sparse(sparse), "a32": s.sparse(sparse.astype("f4"))}
    theirs = {"s": np, "a": dense, "a32": dense}

    def step(names, x):
        return eval(line, names | {"np": np, "x": x})

    ours["m"], theirs["m"] = s.tensor(dense), dense
    _, x = s.while_loop(lambda x: x[0] < 2, lambda x: (x[0] + 1, step(ours, x[1])), (0, START))
    np.testing.assert_array_equal(x.get(), step(theirs, step(theirs, START)))
    assert len(captures) == count


def test_a_loop_launches_its_graph_once_for_each_iteration(doubled, double):
    assert (count_up(doubled, 0).item(), double.graph_launches) == (0, 0)
    assert (count_up(doubled, 9).item(), double.graph_launches) == (9, 9)


def test_cancel_stops_a_graph_between_iterations(gpu_session, captures, eventually):
    result = count_up(gpu_session, 2**62)
    eventually(lambda: captures)
    assert result.cancel()
    with pytest.raises(ta.Cancelled):
        result.get(20)
    assert count_up(gpu_session, 3).item() == 3


def test_library_calls_run_between_fused_loops_and_their_failures_are_the_calls(
    gpu_session, captures
):
    def step(x, a):
        return np.linalg.inv(a) @ (a @ smooth(x, 2.0))

    recorded = gpu_session.record(step, START, np.eye(8))
    with pytest.raises(np.linalg.LinAlgError):
        recorded(START, np.ones((8, 8))).get()
    np.testing.assert_allclose(recorded(START, 2 * np.eye(8)).get(), smooth(START, 2.0))
    assert not captures


def test_frozen_borrowed_and_failed_inputs(gpu_session):
    s, other = gpu_session, gpu_session.device.session()
    recorded = s.record(smooth, START, 1.0)
    results = [recorded(x.to(s), 2.0) for x in (other.tensor(START).freeze(), other.tensor(START))]
    other.full(8, np.nan).get()
    for result in results:
        np.testing.assert_array_equal(result.get(), smooth(START, 2.0))
    with pytest.raises(np.linalg.LinAlgError):
        recorded(np.linalg.inv(s.ones((8, 8)))[0], 2.0).get()


@pytest.mark.parametrize("why", ["fusion=False", "memory_limit", "large", "too many loops"])
def test_where_it_is_no_graph(double, monkeypatch, why):
    if why == "large":
        monkeypatch.setattr(graphs, "MAX_GRAPH_BYTES", 2 * START.nbytes)
    if why == "too many loops":
        monkeypatch.setattr(generated, "_compiled", set())
        monkeypatch.setattr(generated, "MAX_COMPILED_LOOPS", 0)
    with ta.Runtime(fusion=why != "fusion=False") as runtime:
        s = runtime.spawn("cuda:0").session(memory_limit=300 if why == "memory_limit" else None)
        x = s.tensor(START)
        np.testing.assert_array_equal(s.record(smooth, x, 1.0)(x, 2.0).get(), smooth(START, 2.0))
        assert (double.graph_launches, double.launches.total()) == (0, 6 if why == "large" else 12)
        if why == "memory_limit":
            with pytest.raises(ta.OutOfMemory):
                s.record(lambda x: [x + n for n in range(4)], x)(x)[0].get()


def during_capture(monkeypatch, action):
    """Runs `action` on another thread, before each captured launch."""
    launch_once = launch.Program.launch_once

    def interrupted(*arguments):
        thread = threading.Thread(target=action)
        thread.start()
        thread.join(20)
        launch_once(*arguments)

    monkeypatch.setattr(launch.Program, "launch_once", interrupted)


def test_other_sessions_allocate_and_wait_during_a_capture(gpu_session, captures, monkeypatch):
    other, seen = gpu_session.device.session(), []
    during_capture(monkeypatch, lambda: seen.append(other.ones(5000 << len(seen))[0].item()))
    result = gpu_session.record(smooth, START, 1.0)(START, 2.0)
    np.testing.assert_array_equal(result.get(), smooth(START, 2.0))
    assert (seen, len(captures)) == ([1] * 6, 1)


def test_a_spoiled_capture_is_not_tried_again(gpu_session, captures, monkeypatch):
    import cupy

    refusals = []

    def wait_for_the_gpu():
        try:
            cupy.cuda.Device(0).synchronize()
        except cupy.cuda.runtime.CUDARuntimeError as error:
            refusals.append(error.status)

    during_capture(monkeypatch, wait_for_the_gpu)
    recorded = gpu_session.record(smooth, START, 1.0)
    for rate in 2.0, 3.0:
        np.testing.assert_array_equal(recorded(START, rate).get(), smooth(START, rate))
    assert (refusals, captures) == ([900], [])


def test_a_graphs_memory_is_counted_and_goes_with_the_recording_or_the_session(
    rt, doubled, double, eventually
):
    recorded = doubled.record(smooth, START, 1.0)
    recorded(START, 2.0).get()
    # The input, two buffers that the rounds take in turn, and each round's number.
    eventually(lambda: rt.stats().sessions[0].live_bytes == 3 * START.nbytes + 6 * 8)
    double.hold()
    result = recorded(START, 3.0)
    del recorded
    doubled.full(8, np.nan)
    launched(doubled)
    double.release()
    np.testing.assert_array_equal(result.get(), smooth(START, 3.0))
    del result
    eventually(lambda: double.used_bytes() == 0)
    recorded = doubled.record(smooth, START, 1.0)
    recorded(START, 2.0).get()
    doubled.close()
    assert double.used_bytes() == 0


def test_a_fault_in_a_graph_loses_the_device(doubled, double):
    recorded, x = doubled.record(smooth, START, 1.0), doubled.tensor(START)
    recorded(x, 2.0).get()
    double.fail_next_launch()
    with pytest.raises(ta.DeviceLost):
        recorded(x, 2.0).get()


def test_random_programs_as_graphs(gpu_session, captures, monkeypatch):
    for name in "MAKERS", "WRITES":
        lines = getattr(random_recordings, name)
        ours = [x for x in lines if not any(word in x for word in FOR_CUPY)]
        monkeypatch.setattr(random_recordings, name, ours)
    for seed in GRAPH_SEEDS:
        random_recordings.check(gpu_session, seed)
    assert len(captures) == len(GRAPH_SEEDS)
