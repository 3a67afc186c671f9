"""Indexing by arrays and masks, to read and to write."""

import tracemalloc

import numpy as np
import pytest
from held_session import Held

import tensact as ta


def random_key(rng, shape):
    key, axis = [], 0
    common = [(), (3,), (2, 1), (0,)][rng.integers(4)]
    while axis < len(shape) and rng.random() < 0.9:
        n, kind = shape[axis], rng.integers(9)
        if kind == 0:
            key.append(int(rng.integers(-n, n)))
        elif kind == 1:
            key.append(
                slice(*(int(at) for at in rng.integers(-n, n, 2)), [1, -1, 2][rng.integers(3)])
            )
        elif kind == 2:
            key.append(slice(None))
        elif kind == 3:
            key.append([None, True, np.False_][rng.integers(3)])
            continue
        elif kind == 4 and not any(index is ... for index in key):
            key.append(...)
            axis += int(rng.integers(len(shape) - axis + 1))
            continue
        elif kind == 5:
            covered = shape[axis : axis + int(rng.integers(1, 3))]
            key.append(rng.random(covered) < 0.5)
            axis += len(covered) - 1
        else:
            key.append(rng.integers(-n, n, common).astype(["i1", "i4", "i8"][kind - 6]))
        axis += 1
    return tuple(key)


def on_session(s, rng, key):
    def converted(index):
        if not isinstance(index, np.ndarray) or (form := rng.integers(3)) == 0:
            return index
        return index.tolist() if form == 1 and index.size and index.ndim else s.tensor(index)

    return tuple(map(converted, key))


def test_random_keys_read_and_write_what_numpys_do(s):
    rng, tried = np.random.default_rng(0), 0
    for _ in range(120):
        array = np.arange(120.0).reshape(2, 3, 4, 5)
        x, key = s.tensor(array), random_key(rng, (5, 3, 2, 4))
        x, array = x.transpose(3, 1, 0, 2), array.transpose(3, 1, 0, 2)
        ours = on_session(s, rng, key)
        try:
            due = array[key]
        except IndexError:
            with pytest.raises(IndexError):
                x[ours].get()
            continue
        picked, tried = x[ours], tried + 1
        assert picked.shape == due.shape, key
        np.testing.assert_array_equal(picked.get(), due, err_msg=str(key))
        # Each value depends only on its place, so repeated indices agree in any order.
        value = [-1, -due, np.float32(0.5)][rng.integers(3)]
        x[ours], array[key] = s.tensor(value) if rng.random() < 0.5 else value, value
        np.testing.assert_array_equal(x.get(), array, err_msg=str(key))
    assert tried > 60


def test_by_hand(s):
    x = s.tensor([[0, 1, 2], [3, 4, 5]])
    rows, largest = s.tensor([1, 0]), x[0].argmax()
    assert x[rows, [2, 0]].tolist() == [5, 0]
    assert x[x % 2 == 1].tolist() == [1, 3, 5]
    x[rows, largest] -= 10
    x[x < 0] = 7.9
    x[[rows[0], rows[1]]] = x[[0, 1]]
    x[0, :largest] = [x[1, 2], 9]
    assert x.tolist() == [[7, 9, 7], [0, 1, 7]]


def test_no_write_waits(session, tmp_path):
    x, at = session.arange(12.0).reshape(3, 4), session.tensor([2, 0])
    with Held(session, tmp_path):
        x[x > 9] = 0
        x[:, x[0] == 1] = x.max()
        x[x == 4] = session.tensor([-4.0])
        x[at, at] += 100
        x[at[1], 3:] = 50
        row = x[at[0]] * 1
    assert x.tolist() == [[100, 9, 2, 50], [-4, 9, 6, 7], [8, 9, 100, 0]]
    assert row.tolist() == [8, 9, 100, 0]


def test_an_integer_scalar_gives_a_view(session):
    x = session.arange(6).reshape(2, 3)
    row = x[x[:, 0].argmax()]
    x[1, 0] = 30
    assert (row.shape, row.tolist()) == ((3,), [30, 4, 5])
    row[1:] *= 10
    assert x.tolist() == [[0, 1, 2], [30, 40, 50]]


def test_a_source_that_overlaps_is_read_first(s):
    x, order = s.arange(5), s.tensor([4, 3, 2, 1, 0])
    x[order] = x
    order[order] = s.arange(5) * 10
    assert (x.tolist(), order.tolist()) == ([4, 3, 2, 1, 0], [40, 30, 20, 10, 0])


@pytest.mark.traces_memory
def test_a_write_copies_nothing_else(local):
    x, at = local.zeros((1024, 1024)), local.tensor([3, 5])
    mask = x == 0

    def write():
        x[at, at] = 1
        x[mask] = 2
        x[::2, at] += 1
        local.sync()

    write()  # It compiles.
    tracemalloc.start()
    write()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < mask.nbytes / 4
    assert (x[0, 3].item(), x[1, 3].item()) == (3, 2)


@pytest.mark.parametrize(
    "key",
    [[0, 3], ([0, 1], [0, 1, 2]), np.ones(4, bool), np.ones(2), 1.5, (0, 0, [0]), [2**70], "a"],
    ids=str,
)
def test_a_wrong_key_is_refused_at_the_call_and_changes_nothing(local, key):
    x = local.ones((3, 3))
    for use in lambda: x[key], lambda: x.__setitem__(key, 0):
        with pytest.raises(IndexError) as caught:
            use()
        assert isinstance(caught.value, ta.InvalidArgument)
    assert x.sum().item() == 9


def test_a_write_that_fails_on_the_session_leaves_nothing_to_read(s):
    def outside(x):
        x[s.tensor([0, 9]), s.tensor([0, 0])] = 5

    def too_few_values(x):
        x[x > 0] = s.ones(2)

    for write, kind in (outside, IndexError), (too_few_values, ValueError):
        x = s.ones((3, 3))
        row = x[0]
        write(x)
        for part in x, row:
            with pytest.raises(kind) as caught:
                part.get()
            assert isinstance(caught.value, ta.TensactError)
        x[...] = 2
        assert row.tolist() == [2, 2, 2]
    with pytest.raises(IndexError):
        x[s.tensor([0, 3]), s.tensor([0, 0])].get()
    s.sync()


def test_a_frozen_tensor_takes_no_write(local):
    x = local.ones(3).freeze()
    for key in [0], x > 0, x.argmax():
        with pytest.raises(ta.InvalidArgument, match="frozen"):
            x[key] = 0
