import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from op_samples import assert_same, refused

import tensact as ta
from tensact.testing.conformance.samples import ALL, sample

SHAPES = hnp.array_shapes(min_dims=0, max_dims=4, min_side=1, max_side=5) | st.sampled_from(
    [(0,), (3, 0), (2, 0, 2), (4, 6), (2, 4, 6)]
)


def draw_shape_of(data, size):
    shape = []
    for _ in range(data.draw(st.integers(0, 3))):
        length = data.draw(st.sampled_from([n for n in range(1, 13) if size % n == 0]))
        shape.append(length)
        size //= length
    return tuple(data.draw(st.permutations([*shape, size])))


def draw_step(data, s, x, a):
    """One more view of the tensor, and NumPy's of the array."""
    kind = data.draw(st.sampled_from(["index", "permute", "reshape"]))
    if kind == "index":
        key = data.draw(hnp.basic_indices(a.shape, allow_newaxis=True))
        return x[key], np.asarray(a[key])
    if kind == "permute":
        axes = data.draw(st.permutations(range(a.ndim)))
        return s.permute_dims(x, axes), a.transpose(axes)
    shape = draw_shape_of(data, a.size)
    return x.reshape(shape), a.reshape(shape)


@settings(max_examples=80)
@given(shape=SHAPES, data=st.data())
def test_a_chain_of_views_reads_and_writes_what_numpys_does(s, shape, data):
    base = np.arange(math.prod(shape)).reshape(shape)
    whole = s.tensor(base)
    x, a = whole, base
    for _ in range(data.draw(st.integers(1, 4))):
        x, a = draw_step(data, s, x, a)
    assert_same(x, a)
    x += 1000
    a += 1000
    assert_same(whole, base)
    whole *= 2
    base *= 2
    assert_same(x, a)


def test_reshape_copies_only_where_numpy_does(s):
    views = [lambda m: m, lambda m: m.T, lambda m: m[:, ::2], lambda m: m[::2], lambda m: m[::-1]]
    for view, shape in itertools.product(views, [(-1,), (2, -1), (2, -1, 3), (1, -1, 1, 2)]):
        a = np.arange(24).reshape(4, 6)
        x = s.tensor(a)
        assert_same(view(x).reshape(shape), view(a).reshape(shape))
        view(x).reshape(shape)[...] = -1
        view(a).reshape(shape)[...] = -1
        assert_same(x, a, shape)


def test_assignment_between_overlapping_slices_goes_through_a_temporary(s):
    a = np.arange(9)
    keys = [np.s_[:4], np.s_[1:5], np.s_[:8:2], np.s_[2::2], np.s_[5:1:-1], np.s_[7::-2]]
    for written, read in itertools.product(keys, repeat=2):
        x, expected = s.tensor(a), a.copy()
        x[written], expected[written] = x[read], a[read]
        assert_same(x, expected, (written, read))


def test_assignment_broadcasts_and_converts(s):
    x = s.zeros((3, 4), "int8")
    x[0] = 7
    x[1:, ::2] = s.tensor([1.9, -1000.0])
    x[1:, 1] = np.array([257, 258])
    x[2, 3:] = [True]
    x[3:] = 5
    assert_same(x, np.array([[7, 7, 7, 7], [1, 1, -128, 0], [1, 2, -128, 1]], np.int8))


def test_assignment_checks_python_integers_against_the_dtype(s):
    x = s.zeros((2, 2), "int8")
    for value in ([300], (1, -129), [[1], [128]], range(127, 129)):
        with pytest.raises(ta.InvalidArgument, match=r"assign: .*int8"):
            x[:] = value
    x[1] = range(126, 128)
    assert_same(x, np.array([[0, 0], [126, 127]], np.int8))


def test_assignment_drops_extra_leading_axes_of_length_one(s):
    a, row = np.zeros((3, 2)), np.array([[[1.0, 2.0]]])
    x = s.tensor(a)
    x[0], a[0] = row, row
    x[1:], a[1:] = s.tensor(-row), -row
    x[2, 1, ...], a[2, 1, ...] = s.ones((1, 1)), np.ones((1, 1))
    assert_same(x, a)
    with pytest.raises(ta.ShapeMismatch, match=r"assign: shape \(2, 2\)"):
        x[0] = np.ones((2, 2))


def test_matmul_in_place_writes_through_a_view(s):
    a, swap = np.arange(6, dtype=np.float32).reshape(3, 2), np.array([[0.0, 1.0], [1.0, 0.0]])
    x = s.tensor(a)
    rows = x[1:]
    rows @= swap
    a[1:] = a[1:] @ swap
    with pytest.raises(ta.ShapeMismatch, match=r"matmul: .*\(2, 2\).*\(2, 1\)"):
        rows @= swap[:, :1]
    with pytest.raises(ta.DTypeMismatch, match=r"matmul: .*float32.*complex128"):
        rows @= 1j * swap
    assert_same(x, a)


def test_a_tensor_can_be_searched(s):
    assert (1 in s.arange(3), 3 in s.arange(3), "a" in s.arange(3)) == (True, False, False)


def test_views_and_elements_of_every_dtype(s):
    for dtype in ALL:
        a, b = sample((3, 4), dtype), sample(4, dtype, 1)
        x, y = s.tensor(a), s.tensor(b)
        assert_same(x[-1, 2], a[-1, 2], dtype)
        x[0, 1], a[0, 1] = y[3], b[3]
        x[1, -1], a[1, -1] = b[0], b[0]
        x[2, 0], a[2, 0] = b[1].item(), b[1]
        assert_same(x, a, dtype)
        x.T[::-1][0, 2], a.T[::-1][0, 2] = y[2], b[2]
        x[1, ::-2], a[1, ::-2] = y[:2], b[:2]
        x[:2, 0], a[:2, 0] = 1, 1
        assert_same(x.T[1:, ::-1][2, 0], a.T[1:, ::-1][2, 0], dtype)
        assert_same(x.T, a.T, dtype)


def test_an_all_integer_index_copies_and_an_ellipsis_does_not(s):
    x = s.arange(3)
    copy, view = x[np.int8(1)], x[1, ...]
    x[1] = 9
    assert_same(copy, np.array(1))
    assert_same(view, np.array(9))
    view[()] = 4
    assert_same(x, np.array([0, 4, 2]))


def test_a_view_outlives_the_handle_it_came_from(s):
    assert_same(s.arange(10)[2:][::3], np.array([2, 5, 8]))


def test_broadcast_to_is_a_view_that_cannot_be_written(s):
    x = s.tensor([[1.0], [2.0]])
    view = s.broadcast_to(x, (3, 2, 4))
    x += 1
    expected = np.broadcast_to([[2.0], [3.0]], (3, 2, 4))
    with refused(ta.InvalidArgument, "assign", "broadcast"):
        view[...] = 0
    with refused(ta.InvalidArgument, "set_element", "broadcast"):
        view[0, 0, 0] = 0
    with refused(ta.InvalidArgument, "add", "broadcast"):
        view += 1
    assert_same(view, expected)
    assert_same(view.reshape(6, 4)[::-1], expected.reshape(6, 4)[::-1])
    assert_same(s.broadcast_to(x, (2, 0)), np.empty((2, 0)))


def test_wrong_indices_are_refused(s):
    x = s.ones((2, 3))
    for key in (2, -3, (0, 3), (0, 0, 0), (..., -4)):
        for error in (ta.InvalidArgument, IndexError):
            with refused(error, (2, 3)):
                x[key]
    for key in (1.0, "a", [0.5], np.array([2]), (..., ...), np.s_[::0], np.s_[:1.5], (0, 1.0)):
        with refused(ta.InvalidArgument, "index"):
            x[key] = 0
    assert_same(x, np.ones((2, 3)))


def test_wrong_view_requests_are_refused(s):
    x = s.ones((2, 3))
    for shape in [(4,), (4, -1), (0, -1), ()]:
        with refused(ta.ShapeMismatch, "reshape", (2, 3), shape):
            x.reshape(shape)
    for shape in [(-1, -1), (-2, -3), (1,) * 32 + (6,)]:
        with refused(ta.InvalidArgument, "reshape"):
            x.reshape(shape)
    for axes in [(0,), (0, 0), (0, 2), (0, 1, 2)]:
        with refused(ta.InvalidArgument, "permute_dims", (2, 3)):
            s.permute_dims(x, axes)
    for shape in [(3,), (4, 3), (2, 1)]:
        with refused(ta.ShapeMismatch, "broadcast_to", (2, 3), shape):
            s.broadcast_to(x, shape)
    with refused(ta.InvalidArgument, "broadcast_to"):
        s.broadcast_to(x, (2**40, 2**40, 2, 3))
    with refused(ta.InvalidArgument, "index"):
        x[(None,) * 40]
