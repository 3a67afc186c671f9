"""Habits of plain Pykka actors that would make a tensor runtime hang, leak or die."""

import asyncio
import concurrent.futures
import gc
import sys
import threading
import weakref

import pykka
import pytest

import tensact as ta


@pytest.fixture
def local(rt):
    """A session in this process, and Pykka's own reference to its actor."""
    before = set(pykka.ActorRegistry.get_by_class_name("SessionActor"))
    session = rt.spawn("cpu").session()
    (ref,) = set(pykka.ActorRegistry.get_by_class_name("SessionActor")) - before
    return session, ref


def test_the_hooks_that_are_overridden_still_exist():
    hooks = {"_create_actor_inbox", "_create_future", "_start_actor_loop"}
    assert pykka.Actor.__abstractmethods__ == hooks


def test_an_ask_that_lands_after_the_last_drain_is_answered(local, monkeypatch):
    session, ref = local
    session.close()
    # The actor was still alive when the asker checked.
    monkeypatch.setattr(type(ref), "is_alive", lambda _: True)
    with pytest.raises(pykka.ActorDeadError):
        ref.ask("late", timeout=5)


def test_requests_that_race_close_are_all_answered(rt):
    device = rt.spawn("cpu")
    for _ in range(20):
        x = device.session().ones(1)
        closer = threading.Thread(target=x.session.close)
        closer.start()
        futures = [x.fetch() for _ in range(100)]
        closer.join(20)
        assert not concurrent.futures.wait(futures, 20).not_done


def test_work_sent_after_stop_is_not_dropped_silently(local):
    session, ref = local
    assert ref.stop(timeout=20)
    with pytest.raises(ta.RuntimeStateError, match="stopped"):
        session.ones(1)


def test_opening_a_session_waits_for_its_start_and_reports_its_failure(rt):
    class Unready:
        def with_backend_session(self, fn):
            raise OSError("no driver")

    with pytest.raises(ta.BackendError, match="no driver"):
        rt.spawn(Unready()).session()


@pytest.mark.parametrize("kind", [RuntimeError, SystemExit, asyncio.CancelledError])
def test_no_exception_in_an_op_stops_any_actor(rt, kind):
    def fail(*_, **__):
        raise kind("from the op")

    class Failing(ta.BackendSession):
        ones = fail

    class Backend:
        def with_backend_session(self, fn):
            return fn(Failing())

    session = rt.spawn(Backend()).session()
    actors = pykka.ActorRegistry.get_by_class_name("Supervisor")
    with pytest.raises(ta.BackendError, match="from the op"):
        session.ones(1).get(20)
    with pytest.raises(kind if kind is RuntimeError else ta.BackendError, match="from the op"):
        session.submit(fail).result(20)
    session.sync(20)
    assert rt.stats().devices[0].restarts == 0
    assert actors[-1].is_alive()


def test_a_callback_that_exits_stops_neither_the_actor_nor_later_callbacks(local):
    session, opened, reached = local[0], threading.Event(), threading.Event()
    future = session.submit(lambda _: opened.wait(20))
    future.add_done_callback(lambda _: sys.exit())
    future.add_done_callback(lambda _: reached.set())
    opened.set()
    assert reached.wait(20)
    assert session.ones(1).item() == 1


def test_a_kept_error_does_not_close_the_generator_that_raised_it(local):
    def catching():
        try:
            raise KeyError("handed over")
        except KeyError as error:
            yield error
        yield "still running"

    def fail(_):
        raise next(generator)

    generator = catching()
    assert isinstance(local[0].submit(fail).exception(20), KeyError)
    assert next(generator) == "still running"


def test_an_idle_actor_keeps_neither_message_nor_reply(local):
    freed = threading.Event()
    snapshot = local[0].ones(1000).get()
    weakref.finalize(snapshot, freed.set)
    del snapshot
    assert freed.wait(20)


def test_futures_have_callbacks_cancel_await_and_the_built_in_timeout(local):
    session, opened, called = local[0], threading.Event(), []
    running = session.submit(lambda _: opened.wait(20))
    queued = session.submit(print)
    queued.add_done_callback(called.append)

    async def main():
        asyncio.get_running_loop().call_soon(opened.set)  # Runs only if await lets the loop go on.
        return await running

    with pytest.raises(TimeoutError):
        running.result(0.001)
    assert queued.cancel()
    assert called == [queued]
    assert asyncio.run(main()) is True


def test_actor_threads_are_daemons(local):
    assert local[0].submit(lambda _: threading.current_thread().daemon).result(20)


def test_a_finalizer_may_post_in_the_middle_of_a_post(local):
    x, futures = local[0].ones(1), []

    class Cycle:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            futures.append(x.fetch())

    thresholds = gc.get_threshold()
    gc.set_threshold(2, 2, 1 << 30)
    try:
        for _ in range(200):
            Cycle()
            x.fetch()
    finally:
        gc.set_threshold(*thresholds)
    gc.collect()
    assert sum(future.result(20)[0] for future in futures) == 200


def test_the_apps_broadcast_and_stop_all_are_survived(local):
    x = local[0].ones(1)
    pykka.ActorRegistry.broadcast("for the app's own actors")
    assert x.item() == 1
    pykka.ActorRegistry.stop_all(timeout=20)
    with pytest.raises(ta.RuntimeStateError):
        x.get(20)


@pytest.mark.parametrize("kind", [StopIteration, concurrent.futures.CancelledError, SystemExit])
def test_a_function_cannot_hang_cancel_or_end_its_caller(session, kind):
    def fail(_):
        raise kind("from the function")

    async def main():
        await asyncio.wait_for(asyncio.wrap_future(session.submit(fail)), 20)

    with pytest.raises(ta.BackendError, match="from the function") as caught:
        asyncio.run(main())
    assert type(caught.value.__cause__) is kind
