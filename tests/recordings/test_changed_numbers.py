"""A Python number that a function changes would stay the same in its recording."""

import copy
import tracemalloc
from argparse import Namespace
from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

import tensact as ta

STEPS = 0


class Adam:
    t = 0

    def step(self, w, gradient):
        self.t += 1
        w -= gradient / self.correction

    @property
    def correction(self):
        return 1 - 0.9**self.t


@dataclass(slots=True)
class Slotted:
    t: int = 0


def test_an_optimizers_count_is_refused_and_undone(s):
    adam, w = Adam(), s.ones(3)
    for t in 0, 5:  # First the class's own value, and then the object's.
        with pytest.raises(ta.InvalidArgument, match="'step' changes the attribute t"):
            s.record(adam.step, w, w)
        assert adam.t == t
        adam.t = 5


def test_a_count_behind_a_property_is_refused(session):
    class Clock:
        _ticks = 0
        ticks = property(lambda self: self._ticks)

        @ticks.setter
        def ticks(self, ticks):
            self._ticks = ticks

        def step(self, x):
            self.ticks += 1
            return x * self.ticks

    with pytest.raises(ta.InvalidArgument, match="the attribute _ticks"):
        session.record((clock := Clock()).step, np.ones(2))
    assert not vars(clock)


def test_the_count_may_be_a_tensor(s):
    recorded, plain, w, twin = Adam(), Adam(), s.ones(3), np.ones(3)
    recorded.t = s.zeros(())
    step = s.record(recorded.step, w, twin)
    for _ in range(3):
        step(w, np.arange(3.0))
        plain.step(twin, np.arange(3.0))
    np.testing.assert_allclose(w.get(), twin)


def decay(state, x, dt):
    x *= state.rate
    state.rate = state.rate * 0.5


def by_way_of_a_local(state, x, dt):
    t = state.t + 1
    state.t = t
    return x * t


def by_an_input(state, x, dt):
    state.rate += dt
    return x * np.sin(state.rate)


def elapsed(state, x, dt):
    state.t += dt


def total(state, x, dt):
    state.t += x.sum()


def ring_buffer(state, x, dt):
    x[state.t] = dt
    state.t += 1


def parity(state, x, dt):
    state.is_odd = not state.is_odd
    return -x if state.is_odd else x


def first_call(state, x, dt):
    if not state.is_odd:
        x[...] = 0
        state.is_odd = True


def keyed(state, x, dt):
    own = state.groups[0]
    own["step"] += 1
    x[...] = x / own["step"]


def keyed_by_a_variable(state, x, dt):
    for name in ("w",):
        state.steps[name] = state.steps[name] + 1
        x[...] = x / state.steps[name]


def in_a_list(state, x, dt):
    state.clock[0] += 1
    x[...] = x * state.clock[0]


def in_a_slot(state, x, dt):
    state.slotted.t += 1
    return x * state.slotted.t


def in_two_functions(state, x, dt):
    def following():
        return state.t + 1

    state.t = following()
    return x * state.t


def under_a_new_key(state, x, dt):
    state.steps["b"] = state.steps.get("b", 0) + 1
    return x * state.steps["b"]


def through_a_parameter(state, x, dt):
    def advance(clock):
        clock[0] += 1

    advance(state.clock)
    return x * state.clock[0]


def by_a_length(state, x, dt):
    state.clock.append(0.5)
    return x / len(state.clock)


def with_a_schedule(state, x, dt):
    state.t += 1
    state.rate = 0.5 / state.t
    return x * state.rate


def on_one_line(state, x, dt):
    t = state.t = state.t + 1
    return x * t


def in_one_expression(state, x, dt):
    return state.clock.append(0.5) or x / len(state.clock)


@pytest.mark.parametrize(
    "step",
    [
        decay,
        by_way_of_a_local,
        by_an_input,
        elapsed,
        total,
        ring_buffer,
        parity,
        first_call,
        keyed,
        keyed_by_a_variable,
        in_a_list,
        in_a_slot,
        in_two_functions,
        under_a_new_key,
        through_a_parameter,
        by_a_length,
        with_a_schedule,
        on_one_line,
        in_one_expression,
    ],
)
def test_a_number_that_the_next_call_would_need_is_refused_and_restored(s, step):
    state = Namespace(t=0, rate=np.float32(1), is_odd=False, groups=[{"step": 0}], clock=[0])
    state.steps, state.slotted = Counter(w=0), Slotted()
    before = copy.deepcopy(state)
    with pytest.raises(ta.InvalidArgument, match="for its next call"):
        s.record(step, state, s.ones(3), 0.1)
    assert state == before


def test_variables_and_the_bodies_of_loops_are_checked(s):
    tolerance = 1.0

    def tighten(x):
        nonlocal tolerance
        tolerance /= 2
        return x + tolerance

    def count(x):
        global STEPS
        STEPS += 1
        return x + STEPS

    for fn, name in (tighten, "tolerance"), (count, "STEPS"):
        with pytest.raises(ta.InvalidArgument, match=f"changes {name}"):
            s.record(fn, s.ones(2))
        with pytest.raises(ta.InvalidArgument, match=f"changes {name}"):
            s.while_loop(lambda x: x < 9, fn, 0.0)
    assert (tolerance, STEPS) == (1.0, 0)


def test_counts_of_calls_are_recorded(s):
    calls, listed, keyed, state = 0, [0], {"n": 0}, SimpleNamespace(runs=0)
    n = 2

    def step(x):
        nonlocal calls
        calls += 1
        listed[0] += 1
        keyed["n"] += 1
        state.runs = state.runs + 1
        x[0] += x.shape[0]
        return x[0] * n

    x = s.zeros(3)
    recorded = s.record(step, x)
    assert [recorded(x).item() for _ in range(2)] == [6, 12]
    assert (calls, listed, keyed, state.runs) == (1, [1], {"n": 1}, 1)


def test_numbers_that_each_call_sets_afresh_or_puts_back_are_recorded(s):
    state = SimpleNamespace(size=None, rate=0.0, is_training=False, depth=0)

    def scaled(x):
        return x * state.rate / state.size * state.is_training

    def step(x, rate):
        state.size, state.rate, state.is_training = len(x), rate, True
        state.depth += 1
        for _ in range(2):
            x = scaled(x) + state.depth
        state.depth -= 1
        return x

    recorded = s.record(step, s.ones(2), 1.0)
    assert recorded(s.ones(2), 4.0).tolist() == [7, 7]


def test_a_count_may_have_the_name_of_a_method(session):
    trainer, adam = SimpleNamespace(step=0), Adam()
    adam.t = session.zeros(())

    def train(w):
        trainer.step += 1
        adam.step(w, w * 0.01)

    session.record(train, w := session.ones(1))(w)
    np.testing.assert_allclose(w.get(), [0.9])


def test_a_loop_may_not_count_for_its_test_in_python(session):
    rounds = 0

    def body(x):
        nonlocal rounds
        rounds += 1
        return x + 1

    with pytest.raises(ta.InvalidArgument, match="while_loop: body changes rounds"):
        session.while_loop(lambda x: (x < 100) & (rounds < 5), body, 0)


def test_a_data_set_hides_nothing_and_is_not_copied(session):
    data, optimizers = [[0.5] * 1000 for _ in range(1000)], {"main": [Adam()]}
    w = session.ones(2)
    tracemalloc.start()
    try:
        with pytest.raises(ta.InvalidArgument, match="the attribute t"):
            session.record(lambda: optimizers["main"][0].step(w, w / len(data)))
        assert tracemalloc.get_traced_memory()[1] < 2 << 20  # The data's pointers take 8 MB.
    finally:
        tracemalloc.stop()
