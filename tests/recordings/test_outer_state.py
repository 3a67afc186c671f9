"""Effects outside a function that a call of its recording would not have."""

import functools
import random
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

import tensact as ta


class Buffers:
    def __init__(self, old, new):
        self.old, self.new = old, new

    def step(self):
        self.new[...] = self.old + 1
        self._swap()

    def _swap(self):
        self.old, self.new = self.new, self.old

    __call__ = step


@dataclass(slots=True)
class SlottedBuffers:
    old: object
    new: object


@pytest.mark.parametrize("kind", [Buffers, SlottedBuffers])
@pytest.mark.parametrize("way", ["closure", "partial", "argument"])
def test_a_swap_of_attributes_is_refused_and_undone(s, kind, way):
    def step(state):
        state.new[...] = state.old + 1
        state.old, state.new = state.new, state.old

    state = kind(old := s.zeros(3), new := s.ones(3))
    fn, *args = {
        "closure": [lambda: step(state)],
        "partial": [functools.partial(step, state)],
        "argument": [step, state],
    }[way]
    with pytest.raises(ta.InvalidArgument, match=r"makes the attribute (old|new) another tensor"):
        s.record(fn, *args)
    assert state.old is old
    assert state.new is new


def test_methods_and_callable_objects_are_followed(s):
    buffers = Buffers(s.zeros(3), s.ones(3))
    for fn in buffers.step, buffers:
        with pytest.raises(ta.InvalidArgument, match="another tensor"):
            s.record(fn)
    assert buffers.old.tolist() == [0, 0, 0]


@pytest.mark.parametrize("kind", [list, deque, lambda pair: dict(enumerate(pair))])
def test_a_swap_within_a_container_is_refused_and_undone(s, kind):
    holder = SimpleNamespace(pair=kind([s.zeros(2), s.ones(2)]))

    def step():
        pair = holder.pair
        pair[1][...] = pair[0] + 1
        pair[0], pair[1] = pair[1], pair[0]

    with pytest.raises(ta.InvalidArgument, match="another tensor"):
        s.record(step)
    assert [holder.pair[at].tolist() for at in (0, 1)] == [[0, 0], [1, 1]]


@pytest.mark.parametrize("update", [lambda u: u + 1, lambda u: u[1:]])
def test_a_variable_keeps_its_tensor(s, update):
    u = s.arange(3)

    def step():
        nonlocal u
        total, u = u.sum(), update(u)
        return total

    with pytest.raises(ta.InvalidArgument, match="makes u another tensor"):
        s.record(step)
    with pytest.raises(ta.InvalidArgument, match="while_loop: body makes u another tensor"):
        s.while_loop(lambda total: total < 9, lambda total: total + step(), 0)
    assert u.tolist() == [0, 1, 2]


def test_writes_in_place_and_swaps_that_cancel_are_recorded(s):
    buffers = Buffers(s.zeros(2), s.zeros(2))

    def two_steps():
        buffers.step()
        buffers.step()
        buffers.old += 10

    step = s.record(two_steps)
    step(), step()
    assert buffers.old.tolist() == [24, 24]


GENERATOR, LEGACY, PYTHONS = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
normal, gauss = GENERATOR.normal, random.gauss


@pytest.mark.parametrize(
    "draw",
    [
        lambda: GENERATOR.normal(size=2),
        lambda: LEGACY.rand(),
        lambda: PYTHONS.random(),
        lambda: np.random.rand(2),
        lambda: random.random(),
        lambda: normal(),
        lambda: gauss(0, 1),
    ],
)
def test_a_draw_that_every_call_would_repeat_is_refused(s, draw):
    with pytest.raises(ta.InvalidArgument, match=r"draw from s\.xp\.random"):
        s.record(lambda x: x + draw(), s.zeros(2))


def test_a_generator_that_the_function_seeds_gives_constants(s):
    add = s.record(lambda x: x + np.random.default_rng(1).random(2), s.zeros(2))
    np.testing.assert_array_equal(add(s.zeros(2)).get(), np.random.default_rng(1).random(2))


def test_a_view_of_a_row_that_a_tensor_picks_says_what_to_do(s):
    grid, i = s.arange(6).reshape(2, 3), s.arange(2)[1]
    with pytest.raises(ta.InvalidArgument, match="use one key"):
        s.record(lambda i: grid[i][1:], i)
    assert s.record(lambda i: grid[i].copy()[1:], i)(i).tolist() == [4, 5]


def test_a_list_that_is_used_up_gets_its_tensors_back(s):
    batches = [s.full(2, at) for at in range(3)]
    with pytest.raises(ta.InvalidArgument, match="item 0 of a list"):
        s.record(lambda: batches.pop(0) * 2)
    assert [batch[0].item() for batch in batches] == [0, 1, 2]


def test_a_draw_in_the_test_of_a_loop_is_refused(s):
    with pytest.raises(ta.InvalidArgument, match="draws from a generator"):
        s.while_loop(lambda x: x < GENERATOR.random(), lambda x: x + 0.125, 0.0)
