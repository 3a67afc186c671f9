"""A function that changes Python state is run again, and any difference counts."""

from types import SimpleNamespace

import numpy as np
import pytest

import tensact as ta


def scale(out: ta.OutputTensor, x: ta.InputTensor, *, by: float):
    ta.foreach(lambda i: x[i] * by, out)


def shift(out: ta.OutputTensor, x: ta.InputTensor, *, by: float):
    ta.foreach(lambda i: x[i] + by, out)


def point_at(position):
    return np.arange(100_000) == position


@pytest.mark.parametrize(
    ("pair", "use"),
    [
        ((scale, shift), lambda kernel, x, a: x.session.call(kernel, x, by=a)),
        ((point_at(1), point_at(2)), lambda mask, x, a: x[0] * mask),
        ((slice(0, 1), slice(1, 2)), lambda part, x, a: (x * a)[part]),
        (("red", "black"), lambda colour, x, a: (x * a, colour)),
        ((np.add, np.multiply), lambda combine, x, a: x * combine(a, 2)),
    ],
    ids=["kernel", "large constant", "returned view", "returned text", "formula"],
)
def test_what_alternates_between_calls_is_refused(session, pair, use):
    def step(x, a):
        nonlocal pair
        pair = pair[1], pair[0]
        return use(pair[0], x, a)

    with pytest.raises(ta.InvalidArgument, match="changes pair"):
        session.record(step, np.ones(2), 2.0)


def test_a_draw_that_is_only_returned_is_refused(session):
    with pytest.raises(ta.InvalidArgument, match="draws from"):
        session.record(lambda x: (x + 1, np.random.default_rng().random()), np.ones(2))


def test_the_last_calls_number_is_refused_even_if_it_starts_as_the_example(session):
    state = SimpleNamespace(last=2.0)

    def step(x, a):
        last, state.last = state.last, a
        return x * (a - last)

    with pytest.raises(ta.InvalidArgument, match="changes the attribute last"):
        session.record(step, np.ones(2), 2.0)
    assert state.last == 2.0


def test_a_number_that_each_call_computes_afresh_is_recorded(session):
    state = SimpleNamespace()

    def step(x, a):
        state.total = 0.0
        for weight in 1, 2:
            state.total += a * weight
        return x * state.total

    def twice(x, a):
        return session.while_loop(lambda z: z[1] < 2, lambda z: (step(z[0], a), z[1] + 1), (x, 0))

    assert session.record(step, np.ones(1), 1.0)(np.ones(1), 2.0).tolist() == [6]
    assert session.record(twice, np.ones(1), 1.0)(np.ones(1), 2.0)[0].tolist() == [36]
