"""A generator on a session gives NumPy's own stream for its seed."""

import copy
import threading

import numpy as np
import pytest
from held_session import Held
from numpy_cases import ARRAYS, lines

import tensact as ta

QUEUED = lines("""
    g.random(); g.random((2, 3), "float32"); g.standard_normal(5, dtype=np.float32); g.integers(9)
    g.integers(-5, 5, (4,), "int8", True); g.integers([1, 2], high=50, size=(3, 2)); g.poisson(w)
    g.normal(m, 2.0); g.normal(scale=w, size=(2, 7)); g.uniform(-1, 1, 4); g.binomial(10, 0.3, 3)
    g.triangular(0.0, 1.0, 3.0, 2); g.gamma(2.5, size=3); g.zipf(2.0, 2); g.permutation(6)
    g.permutation(m, 1); g.choice(9); g.choice(m, (2, 2), axis=1); g.choice([1.5, 2.5], 3)
    g.choice(7, 4, replace=False, p=w / w.sum()); g.multivariate_normal(v[:5], spd, 3)
    (g.shuffle(m), m)[1]; (g.shuffle(v), v)[1]; g.standard_normal(out=sq); g.spawn(2)[1].random(2)
""")
WAITING = lines("g.dirichlet(w, 2); g.multinomial(20, [0.2, 0.8]); g.permuted(m, axis=0)")


def draws(cases, generator, convert):
    names = {"g": generator, "np": np} | {name: convert(x) for name, x in ARRAYS.items()}
    return [np.copy(eval(case, names)) for case in cases]


def test_the_stream_is_numpys_on_every_back_end_and_placement(s):
    cases = QUEUED + WAITING
    due = draws(cases, np.random.default_rng(7), np.copy)
    ours = draws(cases, s.xp.random.default_rng(7), s.tensor)
    for case, x, expected in zip(cases, ours, due, strict=True):
        assert (x.shape, x.dtype) == (expected.shape, expected.dtype), case
        np.testing.assert_array_equal(x.get(), expected, err_msg=case)


def test_drawing_waits_for_nothing(local, tmp_path):
    with Held(local, tmp_path):
        assert all(
            not x.done() for x in draws(QUEUED, local.xp.random.default_rng(0), local.tensor)
        )


@pytest.mark.parametrize("kind", ["PCG64DXSM", "MT19937", "Philox", "SFC64"])
def test_any_of_numpys_bit_generators_seeds_it(local, kind):
    ours = local.xp.random.default_rng(getattr(np.random, kind)(3))
    theirs = np.random.default_rng(getattr(np.random, kind)(3))
    assert ours.random(3).tolist() == theirs.random(3).tolist()
    twin = copy.deepcopy(ours)
    assert twin.bytes(5) == ours.get().bytes(5) == ours.bytes(5) == theirs.bytes(5)


def test_the_older_functions_share_one_state_on_each_session(session):
    def older(random):
        random.seed(5)
        first = random.rand(2, 2), random.randn(3), random.randint(0, 9, 4), random.normal()
        return *first, random.choice(5, 2, False), random.RandomState(1).permutation(4)

    due = [np.array(x).tolist() for x in older(np.random)]
    assert [x.tolist() for x in older(session.xp.random)] == due


def test_what_is_no_number_stays_on_the_host(local):
    ours, theirs = local.xp.random.default_rng(1), np.random.default_rng(1)
    mine, other = list("abcdef"), list("abcdef")
    ours.shuffle(mine)
    theirs.shuffle(other)
    assert (mine, ours.choice(mine)) == (other, theirs.choice(other))


def test_threads_that_share_a_generator_draw_each_number_once(session):
    generator, drawn = session.xp.random.default_rng(2), []
    threads = [
        threading.Thread(target=lambda: drawn.extend(generator.random() for _ in range(50)))
        for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(20)
    assert sorted(map(float, drawn)) == sorted(np.random.default_rng(2).random(200))


def test_a_wrong_draw_leaves_the_generator_as_it_was(session):
    generator = session.xp.random.default_rng(4)
    for case in lines("g.normal(0, -1.0); g.integers(3, 3); g.random(-1); g.choice(2, 3, False)"):
        with pytest.raises(ta.InvalidArgument):
            eval(case, {"g": generator})
    with pytest.raises(ValueError, match="scale"):
        generator.normal(0, session.tensor([-1.0])).get()
    assert generator.random().item() == np.random.default_rng(4).random()


def test_copies_of_two_generators_spawn_different_children(local):
    copies = [local.xp.random.default_rng(seed).get() for seed in (1, 2)]
    assert len({copy.spawn(1)[0].random() for copy in copies}) == 2
