"""Actors never block on each other, and back-pressure falls on the caller."""

import asyncio
import queue
import tracemalloc

import numpy as np
import pytest

import tensact as ta


def test_a_parked_session_keeps_its_order_and_stalls_no_other(device, session, gate):
    parked, bystander = device.session(), device.session()
    held = gate(session)
    y = session.ones(2).to(parked) + 1
    later = parked.ones(1)
    assert bystander.ones(1).get(20) == 1
    assert not y.done()
    assert not later.done()
    held.open()
    np.testing.assert_array_equal(y.get(20), [2, 2])


def test_a_parked_session_hears_stop(device, session, gate):
    parked = device.session()
    gate(session)
    future = session.ones(2).to(parked).fetch()
    with pytest.raises(TimeoutError, match=parked.name):
        parked.close(timeout=0.01)
    assert isinstance(future.exception(20), ta.RuntimeStateError)


def test_a_parked_session_hears_its_source_fail(device, session, gate):
    parked = device.session()
    gate(session)
    y = session.ones(2).to(parked)
    with pytest.raises(TimeoutError):
        session.close(timeout=0)
    with pytest.raises(ta.RuntimeStateError, match=session.name):
        y.get(20)
    assert parked.ones(1).item() == 1


WAITS = {
    "get": lambda rt, x: x.get(),
    "float": lambda rt, x: float(x),
    "sync": lambda rt, x: x.session.sync(),
    "representation": lambda rt, x: x.representation(),
    "future": lambda rt, x: x.fetch().result(),
    "close": lambda rt, x: x.session.close(),
    "session": lambda rt, x: x.session.device.session(),
    "spawn": lambda rt, x: rt.spawn("cpu"),
    "configure": lambda rt, x: rt.selector.configure(None),
    "full": lambda rt, x: x + 1,
}


@pytest.mark.parametrize("wait", WAITS)
def test_waiting_on_an_actors_thread_is_refused(rt, gate, wait):
    device = rt.spawn("cpu")
    session, other = device.session(), device.session(max_pending_ops=1)
    x = other.ones(1)
    gate(other)
    with pytest.raises(ta.SessionEntryError):
        session.submit(lambda _: WAITS[wait](rt, x)).result(20)


def test_waiting_in_a_callback_is_refused(session, gate):
    x, outcomes = session.ones(1), queue.SimpleQueue()

    def callback(_):
        try:
            outcomes.put(x.get())
        except ta.SessionEntryError as error:
            outcomes.put(error)

    held = gate(session)
    x.fetch().add_done_callback(callback)
    held.open()
    assert isinstance(outcomes.get(timeout=20), ta.SessionEntryError)


@pytest.mark.parametrize("under_loop", [False, True])
def test_a_full_session_blocks_the_caller(device, gate, background, under_loop):
    session = device.session(max_pending_ops=1)
    held = gate(session)

    async def send():
        return session.ones(1)

    sender = background(asyncio.run, send()) if under_loop else background(session.ones, 1)
    with pytest.raises(TimeoutError):
        sender.result(0.05)
    held.open()
    assert sender.result(20).item() == 1


def test_closing_releases_a_blocked_caller(device, gate, background):
    source, session = device.session(), device.session(max_pending_ops=1)
    gate(source)
    source.ones(1).to(session)
    sender = background(session.ones, 1)
    with pytest.raises(TimeoutError):
        session.close(timeout=0.02)
    assert isinstance(sender.exception(20), ta.RuntimeStateError)


@pytest.mark.parametrize("make", [lambda s: s.tensor(np.ones(50)), lambda s: s.zeros(50)])
def test_uploads_and_outputs_count_as_bytes(device, gate, make):
    session = device.session(max_pending_bytes=1000, on_full="raise")
    gate(session)
    make(session), make(session)
    with pytest.raises(ta.Overloaded, match=r"800 of 1000 bytes.*400"):
        make(session)


@pytest.mark.parametrize("size", [1, 1 << 22], ids=["ops", "bytes"])
def test_the_default_limits_are_bounded(device, gate, size):
    session = device.session(on_full="raise")
    gate(session)
    with pytest.raises(ta.Overloaded):
        all(session.zeros(size).cancel() for _ in range(10_000 if size == 1 else 100))


@pytest.mark.traces_memory
def test_a_flood_is_bounded_by_the_byte_limit(device, gate, background, eventually, stats_of):
    megabyte = np.ones(1 << 17)
    session = device.session(max_pending_bytes=4 << 20)
    held = gate(session)
    tracemalloc.start()
    try:
        flood = background(lambda: sum(session.tensor(megabyte).size for _ in range(100)))
        eventually(lambda: stats_of(session).pending_bytes == 4 << 20)
        eventually(lambda: session._mailbox.blocked)
        # Uploads to a local worker lie in shared segments, which tracemalloc does not see.
        assert sum(map(len, device._runtime._supervisor.pool.segments)) <= 5 << 20
        held.open()
        assert flood.result(20) == 100 << 17
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()


def test_ready_waits_for_room_for_the_refused_op(device, gate):
    session = device.session(max_pending_bytes=1000, on_full="raise")

    async def main():
        await session.ready()
        held = gate(session)
        session.zeros(10)
        with pytest.raises(ta.Overloaded):
            session.zeros(120)
        ready = asyncio.create_task(session.ready())
        await asyncio.wait([ready], timeout=0.02)
        assert not ready.done()
        held.open()
        await asyncio.wait_for(ready, 20)
        return await session.ones(120)

    assert asyncio.run(main()).sum() == 120


def test_an_empty_queue_admits_any_one_op(device):
    session = device.session(max_pending_bytes=1, on_full="raise")
    assert session.ones(1000).get().sum() == 1000


def test_reads_frees_cancel_and_close_need_no_room(device, gate):
    session = device.session(max_pending_ops=2, on_full="raise")
    kept, dropped = session.ones(1), session.ones(1)
    session.sync()
    held = gate(session)
    queued = session.ones(1)
    with pytest.raises(ta.Overloaded):
        session.ones(1)
    snapshot = kept.fetch()
    del dropped
    assert queued.cancel()
    held.open()
    session.close()
    assert snapshot.result(0) == 1


def test_no_await_blocks_the_event_loop(session, gate):
    async def main():
        x = session.ones(1)
        held = gate(session)
        waits = [x, x.fetch(), session.submit(lambda _: 7), session.async_sync(), session.aclose()]
        tasks = [asyncio.ensure_future(wait) for wait in waits[:-1]]
        await asyncio.sleep(0)
        tasks.append(asyncio.ensure_future(waits[-1]))
        done, _ = await asyncio.wait(tasks, timeout=0.02)
        assert not done
        held.open()
        return await asyncio.gather(*tasks)

    assert asyncio.run(main()) == [1, 1, 7, None, None]


def test_uploads_never_pass_the_bound_even_in_a_fusible_run(
    device, gate, background, eventually, stats_of
):
    batch = np.ones(1 << 20)
    session = device.session(max_pending_bytes=2 * batch.nbytes)
    start = session.zeros(batch.shape)
    held = gate(session)
    total = background(sum, [batch] * 6, start)
    eventually(lambda: session._mailbox.blocked)
    assert stats_of(session).pending_bytes == 2 * batch.nbytes
    held.open()
    assert total.result(20)[0].item() == 6


def test_coroutines_in_ready_take_turns_and_each_is_woken_about_once(rt, gate, monkeypatch):
    session = rt.spawn("cpu").session(max_pending_ops=2, on_full="raise")
    looks, has_room = [], type(session._mailbox).has_room

    def counted(*arguments):
        looks.append(None)
        return has_room(*arguments)

    async def send(number):
        await session.ready()
        return session.full(1, number)

    async def main():
        held = gate(session)
        tasks = [asyncio.create_task(send(number)) for number in range(300)]
        await asyncio.sleep(0)
        tasks.pop(1).cancel()  # The first in line.
        held.open()
        return await asyncio.wait_for(asyncio.gather(*tasks), 20)

    monkeypatch.setattr(type(session._mailbox), "has_room", counted)
    assert [x.item() for x in asyncio.run(main())] == [0, *range(2, 300)]
    assert len(looks) < 10 * 300


def test_what_kernels_capture_never_passes_the_bound_either(
    device, gate, background, eventually, stats_of
):
    table = np.zeros(1 << 20)

    def add_first(out: ta.FusedOutputTensor, x: ta.FusedInputTensor):
        first = float(table[0])
        ta.foreach(lambda i: x[i] + first, out)

    def chain(x):
        for table[0] in range(6):
            x = session.call(add_first, x)
        return x

    session = device.session(max_pending_bytes=3 * table.nbytes)
    start = session.zeros(1 << 20, "float32")
    held = gate(session)
    total = background(chain, start)
    eventually(lambda: session._mailbox.blocked)
    assert stats_of(session).pending_bytes <= 3 * table.nbytes
    held.open()
    assert total.result(60)[0].item() == 15


def test_a_sender_behind_a_long_queue_takes_the_only_room_that_comes(device, gate, background):
    session = device.session(max_pending_ops=300)
    x = session.ones(1)
    session.sync()
    first = gate(session)
    release = session.submit(lambda _: None)
    stuck = device.session()
    gate(stuck)
    stuck.ones(1).to(session)  # The session parks here, with nearly all of its queue still to run.
    for _ in range(297):
        x + 1
    sender = background(lambda: x + 1)
    first.open()
    release.result(20)
    assert not sender.result(20).done()
