"""flip, copy, the diagonals, the triangles, concat, stack and pad, against NumPy."""

from itertools import product

import numpy as np
from arrangements import LAYOUTS, layout, mixed, on_threads
from op_samples import STANDARD, assert_same, refused

import tensact as ta
from tensact.testing.conformance.samples import ALL, COMPLEXES, E4M3, edges, sample

pytestmark = on_threads

SHAPES = [(), (0,), (5,), (3, 4), (2, 0, 3), (2, 3, 2)]
# Shape, offset and the two axes.
DIAGONALS = [
    ((3, 3), 0, -2, -1),
    ((3, 5), 1, 0, 1),
    ((3, 5), -1, 1, 0),
    ((5, 3), -3, 0, 1),
    ((3, 3), 3, 0, 1),
    ((3, 3), -7, 0, 1),
    ((0, 3), 0, 0, 1),
    ((2, 3, 4), 1, 2, 0),
    ((2, 0, 3), 0, 0, 2),
    ((2, 3, 2, 4), -1, 1, -1),
]


def test_copy_and_flip(s):
    for shape, dtype, turn in mixed(SHAPES, ALL):
        x = sample(shape, dtype)
        tensor = layout(turn)(s, x)
        assert_same(s.copy(tensor), x, (shape, dtype, turn))
        for axis in [None, *([-1, (0,), ()] if shape else [])]:
            assert_same(s.flip(tensor, axis), np.flip(x, axis), (shape, dtype, turn, axis))


def test_flip_is_a_view_and_the_others_are_copies(s):
    x = s.tensor(np.arange(4.0).reshape(2, 2))
    copies = [s.copy(x), s.diagonal(x), s.tril(x, 5), s.concat([x]), s.pad(x, (0, 0), (0, 0))]
    copies += [s.take(x, 0, 0), s.dynamic_slice(x, (0, 0), (2, 2)), s.stack([x])]
    for copy in copies:
        copy[...] = -1
    s.flip(x, 1)[0, 0] = 9
    assert_same(x, [[0.0, 9.0], [2.0, 3.0]])


def test_diagonal(s):
    for (shape, offset, axis1, axis2), dtype, turn in mixed(DIAGONALS, ALL):
        x = sample(shape, dtype)
        result = s.diagonal(layout(turn)(s, x), offset=offset, axis1=axis1, axis2=axis2)
        assert_same(result, np.diagonal(x, offset, axis1, axis2), (shape, offset, dtype, turn))


def test_embed_diagonal(s):
    for (shape, offset, axis1, axis2), dtype, turn in mixed(DIAGONALS, ALL):
        x = sample(shape[1:], dtype)
        side, along = x.shape[-1] + abs(offset), np.arange(x.shape[-1])
        expected = np.zeros((*x.shape[:-1], side, side), dtype)
        expected[..., along + max(-offset, 0), along + max(offset, 0)] = x
        result = s.embed_diagonal(layout(turn)(s, x), offset=offset, axis1=axis1, axis2=axis2)
        assert_same(result, np.moveaxis(expected, (-2, -1), (axis1, axis2)), (shape, dtype, turn))


def test_tril_and_triu(s):
    for (shape, k, *_), dtype, turn in mixed(DIAGONALS, ALL):
        x = sample(shape, dtype)
        tensor = layout(turn)(s, x)
        assert_same(s.tril(tensor, k), np.tril(x, k), (shape, k, dtype, turn))
        assert_same(s.triu(tensor, k), np.triu(x, k), (shape, k, dtype, turn))


def test_concat(s):
    cases = [
        ([(2,), (0,), (3,)], 0),
        ([(2, 3)], 1),
        ([(2, 3), (1, 3)], 0),
        ([(2, 3), (2, 0), (2, 1)], -1),
        ([(2, 1, 2), (2, 3, 2)], 1),
        ([(0, 2), (0, 1)], 1),
        ([(2, 3), (), (2,)], None),
    ]
    for (shapes, axis), dtype, turn in mixed(cases, ALL):
        parts = [sample(shape, dtype, seed) for seed, shape in enumerate(shapes)]
        tensors = [layout(turn + at)(s, part) for at, part in enumerate(parts)]
        assert_same(s.concat(tensors, axis), np.concatenate(parts, axis), (shapes, dtype, turn))


def test_stack(s):
    for shape, dtype, turn in mixed(SHAPES, ALL):
        parts = [sample(shape, dtype, seed) for seed in range(1 + turn % 3)]
        tensors = [layout(turn + at)(s, part) for at, part in enumerate(parts)]
        for axis in {0, -1, len(shape) // 2}:
            assert_same(s.stack(tensors, axis), np.stack(parts, axis), (shape, dtype, turn, axis))


def test_parts_promote_and_may_be_host_arrays(s):
    for own, other in [("int8", "uint8"), ("bool", "float16"), ("int64", "complex64")]:
        x, y = sample((2, 3), own), sample((2, 3), other)
        assert_same(s.concat([s.tensor(x), y], 1), np.concatenate([x, y], 1))
        assert_same(s.stack((y, s.tensor(x))), np.stack([y, x]))


def test_three_dtypes_promote_as_in_numpy_whatever_their_order(session):
    ones = {dtype: session.ones(1, dtype) for dtype in STANDARD}
    for given in product(STANDARD, repeat=3):
        parts, expected = [ones[dtype] for dtype in given], np.result_type(*given)
        assert session.concat(parts).dtype == expected, given
    a = [np.int16([-300]), np.uint16([60000]), np.float32([0.5])]
    parts = [session.tensor(part) for part in a]
    assert_same(session.concat(parts), np.concatenate(a))
    assert_same(session.stack(parts), np.stack(a))
    assert_same(session.clip(*parts), np.clip(*a))


def test_many_parts(s):
    x = sample((300, 2), "float32")
    assert_same(s.stack([s.tensor(row) for row in x]), x)


def test_edge_values_move_unchanged(s):
    for dtype in (dtype for dtype in ALL if dtype not in COMPLEXES):
        values = edges(dtype)
        x, square = s.tensor(values), np.tile(values, (len(values), 1))
        assert_same(s.embed_diagonal(x), np.diag(values), dtype)
        assert_same(s.diagonal(s.tensor(square)), values, dtype)
        # A mask that multiplied would leave NaN where infinity was.
        assert_same(s.tril(s.tensor(square)), np.tril(square), dtype)
        assert_same(s.concat([x, s.flip(x)]), np.concatenate([values, values[::-1]]), dtype)
        assert_same(s.pad(x, 1, 0, value=values[-1]), np.append(values[-1], values), dtype)


def test_broadcast_operands(s):
    row = sample((3,), "float32")
    x, full = s.broadcast_to(s.tensor(row), (3, 3)), np.tile(row, (3, 1))
    assert_same(s.copy(x), full)
    assert_same(s.diagonal(x), row)
    assert_same(s.triu(x), np.triu(full))
    assert_same(s.concat([x, x], 1), np.hstack([full, full]))
    assert_same(s.pad(x, (1, 0), (0, 2)), np.pad(full, ((1, 0), (0, 2))))


def test_pad_takes_python_numbers(s):
    for dtype, value in [("float32", -np.inf), ("float16", 0.1), ("uint64", 2**64 - 1)]:
        x = sample((2,), dtype)
        assert_same(s.pad(s.tensor(x), 1, 0, value=value), np.append(np.array(value, dtype), x))
    for dtype in ALL:
        x = sample((2,), dtype)
        assert_same(s.pad(s.tensor(x), 0, 1), np.append(x, np.zeros(1, dtype)), dtype)


def test_offsets_beyond_a_machine_word(s):
    x = sample((2, 3), "float32")
    for tensor in (arrange(s, x) for arrange in LAYOUTS):
        assert_same(s.tril(tensor, 2**70), x)
        assert_same(s.tril(tensor, -(2**70)), np.zeros_like(x))
        assert_same(s.triu(tensor, -(2**70)), x)
        assert_same(s.diagonal(tensor, offset=-(2**70)), np.zeros(0, x.dtype))
        assert_same(s.pad(tensor, (2**70, 0), (-(2**70), 0)), np.zeros_like(x))
        assert_same(s.pad(tensor, (0, 0), (-(2**70) - 1, 0), (2**70, 0)), x[:1])


def test_large_operands(session):
    """From this size on, copies are split over threads."""
    x = sample((700, 800), "float32")
    tensor = layout(1)(session, x)
    assert_same(session.concat([tensor, x.astype("float16")], 1), np.hstack([x, x.astype("f2")]))
    assert_same(session.pad(tensor, (1, -2), (0, 3)), np.pad(x[:, 2:], ((1, 0), (0, 3))))


def test_bad_requests_are_refused_at_the_call(session):
    s = session
    x, row = s.ones((2, 3)), s.ones((3,))
    for error, named, call in [
        (ta.InvalidArgument, "axis 2", lambda: s.flip(x, 2)),
        (ta.InvalidArgument, "repeat", lambda: s.diagonal(x, axis1=0, axis2=-2)),
        (ta.InvalidArgument, "(3,)", lambda: s.diagonal(row)),
        (ta.InvalidArgument, "offset", lambda: s.diagonal(x, offset=1.0)),
        (ta.InvalidArgument, "limit", lambda: s.embed_diagonal(row, offset=2**40)),
        (ta.ShapeMismatch, "rank 1", lambda: s.embed_diagonal(s.ones(()))),
        (ta.ShapeMismatch, "rank 2", lambda: s.tril(row)),
        (ta.InvalidArgument, "at least one", lambda: s.concat([])),
        (ta.InvalidArgument, "list or tuple", lambda: s.concat(x)),
        (ta.InvalidArgument, "axis", lambda: s.concat([x], 0.0)),
        (ta.InvalidArgument, "scalar", lambda: s.stack([1.0, 2.0])),
        (ta.ShapeMismatch, "(3,)", lambda: s.concat([x, row])),
        (ta.ShapeMismatch, "(3,)", lambda: s.stack([x, row])),
        (ta.Unsupported, "astype", lambda: s.concat([row, s.astype(row, E4M3)])),
        (ta.InvalidArgument, "each axis", lambda: s.pad(x, 1, 1)),
        (ta.InvalidArgument, "negative", lambda: s.pad(row, 0, 0, -1)),
        (ta.ShapeMismatch, "crop", lambda: s.pad(row, -2, -2)),
        (ta.ShapeMismatch, "value", lambda: s.pad(row, 1, 1, value=row)),
        (ta.DTypeMismatch, "complex", lambda: s.pad(row, 1, 1, value=1j)),
        (ta.InvalidArgument, "300", lambda: s.pad(s.astype(row, "int8"), 1, 1, value=300)),
    ]:
        with refused(error, named):
            call()
    s.sync()
