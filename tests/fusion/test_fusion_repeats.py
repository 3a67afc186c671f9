"""A series that is queued many times over, as a loop in the app sends it."""

import contextlib
import json
import random

import numpy as np
import pytest

import tensact as ta
from tensact.backends.fusion.repeats import Repeat
from tensact.backends.fusion.settings import FusionSettings
from tensact.runtime import set_fusion

GRID = np.arange(19.0 * 21).reshape(19, 21) % 11


@pytest.fixture
def s(rt):
    set_fusion(rt, FusionSettings(hold_seconds=600, replays_from=1, eager=True))
    return rt.spawn("cpu").session()


def smooth(target, source, weight=0.25):
    """Gives the temporary, for a caller to hold or to drop."""
    total = source[2:] + source[:-2]
    target[1:-1] = weight * total
    return total


def assert_same_bits(tensor, array):
    assert tensor.get(20).tobytes() == array.tobytes()


BODIES = {
    "identical": lambda u, v, at: smooth(u, u, 0.5),
    "swapped": lambda u, v, at: smooth(u, v, 0.5) if at % 2 else smooth(v, u, 0.5),
    "other numbers": lambda u, v, at: smooth(u, u, 1 / (at + 2)),
    "a NumPy array": lambda u, v, at: smooth(u, u, np.full((17, 21), 1 / (at + 2))),
}


@pytest.mark.parametrize("rounds", [3, 400])
@pytest.mark.parametrize("body", BODIES)
def test_rounds_share_a_native_call(s, queued, counts, body, rounds):
    ours, theirs = [s.tensor(GRID), s.tensor(GRID + 1)], [GRID.copy(), GRID + 1]
    with queued(s):
        for at in range(rounds):
            for tensors in ours, theirs:
                BODIES[body](*tensors, at)
    assert_same_bits(ours[0], theirs[0])
    assert counts(s).fused_ops == 3 * rounds
    assert counts(s).fused_loops <= 2 + 3 * rounds // (63 if body == "a NumPy array" else 510)


def test_rounds_take_complex_numbers(s, queued, counts):
    ours, theirs = s.tensor(GRID + 1j), GRID + 1j
    with queued(s):
        for at in range(20):
            for u in ours, theirs:
                smooth(u, u, complex(0.25, 1 / (at + 4)))
    np.testing.assert_allclose(ours.get(20), theirs, rtol=1e-12)
    assert counts(s).fused_ops == 60


@pytest.mark.parametrize("obstacle", ["failed input", "alias"])
def test_rounds_that_cannot_run_are_not_checked_again_and_again(s, queued, monkeypatch, obstacle):
    checked, rounds_in = [], Repeat.rounds_in
    monkeypatch.setattr(
        Repeat, "rounds_in", lambda self, ops: checked.append(len(ops)) or rounds_in(self, ops)
    )
    u, v, failed = s.tensor(GRID), s.tensor(GRID), s.take(s.tensor(GRID), s.full(GRID.shape, 999))
    with pytest.raises(IndexError):
        failed.get(20)
    with queued(s):
        for source in [v] * 3 + [u if obstacle == "alias" else failed] * 300:
            smooth(u, source)
    with pytest.raises(IndexError) if obstacle == "failed input" else contextlib.nullcontext():
        u.get(20)
    assert 0 < sum(checked) < 4 * 900


def test_a_trace_lists_each_op_once(rt, s, queued, tmp_path):
    u, v = s.tensor(GRID), s.tensor(GRID)
    with rt.trace(tmp_path / "trace.json"):
        with queued(s):
            for at in range(100):
                smooth(u, u if at > 3 else v)
        u.get(20)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    fused = [event for event in events if event["name"].startswith("fused")]
    assert sum(key.startswith("op") for event in fused for key in event["args"]) == 300
    assert max(len(event["name"]) for event in fused) < 400


def test_zeros_of_either_sign_are_different_numbers(s, queued):
    ours, theirs = s.tensor(GRID + 1), GRID + 1
    sources = s.tensor(GRID + 1), GRID + 1
    with queued(s):
        for weight in 0.0, 0.0, 0.0, 0.0, -0.0:
            for target, source in zip((ours, theirs), sources, strict=True):
                smooth(target, source, weight)
    assert_same_bits(ours, theirs)


def test_a_round_with_a_cancelled_op_fails_alone(s, queued):
    source, targets = s.tensor(GRID), [s.zeros(GRID.shape, "float64") for _ in range(2)]
    due = np.zeros_like(GRID)
    smooth(due, GRID)
    with queued(s):
        for _ in range(6):
            smooth(targets[0], source)
        assert smooth(targets[1], source).cancel()
        for _ in range(6):
            smooth(targets[0], source)
    assert_same_bits(targets[0], due)
    with pytest.raises(ta.Cancelled):
        targets[1].get(20)


def test_identical_rounds_stop_at_a_cancelled_op(s, queued):
    u = s.tensor(GRID)
    with queued(s):
        for at in range(12):
            total = smooth(u, u)
            assert at != 7 or total.cancel()
        del total
    with pytest.raises(ta.Cancelled):
        u.get(20)


def looped(tensors, seed):
    """Rounds with the same plans, of which a few differ in some other way. Gives what it holds."""
    choose, held = random.Random(seed), []
    target, source = choose.choices(tensors[:2], k=2)
    oddity, swaps = choose.choice([0, 0.05, 0.3]), choose.random() < 0.3
    holds_all = choose.random() < 0.2
    for _ in range(choose.randrange(2, 60)):
        if swaps:
            target, source = source, target
        odd = choose.randrange(8) if choose.random() < oddity else None
        read = {
            0: target,
            1: source[::-1],
            2: tensors[2][: len(GRID)],
            3: tensors[2][1:],
            4: tensors[3].T,
        }.get(odd, source)
        total = smooth(target, read, 0.125 if odd == 5 else 0.5)
        if odd == 6 or holds_all:
            held.append(total)
        elif odd == 7:
            held.append(total[1:])
    return [*tensors, *held]


@pytest.mark.parametrize("first_seed", range(0, 120, 40))
def test_rounds_that_only_look_alike_match_numpy(s, queued, first_seed):
    for seed in range(first_seed, first_seed + 40):
        arrays = [GRID.copy(), GRID + 1, np.vstack([GRID, GRID[:1] * 3]), GRID.T.copy() * 2]
        tensors = [s.tensor(x) for x in arrays]
        with queued(s):
            ours = looped(tensors, seed)
        for tensor, array in zip(ours, looped(arrays, seed), strict=True):
            np.testing.assert_array_equal(tensor.get(20), array, f"seed {seed}")


def test_a_round_may_read_the_temporary_of_the_one_before(s, queued):
    def run(u, last):
        for _ in range(10):
            last = last + u[1:-1]
            u[1:-1] = 0.5 * last
        return u

    with queued(s):
        ours = run(s.tensor(GRID), s.tensor(GRID[1:-1]))
    assert_same_bits(ours, run(GRID.copy(), GRID[1:-1]))


@pytest.mark.parametrize("usual", [0, 1])
def test_a_view_may_stand_where_a_whole_tensor_did(s, queued, usual):
    def run(u, whole):
        kinds = whole, whole[::-1]
        for at in range(10):
            u[1:-1] += 0.5 * kinds[usual != (at == 6)]
        return u

    with queued(s):
        ours = run(s.tensor(GRID), s.tensor(GRID[1:-1]))
    assert_same_bits(ours, run(GRID.copy(), GRID[1:-1]))


def test_repeats_that_end_in_a_new_tensor_are_joined(s, queued, counts, monkeypatch):
    monkeypatch.delattr(Repeat, "rounds_in")  # As rounds, each would store its result.

    def run(xp, u):
        for _ in range(40):
            u = 0.5 * (xp.roll(u, 1, 0) + u)
        return u

    with queued(s):
        ours = run(s.xp, s.tensor(GRID))
    assert_same_bits(ours, run(np, GRID))
    assert 0 < counts(s).fused_loops < 20
