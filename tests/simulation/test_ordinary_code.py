"""Threads, locks, queues, executors, Pykka and asyncio behave under `simulate` as Python's do."""

import asyncio
import concurrent.futures as futures
import logging
import queue
import threading
import time
from functools import partial
from threading import Lock
from time import monotonic, sleep

import numpy as np
import pykka
import pytest

import tensact as ta
from tensact import testing
from tensact.testing.simulation.line_turns import SPLITS_LINES

simulate = partial(testing.simulate, devices=0, schedules=30)

# These are older than any simulation.
LOCK, RLOCK, CONDITION, ITEMS = Lock(), threading.RLock(), threading.Condition(), queue.Queue(1)
LOCAL = threading.local()


def together(*jobs):
    threads = [threading.Thread(target=job) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def counting(guard):
    def scenario(scene):
        total, lock = [0], guard()

        def add():
            with lock:
                before = total[0]
                total[0] = before + 1

        together(add, add, add)
        assert total == [3]

    return scenario


@pytest.mark.parametrize(
    "guard",
    [
        *(Lock, threading.RLock, threading.Condition, threading.Semaphore),
        *(lambda: LOCK, lambda: RLOCK, lambda: CONDITION),
    ],
)
def test_each_kind_of_lock_keeps_the_others_out(guard):
    simulate(counting(guard))


def test_a_semaphore_of_two_does_not():
    with pytest.raises(AssertionError, match=r"assert \[[12]\] == \[3\]"):
        simulate(counting(partial(threading.Semaphore, 2)))


@pytest.mark.skipif(not SPLITS_LINES, reason="this Python cannot trace opcodes safely")
def test_an_update_within_one_line_can_be_lost_unless_lines_are_off():
    def scenario(scene):
        counts = {"n": 0}

        def add():
            counts["n"] += 1

        together(add, add)
        assert counts["n"] == 2

    simulate(scenario, lines=False)
    with pytest.raises(AssertionError, match="assert 1 == 2"):
        simulate(scenario, schedules=100)


def test_a_reentrant_lock_belongs_to_one_thread():
    def scenario(scene):
        def other():
            assert not RLOCK.acquire(timeout=5)
            with pytest.raises(RuntimeError, match="un-acquired"):
                RLOCK.release()

        with RLOCK, RLOCK:
            together(other)

    simulate(scenario)


@pytest.mark.parametrize("make", [queue.Queue, queue.SimpleQueue, lambda: ITEMS])
def test_queues_hand_over_every_item_in_order(make):
    def scenario(scene):
        items, got = make(), []
        put = items.put
        together(lambda: list(map(put, range(4))), lambda: got.extend(items.get() for _ in "abcd"))
        assert got == [0, 1, 2, 3]
        with pytest.raises(queue.Empty):
            items.get(timeout=600)

    simulate(scenario)


def test_conditions_events_barriers_and_timers():
    def scenario(scene):
        state, fired, barrier = [], threading.Event(), threading.Barrier(2)

        def wait():
            with CONDITION, CONDITION:
                CONDITION.wait_for(lambda: state)
            barrier.wait()

        def notify():
            fired.wait()
            with CONDITION:
                state.append(monotonic())
                CONDITION.notify_all()
            barrier.wait()

        start = monotonic()
        threading.Timer(3600, fired.set).start()
        together(wait, notify)
        assert state[0] - start == pytest.approx(3600, abs=0.1)

    simulate(scenario)


def test_every_clock_moves_with_a_sleep_and_with_polling():
    def scenario(scene):
        clocks = time.time, time.perf_counter, monotonic, lambda: time.time_ns() / 1e9
        before = [clock() for clock in clocks]
        sleep(500)
        time.sleep(500)
        assert np.allclose([clock() for clock in clocks], np.add(before, 1000), rtol=0, atol=0.01)
        end = monotonic() + 0.05
        while monotonic() < end:
            pass

    simulate(scenario, schedules=2)


def test_each_thread_has_its_own_identity_and_locals():
    class Counted(threading.local):
        def __init__(self, start, extra=0):
            self.count = start + extra

    def scenario(scene):
        fresh, counted, idents = threading.local(), Counted(4, extra=3), set()

        def work():
            assert not hasattr(LOCAL, "owner")
            LOCAL.owner = fresh.owner = me = threading.current_thread()
            counted.count += 1
            sleep(1)
            assert (LOCAL.owner, fresh.owner, counted.count) == (me, me, 8)
            assert me.is_alive()
            assert me in threading.enumerate()
            idents.add((me.ident, threading.get_ident()))

        together(work, work)
        assert [a == b for a, b in idents] == [True, True]

    simulate(scenario)


def test_an_executor_outlives_the_simulation_and_still_works():
    def scenario(scene):
        jobs = [pool.submit(lambda n=n: sleep(n) or n) for n in (3, 1, 2)]
        assert [job.result() for job in futures.as_completed(jobs)] == [1, 2, 3]
        pool.submit(lambda: sleep(9) or finished.append(1))

    finished = []
    with futures.ThreadPoolExecutor(3) as pool:
        simulate(scenario)
        assert len(finished) == 30
        assert pool.submit(threading.get_native_id).result(20) != threading.get_native_id()
        with pytest.raises(ta.Unsupported, match="an executor that has real threads"):
            simulate(scenario)


def test_jobs_with_no_lines_of_ours_finish_in_either_order():
    async def scenario(scene):
        async def job(number):
            order.append(await asyncio.to_thread(abs, number))

        order = []
        await asyncio.gather(job(1), job(2))
        orders.add(tuple(order))

    orders = set()
    simulate(scenario, schedules=100)
    assert orders == {(1, 2), (2, 1)}


class Tally(pykka.ThreadingActor):
    total = 0

    def add(self, amount):
        self.total += amount


def test_pykka_actors_and_a_registry_of_their_own():
    def scenario(scene):
        tally = Tally.start().proxy()
        together(*[lambda: tally.add(2).get()] * 2)
        assert tally.total.get() == 4
        assert pykka.ActorRegistry.get_by_class(Tally) == [tally.actor_ref]
        pykka.ActorRegistry.stop_all()

    real = Tally.start()
    try:
        simulate(scenario)
        with pytest.raises(
            AssertionError, match=r"(?s)outlive the scenario.*Tally-1 waits for a m"
        ):
            simulate(lambda scene: Tally.start())
        assert pykka.ActorRegistry.get_by_class(Tally) == [real]
        assert real.proxy().total.get(timeout=20) == 0
    finally:
        real.stop()


def test_daemons_stop_with_the_scenario_and_other_threads_are_waited_for(caplog):
    def scenario(scene):
        def beat(tensor):
            while True:
                sleep(1)

        ones = scene.devices[0].session().ones(3)
        threading.Thread(target=beat, args=(ones,), daemon=True).start()
        threading.Thread(target=lambda: sleep(5) or ended.append(1)).start()

    ended = []
    with caplog.at_level(logging.WARNING):
        simulate(scenario, devices=1, schedules=10)
    assert (len(ended), caplog.records) == (10, [])


def test_an_error_that_nobody_catches_fails_the_scenario():
    async def forgotten(scene):
        async def fail():
            raise KeyError("unheard")

        task = asyncio.create_task(fail())
        await asyncio.sleep(1)
        assert task.done()

    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        simulate(lambda scene: together(lambda: 1 / 0))
    with pytest.raises(AssertionError, match="KeyError: 'unheard'"):
        simulate(forgotten)


class Doubler:
    def __init__(self, session):
        self._session = session

    @ta.batched(max_batch_size=4, max_delay=60)
    def double(self, numbers):
        return (2 * self._session.tensor(numbers)).get().tolist()

    async def later(self, number):
        await asyncio.sleep(100)
        return number

    def count(self, stop):
        yield from range(stop)


async def service(scene):
    device, events = scene.devices[0], asyncio.Queue()
    device.watch(events.put)
    model = await device.ahost(Doubler)
    async with asyncio.TaskGroup() as group:
        calls = [group.create_task(asyncio.wait_for(model.double(n), 600)) for n in range(4)]
    assert [call.result() for call in calls] == [0, 2, 4, 6]
    assert [n async for n in model.count(3)] == [0, 1, 2]
    async with device.session() as s:
        x = await s.atensor(np.arange(3))
        assert await asyncio.to_thread(lambda: x.sum().item()) == await x.sum() == 3
    await model.aclose()


@pytest.mark.parametrize("faults", [False, True])
def test_an_async_service_with_a_hosted_actor(faults):
    first, second = (simulate(service, devices=1, faults=faults) for _ in range(2))
    assert first == second


def test_an_async_scenario_also_soaks():
    assert testing.soak(service, seconds=0.2, devices=1, load=0) > 0


def test_loops_on_several_threads_and_their_timers():
    async def scenario(scene):
        async def client(seconds):
            loop = asyncio.get_running_loop()
            await asyncio.sleep(seconds)
            assert asyncio.get_running_loop() is loop
            order.append(seconds)

        order, model = [], await scene.devices[0].ahost(Doubler)
        await asyncio.gather(*(scene.start(client, seconds) for seconds in (200, 50, 50)))
        assert (order, await model.later(5)) == ([50, 50, 200], 5)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.Event().wait(), 86400 * 3)

    simulate(scenario, devices=1)


def test_waking_a_loop_without_the_threadsafe_call_hangs_as_it_really_does():
    async def scenario(scene):
        answer = asyncio.get_running_loop().create_future()
        threading.Timer(1, answer.set_result, [1]).start()
        await answer

    with pytest.raises(AssertionError, match="nothing can run"):
        simulate(scenario)
