"""take against NumPy, and the edges of the ops that test_against_lax.py compares with JAX."""

import numpy as np
import pytest
from arrangements import LAYOUTS, layout, mixed, on_threads
from op_samples import assert_same, refused

import tensact as ta
from tensact.tensors.errors import IndexOutOfRange
from tensact.testing.conformance.samples import ALL, E4M3, FLOATS, INTEGERS, edges, sample

pytestmark = on_threads

ROWS = {"offset_dims": 1, "collapsed_slice_dims": 0, "start_index_map": 0}
INTO_ROWS = {"update_window_dims": 1, "inserted_window_dims": 0, "scatter_dims_to_operand_dims": 0}
INTO_RUNS = INTO_ROWS | {"inserted_window_dims": ()}
INTO_ELEMENTS = INTO_ROWS | {"update_window_dims": ()}


def test_take(s):
    cases = [
        ((), [0, -1], None),
        ((5,), [4, 0, -5, 4], 0),
        ((5,), 3, 0),
        ((3, 4), [[11, 0], [-1, 5]], None),
        ((3, 4), [[2], [-3]], 0),
        ((3, 4), -1, 1),
        ((2, 4, 3), [[1, 3], [-2, 0]], -2),
        ((2, 3, 4), [3, 3, 0], 2),
        ((3, 4), [], 1),
        ((0, 4), [], 0),
        ((0, 4), [1, 2], 1),
    ]
    for (shape, given, axis), dtype, turn in mixed(cases, ALL):
        x, indices = sample(shape, dtype), np.array(given, np.int64)
        tensor, expected = layout(turn)(s, x), np.take(x, indices, axis)
        for form in (given, indices, layout(turn + 1)(s, indices)):
            assert_same(s.take(tensor, form, axis), expected, (shape, given, dtype, turn))


def test_take_with_each_index_dtype_and_from_a_broadcast_view(s):
    x = sample((300,), "float32")
    tensor = s.broadcast_to(s.tensor(x), (2, 300))
    for dtype in INTEGERS:
        indices = np.array([127, 0, -100 if dtype.kind == "i" else 255], dtype)
        expected = np.tile(x[indices.astype(int)], (2, 1))
        assert_same(s.take(tensor, s.tensor(indices), 1), expected, dtype)
        assert_same(s.take(tensor, indices[2], 1), expected[:, 2], dtype)
    assert_same(s.take(tensor, range(298, 302)), x[[298, 299, 0, 1]])


OUT_OF_RANGE = [
    np.int64(3),
    np.int8(-4),
    np.uint8(255),
    np.uint32(2**32 - 1),
    np.int64(2**32),
    np.int64(-(2**63)),
    np.uint64(2**63),
    np.uint64(2**64 - 1),
]


def test_an_index_out_of_range_fails_the_op_and_the_session_goes_on(s):
    for turn, index in enumerate(OUT_OF_RANGE):
        x = layout(turn)(s, sample((3, 2), "float32"))
        result = s.take(x, s.tensor(np.array([0, index, 1], index.dtype)), 0)
        with refused(IndexOutOfRange, "take", index):
            (result + 1).get(timeout=30)
    with refused(IndexOutOfRange, 7):
        s.take(s.ones((0, 3)), s.tensor([7]), 1).get(timeout=30)
    assert_same(s.take(s.arange(3), s.tensor([-3])), [0])


def test_a_host_index_out_of_range_is_refused_at_the_call(s):
    x = s.ones((3,))
    for index in OUT_OF_RANGE:
        for form in (index, np.array([index]), int(index), [-1, int(index)]):
            with refused(IndexOutOfRange, "take", index, "(3,)"):
                s.take(x, form)
    for form in (2**70, [[0], [2**70]]):
        with pytest.raises(IndexError, match=str(2**70)):
            s.take(x, form, 0)
    with refused(IndexOutOfRange, "bits"):
        s.take(x, -(10**5000))
    s.sync()


def test_extreme_starts_clamp_or_drop_and_never_wrap(s):
    x = np.arange(5.0)
    tensor, ones = s.tensor(x), s.ones((1, 2), dtype=x.dtype)
    starts = [np.dtype(d).type(edges(d)[at]) for d in INTEGERS for at in (0, -1)]
    for start in [*filter(None, starts), np.int64(2**32 + 1), np.int64(1 - 2**32)]:
        block = slice(3, 5) if start > 0 else slice(0, 2)
        at, updated = s.tensor(np.array([[start]])), x.copy()
        updated[block] = 1
        numbers = ROWS | {"collapsed_slice_dims": ()}
        assert_same(s.gather(tensor, at, slice_sizes=2, **numbers), x[None, block], start)
        assert_same(s.scatter_add(tensor, at, ones, **INTO_RUNS), x, start)
        for form in (at[0], [start], [int(start)], [int(start) * 2**70]):
            assert_same(s.dynamic_slice(tensor, form, 2), x[block], start)
            assert_same(s.dynamic_update_slice(tensor, ones[0], form), updated, start)


def test_scatter_add_drops_only_the_elements_that_stick_out(s):
    updates = np.array([[1, 2, 3], [10, 20, 30]])
    result = s.scatter_add(s.tensor([0, 0, 0, 0]), np.array([[-1], [3]]), updates, **INTO_RUNS)
    assert_same(result, [2, 3, 0, 10])


def test_scatter_add_into_rank_0(s):
    numbers = dict.fromkeys(INTO_ROWS, ())
    assert_same(s.scatter_add(s.tensor(1), np.zeros((2, 0), int), np.array([2, 4]), **numbers), 7)


def test_scatter_add_keeps_nan_and_infinity_to_their_places(s):
    for dtype in FLOATS:
        x = np.array([1, np.inf, -0.0, np.nan, 2], dtype)
        updates = np.array([np.inf, -np.inf, 1, np.nan], dtype)
        at = np.array([[0], [1], [4], [5]])
        expected = np.array([np.inf, np.nan, -0.0, np.nan, 3], dtype)
        assert_same(s.scatter_add(s.tensor(x), at, updates, **INTO_ELEMENTS), expected, dtype)


def test_scatter_add_carries_half_floats_in_single(s):
    for dtype in FLOATS[:2]:
        at, ones = np.zeros((4096, 1), int), np.ones(4096, dtype)
        result = s.scatter_add(s.zeros((1,), dtype=dtype), at, ones, **INTO_ELEMENTS)
        assert_same(result, np.array([4096], dtype))


def test_more_updates_than_one_block(session):
    at = np.random.default_rng(0).integers(-5, 105, 300_000)
    updates = sample((len(at), 4), "int32")
    expected, inside = np.zeros((100, 4), np.int32), (at >= 0) & (at < 100)
    np.add.at(expected, at[inside], updates[inside])
    x = session.zeros((100, 4), dtype="int32")
    assert_same(session.scatter_add(x, at[:, None], updates, **INTO_ROWS), expected)


def test_lookups_copy_no_more_of_a_view_than_they_need(session):
    row = sample((4,), "float32")
    vast = session.broadcast_to(session.tensor(row), (2**40, 4))
    assert_same(session.take(vast, [2**39], 0), row[None])
    assert_same(session.take(vast, [2**41 + 1]), row[1:2])
    assert_same(session.gather(vast, np.array([[2**39]]), slice_sizes=(1, 4), **ROWS), row[None])
    assert_same(session.dynamic_slice(vast, (2**39, 1), (1, 2)), row[None, 1:3])


def test_a_gather_of_one_window_is_a_copy(s):
    for arrange in LAYOUTS:
        x = arrange(s, np.zeros((2, 3)))
        s.gather(x, np.array([1]), slice_sizes=(1, 3), **ROWS | {"offset_dims": 0})[...] = 1
        assert_same(x, np.zeros((2, 3)))


def test_bad_requests_are_refused_at_the_call(session):
    s = session
    x, at = s.ones((4, 3)), s.zeros((2, 1), dtype="int32")
    rows, narrow = x[:2], s.astype(x, E4M3)

    def gather(at=at, slice_sizes=(1, 3), **changes):
        return s.gather(x, at, slice_sizes=slice_sizes, **ROWS | changes)

    for error, named, call in [
        (ta.DTypeMismatch, "float64", lambda: s.take(x, [0.5])),
        (ta.DTypeMismatch, "bool", lambda: s.take(x, [True, False])),
        (ta.DTypeMismatch, "string", lambda: s.take(x, ["a"])),
        (ta.InvalidArgument, "take", lambda: s.take(x, [[0], [1, 2]])),
        (ta.InvalidArgument, "axis 2", lambda: s.take(x, [0], 2)),
        (ta.InvalidArgument, "scalar", lambda: s.take(1.0, [0])),
        (IndexOutOfRange, "no element", lambda: s.take(x[:0], at, 0)),
        (ta.DTypeMismatch, "integers", lambda: gather(rows)),
        (ta.ShapeMismatch, "(1, 4)", lambda: gather(slice_sizes=(1, 4))),
        (ta.InvalidArgument, "must be 1", lambda: gather(slice_sizes=(2, 3))),
        (ta.InvalidArgument, "offset_dims", lambda: gather(offset_dims=2)),
        (ta.InvalidArgument, "each axis", lambda: gather(offset_dims=())),
        (ta.InvalidArgument, "start_index_map", lambda: gather(start_index_map=2)),
        (ta.ShapeMismatch, "start_index_map", lambda: gather(start_index_map=(0, 1))),
        (ta.InvalidArgument, "index_vector_dim", lambda: gather(index_vector_dim=3)),
        (ta.InvalidArgument, "batching", lambda: gather(operand_batching_dims=0)),
        (ta.ShapeMismatch, "(4, 3)", lambda: s.scatter_add(x, at, x, **INTO_ROWS)),
        (ta.ShapeMismatch, "window", lambda: s.scatter_add(x[:, :2], at, rows, **INTO_ROWS)),
        (ta.DTypeMismatch, "int32", lambda: s.scatter_add(x, at, at, **INTO_ROWS)),
        (ta.Unsupported, "astype", lambda: s.scatter_add(narrow, at, narrow[:2], **INTO_ROWS)),
        (ta.ShapeMismatch, "each axis", lambda: s.dynamic_slice(x, [0], (1, 1))),
        (ta.ShapeMismatch, "(5, 1)", lambda: s.dynamic_slice(x, [0, 0], (5, 1))),
        (ta.ShapeMismatch, "99", lambda: s.dynamic_slice(x, np.zeros(99, int), (1, 1))),
        (ta.DTypeMismatch, "integers", lambda: s.dynamic_slice(x, [0.0, 0], (1, 1))),
        (ta.InvalidArgument, "start_indices", lambda: s.dynamic_slice(x, at, (1, 1))),
        (ta.ShapeMismatch, "(4, 3)", lambda: s.dynamic_update_slice(rows, x, [0, 0])),
        (ta.DTypeMismatch, "int32", lambda: s.dynamic_update_slice(x, at, [0, 0])),
    ]:
        with refused(error, named):
            call()
    s.sync()
