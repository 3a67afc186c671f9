"""Series of queued ops that are too small to be held, and that run as one native program."""

import threading
import time

import numpy as np
import pytest

import tensact as ta
from tensact.backends.cpu.generator import background
from tensact.backends.fusion import series
from tensact.backends.fusion.settings import FusionSettings
from tensact.backends.programs import player, tape
from tensact.runtime import set_fusion

GRID = np.arange(19.0 * 21).reshape(19, 21) % 11


def session_with(rt, **settings):
    # A run that was held would outlast any test.
    set_fusion(rt, FusionSettings(hold_seconds=600, replays_from=1, **settings))
    return rt.spawn("cpu").session()


@pytest.fixture
def replaying(rt):
    return session_with(rt, eager=True)


def heat(_, u):
    u[1:-1, 1:-1] += 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
    return u


def rolls(xp, u):
    return u + xp.roll(u, 1, 0) - 2 * xp.roll(u, -3, 1)


def rolls_into_itself(xp, u):
    u[...] = xp.roll(u, 1, 0) * 2
    return u


@pytest.mark.parametrize("step", [heat, rolls, rolls_into_itself])
def test_a_stencil_is_fused_and_exact(replaying, queued, counts, step):
    ours, theirs = replaying.tensor(GRID), GRID.copy()
    with queued(replaying):
        for _ in range(3):
            ours, theirs = step(replaying.xp, ours), step(np, theirs)
    np.testing.assert_array_equal(ours.get(20), theirs)
    assert counts(replaying).fused_ops >= 9


@pytest.mark.parametrize("is_direct", [True, False])
def test_a_series_that_is_refused_its_memory_runs_op_by_op(
    replaying, queued, counts, monkeypatch, is_direct
):
    def refuse(*_):
        raise MemoryError

    monkeypatch.setattr(player.Scratch, "take", refuse)
    theirs = GRID.copy() if is_direct else GRID + 1j  # A complex number needs the general path.
    ours, factor = replaying.tensor(theirs), 2 if is_direct else 2j
    with queued(replaying):
        for u in ours, theirs:
            u[1:] += u[:-1] * factor
    np.testing.assert_array_equal(ours.get(20), theirs)
    assert counts(replaying).fused_ops == 0


@pytest.mark.parametrize("holder", ["handle", "view", "fetch", "later op"])
def test_a_temporary_that_is_held_is_stored(replaying, queued, counts, holder):
    x = replaying.tensor(GRID)
    read = {
        "handle": lambda y: y.get,
        "view": lambda y: y[...].get,
        "fetch": lambda y: y.fetch().result,
        "later op": lambda y: np.sort(y[None], 0)[0].get,
    }[holder]
    for is_held in False, True, False:  # One series, whose program depends on what is held.
        with queued(replaying):
            y = x * 2
            z = (y + 1) * x
            held = is_held and read(y)
            del y
        np.testing.assert_array_equal(z.get(20), (GRID * 2 + 1) * GRID)
        if held:
            np.testing.assert_array_equal(held(20), GRID * 2)
    assert counts(replaying).fused_ops >= 6


def test_a_cancelled_or_failed_op_fails_only_its_dependants(replaying, queued):
    s, x = replaying, replaying.tensor(GRID)
    failed = s.take(x, s.full(GRID.shape, 1000))
    with queued(s):
        cancelled = x + 1
        after, apart = cancelled * 2, x * 3
        assert cancelled.cancel()
    with pytest.raises(ta.Cancelled):
        after.get(20)
    with queued(s):
        after = failed * 2
        apart += x
    with pytest.raises(IndexError):
        after.get(20)
    np.testing.assert_array_equal(apart.get(20), GRID * 4)


def test_a_lone_op_is_never_delayed(replaying):
    y, deadline = replaying.tensor(GRID) + 1, time.monotonic() + 20
    mailbox = replaying._sender.mailbox
    while mailbox.is_busy() and time.monotonic() < deadline:  # A request would end a hold.
        time.sleep(0.001)
    assert not mailbox.is_busy()
    np.testing.assert_array_equal(y.get(20), GRID + 1)


def test_no_op_waits_for_the_compiler(rt, queued, counts, monkeypatch):
    is_asked, may_compile, write = threading.Event(), threading.Event(), tape.write_tape

    def write_later(*arguments):
        is_asked.set()
        may_compile.wait(60)
        return write(*arguments)

    monkeypatch.setattr(tape, "write_tape", write_later)
    monkeypatch.setattr(series, "_PRICE", 0.0)
    s = session_with(rt)
    x = s.tensor(GRID)

    def run():
        with queued(s):
            y = (x - 5) * x / 4
        np.testing.assert_array_equal(y.get(20), (GRID - 5) * GRID / 4)

    try:
        for _ in range(4):
            run()
        assert is_asked.wait(20)
        assert counts(s).fused_ops == 0
    finally:
        may_compile.set()
    background.wait_for_compiler()
    run()
    assert counts(s).fused_ops == 3


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rows_of_every_length_are_exact_and_stay_within_their_view(
    replaying, queued, counts, dtype
):
    theirs = np.random.default_rng(0).random((5, 40)).astype(dtype)
    ours = replaying.tensor(theirs)
    for width in range(3, 40):
        with queued(replaying):
            heat(np, ours[:, :width])
        heat(np, theirs[:, :width])
        np.testing.assert_array_equal(ours.get(20), theirs)
    assert counts(replaying).fused_ops >= 100  # The selector may run the narrowest on lists.
