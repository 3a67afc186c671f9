import asyncio
import concurrent.futures
import sys
import threading

import numpy as np
import pytest

import tensact as ta

PATIENCE = 20
NEVER = 3600


def results(futures):
    return [future.result(PATIENCE) for future in futures]


def test_threads_and_coroutines_each_get_their_own_answer(session, doubler):
    fn = doubler(session)

    def client(first):
        return [batcher.submit(n).result(PATIENCE) for n in range(first, first + 25)]

    async def clients():
        return await asyncio.gather(*(batcher.submit(n) for n in range(200, 300)))

    with (
        ta.Batcher(session, fn, max_batch_size=7, max_delay=0) as batcher,
        concurrent.futures.ThreadPoolExecutor(8) as pool,
    ):
        threaded = pool.map(client, range(0, 200, 25))
        awaited = asyncio.run(clients())
        assert [x for part in threaded for x in part] + awaited == list(range(0, 600, 2))
    assert sorted(n for batch in fn.batches for n in batch) == list(range(300))
    assert max(map(len, fn.batches)) <= 7


def test_rows_lists_and_dicts_give_private_parts_of_any_length(session):
    def fn(requests):
        tensors = [session.tensor(request) for request in requests]
        sizes = session.tensor([[len(request), 0] for request in requests])
        return {"negated": [-tensor for tensor in tensors], "size": sizes, "scalar": sizes[:, 0]}

    with ta.Batcher(session, fn, max_batch_size=3, max_delay=NEVER) as batcher:
        parts = results([batcher.submit(np.arange(n)) for n in (3, 0, 5)])
    for n, part in zip((3, 0, 5), parts, strict=True):
        np.testing.assert_array_equal(part["negated"], -np.arange(n), strict=True)
        assert (part["size"].tolist(), part["scalar"].shape, part["scalar"]) == ([n, 0], (), n)
        assert part["size"].base is None
        assert all(array.flags.writeable for array in part.values())


def test_a_cuda_session_is_batched_too(rt, cuda, doubler):
    session = rt.spawn(cuda).session()
    with ta.Batcher(session, doubler(session), max_batch_size=2) as batcher:
        assert results([batcher.submit(n) for n in range(5)]) == [0, 2, 4, 6, 8]


def test_a_batch_starts_when_full_or_when_its_delay_is_over_or_on_close(local, doubler):
    fn = doubler(local)
    with ta.Batcher(local, fn, max_batch_size=3, max_delay=NEVER) as batcher:
        futures = [batcher.submit(n) for n in range(4)]
        assert results(futures[:3]) == [0, 2, 4]
        assert not futures[3].done()
    assert futures[3].result(0) == 6
    with ta.Batcher(local, fn, max_batch_size=3, max_delay=0.01) as batcher:
        assert batcher.submit(4).result(PATIENCE) == 8
    with ta.Batcher(local, fn, max_pending=2, max_delay=NEVER) as batcher:
        assert results([batcher.submit(5), batcher.submit(6)]) == [10, 12]
    assert fn.batches == [[0, 1, 2], [3], [4], [5, 6]]


def test_requests_gather_while_a_batch_runs_until_the_batcher_is_full(local, doubler):
    fn = doubler(local)
    fn.hold()
    with ta.Batcher(local, fn, max_batch_size=3, max_delay=0, max_pending=5) as batcher:
        futures = [batcher.submit(0)]
        fn.started.get(timeout=PATIENCE)
        futures += [batcher.submit(n) for n in range(1, 5)]
        with pytest.raises(ta.Overloaded, match="max_pending=5"):
            batcher.submit(9)
        assert not futures[0].cancel()
        assert futures.pop().cancel()
        futures.append(batcher.submit(5))
        fn.release()
        assert results(futures) == [0, 2, 4, 6, 10]
    assert fn.batches == [[0], [1, 2, 3], [5]]


def test_room_is_back_by_the_time_that_a_caller_hears(local, doubler):
    with ta.Batcher(local, doubler(local), max_pending=1) as batcher:
        assert [batcher.submit(n).result(PATIENCE) for n in range(200)] == list(range(0, 400, 2))


def test_a_request_may_be_overwritten_once_it_is_submitted(local):
    def fn(requests):
        return local.tensor([requests[0], requests[1]["values"][0]])

    array = np.array([1, 2])
    with ta.Batcher(local, fn, max_delay=NEVER) as batcher:
        futures = [batcher.submit(array), batcher.submit({"values": [array]})]
        array[:] = 0
    assert [part.tolist() for part in results(futures)] == [[1, 2], [1, 2]]


def test_the_function_may_wait_for_its_session_but_a_callback_may_not(rt):
    session = rt.spawn("cpu").session(max_pending_ops=1)
    refused = concurrent.futures.Future()

    def fn(requests):
        x = session.tensor(requests)
        for _ in range(50):
            x = x + 1
        with pytest.raises(ta.SessionEntryError):
            batcher.submit(0)
        return x * x[0].item()

    def callback(_):
        try:
            session.sync()
        except ta.SessionEntryError as error:
            refused.set_result(error)

    with ta.Batcher(session, fn, max_delay=NEVER) as batcher:
        future = batcher.submit(1)
        future.add_done_callback(callback)
    assert future.result(0) == 51 * 51
    assert refused.done()


def test_the_event_loop_runs_while_a_batch_does_and_while_it_closes(local, doubler):
    fn = doubler(local)
    fn.hold()

    async def main():
        async with ta.Batcher(local, fn, max_delay=0) as batcher:
            future = batcher.submit(4)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(future, 0.01)
            asyncio.get_running_loop().call_later(0.01, fn.release)
        return await future

    assert asyncio.run(main()) == 8


def test_an_idle_batcher_runs_no_code(local, doubler):
    calls, idle = [], threading.Event()

    def note(frame, event, argument):
        if event == "c_call" and frame.f_code.co_name == "sleep" and argument.__name__ == "get":
            calls.append(frame.f_locals["until"])
            if len(calls) == 2:
                idle.set()

    threading.setprofile(note)
    try:
        with ta.Batcher(local, doubler(local)):
            assert idle.wait(PATIENCE)
            assert calls == [np.inf, np.inf]
    finally:
        threading.setprofile(sys.getprofile())


def test_bad_arguments_are_named(local, doubler):
    fn = doubler(local)
    for name, value in [
        ("max_batch_size", 0),
        ("max_batch_size", 1.5),
        ("max_pending", 0),
        *(("max_delay", delay) for delay in (-1, np.nan, None, "1")),
    ]:
        with pytest.raises(ta.InvalidArgument, match=name):
            ta.Batcher(local, fn, **{name: value})
    with pytest.raises(ta.InvalidArgument, match="expected a Session"):
        ta.Batcher(local.device, fn)
    with pytest.raises(ta.InvalidArgument, match="not callable"):
        ta.Batcher(local, None)
    with pytest.raises(ta.InvalidArgument, match="async def"):
        ta.Batcher(local, asyncio.sleep)
    with ta.Batcher(local, fn) as batcher:
        with pytest.raises(ta.InvalidArgument, match="timeout"):
            batcher.submit(1, timeout="soon")
        for request in (threading.Lock(), local.ones(1)):
            with pytest.raises(ta.InvalidArgument, match="cannot be copied"):
                batcher.submit(request)
    assert fn.batches == []
