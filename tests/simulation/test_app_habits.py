"""Habits of real apps that a simulation could mistake for a bug, or that could hide one."""

import asyncio
import concurrent.futures as futures
import gc
import queue
import sched
import selectors
import sys
import threading
import time
import warnings
import weakref
from dataclasses import dataclass, field
from functools import cache, partial
from threading import local as per_thread

import pykka
import pytest

import tensact as ta
from tensact import testing

simulate = partial(testing.simulate, devices=0, schedules=4)


@dataclass
class Connections:
    mine: object = field(default_factory=threading.local)


@pytest.mark.parametrize("lines", [True, False])
@pytest.mark.parametrize(
    "make", [lambda: per_thread(), lambda: Connections().mine, cache(lambda: threading.local())]
)
def test_a_thread_local_is_private_however_it_was_made(make, lines):
    def scenario(scene):
        mine = make()

        def keep(value):
            mine.value = value
            time.sleep(1)
            assert mine.value == value

        for value in range(2):
            scene.start(keep, value)

    simulate(scenario, lines=lines)


def test_a_thread_local_is_private_in_an_app_that_froze_its_heap():
    mine = threading.local()
    gc.freeze()

    def scenario(scene):
        mine.value = "the scenario's"
        assert not scene.start(hasattr, mine, "value").result()

    simulate(scenario)


def test_the_thread_locals_of_past_schedules_do_not_pile_up():
    alive, counts = weakref.WeakSet(), []

    def scenario(scene):
        app = Connections()
        app.itself = app  # Only the collector can free it.
        alive.add(app.mine)
        counts.append(len(alive))
        scene.start(time.sleep, 1).result()

    simulate(scenario, schedules=200)
    assert len(counts) == 200
    assert max(counts) < 50


@dataclass
class Entry:
    made: float = field(default_factory=time.time)


class Stopwatch:
    wall = staticmethod(time.time)

    def __init__(self, clock=time.monotonic, *, pause=time.sleep):
        self.clock, self.pause = clock, pause


def test_a_clock_kept_as_a_default_or_by_a_class_is_virtual_and_is_put_back():
    def scenario(scene):
        watch, agenda = Stopwatch(), sched.scheduler()
        began, wall = watch.clock(), watch.wall()
        watch.pause(100)
        agenda.enter(100, 0, int)
        agenda.run()
        assert 200 <= watch.clock() - began < 201
        assert 200 <= watch.wall() - wall < 201
        assert 200 <= Entry().made - wall < 201

    simulate(scenario)
    assert vars(Stopwatch()) == {"clock": time.monotonic, "pause": time.sleep}
    assert Stopwatch.wall is time.time
    assert abs(Entry().made - time.time()) < 3600


def test_time_passes_in_a_loop_around_a_sleep_of_nothing():
    def scenario(scene):
        done, rounds = scene.start(time.sleep, 0.02), 0
        while not done.done():
            time.sleep(0)
            rounds += 1
        assert rounds < 2000

    simulate(scenario)


@pytest.mark.parametrize("fails", [False, True])
def test_a_daemon_that_catches_everything_ends_with_its_scenario(fails):
    def scenario(scene):
        def serve():
            while True:
                try:
                    queue.Queue().get()
                except BaseException:
                    continue

        threading.Thread(target=serve, daemon=True).start()
        time.sleep(1)
        assert not fails, "planted"

    if fails:
        with pytest.raises(AssertionError, match="planted"):
            simulate(scenario)
    else:
        simulate(scenario)


class Divider(pykka.ThreadingActor):
    def on_receive(self, message):
        return 1 / message


def crash_an_actor(scene):
    actor = Divider.start()
    actor.tell(0)
    actor.stop()


def crash_a_callback(scene):
    with futures.ThreadPoolExecutor(1) as pool:
        pool.submit(int).add_done_callback(lambda done: 1 / done.result())


def crash_a_clients_callback(scene):
    scene.start(int).add_done_callback(lambda done: 1 / done.result())


def crash_a_watch(scene):
    device = scene.runtime.spawn("cpu")
    device.watch(lambda event: 1 / 0)
    device.close()


def drop_a_hosted_call(scene):
    with scene.runtime.spawn("cpu").host(lambda _: lambda n: 1 / n) as divide:
        divide(0)


def drop_a_request(scene):
    session = scene.runtime.spawn("cpu").session()
    with ta.Batcher(session, lambda batch: [1 / n for n in batch]) as batcher:
        batcher.submit(0)


@pytest.mark.parametrize(
    "scenario",
    [
        crash_an_actor,
        crash_a_callback,
        crash_a_clients_callback,
        crash_a_watch,
        drop_a_hosted_call,
        drop_a_request,
    ],
)
def test_an_error_that_would_only_be_logged_fails_the_schedule(scenario, caplog):
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        simulate(scenario)
    assert not caplog.records


@pytest.mark.parametrize("faults", [False, True])
def test_a_hosted_calls_error_that_is_caught_passes(faults):
    async def scenario(scene):
        async def ask():
            with pytest.raises((ZeroDivisionError, ta.DeviceLost)):
                await divide(0)

        divide = await scene.devices[0].ahost(lambda _: lambda n: 1 / n)
        await asyncio.gather(ask(), ask())

    simulate(scenario, faults=faults, schedules=40, devices=1)


def test_an_actor_that_handles_its_crash_passes():
    def scenario(scene):
        crashed = threading.Event()

        class Supervised(Divider):
            def on_failure(self, *_):
                crashed.set()

        Supervised.start().tell(0)
        crashed.wait()

    simulate(scenario)


def test_a_coroutine_that_never_reached_its_loop_leaves_no_warning():
    def scenario(scene):
        asyncio.run_coroutine_threadsafe(asyncio.sleep(1), asyncio.new_event_loop())

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        simulate(scenario)
        gc.collect()
    assert not caught


def test_every_kind_of_selector_is_refused_at_once():
    with pytest.raises(ta.Unsupported, match="waiting for a file or a socket"):
        simulate(lambda scene: selectors.PollSelector().select(0))


def test_a_set_of_thread_subclasses_has_the_same_order_in_each_run():
    orders = []

    class Worker(threading.Thread):
        pass

    def scenario(scene):
        workers = {Worker(name=str(number)) for number in range(12)}
        assert all(type(worker) is Worker for worker in workers)
        orders.append(list(workers))  # Kept, so that the next have other addresses.

    simulate(scenario)
    assert len({tuple(worker.name for worker in order) for order in orders}) == 1
    assert "__hash__" not in vars(threading.Thread)


def test_a_barrier_may_time_out_early():
    def scenario(scene):
        barrier = threading.Barrier(2, timeout=60)
        scene.start(barrier.wait)
        for _ in range(20):
            time.sleep(1)
        barrier.wait()

    simulate(scenario, faults=["timeout"], schedules=20)


def test_the_search_for_locals_breaks_no_tuple_that_a_real_thread_is_building():
    errors, is_over = [], threading.Event()

    def build_tuples():
        while not is_over.is_set():
            try:
                tuple(x for x in range(300))
            except SystemError as error:
                errors.append(error)

    def scenario(scene):
        kept = [[] for _ in range(20_000)]  # They lengthen the search.
        for _ in range(3):
            kept.append(threading.local())
            scene.start(lambda: None).result()

    interval, builder = sys.getswitchinterval(), threading.Thread(target=build_tuples)
    sys.setswitchinterval(1e-4)
    builder.start()
    try:
        simulate(scenario, schedules=10, devices=0)
    finally:
        is_over.set()
        builder.join(20)
        sys.setswitchinterval(interval)
    assert errors == []
