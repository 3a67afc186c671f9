"""Asynchronous copies: what is on loan, and what the context's sync means."""

import asyncio

import numpy as np
import pytest

import tensact as ta
from tensact.actors.core.replies import Waiter


def test_a_source_is_captured_and_a_destination_is_on_loan(open_session, stalled):
    s = open_session()
    x, source, dst = s.zeros(3), np.ones(3), np.zeros(3)
    with stalled(s):
        ta.copy(source, x, s)
        source[...] = 7
        ta.copy(x, dst, s)
        result = ta.to_host(x, "int8", s)
        x += 1
        assert not x.done()
        assert not dst.any()
    s.sync()
    assert dst.tolist() == result.tolist() == [1, 1, 1]


def test_any_context_waits_for_a_host_copy_and_runs_on_meanwhile(open_session, stalled):
    s, t, third = open_session(), open_session(), open_session("thread")
    x = s.ones(3)
    for context in s, third:
        y, array = t.zeros(3), np.zeros(3)
        with stalled(t):
            ta.copy(x, y, context)
            ta.copy(y, array, context)
            assert context.ones(1).get(30) == 1
            with pytest.raises(TimeoutError):
                context.sync(0.05)
        context.sync()
        assert y.done()
        assert array.tolist() == [1, 1, 1]


def test_the_write_takes_its_place_in_the_destinations_order(open_session, stalled):
    s, t = open_session(), open_session()
    x, y = s.ones(2), t.zeros(2)
    with stalled(s):
        before = y.fetch()
        ta.copy(x, y, t)
        x += 10
        y *= 2
        assert before.result(30).tolist() == [0, 0]
    assert y.get().tolist() == [2, 2]


def test_an_error_reaches_the_contexts_sync_once(open_session, failed):
    s, t, third = open_session(), open_session(), open_session()
    source = failed(s, 2)
    for context in s, t, third:
        for dst in np.zeros(2), s.zeros(2), t.zeros(2):
            ta.copy(source, dst, context)
            with pytest.raises(ta.BackendError, match="ZeroDivision"):
                context.sync()
            for session in s, t, third:
                session.sync()


def test_an_error_that_the_context_raised_is_not_raised_again_elsewhere(open_session):
    s, context = open_session(memory_limit=8), open_session()
    ta.to_host(s.zeros(100), context=context)
    with pytest.raises(ta.OutOfMemory):
        context.sync()
    s.sync()


def test_a_session_that_is_closed_under_a_copy_fails_it(open_session, stalled):
    s, context = open_session(), open_session()
    x = s.ones(2)
    with stalled(s):
        ta.to_host(x, context=context)
        with pytest.raises(TimeoutError):
            s.close(0)
        with pytest.raises(ta.RuntimeStateError, match="closed"):
            context.sync(30)


def test_closing_the_context_waits_for_its_copies(open_session, stalled):
    s, hasty, patient = open_session(), open_session(), open_session()
    x = s.ones(2)
    with stalled(s):
        ta.to_host(x, context=hasty)
        result = ta.to_host(x, context=patient)
        with pytest.raises(TimeoutError, match="copy"):
            hasty.close(0.05)
    patient.close()
    assert result.tolist() == [1, 1]


def test_a_coroutine_awaits_the_context(open_session, stalled, failed):
    s, context = open_session(), open_session()
    x, bad = s.ones(2), failed(s, 2)

    async def main():
        with stalled(s):
            result = ta.to_host(x, context=context)
            with pytest.raises(TimeoutError):
                await context.async_sync(0.05)
        await context.async_sync()
        assert result.tolist() == [1, 1]
        ta.to_host(bad, context=context)
        with pytest.raises(ta.BackendError):
            await context.async_sync()

    asyncio.run(main())


def test_an_actors_thread_needs_a_context(open_session):
    s, caller = open_session(), open_session("thread")
    x, blob = s.zeros(2), ta.Blob("float64", 2, np.ones(2))
    for call in [
        lambda _: ta.copy(np.ones(2), x),
        lambda _: ta.to_host(x),
        lambda _: ta.copy_from_blob(blob, x),
    ]:
        assert isinstance(caller.submit(call).exception(30), ta.SessionEntryError)
    assert x.get().tolist() == [0, 0]
    caller.submit(lambda _: ta.copy(np.ones(2), x, caller)).result(30)
    caller.sync()
    assert x.get().tolist() == [1, 1]


def test_a_full_session_takes_a_copy_whole_or_not_at_all(open_session, stalled):
    s, t = open_session(), open_session(max_pending_ops=2, on_full="raise")
    y = t.zeros(2)
    t.sync()
    with stalled(t):
        ta.copy(s.ones(2), y, t)
        with pytest.raises(ta.Overloaded):
            ta.copy(s.full(2, 5.0), y, t)
    t.sync()
    assert y.get().tolist() == [1, 1]


def test_an_interrupted_copy_leaves_the_array_alone(open_session, stalled, monkeypatch):
    def interrupt(waiter):
        raise KeyboardInterrupt

    s = open_session()
    for size in 2, 1 << 16:  # The larger comes through shared memory.
        x, array = s.ones(size), np.zeros(size)
        with stalled(s), monkeypatch.context() as patch:
            patch.setattr(Waiter, "wait", interrupt)
            with pytest.raises(KeyboardInterrupt):
                ta.copy(x, array)
        s.sync()
        assert not array.any()
