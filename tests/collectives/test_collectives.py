import functools
import os
import signal
import threading

import ml_dtypes
import numpy as np
import pytest

import tensact as ta
from tensact.collectives import all_gather, all_reduce, broadcast

DTYPES = ["bool", "int8", "uint64", "float16", ml_dtypes.bfloat16, "float32", "complex128"]
SHAPES = [(), (0, 3), (5,), (3, 4)]
WAIT = 60


@pytest.fixture(params=["whole", "in pieces"])
def _either_way(request, monkeypatch):
    if request.param == "in pieces":
        monkeypatch.setattr(ta.collectives, "MIN_PIECE_BYTES", 1)
        monkeypatch.setattr(ta.collectives, "MIN_PIECE_BYTES_IN_WORKERS", 1)


either_way = pytest.mark.usefixtures("_either_way")


@pytest.fixture
def placed(rt, device):
    """Two on the placement under test and one in the app, so that transfers of each kind occur."""
    return [device.session(), rt.spawn("cpu").session(), device.session()]


@pytest.fixture
def sessions(rt):
    """The same mix with a worker process, for what does not depend on the kind of worker."""
    device = rt.spawn("cpu", placement="process")
    return [device.session(), rt.spawn("cpu").session(), device.session()]


def samples(count, shape, dtype):
    rng = np.random.default_rng(0)
    return [np.asarray(rng.uniform(0, 120, shape)).astype(dtype) for _ in range(count)]


def upload(sessions, arrays):
    return [session.tensor(array) for session, array in zip(sessions, arrays, strict=True)]


def assert_everywhere(results, sessions, expected):
    assert [result.session for result in results] == sessions
    for result in results:
        got = result.get(WAIT)
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        assert got.tobytes() == expected.tobytes()


def assert_all_match_numpy(sessions, arrays):
    tensors = upload(sessions, arrays)
    assert_everywhere(broadcast(tensors[-1], sessions), sessions, arrays[-1])
    assert_everywhere(all_gather(tensors), sessions, np.stack(arrays))
    assert_everywhere(all_reduce(tensors), sessions, functools.reduce(np.add, arrays))


def test_the_module_comes_with_the_package():
    assert sorted(ta.collectives.__all__) == ["all_gather", "all_reduce", "broadcast"]


@either_way
def test_every_dtype_and_shape_matches_numpy(placed):
    for dtype in DTYPES:
        for shape in SHAPES:
            assert_all_match_numpy(placed, samples(3, shape, dtype))


@either_way
def test_large_tensors_cross_mixed_placements_through_tiny_queues(rt, placement):
    places = (placement, "process", "thread", placement)
    sessions = [rt.spawn("cpu", placement=each).session(max_pending_ops=1) for each in places]
    assert_all_match_numpy(sessions, samples(4, (300, 400), "float32"))


@either_way
def test_the_sum_runs_left_to_right(sessions):
    # Each column loses its 1 under a different order of addition.
    arrays = list(np.array([[1e30, 1, 1e30], [-1e30, 1e30, 1], [1, -1e30, -1e30]], "float32"))
    tensors = upload(sessions, arrays)
    assert_everywhere(all_reduce(tensors), sessions, np.array([1, 0, 0], "float32"))
    assert_everywhere(all_reduce(tensors[::-1]), sessions[::-1], np.array([0, 1, 0], "float32"))


@either_way
def test_views_are_read_and_the_source_need_not_take_part(sessions):
    arrays = samples(3, (4, 6), "float64")
    views, twins = [t.T[::-2] for t in upload(sessions, arrays)], [a.T[::-2] for a in arrays]
    assert_everywhere(broadcast(views[0], iter(sessions[1:])), sessions[1:], twins[0])
    assert_everywhere(all_gather(iter(views)), sessions, np.stack(twins))
    assert_everywhere(all_reduce(tuple(views)), sessions, twins[0] + twins[1] + twins[2])


@either_way
def test_results_alias_neither_the_inputs_nor_each_other(placed):
    for group, frozen in [(placed, False), (placed, True), (placed[:1], False)]:
        inputs = [session.ones(4) for session in group]
        inputs = [each.freeze() for each in inputs] if frozen else inputs
        results = [*broadcast(inputs[0], group), *all_gather(inputs), *all_reduce(inputs)]
        for mark, result in enumerate(results):
            result[...] = 10 + mark
        assert [set(r.get(WAIT).flat) for r in results] == [{10 + i} for i in range(len(results))]
        assert_everywhere(inputs, group, np.ones(4))


@either_way
def test_calls_wait_for_no_session_and_see_no_later_write(sessions):
    gate = threading.Event()
    tensors = [session.ones(4) for session in sessions]
    sessions[1].submit(lambda _: gate.wait(WAIT))
    try:
        copies = broadcast(tensors[1], sessions)
        stacks, sums = all_gather(tensors), all_reduce(tensors)
        for tensor in tensors:
            tensor[...] = 7
        assert not any(result.done() for result in (*copies, *stacks, *sums))
    finally:
        gate.set()
    assert_everywhere(copies, sessions, np.ones(4))
    assert_everywhere(stacks, sessions, np.ones((3, 4)))
    assert_everywhere(sums, sessions, np.full(4, 3.0))


@pytest.mark.parametrize(("size", "at"), [(4, 2), (4, 0), (0, 0)])
@either_way
def test_a_failed_input_fails_every_result(sessions, size, at):
    tensors = [session.ones(size) for session in sessions]
    sessions[at].submit(lambda *_: 1 / 0, tensors[at], writes=tensors[at])
    for result in (*broadcast(tensors[at], sessions), *all_gather(tensors), *all_reduce(tensors)):
        with pytest.raises(ta.BackendError, match="division by zero"):
            result.get(WAIT)


def test_a_large_sum_spreads_its_traffic_and_keeps_its_bits(rt, monkeypatch):
    sessions = [rt.spawn("cpu").session() for _ in range(4)]
    arrays = samples(4, (2049, 2049), "float32")
    moved, to = dict.fromkeys(sessions, 0), ta.Tensor.to

    def counted(tensor, target):
        for session in (tensor.session, target):
            moved[session] += tensor.size
        return to(tensor, target)

    monkeypatch.setattr(ta.Tensor, "to", counted)
    results = all_reduce(upload(sessions, arrays))
    assert_everywhere(results, sessions, functools.reduce(np.add, arrays))
    # One session that summed it all would move six times a tensor.
    assert [round(each / arrays[0].size, 3) for each in moved.values()] == [3] * 4


@either_way
def test_only_the_first_back_end_adds_if_they_differ(rt):
    class Careless(ta.BackendSession):
        def add(self, x, y, **options):
            return self.subtract(x, y, **options)

    class Backend:
        def with_backend_session(self, fn):
            return ta.CpuBackend().with_backend_session(lambda inner: fn(Careless(inner)))

    sessions = [rt.spawn(device).session() for device in ("cpu", Backend(), "cpu")]
    assert_everywhere(all_reduce([s.ones(6) for s in sessions]), sessions, np.full(6, 3.0))


@either_way
@pytest.mark.parametrize("at", [0, 1, 2])
def test_a_part_that_is_lost_fails_every_result(rt, at):
    sessions = [rt.spawn(placement="process" if i == at else "thread").session() for i in range(3)]
    tensors, pid = [session.ones(9) for session in sessions], sessions[at].device.pid
    sessions[at].submit(lambda _: threading.Event().wait(WAIT))
    results = all_reduce(tensors)
    os.kill(pid, signal.SIGKILL)
    for result in results:
        with pytest.raises(ta.DeviceLost):
            result.get(WAIT)


def test_float8_can_be_moved(sessions):
    arrays = samples(3, (5,), ml_dtypes.float8_e4m3fn)
    tensors = upload(sessions, arrays)
    assert_everywhere(broadcast(tensors[0], sessions), sessions, arrays[0])
    assert_everywhere(all_gather(tensors), sessions, np.stack(arrays))


def test_wrong_input_is_refused_with_nothing_queued(rt, sessions):
    a, b, closed = sessions
    x, y, gone = (session.ones(3) for session in sessions)
    longer, narrower = b.ones(4), b.ones(3, "float32")
    eights = [session.ones(3, ml_dtypes.float8_e5m2) for session in (a, b)]
    closed.close()
    cases = [
        (broadcast, (x, []), ta.InvalidArgument, "empty"),
        (broadcast, (x, [b, a, b]), ta.InvalidArgument, "more than once"),
        (broadcast, (x, b), ta.InvalidArgument, "list of Sessions, not Session"),
        (broadcast, (x, np.array(1)), ta.InvalidArgument, "list of Sessions, not ndarray"),
        (broadcast, (x, [b, b.device]), ta.InvalidArgument, "item 1 must be a Session"),
        (broadcast, (np.ones(3), [b]), ta.InvalidArgument, "expected a Tensor"),
        (broadcast, (x, [b, closed]), ta.RuntimeStateError, "closed"),
        (broadcast, (gone, [a, b]), ta.RuntimeStateError, "closed"),
        (all_reduce, (eights,), ta.Unsupported, "float8_e5m2"),
    ]
    for collective in (all_gather, all_reduce):
        cases += [
            (collective, ([],), ta.InvalidArgument, "empty"),
            (collective, (x,), ta.InvalidArgument, "list of Tensors, not Tensor"),
            (collective, ([x, 1.0],), ta.InvalidArgument, "item 1 must be a Tensor"),
            (collective, ([x, y, x],), ta.InvalidArgument, "more than once"),
            (collective, ([x, longer],), ta.ShapeMismatch, r"\(4,\), not \(3,\)"),
            (collective, ([x, narrower],), ta.DTypeMismatch, "float32, not float64"),
            (collective, ([x, y, gone],), ta.RuntimeStateError, "closed"),
        ]

    def completed():
        a.sync(WAIT)
        b.sync(WAIT)
        return {each.name: each.completed_ops for each in rt.stats().sessions}

    before = completed()
    for collective, arguments, error, message in cases:
        with pytest.raises(error, match=message):
            collective(*arguments)
    assert completed() == before
