"""Recordings beside what a session or a process keeps: generators, and work left at exit."""

import subprocess
import sys

import pytest

import tensact as ta

ENDLESS = """
import tensact as ta
from tensact.actors.session import programs

programs.CLOSING_GRACE_SECONDS = 0.05
rt = ta.Runtime(fusion=False)
result = rt.spawn("cpu").session().while_loop(lambda x: True, lambda x: x + 1, 0.0)
"""


def test_exit_stops_a_loop():
    ended = subprocess.run([sys.executable, "-c", ENDLESS], capture_output=True, timeout=30)
    assert (ended.returncode, b"was stopped" in ended.stderr) == (0, True)


def test_a_generator_with_no_seed_never_repeats(either):
    random = either.xp.random
    recorded = either.record(lambda: (random.rand(), random.default_rng().random()))
    assert len({x.item() for x in (*recorded(), *recorded(), random.rand())}) == 5
    with pytest.raises(ta.InvalidArgument, match="before the call"):
        either.record(lambda: random.seed(0))


def test_the_magnitude_of_a_complex_number(native):
    x = native.tensor([3 + 4j, 0, -2j])
    assert native.record(abs, x)(x).tolist() == [5, 0, 2]


def test_a_row_at_an_input_index_is_updated_in_place(either):
    def update(x, i):
        x[i] += 1
        column = x[:, i]
        column *= 5

    x = either.zeros((2, 2))
    either.record(update, x, 0)(x, 1)
    assert x.tolist() == [[0, 0], [1, 5]]
