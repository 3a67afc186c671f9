"""`while_loop` gives what Python's `while` does, and can always be stopped."""

import logging
from types import SimpleNamespace

import numpy as np
import pytest

import tensact as ta
from tensact.actors.session import programs


def collatz(s, start):
    def step(state):
        n = state["n"]
        return {"steps": state["steps"] + 1, "n": s.xp.where(n % 2 == 0, n // 2, 3 * n + 1)}

    return s.while_loop(lambda state: state["n"] != 1, step, {"n": start, "steps": 0})["steps"]


def forever(s):
    return s.while_loop(lambda x: x[0] >= 0, lambda x: abs(x) + 1, s.zeros(3))


def test_on_every_back_end(s):
    assert [collatz(s, n).item() for n in (1, 6, 27)] == [0, 8, 111]


def test_the_state_is_replaced_all_at_once_and_the_start_is_kept(either):
    s = either
    a, b = s.tensor([0, 1]), s.tensor([1, 1])

    def step(state):
        a, b, n = state
        n += 1
        b[0] += 0
        return b, a + b, n

    first, second, n = s.while_loop(lambda state: state[2] < 10, step, (a, b, 0))
    assert (first.tolist(), second.tolist(), n.item()) == ([55, 89], [89, 144], 10)
    assert (a.tolist(), b.tolist()) == ([0, 1], [1, 1])


def test_within_a_recording_and_within_another_loop(either):
    s, log = either, either.zeros(4, int)

    def table(limit, scale):
        def row(i):
            log[i] = collatz(s, i + limit) * scale
            return i + 1

        return s.while_loop(lambda i: i < 4, row, 0) + 1

    recorded = s.record(table, 1, 1)
    assert (recorded(5, 10).item(), log.tolist()) == (5, [50, 80, 160, 30])
    assert (recorded(1, 1).item(), log.tolist()) == (5, [0, 1, 7, 2])


def test_newtons_method_with_a_solve_in_each_iteration(either):
    s, a = either, np.array([[4.0, 1], [1, 3]])
    root = s.while_loop(
        lambda x: np.linalg.norm(x @ x - a) > 1e-12,
        lambda x: (x + np.linalg.solve(x, a)) / 2,
        np.eye(2),
    ).get()
    np.testing.assert_allclose(root @ root, a)
    with pytest.raises(np.linalg.LinAlgError):
        s.while_loop(
            lambda x: True, lambda x: x - 1 + 0 * np.linalg.inv(x), s.full((1, 1), 5.0)
        ).get()


@pytest.mark.parametrize(
    ("cond", "body", "error", "words"),
    [
        (lambda x: x > 0, lambda x: x, ta.ShapeMismatch, "any or all"),
        (
            lambda x: True,
            lambda x: x[1:],
            ta.ShapeMismatch,
            r"int64\[1\], but it starts as int64\[2\]",
        ),
        (lambda x: True, lambda x: x / 2, ta.DTypeMismatch, "float64"),
        (lambda x: True, lambda x: (x, x), ta.InvalidArgument, r"gives \(_, _\)"),
        (lambda x: True, lambda x: "x", ta.DTypeMismatch, "tensor or a number"),
        (lambda x: True, lambda x: None, ta.InvalidArgument, "body gives None"),
        (lambda x: x[0] > 0 and x[1] > 0, lambda x: x, ta.InvalidArgument, "read a value"),
    ],
)
def test_a_wrong_loop_is_refused_at_the_call(local, cond, body, error, words):
    with pytest.raises(error, match=words):
        local.while_loop(cond, body, local.arange(2))


def test_cancel_stops_it_while_it_runs(session):
    started = session.ones(1).fetch()
    result = forever(session)
    later = result + 1
    started.result(20)
    with pytest.raises(TimeoutError):
        result.get(0.2)
    assert result.cancel()
    for tensor in result, later:
        with pytest.raises(ta.Cancelled):
            tensor.get(20)
    session.sync(20)
    done = collatz(session, 6)
    assert (done.item(), session.sync(20), done.cancel()) == (8, None, False)


def test_closing_stops_it_and_says_so(device, caplog, monkeypatch):
    monkeypatch.setattr(programs, "CLOSING_GRACE_SECONDS", 0.3)
    s = device.session()
    short, endless, after = collatz(s, 27).fetch(), forever(s).fetch(), s.ones(1).fetch()
    with caplog.at_level(logging.ERROR, "tensact"):
        s.close(20)
    assert (short.result(0), after.result(0)) == (111, 1)
    with pytest.raises(ta.Cancelled, match="closed"):
        endless.result(0)


def test_one_that_has_failed_cannot_be_cancelled(session):
    result = session.while_loop(lambda x: True, np.linalg.inv, session.zeros((1, 1)))
    with pytest.raises(np.linalg.LinAlgError):
        result.get(20)
    session.sync(20)
    assert not result.cancel()


def test_other_work_does_not_use_up_the_time_that_closing_gives_loops(rt, monkeypatch):
    s, clock = rt.spawn("cpu").session(), SimpleNamespace(monotonic=lambda: 1.0)
    monkeypatch.setattr(programs, "time", clock)
    s._sender.mailbox.wind_down()
    first = collatz(s, 6).fetch()
    s.submit(lambda _: setattr(clock, "monotonic", lambda: 100.0))
    second = collatz(s, 6).fetch()
    s.close(20)
    assert (first.result(0), second.result(0)) == (8, 8)
