import asyncio
import concurrent.futures
import contextlib
import gc
import itertools
import os
import random
import signal
import sys
import threading
import time
import types
import weakref

import numpy as np
import pytest

import tensact as ta
from tensact.actors.core.scheduling import scheduling
from tensact.actors.session import batcher_actor

PATIENCE = 20
NEVER = 3600


def spoil(tensor):
    def update(*_):
        raise ArithmeticError("spoilt")

    tensor.session.submit(update, tensor, writes=[tensor])


def batcher_threads():
    return [thread for thread in threading.enumerate() if "/batcher" in thread.name]


def test_a_bad_request_fails_alone_and_is_not_raised_again(session):
    def fn(requests):
        x, y = session.tensor(np.ones(len(requests))), session.ones(1)
        if "late" in requests or "both" in requests:
            spoil(x)
            spoil(y)  # A second cause, which the result does not name.
        if "exit" in requests:
            raise SystemExit
        return x * y * np.array([1.0 if each == "late" else float(each) for each in requests])

    requests = [0, "early", 2, 3, "late", 5, "both", 7, "exit"]
    with ta.Batcher(session, fn, max_batch_size=9, max_delay=NEVER) as batcher:
        futures = {request: batcher.submit(request) for request in requests}
        assert not concurrent.futures.wait(futures.values(), PATIENCE).not_done
    session.sync()
    assert [futures[n].result() for n in (0, 2, 3, 5, 7)] == [0, 2, 3, 5, 7]
    for name, kind, text in [
        ("early", ValueError, "'early'"),
        ("late", ta.BackendError, "spoilt"),
        ("both", ValueError, "'both'"),
        ("exit", ta.BackendError, "SystemExit"),
    ]:
        with pytest.raises(kind, match=text):
            futures[name].result()


def test_a_batch_too_large_for_memory_runs_in_halves_and_other_errors_survive(session):
    def fn(requests):
        rows = [limited.ones((len(requests), 1000)) for _ in range(2)]
        return (rows[0] + rows[1]).sum(1) * np.array(requests)

    with session.device.session(memory_limit=60_000) as limited:
        spoil(limited.ones(1))
        with ta.Batcher(limited, fn, max_batch_size=8, max_delay=NEVER) as batcher:
            futures = [batcher.submit(n) for n in range(8)]
        assert [future.result(0) for future in futures] == [2000 * n for n in range(8)]
        with pytest.raises(ta.BackendError, match="spoilt"):
            limited.sync()


def test_a_result_that_cannot_be_split_is_explained(local):
    for result, kind, text in [
        (None, ta.InvalidArgument, "not NoneType"),
        ((local.ones(1),), ta.InvalidArgument, "not tuple"),
        ({"x": "text"}, ta.InvalidArgument, "not str"),
        (local.ones(()), ta.ShapeMismatch, r"shape \(\) for a batch of 1"),
        (local.ones((2, 1)), ta.ShapeMismatch, r"shape \(2, 1\) for a batch of 1"),
        ([], ta.ShapeMismatch, "a list of length 0 for a batch of 1"),
    ]:
        batcher = ta.Batcher(local, lambda _, result=result: result, max_delay=0)
        with batcher, pytest.raises(kind, match=text):
            batcher.submit(0).result(PATIENCE)


@pytest.mark.parametrize("kind", [StopIteration, concurrent.futures.CancelledError])
def test_an_error_that_asyncio_would_take_for_a_signal_arrives_as_an_error(local, kind):
    def fn(_):
        raise kind

    async def main():
        async with ta.Batcher(local, fn, max_delay=0) as batcher, asyncio.timeout(PATIENCE):
            for wrap in (asyncio.wrap_future, asyncio.ensure_future):
                with pytest.raises(ta.BackendError, match=kind.__name__):
                    await wrap(batcher.submit(0))

    asyncio.run(main())


def test_the_function_may_not_close_its_own_batcher(local):
    def fn(requests):
        if requests == ["stop"]:
            batcher.close(1)  # This would wait for the very call that makes it.
        return local.tensor(requests)

    with ta.Batcher(local, fn, max_delay=0) as batcher:
        with pytest.raises(ta.SessionEntryError, match="may not close"):
            batcher.submit("stop").result(PATIENCE)
        assert batcher.submit(2).result(PATIENCE) == 2


def test_deadlines_and_cancellation_are_kept_while_the_session_is_stuck(session, doubler, stall):
    fn = doubler(session)
    resume = stall(session)
    with ta.Batcher(session, fn, max_delay=0) as batcher:
        patient, cancelled = batcher.submit(1, timeout=NEVER), batcher.submit(2)
        late = [batcher.submit(3, timeout=timeout) for timeout in (0.02, 0.01, 0, -1)]
        assert cancelled.cancel()
        assert not concurrent.futures.wait([cancelled, *late], PATIENCE).not_done
        assert all(isinstance(future.exception(), TimeoutError) for future in late)
        resume()
        assert patient.result(PATIENCE) == 2
    assert fn.batches == [[1]]


def test_deadlines_are_kept_while_the_function_runs(local, doubler, monkeypatch):
    fn, start = doubler(local), time.monotonic()
    fn.hold()
    # The batcher's clock stands still until the batch has begun, so nothing expires before that.
    clock = types.SimpleNamespace(monotonic=lambda: start)
    monkeypatch.setattr(batcher_actor, "scheduling", clock)
    monkeypatch.setattr(scheduling, "monotonic", lambda: clock.monotonic())  # For this thread.
    with ta.Batcher(local, fn, max_batch_size=2, max_delay=NEVER) as batcher:
        patient, running = batcher.submit(1), batcher.submit(2, timeout=0.02)
        fn.started.get(timeout=PATIENCE)
        clock.monotonic = time.monotonic
        for future in (batcher.submit(3, timeout=0.01), running):
            assert isinstance(future.exception(PATIENCE), TimeoutError)
        fn.release()
        assert patient.result(PATIENCE) == 2
    assert fn.batches == [[1, 2]]


def test_dropping_the_sessions_work_fails_waiting_requests_at_once(session, doubler):
    fn = doubler(session)
    batcher = ta.Batcher(session, fn, max_delay=NEVER)
    future = batcher.submit(1)
    with pytest.raises(KeyError), session:
        raise KeyError
    assert isinstance(future.exception(0), ta.RuntimeStateError)
    for use in (lambda: batcher.submit(2), lambda: ta.Batcher(session, fn)):
        with pytest.raises(ta.RuntimeStateError, match="closed"):
            use()
    batcher.close()
    assert (fn.batches, batcher_threads()) == ([], [])


def test_a_lost_device_fails_running_and_waiting_requests_at_once(rt, doubler):
    device = rt.spawn("cpu", placement="process")
    session = device.session()
    fn = doubler(session)
    fn.hold()
    batcher = ta.Batcher(session, fn, max_delay=0)
    futures = [batcher.submit(1)]
    fn.started.get(timeout=PATIENCE)
    session.ones(1)  # Work that the loss destroys, which close would otherwise report.
    futures.append(batcher.submit(2))
    os.kill(device.pid, signal.SIGKILL)
    assert not concurrent.futures.wait(futures, PATIENCE).not_done
    fn.release()
    batcher.close()
    rt.close()
    assert all(isinstance(future.exception(), ta.DeviceLost) for future in futures)


@pytest.mark.usefixtures("patient_abort")
def test_close_gives_up_at_its_timeout_and_a_failing_body_drops_requests(local, doubler, stall):
    fn = doubler(local)
    stall(local)
    batcher = ta.Batcher(local, fn)
    futures = [batcher.submit(1)]
    with pytest.raises(TimeoutError, match="batcher"):
        batcher.close(0.01)
    batcher.close()

    def body():
        with ta.Batcher(local, fn) as other:
            futures.append(other.submit(2))
            raise KeyError

    with pytest.raises(KeyError):
        body()
    assert [type(future.exception(0)) for future in futures] == [ta.RuntimeStateError] * 2
    assert (fn.batches, batcher_threads()) == ([], [])


def test_a_dropped_batcher_answers_and_stops_even_if_its_function_holds_it(local, eventually):
    future = ta.Batcher(local, local.tensor, max_delay=NEVER).submit(3)
    assert future.result(PATIENCE) == 3

    class Service:
        def __init__(self):
            self.batcher = ta.Batcher(local, self.run, max_delay=0)

        def run(self, requests):
            return local.tensor(np.array(requests, float))

    service = Service()
    error = service.batcher.submit("bad", timeout=NEVER).exception(PATIENCE)
    part = weakref.ref(service.batcher.submit(1, timeout=NEVER).result(PATIENCE))
    eventually(lambda: part() is None)
    del service
    eventually(lambda: gc.collect() >= 0 and not batcher_threads())
    assert isinstance(error, ValueError)


def test_ctrl_c_at_any_call_of_a_caller_leaves_the_batcher_working(local, doubler):
    def interrupt(frame, event, argument):
        if event in ("call", "c_return") and next(countdown) == 0:
            raise KeyboardInterrupt

    with ta.Batcher(local, doubler(local), max_batch_size=1) as batcher:
        for stop_at in itertools.count():
            countdown = itertools.count(stop_at, -1)
            with contextlib.suppress(KeyboardInterrupt):
                sys.setprofile(interrupt)  # Raising removes it.
                batcher.submit(1, timeout=NEVER).done()
                sys.setprofile(None)
                break
            assert batcher.submit(2).result(PATIENCE) == 4
    assert stop_at > 10


def test_every_future_settles_once_when_all_race_with_close(local, doubler):
    batcher = ta.Batcher(local, doubler(local), max_batch_size=4, max_delay=0, max_pending=16)
    enough, settled = threading.Semaphore(0), []

    def client(seed):
        rng, futures = random.Random(seed), {}
        while True:
            n = rng.randrange(1000)
            try:
                future = batcher.submit(n, timeout=rng.choice([None, 0, 1e-4, 1e-3]))
            except ta.Overloaded:
                concurrent.futures.wait(list(futures)[-1:], PATIENCE)
                continue
            except ta.RuntimeStateError:
                return futures
            futures[future] = n
            future.add_done_callback(settled.append)
            if rng.random() < 0.3:
                future.cancel()
            if len(futures) == 300:
                enough.release()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        clients = pool.map(client, range(4))
        reached = enough.acquire(timeout=PATIENCE)
        batcher.close()
        futures = {future: n for each in clients for future, n in each.items()}
    assert reached
    assert sorted(map(id, settled)) == sorted(map(id, futures))
    answered = [f for f in futures if not f.cancelled() and f.exception(0) is None]
    assert answered
    assert all(future.result() == 2 * futures[future] for future in answered)
