"""dot_general, gather, scatter_add, pad and the dynamic slices, against JAX."""

import math
from importlib.util import find_spec

import lax_oracle
import numpy as np
import pytest
from arrangements import layout, mixed, on_threads
from op_samples import assert_same, assert_within

from tensact.testing.conformance.samples import (
    ALL,
    ARITHMETIC,
    BOOL,
    COMPLEXES,
    INEXACT,
    epsilon,
    sample,
    wide,
)

pytestmark = [on_threads, pytest.mark.skipif(not find_spec("jax"), reason="needs JAX")]

GATHER_NAMES = (
    *("offset_dims", "collapsed_slice_dims", "start_index_map", "index_vector_dim"),
    *("operand_batching_dims", "start_indices_batching_dims"),
)
SCATTER_NAMES = (
    *("update_window_dims", "inserted_window_dims", "scatter_dims_to_operand_dims"),
    *("index_vector_dim", "input_batching_dims", "scatter_indices_batching_dims"),
)


@pytest.fixture(scope="module")
def lax():
    with lax_oracle.running() as ask:
        yield ask


def positions(shape, first=0):
    """An op that only moves elements is asked where these go, which answers for every dtype."""
    return np.arange(first, first + math.prod(shape)).reshape(shape)


def widest(array):
    """Integers wrap modulo 2**64, which leaves their own bits right."""
    return wide(array) if array.dtype in INEXACT else array.astype(np.int64)


def assert_sum(tensor, exact, dtype, magnitudes, terms, note):
    if dtype in INEXACT:
        assert_within(tensor, exact, dtype, (terms + 1) * epsilon(dtype) * magnitudes.real, note)
    else:
        assert_same(tensor, exact != 0 if dtype == BOOL else exact.astype(dtype), note)


def windows(seed):
    """Random (x's shape, indices, dimension numbers, slice sizes, gathered shape)."""
    rng = np.random.default_rng(seed)

    def shuffled(items):
        return [items[at] for at in rng.permutation(len(items))]

    shape = tuple(rng.integers(2, 5, 1 + seed % 4).tolist())
    roles = rng.choice(["spanned", "dropped", "batching"], len(shape), p=[0.55, 0.25, 0.2])
    spanned, dropped, batching = (
        tuple(np.flatnonzero(roles == role).tolist()) for role in ("spanned", "dropped", "batching")
    )
    addressed = tuple(axis for axis in shuffled(spanned + dropped) if rng.random() < 0.75)
    sizes = tuple(int(rng.integers(1, n + 1)) if a in spanned else 1 for a, n in enumerate(shape))
    # The axes of the indices: those that go in step with x's, others, and that of the vectors.
    lengths = {axis: shape[axis] for axis in batching}
    lengths |= {f"free {at}": int(rng.integers(1, 4)) for at in range(rng.integers(3))}
    if len(addressed) != 1 or rng.random() < 0.5:
        lengths["vector"] = len(addressed)
    axes = shuffled(list(lengths))
    indices = rng.integers(-2, 5, [lengths[axis] for axis in axes])
    gathered = [lengths[axis] for axis in axes if axis != "vector"]
    inside = tuple(sorted(shuffled(range(len(gathered) + len(spanned)))[: len(spanned)]))
    for place, axis in zip(inside, spanned, strict=True):
        gathered.insert(place, sizes[axis])
    vector_axis = [*axes, "vector"].index("vector")
    numbers = inside, dropped, addressed, vector_axis, batching, tuple(map(axes.index, batching))
    return shape, indices, numbers, sizes, tuple(gathered)


WINDOWS = [
    *map(windows, range(24)),
    ((), np.zeros((2, 0), int), ((), (), (), 1, (), ()), (), (2,)),
    ((4,), np.array(7), ((), (0,), (0,), 0, (), ()), (1,), ()),
    ((4, 3), np.zeros((0, 1), int), ((1,), (0,), (0,), 1, (), ()), (1, 3), (0, 3)),
    ((4, 0), np.array([[1], [2]]), ((1,), (0,), (0,), 1, (), ()), (1, 0), (2, 0)),
]


def as_indices(indices, turn):
    dtype = np.dtype(["int64", "int32", "uint8", "int8", "uint64"][turn])
    return (np.abs(indices) if dtype.kind == "u" else indices).astype(dtype)


def test_gather(s, lax):
    for (shape, indices, numbers, sizes, _), dtype, turn in mixed(WINDOWS, ALL):
        x, indices = sample(shape, dtype), np.asarray(as_indices(indices, turn))
        source = lax("gather", positions(shape), indices.astype(np.int64), numbers, sizes)
        result = s.gather(
            layout(turn)(s, x),
            layout(turn + 1)(s, indices),
            slice_sizes=sizes,
            **dict(zip(GATHER_NAMES, numbers, strict=True)),
        )
        assert_same(result, x.ravel()[source], (shape, numbers, sizes, dtype, turn))


def test_scatter_add(s, lax):
    cases = [case for case in WINDOWS if case[0]]  # XLA cannot compile the one of rank 0.
    for (shape, indices, numbers, _, gathered), dtype, turn in mixed(cases, ARITHMETIC):
        x, updates = sample(shape, dtype), sample(gathered, dtype, seed=1)
        indices = np.asarray(as_indices(indices, turn))
        own, given, at = widest(x), widest(updates), indices.astype(np.int64)
        exact = lax("scatter_add", own, at, given, numbers)
        own, given = (np.abs(array).astype(array.dtype) for array in (own, given))
        magnitudes = lax("scatter_add", own, at, given, numbers)
        result = s.scatter_add(
            layout(turn)(s, x),
            layout(turn + 1)(s, indices),
            layout(turn + 2)(s, updates),
            **dict(zip(SCATTER_NAMES, numbers, strict=True)),
        )
        note = shape, numbers, dtype, turn
        assert_sum(result, exact, dtype, magnitudes, max(indices.size, updates.size), note)


NO_AXES = ((), ())
CONTRACTIONS = [
    ((3, 4), (4, 5), (((1,), (0,)), NO_AXES)),
    ((4, 3), (5, 4), (((0,), (1,)), NO_AXES)),
    ((4,), (4,), (((0,), (0,)), NO_AXES)),
    ((2, 3), (4,), (NO_AXES, NO_AXES)),
    ((), (), (NO_AXES, NO_AXES)),
    ((), (2, 3), (NO_AXES, NO_AXES)),
    ((2, 3), (3, 2), (NO_AXES, ((0, 1), (1, 0)))),
    ((2, 3, 4), (2, 4, 5), (((2,), (1,)), ((0,), (0,)))),
    ((3, 4, 2), (4, 2, 5), (((1,), (0,)), ((2,), (1,)))),
    ((2, 3, 4), (4, 5, 2), (((0, 2), (2, 0)), NO_AXES)),
    ((2, 3, 4), (4, 3, 2), (((1, 0, 2), (1, 2, 0)), NO_AXES)),
    ((2, 3, 4), (2, 3, 5), (((1,), (1,)), NO_AXES)),
    ((2, 3, 2, 4), (2, 5, 2, 4), (((3,), (3,)), ((2, 0), (2, 0)))),
    ((1, 3, 1), (1, 1, 2), (((2,), (0,)), ((0,), (1,)))),
    ((3, 0), (0, 2), (((1,), (0,)), NO_AXES)),
    ((0, 2, 3), (0, 3), (((2,), (1,)), ((0,), (0,)))),
]


def test_dot_general(s, lax):
    for (x_shape, y_shape, numbers), dtype, turn in mixed(CONTRACTIONS, ARITHMETIC):
        x, y = sample(x_shape, dtype), sample(y_shape, dtype, seed=1)
        conj_lhs, conj_rhs = turn in (1, 3), turn in (2, 3)
        left, right = widest(x), widest(y)
        sizes = (np.abs(array).astype(array.dtype) for array in (left, right))
        magnitudes = lax("dot_general", *sizes, numbers)
        left, right = left.conj() if conj_lhs else left, right.conj() if conj_rhs else right
        exact = lax("dot_general", left, right, numbers)
        operands = layout(turn)(s, x), layout(2 * turn)(s, y)
        result = s.dot_general(*operands, numbers, conj_lhs=conj_lhs, conj_rhs=conj_rhs)
        terms = math.prod(x_shape[axis] for axis in numbers[0][0]) + (dtype in COMPLEXES)
        assert_sum(result, exact, dtype, magnitudes, terms, (x_shape, numbers, dtype, turn))


PADS = [
    ((), (), (), ()),
    ((3,), (2,), (1,), (0,)),
    ((4,), (-1,), (-2,), (0,)),
    ((4,), (-2,), (-1,), (2,)),
    ((3,), (-5,), (4,), (0,)),
    ((3,), (4,), (-5,), (1,)),
    ((2,), (-1,), (-1,), (3,)),
    ((3,), (-1,), (-2,), (0,)),
    ((0, 2), (1, 0), (2, 1), (3, 1)),
    ((1, 3), (0, 1), (0, -1), (5, 0)),
    ((3, 4), (1, -3), (-2, 2), (1, 2)),
    ((2, 3, 2), (0, -1, 1), (1, 0, -1), (0, 1, 2)),
]


def test_pad(s, lax):
    for (shape, *amounts), dtype, turn in mixed(PADS, ALL):
        x, value = sample(shape, dtype), sample((), dtype, seed=1)
        source = lax("pad", positions(shape), -1, *amounts)
        given = s.tensor(value) if turn % 2 else value[()]
        result = s.pad(layout(turn)(s, x), *amounts, value=given)
        assert_same(result, np.append(x, value)[source], (shape, amounts, dtype, turn))


BLOCKS = [
    ((), (), ()),
    ((5,), (1,), (3,)),
    ((5,), (4,), (3,)),
    ((5,), (-2,), (3,)),
    ((5,), (2,), (0,)),
    ((0, 3), (1, 1), (0, 2)),
    ((4, 5), (1, 2), (2, 2)),
    ((4, 5), (-1, 100), (3, 2)),
    ((4, 5), (3, 3), (4, 5)),
    ((2, 4, 3), (1, 3, 0), (1, 2, 2)),
]


def as_starts(s, starts, turn):
    """Each form that they may take."""
    vector = np.array(starts, np.int32)
    return [
        starts,
        vector,
        layout(turn)(s, vector),
        [s.tensor(np.int8(start)) for start in starts],
        [s.tensor(start) if at % 2 else np.int16(start) for at, start in enumerate(starts)],
    ][turn]


def test_dynamic_slice(s, lax):
    for (shape, starts, sizes), dtype, turn in mixed(BLOCKS, ALL):
        x, source = sample(shape, dtype), lax("dynamic_slice", positions(shape), starts, sizes)
        result = s.dynamic_slice(layout(turn)(s, x), as_starts(s, starts, turn), sizes)
        assert_same(result, x.ravel()[source], (shape, starts, dtype, turn))


def test_dynamic_update_slice(s, lax):
    for (shape, starts, sizes), dtype, turn in mixed(BLOCKS, ALL):
        x, update = sample(shape, dtype), sample(sizes, dtype, seed=1)
        source = lax("dynamic_update_slice", positions(shape), positions(sizes, x.size), starts)
        tensor = layout(turn)(s, x)
        result = s.dynamic_update_slice(
            tensor, layout(turn + 1)(s, update), as_starts(s, starts, turn)
        )
        assert_same(result, np.append(x, update)[source], (shape, starts, dtype, turn))
        assert_same(tensor, x)
