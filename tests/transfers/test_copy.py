"""`copy` and `to_host`: what they write and what they refuse."""

import itertools

import numpy as np
import pytest

import tensact as ta


def test_either_side_may_be_a_tensor_or_an_array(s):
    other = s.device.session()
    sides = [np.array, s.tensor, other.tensor]
    for shape, (make_src, make_dst) in itertools.product(
        [(), (0, 3), (2, 3)], itertools.product(sides, sides)
    ):
        values = np.arange(np.prod(shape)).reshape(shape) * 100 - 2.75
        for dtype, wanted in ("float64", values), ("int8", np.minimum(np.trunc(values), 127)):
            src, dst = make_src(values), make_dst(np.ones(shape, dtype))
            assert ta.copy(src, dst) is None
            assert isinstance(dst, np.ndarray) or dst.done()
            np.testing.assert_array_equal(np.asarray(dst), np.array(wanted, dtype), strict=True)


def test_views_and_overlap(s):
    values = np.arange(16.0).reshape(4, 4)
    for pick_src, pick_dst in [
        (lambda x: x[:-1], lambda x: x[1:]),
        (lambda x: x.T, lambda x: x),
        (lambda x: x[::-1, ::2], lambda x: x[:, 1:3]),
    ]:
        wanted = values.copy()
        pick_dst(wanted)[...] = pick_src(values)
        for x in s.tensor(values), values.copy():
            ta.copy(pick_src(x), pick_dst(x))
            np.testing.assert_array_equal(np.asarray(x), wanted)
        into = values.copy()
        ta.copy(pick_src(s.tensor(values)), pick_dst(into))
        np.testing.assert_array_equal(into, wanted)


def test_large_copies_cross_placements(open_session):
    far, near = open_session(), open_session("thread")
    values = np.arange(600 * 500, dtype=np.float32).reshape(600, 500)
    there, here = far.zeros((500, 600)), near.zeros((600, 500), "float32")
    ta.copy(near.tensor(values), there.T)
    ta.copy(there.T, here)
    np.testing.assert_array_equal(here.get(), values)
    for dst in np.zeros((500, 600)).T, np.zeros((600, 500), ">f4"):
        ta.copy(there.T, dst)
        np.testing.assert_array_equal(dst, values)


def test_to_host_makes_a_private_array(s):
    x = s.tensor([[1.5, -300.0]], "float32").freeze()
    same, narrow = ta.to_host(x), ta.to_host(x.T, "int8")
    np.testing.assert_array_equal(same, np.float32([[1.5, -300]]), strict=True)
    np.testing.assert_array_equal(narrow, np.int8([[1], [-128]]), strict=True)
    same[...] = 0
    assert x.get().tolist() == [[1.5, -300]]
    assert not np.shares_memory(ta.to_host(same), same)


def test_a_refusal_changes_nothing(open_session):
    s, closed = open_session(), open_session()
    gone = closed.ones(2)
    closed.close()
    x, array, ones = s.zeros(2), np.zeros(2), np.ones(2)
    read_only = np.frombuffer(bytes(16))
    for arguments, error, cause in [
        ((np.ones(()), s.zeros(1)), ta.ShapeMismatch, r"\(\) and \(1,\)"),
        ((np.ones(1), x), ta.ShapeMismatch, "identical"),
        ((s.ones((1, 2)), array), ta.ShapeMismatch, "identical"),
        ((ones * 1j, x), ta.DTypeMismatch, "imaginary"),
        ((s.ones(2, "complex64"), array), ta.DTypeMismatch, "imaginary"),
        ((x, np.zeros(2, object)), ta.DTypeMismatch, "object"),
        (([1, 1], x), ta.InvalidArgument, "src must be"),
        ((x, [0, 0]), ta.InvalidArgument, "dst must be"),
        ((x, read_only), ta.InvalidArgument, "read-only"),
        ((x, np.ma.zeros(2)), ta.InvalidArgument, "mask"),
        ((x, np.lib.stride_tricks.as_strided(array, (2,), (0,))), ta.InvalidArgument, "broadcast"),
        ((ones, s.broadcast_to(x[:1], 2)), ta.InvalidArgument, "broadcast"),
        ((ones, s.zeros(2).freeze()), ta.InvalidArgument, "frozen"),
        ((ones, x, s.device), ta.InvalidArgument, "context must be a Session"),
        ((ones, x, closed), ta.RuntimeStateError, "closed"),
        ((ones, gone), ta.RuntimeStateError, "closed"),
        ((gone, x), ta.RuntimeStateError, "closed"),
        ((gone, array, s), ta.RuntimeStateError, "closed"),
    ]:
        with pytest.raises(error, match=cause):
            ta.copy(*arguments)
    with pytest.raises(ta.DTypeMismatch, match="to_host"):
        ta.to_host(s.ones(2, "complex64"), "float32")
    with pytest.raises(ta.InvalidArgument, match=r"to_host: .* over the limit"):
        ta.to_host(np.broadcast_to(np.uint8(1), 1 << 61), "float64")
    assert x.get().tolist() == array.tolist() == [0, 0]


def test_failure_follows_the_copy_until_a_whole_overwrite(open_session, failed):
    s, t = open_session(), open_session()
    source, array = failed(s, 4), np.ones(4)
    for dst in s.zeros(4), t.zeros(4):
        with pytest.raises(ta.BackendError, match="ZeroDivision"):
            ta.copy(source, dst)
        with pytest.raises(ta.BackendError, match="ZeroDivision"):
            ta.copy(np.ones(2), dst[:2])
        ta.copy(np.arange(4), dst)
        assert dst.get().tolist() == [0, 1, 2, 3]
    with pytest.raises(ta.BackendError, match="ZeroDivision"):
        ta.copy(source, array)
    assert array.tolist() == [1] * 4
