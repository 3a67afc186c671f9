"""Our futures work with the standard library's waits, and users' functions keep their context."""

import asyncio
import concurrent.futures
import contextvars
import os
import queue
import threading
import warnings

import numpy as np
import pytest

import tensact as ta

PATIENCE = 20
REQUEST = contextvars.ContextVar("request", default="none")


@pytest.fixture
def stalled(rt):
    """A future that is pending until `release` is set, on a session of its own."""
    release = threading.Event()
    yield rt.spawn("cpu").session().submit(lambda _: release.wait(PATIENCE)), release
    release.set()


def test_asyncio_wait(local, stalled):
    slow, release = stalled

    async def main():
        quick, task = local.ones(1).fetch(), asyncio.create_task(asyncio.sleep(0))
        assert await asyncio.wait([slow], timeout=0.001) == (set(), {slow})
        first = await asyncio.wait([slow, quick], return_when=asyncio.FIRST_COMPLETED)
        assert first == ({quick}, {slow})
        failing = local.submit(lambda _: 1 / 0)
        first = await asyncio.wait([slow, failing], return_when=asyncio.FIRST_EXCEPTION)
        assert first == ({failing}, {slow})
        asyncio.get_running_loop().call_soon(release.set)
        assert await asyncio.wait([slow, quick, task]) == ({slow, quick, task}, set())

    # In debug mode, the loop refuses calls from other threads.
    asyncio.run(asyncio.wait_for(main(), PATIENCE), debug=True)


def test_the_standard_wait_beside_an_executors_futures(local, stalled):
    slow, release = stalled
    wait = concurrent.futures.wait
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        theirs, failing = pool.submit(release.wait, PATIENCE), local.submit(lambda _: 1 / 0)
        everything = {slow, theirs, failing}
        assert wait(everything, PATIENCE, "FIRST_EXCEPTION").done == {failing}
        assert wait(everything, 0.001).not_done == {slow, theirs}
        in_turn = concurrent.futures.as_completed(everything, PATIENCE)
        assert next(in_turn) is failing
        release.set()
        assert set(in_turn) == {slow, theirs}
    assert isinstance(failing.exception(), ZeroDivisionError)


def test_the_standard_waits_miss_no_future_that_ends_as_they_begin(local):
    x = local.ones(1)
    for _ in range(200):
        futures = [x.fetch() for _ in range(8)]
        futures[-1].cancel()
        assert not concurrent.futures.wait(futures, PATIENCE).not_done
        futures = [x.fetch() for _ in range(8)]
        assert len(list(concurrent.futures.as_completed(futures, PATIENCE))) == 8


def test_functions_see_the_context_variables_of_their_caller(local):
    def read_and_change(*_):
        seen = REQUEST.get()
        REQUEST.set("changed")
        return seen

    def main():
        heard, release = queue.SimpleQueue(), threading.Event()
        REQUEST.set("first")
        blocker = local.submit(lambda _: release.wait(PATIENCE))
        blocker.add_done_callback(lambda _: heard.put(REQUEST.get()))
        futures = [local.submit(read_and_change) for _ in range(2)]
        batcher = ta.Batcher(local, lambda _: heard.put(REQUEST.get()) or local.ones(1))
        REQUEST.set("second")
        release.set()
        batcher.submit(0).result(PATIENCE)
        return [future.result(PATIENCE) for future in futures] + [heard.get(), heard.get()]

    assert contextvars.Context().run(main) == ["first"] * 4
    assert local.submit(read_and_change).result(PATIENCE) == "none"


def test_a_restart_hook_sees_the_context_of_the_spawn(rt):
    heard = queue.SimpleQueue()

    def spawn():
        REQUEST.set("spawn")
        return rt.spawn(placement="process", on_restart=lambda _: heard.put(REQUEST.get()))

    os.kill(contextvars.Context().run(spawn).pid, 9)
    assert heard.get(timeout=PATIENCE) == "spawn"


def test_a_function_handles_floating_point_errors_as_its_caller_does(session):
    def divide(_):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            np.ones(1) / 0
        return [warning.category for warning in caught]

    assert session.submit(divide).result(PATIENCE) == divide(None) == [RuntimeWarning]
    with np.errstate(divide="raise"):
        raising = session.submit(divide)
        op = session.submit(lambda backend, x: backend.divide(x, 0.0), session.ones(1))
    assert isinstance(raising.exception(PATIENCE), FloatingPointError)
    assert op.result(PATIENCE) == (session.ones(1) / 0).get() == np.inf
