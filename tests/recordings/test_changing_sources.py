"""The time, iterators, NumPy arrays and caches would give each call another value."""

import functools
import itertools
import os
import secrets
import threading
import time
from collections import deque
from datetime import datetime
from time import perf_counter
from types import SimpleNamespace

import numpy as np
import pytest

import tensact as ta


def imports_the_clock():
    from time import monotonic_ns

    return monotonic_ns()


@pytest.mark.parametrize(
    ("read", "cause"),
    [
        (imports_the_clock, "reads the time"),
        (lambda: time.time(), "reads the time"),
        (lambda: perf_counter(), "reads the time"),
        (lambda: datetime.now().timestamp(), "reads the time"),
        (lambda: int.from_bytes(os.urandom(6)), "draws from"),
        (lambda: secrets.randbits(48), "draws from"),
    ],
)
def test_a_value_from_the_system_is_refused(local, read, cause):
    with pytest.raises(ta.InvalidArgument, match=cause):
        local.record(lambda x: x + read(), np.zeros(2))


def test_a_function_may_time_itself(local):
    spent = []

    def step(x):
        start = perf_counter()
        y = x * 2
        spent.append(perf_counter() - start)
        return y

    assert local.record(step, np.ones(1))(np.ones(1)).tolist() == [2]


def warm_up_then_decay():
    for step in range(1000):
        yield 0.5 if step < 100 else 0.1


def second_lap(values):
    endless = itertools.cycle(values)
    deque(itertools.islice(endless, len(values) + 1), 0)
    return endless


@pytest.mark.parametrize(
    "make",
    [
        warm_up_then_decay,
        itertools.count,
        lambda: iter([0.5] * 9),
        lambda: map(float, "1112"),
        lambda: second_lap([1, 2, 3]),
        lambda: second_lap([2, 1, 1]),
    ],
)
def test_an_iterators_next_item_is_refused(local, make):
    rates = make()
    with pytest.raises(ta.InvalidArgument, match="takes items from rates"):
        local.record(lambda x: x * next(rates), np.ones(2))


@pytest.mark.parametrize("make", [iter, lambda x: (each for each in x), lambda x: map(int, x)])
def test_an_iterator_that_the_function_makes_or_leaves_alone_is_no_obstacle(local, make):
    batches, rates = make([1, 2]), [3, 4]

    def step(x, batch=5):
        return x * next(iter(rates)) * (batch or next(batches))

    assert local.record(step, np.ones(1))(np.ones(1)).tolist() == [15]
    assert list(batches) == [1, 2]


def adds_to_it(state, x):
    state.phase += 1
    return x * state.phase


def counts_in_it(state, x):
    state.phase[0] += 1
    return x * (state.phase[0] // 100)


def counts_through_out(state, x):
    return x * (np.add(state.phase, 1, out=state.phase)[0] // 100)


def scales_it_under_another_name(state, x):
    for each in [state.phase]:
        each *= 0.5
    return x * state.phase


@pytest.mark.parametrize(
    "step", [adds_to_it, counts_in_it, counts_through_out, scales_it_under_another_name]
)
@pytest.mark.parametrize("stride", [1, -2])
def test_a_numpy_array_that_is_updated_is_refused_and_restored(local, step, stride):
    state = SimpleNamespace(phase=np.arange(4.0)[::stride])
    with pytest.raises(ta.InvalidArgument, match="changes the values of phase"):
        local.record(step, state, np.ones(1))
    np.testing.assert_array_equal(state.phase, np.arange(4.0)[::stride])


def test_a_mask_that_grows_is_refused_and_restored(local):
    left = np.ma.array([1, 2, 3], mask=False)

    def step(x):
        left[left.argmin()] = np.ma.masked
        return x * float(left.min())

    with pytest.raises(ta.InvalidArgument, match="changes the values of left"):
        local.record(step, np.ones(2))
    assert left.tolist() == [1, 2, 3]


def test_an_array_may_be_scratch_space_or_count_calls(local):
    scratch, calls, holes = np.empty(2), np.zeros(1), np.full(2, np.nan)

    def step(x):
        calls[0] += 1
        scratch[:] = 1
        scratch[0] += 2
        return x * scratch + np.isnan(holes)

    assert local.record(step, np.ones(2))(np.ones(2)).tolist() == [4, 2]


class Subclass(threading.local):
    pass


@pytest.mark.parametrize("kind", [threading.local, Subclass])
def test_a_count_in_a_thread_local_is_refused_and_restored(local, kind):
    state = kind()
    state.t = 0

    def step(x):
        state.t += 1
        return x * state.t

    with pytest.raises(ta.InvalidArgument, match="the attribute t"):
        local.record(step, np.ones(2))
    assert state.t == 0


@pytest.mark.parametrize("size", [None, 8])
def test_a_tensor_is_not_left_in_a_functions_cache(local, size):
    @functools.lru_cache(size)
    def ramp(length):
        return local.arange(length) * 2

    @functools.wraps(len)
    @functools.lru_cache(size)
    def factor(length):
        return 1 / length

    def step(x):
        return (x + ramp(len(x))) * factor(len(x))

    earlier = ramp(3)
    with pytest.raises(ta.InvalidArgument, match="changes the cache of ramp"):
        local.record(step, x := local.ones(2))
    assert step(x).tolist() == [0.5, 1.5]
    assert local.record(step, x)(x).tolist() == [0.5, 1.5]
    assert factor.cache_info().misses == 1
    assert ramp(3) is earlier
    assert [ramp(n).size for n in [*range(20)] * 2] == [*range(20)] * 2


class Unhashable(type):
    def __eq__(cls, other):
        raise TypeError


class Odd(metaclass=Unhashable):
    scale = 2


class Sealed(dict):
    def __len__(self):
        raise TypeError

    __iter__ = __setitem__ = __len__


class Lazy(list):
    __len__ = __iter__ = Sealed.__len__


def test_objects_that_resist_inspection_are_recorded(local):
    odd, sealed, lazy = Odd(), Sealed(scale=3), Lazy([5])
    step = local.record(lambda x: x * odd.scale * sealed["scale"] * lazy[0], np.ones(1))
    assert step(np.ones(1)).tolist() == [30]


@pytest.mark.parametrize("kind", [list, deque])
@pytest.mark.parametrize("takes", [False, True])
def test_a_refusal_keeps_what_another_thread_appends_to_the_same_list(local, kind, takes):
    queue, turn = kind([first := local.ones(2)]), threading.Barrier(2, timeout=30)

    def produce():
        turn.wait(), turn.wait()
        queue.append("new")
        turn.wait()

    def take(x):
        y = x * queue.pop()
        turn.wait(), turn.wait()
        return float(y[0])

    def keep(x):
        queue.append(x * queue[0])
        turn.wait(), turn.wait()
        return float(x[0])

    (producer := threading.Thread(target=produce)).start()
    turn.wait()
    with pytest.raises(ta.InvalidArgument, match="read a value"):
        local.record(take if takes else keep, np.ones(2))
    producer.join(30)
    assert len(queue) == 2
    assert (queue[0] is first, queue[1]) == (True, "new")


def test_a_refusal_takes_back_the_functions_own_plain_items(local):
    history = [1.0]

    def step(x):
        history.extend([x * len(history), 0.5])
        return history[-2]

    with pytest.raises(ta.InvalidArgument, match="the items of history"):
        local.record(step, np.ones(2))
    assert history == [1.0]
