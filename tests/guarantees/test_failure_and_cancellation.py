"""Every handle settles exactly once, and no error is lost or masked."""

import asyncio
import concurrent.futures

import numpy as np
import pytest

import tensact as ta


def assert_spoilt(tensor):
    with pytest.raises(ta.BackendError, match="spoilt") as caught:
        tensor.get(20)
    assert isinstance(caught.value.__cause__, ArithmeticError)


def test_failure_reaches_all_dependants_and_the_session_goes_on(device, session, spoil):
    x, updated, apart = session.ones(3), session.ones(3), session.ones(3)
    spoil(x)
    updated += x
    for dependant in (x, (x + 1).sum(), updated, x.to(device.session()) * 2, x[0]):
        assert_spoilt(dependant)
        assert dependant.done()
    with pytest.raises(ta.BackendError, match="spoilt"):
        session.submit(print, x).result(20)
    assert (apart + 1).sum().item() == 6


def test_the_first_cause_stands(session, spoil):
    x = session.ones(1)
    spoil(x)
    session.submit(lambda *_: 1 / 0, x, writes=[x])
    assert_spoilt(x)


def test_an_op_with_no_memory_fails_alone(session):
    with pytest.raises(ta.OutOfMemory):
        session.ones(1 << 58).get(20)
    assert session.ones(1).item() == 1


def test_storage_stays_failed_in_every_view_until_overwritten_whole(session, spoil):
    x = session.ones(4)
    left, right = x[:2], x[2:]
    spoil(left)
    left[:] = 0
    x[:] = x[::-1]
    x *= 0
    for view in (x, left, right):
        assert_spoilt(view)
    x[::-1] = np.arange(4.0)
    np.testing.assert_array_equal(right.get(), [1, 0])


def test_submit_raises_the_functions_own_exception(session, spoil):
    with pytest.raises(ArithmeticError, match="spoilt"):
        spoil(session.ones(1)).result(20)
    session.sync()


def test_cancel_stops_only_the_op_that_made_the_handle(session, gate):
    finished = session.ones(2)
    held = gate(session)
    x = session.ones(2)
    y = x + 1
    z = y + 1
    finished += 1
    assert y.cancel()
    assert y.done()
    assert not finished.cancel()
    assert not x[:1].cancel()
    with pytest.raises(ta.Cancelled):
        y.get(20)
    held.open()
    with pytest.raises(ta.Cancelled):
        z.get(20)
    assert (x.sum().item(), finished.sum().item()) == (2, 4)
    session.sync()


def test_cancelling_a_transfer_unparks_its_target(device, session, gate):
    target = device.session()
    gate(session)
    y = session.ones(1).to(target)
    later = target.ones(1)
    assert y.cancel()
    assert later.get(20) == 1


def test_a_cancelled_submit_does_not_run(session, gate):
    x = session.ones(1)
    held = gate(session)
    future = session.submit(lambda *_: 1 / 0, x, writes=[x])
    assert future.cancel()
    held.open()
    assert concurrent.futures.wait([future], 20).done == {future}
    with pytest.raises(ta.Cancelled):
        x.get(20)
    session.sync()


def test_a_cancel_that_races_the_op_has_one_outcome(session):
    x = session.ones(1)
    for _ in range(300):
        y = x + x
        cancelled = y.cancel()
        assert isinstance((y + 1).fetch().exception(20), ta.Cancelled) == cancelled


def test_a_timeout_or_cancelled_await_abandons_only_the_wait(session, gate):
    held = gate(session)
    x = session.ones(1)
    future = x.fetch()

    async def main():
        for wait in (x, future, session.async_sync()):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(wait, 0.005)
        with pytest.raises(TimeoutError):
            await session.async_sync(0.005)

    for wait in (x.get, session.sync, future.result):
        with pytest.raises(TimeoutError):
            wait(0.005)
    asyncio.run(main())
    held.open()
    assert x.get(20) == future.result(20) == 1


@pytest.mark.parametrize("level", ["session", "runtime"])
def test_an_abandoned_aclose_leaves_the_unseen_error_for_a_later_close(
    rt, session, gate, spoil, level
):
    spoil(session.ones(1))
    held = gate(session)

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(session.aclose(), 0.005)
        held.open()

    asyncio.run(main())  # It ends once the closing thread has.
    with pytest.raises(ta.BackendError, match="spoilt"):
        {"session": session, "runtime": rt}[level].close()


@pytest.mark.parametrize("body_raises", [False, True])
def test_a_block_whose_exit_is_cancelled_still_closes(local, gate, body_raises):
    held = gate(local)

    async def block():
        async with local:
            asyncio.current_task().cancel()
            asyncio.get_running_loop().call_soon(held.open)
            if body_raises:
                raise KeyError

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(block())
    with pytest.raises(ta.RuntimeStateError, match="closed"):
        local.ones(1)


def test_an_exception_that_is_false_or_unprintable_is_raised_all_the_same(session):
    class NoErrors(Exception):
        def __len__(self):
            return 0

    class Mute(Exception):
        def __str__(self):
            raise ValueError

    def fail(*_):
        raise kind

    for kind in (NoErrors, Mute):
        with pytest.raises(kind):
            session.submit(fail).result(20)
        with ta.Batcher(session, fail) as batcher:
            for _ in range(2):
                with pytest.raises(kind):
                    batcher.submit(1).result(20)


def test_sync_raises_the_first_unseen_error_once(session, spoil):
    session.submit(lambda _: [][0]).exception(20)
    spoil(session.ones(1))
    session.submit(lambda _: 1 / 0)
    with pytest.raises(ta.BackendError, match="spoilt"):
        session.sync()
    session.sync()


@pytest.mark.parametrize("level", ["session", "device", "runtime"])
def test_close_drains_then_raises_the_unseen_error_once(rt, device, session, spoil, level):
    closable = {"session": session, "device": device, "runtime": rt}[level]
    spoil(session.ones(1))
    future = (session.ones(1) + 1).fetch()
    with pytest.raises(ta.BackendError, match="spoilt"):
        closable.close()
    assert future.result(0) == 2
    assert rt.stats().sessions == ()
    closable.close()


def test_close_raises_the_error_even_after_the_device_has_heard_of_it(rt, spoil, monkeypatch):
    from tensact.actors.core import stopping

    device = rt.spawn("cpu")
    session, join = device.session(), stopping._join

    def join_late(*arguments):
        joined = join(*arguments)
        device.session()  # Answered only after the device has seen its child end.
        return joined

    spoil(session.ones(1))
    with monkeypatch.context() as patch:
        patch.setattr(stopping, "_join", join_late)
        with pytest.raises(ta.BackendError, match="spoilt"):
            session.close()


def test_the_error_of_a_dropped_session_reaches_the_runtime(rt, device, spoil, eventually):
    spoil(device.session().ones(1))
    eventually(lambda: not rt.stats().sessions)
    with pytest.raises(ta.BackendError, match="spoilt"):
        rt.close()


def test_close_that_runs_out_of_time_fails_what_is_left(session, gate):
    held = gate(session)
    future = session.ones(1).fetch()
    future.add_done_callback(lambda _: held.open())
    with pytest.raises(TimeoutError, match=session.name):
        session.close(timeout=0.01)
    for settled in (held.future, future):
        assert isinstance(settled.exception(0), ta.RuntimeStateError)


def test_close_fails_long_queues_of_crossing_transfers(device, gate):
    s, t = device.session(), device.session()
    x, y = s.ones(1), t.ones(1)
    gates = gate(s), gate(t)
    futures = [copy.fetch() for _ in range(600) for copy in (x.to(t), y.to(s))]
    futures[-1].add_done_callback(lambda _: [held.open() for held in gates])
    with pytest.raises(TimeoutError):
        device.close(timeout=0)
    assert all(isinstance(future.exception(20), ta.RuntimeStateError) for future in futures)


def test_callbacks_may_send_while_close_fails_a_long_queue(session, gate):
    x, retries = session.ones(1), []
    held = gate(session)
    futures = [x.fetch() for _ in range(600)]
    for future in futures:
        future.add_done_callback(lambda _: retries.append(x.fetch()))
    futures[-1].add_done_callback(lambda _: held.open())
    with pytest.raises(TimeoutError):
        session.close(timeout=0)
    assert len(retries) == 600
    assert all(future.done() for future in futures + retries)


def test_a_with_body_that_raises_drops_queued_work_and_is_not_masked(session, gate, spoil):
    spoil(session.ones(1))
    held = gate(session)
    future = session.ones(1).fetch()
    future.add_done_callback(lambda _: held.open())
    with pytest.raises(KeyError, match="the body's own"), session:
        raise KeyError("the body's own")
    assert isinstance(future.exception(0), ta.RuntimeStateError)


def test_handles_that_survive_keep_only_shape_and_dtype(device, session):
    x, other = session.ones((2, 3), "float32"), device.session()
    session.close()
    assert (x.shape, x.dtype, x.done(), x.cancel()) == ((2, 3), np.float32, True, False)
    for use in (
        x.get,
        x.freeze,
        x.representation,
        session.sync,
        lambda: x + 1,
        lambda: x[0],
        lambda: x.to(other),
        lambda: other.ones(1).to(session),
        lambda: x.fetch().result(20),
        lambda: asyncio.run(session.ready()),
    ):
        with pytest.raises(ta.RuntimeStateError, match="closed"):
            use()


@pytest.mark.parametrize("builtin", [FileNotFoundError, KeyError, UnicodeError])
def test_a_failure_keeps_an_error_that_is_also_a_built_in_one(rt, builtin):
    class Both(ta.InvalidArgument, builtin):
        def __init__(self, *, name):
            super().__init__(f"no {name}")

    def update(*_):
        raise Both(name="weights")

    x = rt.spawn("cpu").session().ones(1)
    x.session.submit(update, x, writes=[x])
    with pytest.raises(Both, match="no weights"):
        x.get(20)
