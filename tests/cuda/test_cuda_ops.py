"""What the shared suite cannot see: waits, launches, and work for several blocks or passes."""

import itertools

import numpy as np
import pytest

import tensact as ta
from tensact.backends.cuda import launch
from tensact.tensors.errors import IndexOutOfRange

WAIT = 60
ROWS = {
    "update_window_dims": (1,),
    "inserted_window_dims": (0,),
    "scatter_dims_to_operand_dims": (0,),
}


@pytest.fixture
def s(cuda, rt):
    return rt.spawn(cuda).session()


def host_waits(double, s, program):
    """How often `program(backend, x, indices)` made the host wait."""

    def count(backend, *arrays):
        before = double.host_syncs.total()
        program(backend, *arrays)
        return double.host_syncs.total() - before

    x, indices = s.tensor(np.ones((4, 4), np.float32)), s.tensor([[1], [3]])
    s.sync(WAIT)
    return s.submit(count, x, indices).result(WAIT)


def test_only_a_take_by_device_indices_waits(double, rt):
    def others(b, x, indices):
        start = b.get_element(indices, 0)
        b.gather(
            x,
            indices,
            offset_dims=1,
            collapsed_slice_dims=0,
            start_index_map=0,
            slice_sizes=(1, 4),
        )
        b.scatter_add(x, indices, b.dynamic_slice(x, [start, 0], (2, 4)), **ROWS)
        b.dynamic_update_slice(x, x, [start, start])
        b.dot_general(x, x, ((0, 1), ((), ())), alpha=2, beta=3, out=b.tril(x))
        b.argmax(b.layer_norm(b.softmax(b.gelu(b.concat([x, x])))))
        b.qr(b.cumulative_sum(b.atan2(x, 1), axis=0, include_initial=True))
        b.stack([b.diagonal(b.embed_diagonal(b.arange(4))), b.take(b.triu(x), 1, 0)])
        b.take(b.pad(x, (1, 1), (1, 1), value=b.mean(x)), -2)

    s = rt.spawn("cuda:0").session()
    assert host_waits(double, s, others) == 0
    assert host_waits(double, s, lambda b, x, indices: b.take(x, indices)) == 1


def test_a_take_by_host_indices_is_launched_on_a_stream_that_stands_still(double, rt, eventually):
    s = rt.spawn("cuda:0").session()
    x = s.arange(5)
    s.sync(WAIT)
    double.hold()
    try:
        taken = s.take(x, [4, -5])
        eventually(lambda: double.launches["take"] == 1)
    finally:
        double.release()
    assert taken.get(WAIT).tolist() == [4, 0]


def test_a_take_waits_for_no_other_stream(double, rt):
    device = rt.spawn("cuda:0")
    other, s = device.session(), device.session()
    double.hold(other.submit(lambda b: ta.with_cuda_session(b, lambda c: c.stream)).result(WAIT))
    stuck = other.ones((3,))
    assert s.take(s.arange(5), s.tensor([3, -1])).get(WAIT).tolist() == [3, 4]
    assert not stuck.done()
    double.release()


def test_a_bad_index_on_the_device_fails_as_on_the_cpu(s, rt):
    def outcome(session, indices):
        x, total = session.ones((700, 2)), session.zeros(())
        taken = session.take(x, session.tensor(indices), 0)
        session.add(total, session.sum(taken), out=total)
        with pytest.raises(IndexOutOfRange) as first:
            taken.get(WAIT)
        with pytest.raises(IndexOutOfRange) as dependant:
            total.get(WAIT)
        assert session.sum(x).item() == 1400
        return str(first.value), str(dependant.value)

    cpu = rt.spawn("cpu").session()
    for dtype, bad in [("int16", 700), ("int32", -701), ("int64", -(2**63)), ("uint64", 2**64 - 1)]:
        indices = np.arange(700, dtype=dtype)
        indices[555] = bad
        assert outcome(s, indices) == outcome(cpu, indices)


def test_scatter_add_keeps_the_order_of_its_updates(s):
    rng = np.random.default_rng(0)
    for rows, targets in [(1, 3), (17, 3), (1025, 2), (3001, 500)]:
        x = rng.standard_normal((targets, 3), np.float32)
        updates = rng.standard_normal((rows, 3), np.float32) * 1000
        indices = rng.integers(-1, targets + 1, rows)
        actual = s.scatter_add(s.tensor(x), indices[:, None], updates, **ROWS).get(WAIT)
        inside = (indices >= 0) & (indices < targets)
        np.add.at(x, indices[inside], updates[inside])
        assert actual.tobytes() == x.tobytes()


def test_reductions_that_several_blocks_share(s):
    rng = np.random.default_rng(0)
    for shape, axis in [((20001,), None), ((9001, 2), 0), ((110, 190), None)]:
        values = rng.integers(-900, 900, shape).astype(np.float32)
        with_nan = np.where(values == 7, np.nan, values)
        for a, name in itertools.product((values, with_nan), ("argmax", "argmin", "max", "mean")):
            # Transposed, so that memory order is not the order in which positions count.
            actual = getattr(s, name)(s.tensor(a.T.copy()).T, axis).get(WAIT)
            np.testing.assert_allclose(actual, getattr(np, name)(a, axis), 1e-6, err_msg=name)
        signs = np.where(values < 0, -1, 1)
        assert np.array_equal(s.prod(s.tensor(signs), axis).get(WAIT), signs.prod(axis))
        assert np.array_equal(s.sum_squares(s.tensor(signs), axis).get(WAIT), (signs**2).sum(axis))


def rows_are_normalised(s, shape, axis):
    x = np.random.default_rng(0).standard_normal(shape)
    powers, rows = np.exp(x), np.moveaxis(x, axis, -1)
    centred = rows - rows.mean(-1, keepdims=True)
    softmax = s.softmax(s.tensor(x), axis).get(WAIT)
    normal = s.layer_norm(s.tensor(x).T if axis == 0 else s.tensor(x), eps=0).get(WAIT)
    softmax_fits = np.allclose(softmax, powers / powers.sum(axis, keepdims=True), 1e-13, 0)
    return softmax_fits and np.allclose(normal, centred / centred.std(-1, keepdims=True), 0, 1e-13)


def test_long_rows_and_more_rows_than_the_grid_takes(s, monkeypatch):
    monkeypatch.setattr(launch, "MAX_BLOCKS", 2)
    for shape, axis in [((3, 2001), 1), ((2001, 3), 0), ((131, 41), 1), ((41, 131), 0)]:
        assert rows_are_normalised(s, shape, axis), shape
