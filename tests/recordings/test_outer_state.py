"""Effects outside a function that a call of its recording would not have."""

import functools
import random
import threading
from collections import deque
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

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
    with pytest.raises(ta.InvalidArgument, match=r"changes the attribute (old|new)"):
        s.record(fn, *args)
    assert state.old is old
    assert state.new is new


def test_methods_and_callable_objects_are_followed(s):
    buffers = Buffers(s.zeros(3), s.ones(3))
    for fn in buffers.step, buffers:
        with pytest.raises(ta.InvalidArgument, match="for its next call"):
            s.record(fn)
    assert buffers.old.tolist() == [0, 0, 0]


@pytest.mark.parametrize("kind", [list, deque, lambda pair: dict(enumerate(pair))])
def test_a_swap_within_a_container_is_refused_and_undone(s, kind):
    holder = SimpleNamespace(pair=kind([s.zeros(2), s.ones(2)]))

    def step():
        pair = holder.pair
        pair[1][...] = pair[0] + 1
        pair[0], pair[1] = pair[1], pair[0]

    with pytest.raises(ta.InvalidArgument, match="for its next call"):
        s.record(step)
    assert [holder.pair[at].tolist() for at in (0, 1)] == [[0, 0], [1, 1]]


@pytest.mark.parametrize("update", [lambda u: u + 1, lambda u: u[1:]])
def test_a_variable_keeps_its_tensor(s, update):
    u = s.arange(3)

    def step():
        nonlocal u
        total, u = u.sum(), update(u)
        return total

    with pytest.raises(ta.InvalidArgument, match="changes u for"):
        s.record(step)
    with pytest.raises(ta.InvalidArgument, match="while_loop: body changes u for"):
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
        lambda: np.random.default_rng().normal(size=2),
        lambda: stats.norm.rvs(size=2),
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
    with pytest.raises(ta.InvalidArgument, match="the items of batches"):
        s.record(lambda: batches.pop(0) * 2)
    assert [batch[0].item() for batch in batches] == [0, 1, 2]


def test_a_draw_in_the_test_of_a_loop_is_refused(s):
    with pytest.raises(ta.InvalidArgument, match="draws from a generator"):
        s.while_loop(lambda x: x < GENERATOR.random(), lambda x: x + 0.125, 0.0)


def replaces_a_tuple(state, x):
    hidden, cell = state.pair
    state.pair = hidden + x, cell * 2


def rebuilds_a_list(state, x):
    state.weights = [each - x for each in state.weights]


def rebuilds_a_dict(state, x):
    state.named = {name: each - x for name, each in state.named.items()}


def replaces_an_object(state, x):
    state.buffers = replace(state.buffers, old=state.buffers.old + x)


def starts_as_none(state, x):
    state.velocity = x.copy() if state.velocity is None else 0.9 * state.velocity + x


def starts_as_an_array(state, x):
    state.array = 0.5 * state.array + x


def starts_missing(state, x):
    if "moment" not in state.named:
        state.named["moment"] = np.zeros_like(x)
    state.named["moment"] += x


def starts_unset(state, x):
    if not hasattr(state, "is_built"):
        state.is_built, state.moment = True, np.zeros_like(x)
    np.add(state.moment, x, out=state.moment)


def notes_in_a_set(state, x):
    if "mask" not in state.built:
        state.built.add("mask")
        state.named["mask"] = np.ones_like(x)
    return x * state.named["mask"]


def delays_a_result(state, x):
    state.delayed.append(x * 2)
    return x + state.delayed.pop(0)


def takes_the_next_array(state, x):
    state.array = state.array + 1
    return x * state.array


def grows_a_cache(state, x):
    state.layers[0].append(x * 2)
    return np.stack(state.layers[0]).sum(0)


def fills_a_cached_property(state, x):
    state.total[...] += x


class State:
    def __init__(self, s):
        self.pair, self.weights = (s.ones(2), s.ones(2)), [s.ones(2)]
        self.named, self.buffers = {"w": s.ones(2)}, SlottedBuffers(s.ones(2), s.ones(2))
        self.velocity, self.array, self.layers = None, np.zeros(2), [[], []]
        self.built, self.delayed = set(), [0.0] * 4

    @functools.cached_property
    def total(self):
        return self.pair[0] * 0


def contents(state):
    containers = vars(state).values(), state.named.values(), state.layers[0]
    return [x for each in (*containers, state.built, state.delayed) for x in each]


@pytest.mark.parametrize(
    "step",
    [
        replaces_a_tuple,
        rebuilds_a_list,
        rebuilds_a_dict,
        replaces_an_object,
        starts_as_none,
        starts_as_an_array,
        starts_missing,
        starts_unset,
        notes_in_a_set,
        delays_a_result,
        takes_the_next_array,
        grows_a_cache,
        fills_a_cached_property,
    ],
)
@pytest.mark.parametrize("fails", [False, True])
def test_tensors_that_the_next_call_would_need_are_refused_and_restored(session, step, fails):
    def then_fail(state, x):
        step(state, x)
        float(x[0])

    before = contents(state := State(session))
    with pytest.raises(ta.InvalidArgument, match="read a value" if fails else "its next call"):
        session.record(then_fail if fails else step, state, session.ones(2))
    assert list(map(id, contents(state))) == list(map(id, before))


def test_results_that_are_kept_only_within_a_call_or_in_a_log_are_recorded(s):
    class Layer:
        def __init__(self, weight):
            self.weight, self.input, self.cache, self.tape = weight, None, {}, [None]
            self.logs, self.scale = {"loss": []}, None

        def forward(self, x):
            self.input = x
            self.tape.clear()
            for at in range(2):
                self.cache[f"z{at + 1}"] = x = x * self.weight
                self.tape.append(x)

        def step(self, x):
            if self.scale is None:
                self.scale = 0.125
            self.forward(x)
            self.logs["loss"].append(self.tape[-1].sum())
            self.weight -= self.scale * self.input * self.cache["z2"]

    recorded, plain = Layer(s.ones(2)), Layer(np.ones(2))
    step = s.record(recorded.step, np.ones(2))
    for x in np.arange(6.0).reshape(3, 2) / 4:
        step(x), plain.step(x)
    np.testing.assert_allclose(recorded.weight.get(), plain.weight)


@pytest.mark.parametrize("fails", [False, True])
def test_what_another_thread_changes_meanwhile_stays(s, fails):
    state, newer = SimpleNamespace(weight=s.ones(2), rate=1.0, requests=[]), s.zeros(2)

    def change():
        np.random.rand()
        state.weight, state.rate = newer, 2.0
        state.requests.append("new")

    other = threading.Thread(target=change)

    def step(x):
        y = np.tanh(x * state.weight * state.rate + len(state.requests) + s.xp.random.normal())
        if other.ident is None:
            other.start()
            other.join(30)
        return float(y[0]) if fails else y

    if fails:
        with pytest.raises(ta.InvalidArgument, match="read a value"):
            s.record(step, np.ones(2))
    else:
        s.record(step, np.ones(2))
    assert (state.weight is newer, state.rate, state.requests) == (True, 2.0, ["new"])


def test_a_layer_may_reset_and_cache_whatever_the_last_plain_call_left(s):
    class Layer:
        def __init__(self, weight):
            self.weight, self.gradient, self.tables, self.count = weight, None, {}, 0

        def forward(self, x):
            self.input, self.shape = x, x.shape
            if len(x) not in self.tables:
                self.tables[len(x)] = np.arange(len(x))
            return x * self.weight + self.tables[len(x)] * np.ones(len(x))

        def backward(self, change):
            self.count += 1
            self.gradient += (change * self.input).reshape(self.shape)

        def step(self, x):
            self.gradient, self.count = np.zeros_like(x), 0
            for _ in range(2):
                self.backward(self.forward(x))
            self.weight -= 0.1 * self.gradient / self.count

    for plain_calls in 0, 1:
        recorded, plain, x = Layer(s.ones(2)), Layer(np.ones(2)), s.full(2, 0.5)
        for _ in range(plain_calls):
            recorded.step(x)
        step = s.record(functools.partial(recorded.step, x))
        step(), step()
        for _ in range(2 + plain_calls):
            plain.step(np.full(2, 0.5))
        np.testing.assert_allclose(recorded.weight.get(), plain.weight)


def test_a_loop_may_use_a_layer_that_keeps_its_input(s):
    layer, x = SimpleNamespace(), s.ones(2)

    def double(given):
        layer.input, layer.cache = given, (given, given * 2)
        return layer.cache[1]

    double(x)
    assert s.while_loop(lambda z: z[0] < 9, lambda z: double(z) + x, x).tolist() == [15, 15]


def test_a_function_that_is_run_again_may_call_kernels_and_draw(s):
    def scale(out: ta.OutputTensor, x: ta.InputTensor, *, factor: float):
        ta.foreach(lambda i: x[i] * factor, out)

    state = SimpleNamespace()

    def step(x):
        state.noise = s.xp.random.default_rng().random(2)
        return s.call(scale, x + state.noise, factor=2.0)

    noisy = s.record(step, x := s.zeros(2))
    values = [*noisy(x).tolist(), *noisy(x).tolist()]
    assert len(set(values)) == 4
    assert 0 <= min(values) <= max(values) < 2
