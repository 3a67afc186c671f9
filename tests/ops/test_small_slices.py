"""Small ops on slices take shortcuts of their own. Each is compared with NumPy."""

import operator

import numpy as np
import pytest

import tensact as ta
from tensact.tensors.aliasing import needs_copy_before


def random_slice(rng, side, length):
    """A slice of that length, forwards or backwards."""
    step = int(rng.choice([1, 1, 2, -1, -2]))
    reach = (length - 1) * abs(step)
    low = int(rng.integers(side - reach))
    return (
        slice(low, low + reach + 1, step)
        if step > 0
        else slice(low + reach, low - 1 if low else None, step)
    )


@pytest.mark.parametrize("length", [1, 3, 600])
def test_updates_of_overlapping_slices_read_the_old_values(session, length):
    rng, side = np.random.default_rng(length), 2 * length + 1
    expected = rng.integers(-9, 9, (2, side))
    x = session.tensor(expected)
    for _ in range(60):
        to, source = ((int(rng.integers(2)), random_slice(rng, side, length)) for _ in range(2))
        if rng.random() < 0.5:
            x[to] -= x[source]
            expected[to] -= expected[source].copy()
        else:
            x[to] = x[source]
            expected[to] = expected[source].copy()
    np.testing.assert_array_equal(x.get(), expected)


@pytest.mark.parametrize("index", [int, np.int64, np.int32, np.uint8])
def test_elements_of_a_view_are_found_by_any_integer(session, index):
    expected = np.arange(24.0).reshape(4, 6)
    x = session.tensor(expected)
    for whole in (x, expected):
        view = whole[1:, ::-2].T
        view[index(2), index(1)] = view[index(0), -1] + whole[index(3)][index(2)]
        view[index(1)] *= view[-3, index(0)]
    np.testing.assert_array_equal(x.get(), expected)
    with pytest.raises(IndexError, match="3 is out of range for axis 1"):
        x[1:, ::-2][index(0), index(3)] = 1


@pytest.mark.parametrize(
    "compute",
    [
        operator.add,
        operator.matmul,
        lambda x, y: np.exp(x),
        lambda x, y: np.where(x > 4, y, 0),
        lambda x, y: np.concatenate((x, y)),
        lambda x, y: np.stack((x, y)),
        lambda x, y: x.copy(),
    ],
)
def test_results_from_transposed_operands_can_be_sliced(session, compute):
    """A view is laid over its storage in row-major order, which NumPy's own results need not be."""
    array = np.arange(9.0).reshape(3, 3)
    x = session.tensor(array)
    got = compute(x.T, x[::-1].T).reshape(-1)[1:].get()
    np.testing.assert_allclose(got, compute(array.T, array[::-1].T).reshape(-1)[1:])


def test_a_broadcast_view_cannot_be_written_through_a_slice(session):
    wide = session.broadcast_to(session.ones(3), (2, 3))
    for key in (np.s_[:, 0], np.s_[:, 1:], np.s_[0, 0]):
        with pytest.raises(ta.InvalidArgument, match="broadcast"):
            wide[key] = 0.0


def test_arrays_over_one_buffer_are_not_taken_to_be_apart():
    memory = bytearray(8 * 1000)
    for count in (4, 900):
        first, second = (np.frombuffer(memory, count=count, offset=at) for at in (0, 8))
        assert needs_copy_before(first, second)
        assert not needs_copy_before(np.ones(count)[1:], np.ones(count)[1:])
