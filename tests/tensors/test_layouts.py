"""Layouts against NumPy. An array of its own addresses shows where each element lies."""

import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from tensact.tensors.aliasing import overlap
from tensact.tensors.indexing import element_position, sliced
from tensact.tensors.layout import (
    Layout,
    broadcast,
    permuted,
    reshaped,
    row_major,
)

SHAPES = hnp.array_shapes(min_dims=0, max_dims=4, min_side=1, max_side=6)


@st.composite
def views(draw):
    """A layout, NumPy's view of the same addresses, and the array that it lies in."""
    shape = draw(SHAPES)
    base = np.arange(math.prod(shape))
    slices = st.builds(
        slice, st.sampled_from([None, None, 1, -2]), st.none(), st.sampled_from([1, 1, -1, 2, -3])
    )
    key = (*(draw(slices) for _ in shape), ...)
    layout, array = sliced(row_major(shape), key), base.reshape(shape)[key]
    if draw(st.booleans()):
        shape = (2, *(3 if length == 1 else length for length in array.shape))
        layout, array = broadcast(layout, shape), np.broadcast_to(array, shape)
    axes = tuple(draw(st.permutations(range(array.ndim))))
    return permuted(layout, axes), array.transpose(axes), base


@settings(max_examples=200)
@given(views())
def test_a_layout_describes_numpys_view(view):
    layout, array, _ = view
    assert layout.shape == array.shape
    assert layout.positions() == array.ravel().tolist()
    assert layout.is_compact == array.flags.c_contiguous
    assert layout.is_injective == (np.unique(array).size == array.size)


@settings(max_examples=200)
@given(views(), st.data())
def test_basic_indexing(view, data):
    layout, array, _ = view
    key = data.draw(hnp.basic_indices(array.shape, allow_newaxis=True))
    expected, result = array[key], sliced(layout, key)
    assert (result.shape, result.positions()) == (expected.shape, expected.ravel().tolist())
    position = element_position(array.shape, key)
    assert (position is None) == isinstance(expected, np.ndarray)
    assert position is None or array.flat[position] == expected


@settings(max_examples=300)
@given(views(), st.lists(st.integers(1, 6), max_size=3), st.integers(0, 3))
def test_reshape_is_a_view_exactly_where_numpys_is(view, lengths, unknown):
    layout, array, base = view
    shape = []
    for length in lengths:
        shape.append(math.gcd(length, array.size // math.prod(shape)))
    shape.insert(unknown, -1)
    expected, result = array.reshape(shape), reshaped(layout, tuple(shape))
    if array.size and not np.shares_memory(expected, base):
        assert result is None
    else:
        assert (result.shape, result.positions()) == (expected.shape, expected.ravel().tolist())


@settings(max_examples=100)
@given(views())
def test_overlap_with_a_compact_run_is_exact(view):
    layout, array, base = view
    addresses = set(array.ravel().tolist())
    for length in (0, 1, 2, 5):
        for start in range(base.size - length + 1):
            expected = not addresses.isdisjoint(range(start, start + length))
            assert overlap(layout, Layout((length,), (1,), start)) == expected
