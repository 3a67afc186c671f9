"""Calls that skip the general route must still mean what NumPy's do."""

import numpy as np
import pytest

import tensact as ta

CUBE = np.arange(60.0).reshape(3, 4, 5)


@pytest.fixture(scope="module")
def sessions():
    with ta.Runtime() as rt:
        device = rt.spawn("cpu")
        yield device.session(), device.session()


@pytest.fixture
def s(sessions):
    return sessions[0]


def assert_same(tensor, due):
    np.testing.assert_array_equal(tensor.get(), due, strict=True)


def test_keywords_that_compare_equal_do_not_share_a_call(s):
    x = s.tensor(CUBE)
    assert_same(np.sort(-x, axis=1), np.sort(-CUBE, axis=1))
    assert_same(np.diff(x, n=1, axis=0), np.diff(CUBE, n=1, axis=0))
    assert_same(np.diff(x, n=0, axis=1), np.diff(CUBE, n=0, axis=1))
    np.median(x, axis=1)
    with pytest.raises(TypeError):
        np.nanmax(x, axis=1), np.nanmax(x, axis=True)


@pytest.mark.parametrize("key", [..., np.s_[1:]])
def test_a_routine_that_returns_its_operand_gives_a_copy(s, key):
    x = s.tensor(CUBE)
    same = np.diff(x[key], n=0)
    x[...] = 0
    assert_same(same, CUBE[key])


def test_functions_follow_tensors_of_another_session(sessions):
    xp, x = sessions[0].xp, sessions[1].tensor(CUBE)
    for call in (lambda xp, x: xp.concatenate((x, x), 1), lambda xp, x: xp.floor(x)):
        assert call(xp, x).session is sessions[1]
        assert_same(call(xp, x), call(np, CUBE))


def test_concatenate_takes_every_option(s):
    x, out = s.tensor(CUBE), s.zeros((3, 8, 5))
    assert s.xp.concatenate([x, x], 1, out) is out
    assert_same(out, np.concatenate([CUBE, CUBE], 1))
    assert_same(s.xp.concatenate([x, x], axis=None), np.concatenate([CUBE, CUBE], axis=None))
    assert s.xp.concatenate([x], dtype="float32").dtype == np.float32
    for wrong in ([], [x, x[0]]):
        with pytest.raises(ValueError, match="concat"):
            s.xp.concatenate(wrong)


@pytest.mark.parametrize("key", [np.s_[0], np.s_[1, ::-1, 1:], np.s_[:, :3, 2:], np.s_[0, :0]])
@pytest.mark.parametrize("value", [7, -0.5, np.float32(2), [3]])
def test_fill_diagonal_writes_through_any_view(s, key, value):
    x, due = s.tensor(CUBE), CUBE.copy()
    for whole in (x, due):
        np.fill_diagonal(whole[key], value)
    assert_same(x, due)


def test_a_generator_does_not_share_the_seed_that_it_was_given(s):
    seed = np.random.SeedSequence(3)
    first, second = (s.xp.random.default_rng(seed).spawn(1)[0] for _ in range(2))
    assert_same(first.random(4), np.random.default_rng(3).spawn(1)[0].random(4))
    assert seed.n_children_spawned == 0
    assert second.random(4).tolist() == np.random.default_rng(3).spawn(1)[0].random(4).tolist()
