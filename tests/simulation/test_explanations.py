"""A failure comes with the fewest switches that cause it, and says who did what."""

import asyncio
import gc
import re
import threading
import time
from functools import partial

import pykka
import pytest

import tensact as ta
from tensact.testing import simulate
from tensact.testing.simulation.scripts import Moment
from tensact.testing.simulation.shrinking import Attempt, shrink


def failure(scenario, **options):
    with pytest.raises(AssertionError) as caught:
        simulate(scenario, **{"devices": 0, "schedules": 300, **options})
    return str(caught.value)


def rows_of(message):
    """Who, and the rest after the file and line."""
    lines = message.partition("Timeline")[2].splitlines()[1:-1]
    return [tuple(re.split(r"\s+test_explanations.py:\d+\s+", line.strip())) for line in lines]


class Account:
    def __init__(self):
        self.balance, self.rate, self.lock = 100, 1, threading.Lock()

    def deposit(self):
        for _ in range(5):
            amount = 50 * self.rate
        before = self.balance
        self.balance = before + amount


def lost_update(scene):
    account = Account()
    for client in [scene.start(account.deposit) for _ in range(2)]:
        client.result()
    balance = account.balance
    assert balance == 200


@pytest.mark.parametrize("seed", [0, 1000, 2000, 3000])
def test_a_lost_update_shrinks_to_one_switch_and_shows_only_what_is_shared(seed):
    message = failure(lost_update, seed=seed)
    assert "shrunk to 1 switch:" in message
    assert re.findall(r"(reads|writes) self.(\w+) = (\d+)", message) == [
        *[("reads", "balance", "100")] * 2,
        *[("writes", "balance", "150")] * 2,
    ]
    who = [row[0] for row in rows_of(message) if "self.balance =" in row[1].partition("  ")[2]]
    assert who[0] == who[3] != who[1] == who[2]
    found = int(re.search(r"seed=(\d+)", message)[1])
    assert failure(lost_update, seed=found, schedules=1) == message


def test_explaining_calls_none_of_the_users_code_and_undoes_no_write():
    class Touchy:
        def __repr__(self):
            calls.append("repr")

        @property
        def value(self):
            calls.append("value")

    def scenario(scene):
        calls.clear()
        shared, count = Touchy(), 0

        def work():
            nonlocal count, shared
            shared = Touchy()
            seen = count, shared.value
            count = seen[0] + 1

        for client in [scene.start(work) for _ in range(2)]:
            client.result()
        assert count == 2

    calls = []
    assert "writes shared = <Touchy>" in failure(scenario)
    assert calls == ["value"] * 2


def transfer(source, target):
    with source.lock:  # noqa: SIM117
        with target.lock:
            source.balance -= 1


def heartbeat():
    while True:
        time.sleep(1)


@pytest.mark.parametrize("has_heartbeat", [False, True])
def test_a_deadlock_names_its_cycle_and_each_locks_holder(has_heartbeat):
    def scenario(scene):
        if has_heartbeat:
            threading.Thread(target=heartbeat, daemon=True).start()
        a, b = Account(), Account()
        for name, accounts in (("left", (a, b)), ("right", (b, a))):
            threading.Thread(target=transfer, args=accounts, name=name).start()

    message = failure(scenario)
    assert "deadlock:\n  the cycle is left -> right -> left" in message
    for name, own, wanted, other in (("left", "A", "B", "right"), ("right", "B", "A", "left")):
        assert re.search(
            rf"{name} holds lock {own} \(taken at \S+\), and wants lock {wanted} \(target.lock\), "
            rf"which {other} holds, at test_explanations.py:\d+: with target.lock:",
            message,
        )


@pytest.mark.parametrize("wait", [lambda log: log.flush().result(), lambda log: log.close()])
def test_a_deadlock_may_pass_through_a_hosted_actor(wait):
    def scenario(scene):
        lock = threading.Lock()

        class Log:
            def flush(self):
                with lock:
                    pass

            close = flush

        log = scene.runtime.spawn("cpu", name="disk").host(lambda _: Log(), name="log")
        with lock:
            wait(log)

    assert "deadlock:\n  the cycle is main -> disk/log -> main" in failure(scenario)


def test_deadlocks_of_actors_of_tasks_and_of_one_thread():
    class Peer(pykka.ThreadingActor):
        def on_receive(self, other):
            return other and other.ask(None)

    def actors(scene):
        a, b = Peer.start(), Peer.start()
        pykka.get_all([a.ask(b, block=False), b.ask(a, block=False)])
        pykka.ActorRegistry.stop_all()

    async def tasks(scene):
        async def take(first, second):
            async with first:
                await asyncio.sleep(0)
                await second.acquire()

        a, b = asyncio.Lock(), asyncio.Lock()
        await asyncio.gather(take(a, b), take(b, a))

    assert "the cycle is Peer-1 -> Peer-2 -> Peer-1" in failure(actors)
    assert re.search(
        r"take-1 holds lock A .* wants lock B \(second\), which take-2", failure(tasks)
    )
    assert "the cycle is main -> main" in failure(lambda scene: transfer(*[Account()] * 2))


def test_a_lock_that_an_ended_thread_kept_is_named():
    def scenario(scene):
        lock = threading.Lock()
        scene.start(lambda: lock.acquire()).result()
        lock.acquire()

    assert "which client-0 (<lambda>) never released" in failure(scenario)


def test_a_scenario_that_does_not_repeat_says_so():
    runs = []

    def scenario(scene):
        runs.append(None)
        assert len(runs) > 1

    assert "keeps state from one run to the next" in failure(scenario)


def test_shrinking_keeps_exactly_the_departures_that_matter():
    script = {Moment((0,), step, 0, "interrupt"): (1,) for step in range(200)}
    needed = dict(list(script.items())[17::60])

    def rerun(tried):
        taken = {} if isinstance(tried, int) else tried
        return Attempt(needed.keys() <= taken.keys(), taken, [], [], 1)

    assert shrink(script, rerun) == needed


def test_a_fault_is_moved_to_where_it_needs_no_switch(caplog):
    def scenario(scene):
        s = scene.devices[0].session()
        try:
            for _ in range(3):
                s.ones(2).sum().item()
        except ta.DeviceLost:
            raise KeyError("unprepared") from None

    assert "\nTimeline:" in failure(scenario, faults=["device"], devices=1)
    gc.collect()
    assert not caplog.records


async def borrow(pool, is_careful):
    connection = pool.pop()
    try:
        await asyncio.sleep(0)
    except asyncio.CancelledError:
        pool.extend([connection] * is_careful)
        raise
    pool.append(connection)


async def borrowers(scene, is_careful=False):
    pool = [1, 2]
    await asyncio.gather(*(borrow(pool, is_careful) for _ in pool[:]), return_exceptions=True)
    assert len(pool) == 2


def test_a_cancellation_reaches_the_apps_tasks():
    story = r"(?s)Timeline.*(borrow-\d) [^\n]* awaits\n.*\1 was cancelled.*\1 [^\n]*raises Cancel"
    assert re.search(story, failure(borrowers, faults=True))
    simulate(partial(borrowers, is_careful=True), faults=True, devices=0, schedules=50)
    simulate(borrowers, faults=["timeout", "device"], devices=0, schedules=50)


def wait_for_an_event(scene):
    event = threading.Event()
    scene.start(event.set)
    assert event.wait(600)


async def wait_for_a_task(scene):
    with pytest.raises(KeyError):  # noqa: PT012
        try:
            await asyncio.wait_for(asyncio.to_thread({}.pop, 0), 600)
        except TimeoutError:
            pytest.fail("it timed out")


@pytest.mark.parametrize("scenario", [wait_for_an_event, wait_for_a_task])
def test_a_timeout_fires_early_only_as_a_fault(scenario):
    simulate(scenario, devices=0)
    assert "600 s passed at once" in failure(scenario, faults=["timeout"])


def test_the_errors_of_faults_may_be_let_through_but_not_the_same_without_them():
    async def scenario(scene):
        async def work():
            return await asyncio.wait_for(asyncio.sleep(1), 600)

        await asyncio.gather(work(), work())

    simulate(scenario, faults=True, devices=0)
    late = failure(lambda scene: scene.start(time.sleep, 9).result(1), faults=["cancel"])
    assert late.startswith("TimeoutError")


def test_a_device_is_lost_during_a_hosted_call_and_comes_back():
    class Slow:
        def __init__(self, session):
            self._session = session

        def total(self):
            return sum(self._session.ones(2).sum().item() for _ in range(3))

    def scenario(scene):
        model = scene.devices[0].host(Slow)
        for attempt in range(4):
            try:
                assert model.total().result() == 6
            except ta.DeviceLost:
                continue
            attempts.add(attempt)
            return
        pytest.fail("three faults were not all")

    attempts = set()
    simulate(scenario, faults="device", devices=1, schedules=60)
    assert {0, 1} <= attempts
