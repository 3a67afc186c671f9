"""An error that the runtime keeps for `sync` or `close` holds nobody's tensors."""

import asyncio
import dataclasses
import gc
import threading
import traceback
import weakref

import numpy as np
import pytest

import tensact as ta
from tensact.actors.core.futures import Future
from tensact.actors.core.unseen_errors import UnseenFailures
from tensact.actors.session.messages import Sync
from tensact.tensors.failure import Failure


def test_a_caught_error_of_a_submit_does_not_pin_its_callers_tensors(s):
    def fail(_):
        raise ValueError("mine")

    def caller():
        x = s.ones(3)
        with pytest.raises(ValueError, match="mine"):
            s.submit(fail).result(20)
        return weakref.ref(x)

    handle = caller()
    s.ones(1).get(20)  # Not `sync`, which forgets every error.
    gc.collect()
    assert handle() is None


@pytest.mark.usefixtures("device")
def test_the_error_of_a_crashed_session_pins_nothing_that_it_was_handling(session, eventually):
    class Crashing:
        def settle(self, value):
            raise RuntimeError("crash")

        def fail(self, failure, error=None):
            pass

    reply = Crashing()
    watched = weakref.ref(reply)
    session._mailbox.post(Sync(reply))
    del reply
    with pytest.raises(ta.DeviceLost):
        session.sync(20)
    eventually(lambda: gc.collect() >= 0 and watched() is None)


def test_an_unseen_error_keeps_nothing_of_its_ended_session(rt, eventually):
    device = rt.spawn("cpu")
    session = device.session()
    backend = session.submit(weakref.ref).result(20)
    session.take(session.ones(2), session.tensor([2]))
    del session
    eventually(lambda: not rt.stats().sessions and gc.collect() >= 0 and backend() is None)
    with pytest.raises(IndexError):
        device.close()


def failing_submit(session, x):
    def fail(_):
        raise ValueError(x.shape)

    session.submit(fail)


def failing_group(session, x):
    def inner():
        raise ValueError(x.shape)

    def fail(_):
        errors = []
        try:
            inner()
        except ValueError as error:
            errors.append(error)
        raise ExceptionGroup("several", errors)

    session.submit(fail)


@pytest.mark.parametrize("send", [failing_submit, failing_group])
def test_an_unseen_error_does_not_pin_what_its_function_closed_over(local, send):
    x = local.ones(3)
    send(local, x)
    handle = weakref.ref(x)
    del x
    local.ones(1).get(20)
    gc.collect()
    assert handle() is None
    with pytest.raises(ta.BackendError):
        local.sync(20)


def test_a_dropped_session_that_a_failed_function_refers_to_still_closes(rt, eventually):
    device = rt.spawn("cpu")
    session = device.session()
    failing_submit(session, session.ones(3))
    del session
    eventually(lambda: not rt.stats().sessions)
    with pytest.raises(ta.BackendError, match="ValueError"):
        device.close()


def test_raising_an_errors_cause_does_not_pin_the_callers_tensors(s):
    def fail(_, array):
        raise KeyError("mine")

    def caller():
        x = s.ones(3)
        s.submit(fail, x, writes=x)
        with pytest.raises(ta.BackendError) as caught:
            x.get(20)
        with pytest.raises(KeyError, match="mine"):
            raise caught.value.__cause__
        return weakref.ref(x)

    handle = caller()
    s.ones(1).get(20)
    gc.collect()
    assert handle() is None


def test_of_two_errors_that_race_to_a_future_the_winner_is_the_one_seen():
    own, lost = Failure(ta.BackendError("own")), Failure(ta.DeviceLost("lost"))
    unseen, future = UnseenFailures(), Future()
    unseen.add(own, lost)
    future.fail(own, KeyError("mine"))
    future.fail(lost)
    with pytest.raises(KeyError):
        future.result(0)
    assert unseen.peek() == [lost]
    lost.hand_over()


def test_an_error_that_was_seen_and_let_go_is_not_news_when_it_comes_back(device):
    first, second = device.session(), device.session()
    failed = first.take(first.ones(2), first.tensor([2]))
    with pytest.raises(IndexError):
        failed.get(20)
    gc.collect()
    moved = failed.to(second)
    second.sync(20)
    with pytest.raises(IndexError):
        moved.get(20)


@pytest.mark.parametrize("is_seen_first", [False, True])
def test_a_failed_copys_context_does_not_pin_whoever_raised_the_cause(device, is_seen_first):
    source, context = device.session(), device.session()

    def fail(_, array):
        raise FileNotFoundError(2, "gone", "weights.bin")

    def caller():
        x = source.ones(3)
        future = source.submit(fail, x, writes=x)
        if is_seen_first:
            future.exception(20)
        ta.copy(x, np.zeros(3, x.dtype), context)
        source.ones(1).get(20)
        with pytest.raises(FileNotFoundError):
            future.result(20)
        with pytest.raises(FileNotFoundError):
            raise x.fetch().exception(20).__cause__
        return weakref.ref(x)

    handle = caller()
    source.sync(20)
    gc.collect()
    assert handle() is None
    with pytest.raises(ta.BackendError) as caught:
        context.sync(20)
    assert type(caught.value.__cause__) is FileNotFoundError
    assert caught.value.__cause__.filename == "weights.bin"
    assert ", in fail" in "".join(traceback.format_exception(caught.value))


def test_errors_in_an_errors_arguments_do_not_pin_what_was_lent(rt):
    session = rt.spawn("cpu").session(memory_limit=12_000)

    def retry(_, array):
        attempts = []
        for _ in range(2):
            try:
                raise OSError("busy")
            except OSError as error:
                attempts.append(error)
        raise RuntimeError("every attempt failed", attempts)

    session.submit(retry, session.ones(1000))
    assert session.ones(1000).sum().item() == 1000
    with pytest.raises(ta.BackendError, match="every attempt"):
        session.sync(20)


def test_a_users_error_class_is_raised_each_time_after_its_tensor_moves(local, session):
    class Mine(ta.BackendError):
        pass

    def fail(_, array):
        raise Mine("mine") from KeyError(threading.Lock())

    x = local.ones(2)
    local.submit(fail, x, writes=x)
    moved = x.to(session)
    del x
    for _ in range(3):
        error = moved.fetch().exception(20)
        assert (type(error), type(error.__cause__)) == (Mine, KeyError)
        local.sync(20)
        del error
        gc.collect()


def test_an_error_that_refuses_assignment_crosses_like_any_other(session):
    def fail(_):
        @dataclasses.dataclass(frozen=True)
        class Frozen(ValueError):
            pass

        raise Frozen

    assert isinstance(session.submit(fail).exception(20), ValueError)
    assert session.ones(2).sum().item() == 2


def test_awaits_that_time_out_do_not_pile_up_on_their_future():
    async def poll():
        for _ in range(5):
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0):
                    await future
        return weakref.ref(asyncio.get_running_loop())

    future = Future()
    loop = asyncio.run(poll())
    gc.collect()
    assert loop() is None
