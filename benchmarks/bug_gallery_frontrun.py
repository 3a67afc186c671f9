"""The gallery's apps in frontrun's form: a setup, its workers and an invariant.

frontrun python benchmarks/bug_gallery_frontrun.py APP {BUGGY,FIXED} {dpor,random} SEED
"""

import asyncio
import importlib
import inspect
import json
import os
import queue
import sys
import time
from concurrent.futures import Executor, Future
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace as State
from typing import Any

import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "examples"))

from gallery.cancellation_leak import send
from gallery.double_retry import Gateway
from gallery.stale_cache import Database
from gallery.stolen_wakeup import query

# A search ends after this long.
SECONDS = 2
# Arguments of frontrun.explore.
Port = dict[str, Any]


def lost_update(app: type) -> Port:
    return {
        "setup": app,
        "workers": [lambda meter: meter.record("ada", 10), lambda meter: meter.record("ada", 20)],
        "invariant": lambda meter: meter.tokens["ada"] == 30,
    }


def check_then_act(app: type) -> Port:
    def setup() -> State:
        loads: list[str] = []
        return State(loads=loads, cache=app(lambda name: loads.append(name) or name))

    return {
        "setup": setup,
        "workers": [lambda state: state.cache.get("encoder")] * 2,
        "invariant": lambda state: len(state.loads) == 1,
    }


def lock_order(app: type) -> Port:
    return {
        "setup": lambda: app({"ada": 100, "bob": 100}),
        "workers": [
            lambda bank: bank.transfer("ada", "bob", 30),
            lambda bank: bank.transfer("bob", "ada", 5),
        ],
        "invariant": lambda bank: bank.balances == {"ada": 75, "bob": 125},
    }


def missed_notification(app: type) -> Port:
    return {
        "setup": app,
        "workers": [app.announce, app.wait],
        "invariant": lambda readiness: readiness.is_ready,
    }


def stolen_wakeup(app: type) -> Port:
    return {
        "setup": lambda: app(["primary"]),
        "workers": [query] * 3,
        "invariant": lambda pool: pool.idle == ["primary"],
    }


def shutdown_race(app: type) -> Port:
    def append(state: State) -> None:
        state.accepted = state.log.append("ada signed in")

    return {
        "setup": lambda: State(log=app()),
        "workers": [lambda s: s.log.write_until_closed(), append, lambda s: s.log.close()],
        "invariant": lambda state: len(state.log.written) == state.accepted,
    }


class WorkerPool(Executor):
    """Stands in for ThreadPoolExecutor, since frontrun schedules only its own workers."""

    def __init__(self) -> None:
        self.jobs: queue.Queue[Any] = queue.Queue()

    def submit(self, function: Any, /, *args: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self.jobs.put((future, function, args))
        return future

    def work(self) -> None:
        while job := self.jobs.get():
            future, function, args = job
            future.set_result(function(*args))


def pool_starvation(app: type) -> Port:
    def request(state: State) -> None:
        reports = app(state.pool)
        sales, costs = reports.request(["north", "south"]), reports.request(["rent"])
        state.texts = (sales.result(), costs.result())
        for _ in range(2):
            state.pool.jobs.put(None)

    return {
        "setup": lambda: State(pool=WorkerPool()),
        "workers": [request, *[lambda state: state.pool.work()] * 2],
        "invariant": lambda state: state.texts == ("North, South", "Rent"),
    }


class SlowGateway(Gateway):
    """Takes a virtual second. Without that, frontrun never lets the timeout of 5 s fire first."""

    def charge(self, key: str, amount: int) -> None:
        time.sleep(1)
        super().charge(key, amount)


def double_retry(app: type) -> Port:
    def pay(state: State) -> None:
        with suppress(TimeoutError):
            app(state.gateway, state.pool).pay("order-7", 40)
        state.pool.jobs.put(None)

    return {
        "setup": lambda: State(gateway=SlowGateway(), pool=WorkerPool()),
        "workers": [pay, lambda state: state.pool.work()],
        "invariant": lambda state: sum(state.gateway.charges.values()) == 40,
        "clock": "explored",
    }


def mutual_ask(app: type) -> Port:
    def invariant(state: State) -> bool:
        keys = [replica.ask("list") for replica in (state.east, state.west)]
        state.east.stop()
        state.west.stop()
        return keys == [["apple", "pear"]] * 2

    return {
        "setup": lambda: State(east=app.start(), west=app.start()),
        "workers": [
            lambda state: state.east.ask(("add", "apple", state.west)),
            lambda state: state.west.ask(("add", "pear", state.east)),
        ],
        "invariant": invariant,
        "timeout_per_run": 1,
        "deadlock_timeout": 1,
    }


def stale_cache(app: type) -> Port:
    async def get(prices: Any) -> None:
        await prices.get("tea")

    async def update(prices: Any) -> None:
        await prices.update("tea", 4)

    return {
        "setup": lambda: app(Database({"tea": 3})),
        "workers": [get, update],
        "invariant": lambda prices: prices.cache.get("tea", 4) == 4,
    }


def double_booking(app: type) -> Port:
    def setup() -> State:
        charged: list[str] = []
        office = app(lambda guest: asyncio.to_thread(charged.append, guest))
        return State(charged=charged, office=office)

    async def ada(state: State) -> None:
        await state.office.book("A1", "ada")

    async def bob(state: State) -> None:
        await state.office.book("A1", "bob")

    return {
        "setup": setup,
        "workers": [ada, bob],
        "invariant": lambda state: state.charged == [state.office.owners["A1"]],
    }


def cancellation_leak(app: type) -> Port:
    async def reply(state: State) -> None:
        state.task = asyncio.current_task()
        with suppress(asyncio.CancelledError):
            await state.server.reply("good morning", send)
        state.task = None

    async def cancel(state: State) -> None:
        if state.task is not None:
            state.task.cancel()

    return {
        "setup": lambda: State(server=app(slots=2), task=None),
        "workers": [reply, cancel],
        "invariant": lambda state: state.server.free_slots.qsize() == 2,
    }


class NumpyTensor(np.ndarray):
    def get(self) -> np.ndarray:
        return np.asarray(self)


class NumpySession:
    """Stands in for a Session, whose waits frontrun takes for deadlocks, in a fix too."""

    def tensor(self, values: np.ndarray) -> NumpyTensor:
        return np.array(values).view(NumpyTensor)


def shared_buffer(app: type) -> Port:
    def first(state: State) -> None:
        state.first = state.scorer.score(np.full(2, 1.0))

    def second(state: State) -> None:
        state.second = state.scorer.score(np.full(2, 5.0))

    return {
        "setup": lambda: State(scorer=app(NumpySession(), np.ones(2))),
        "workers": [first, second],
        "invariant": lambda state: (state.first, state.second) == (2, 10),
    }


def torn_swap(app: type) -> Port:
    def classify(state: State) -> None:
        state.answers = state.classifier.classify([np.array([1.0, 0.0])])

    return {
        "setup": lambda: State(classifier=app(NumpySession(), np.eye(2), ["cat", "dog"])),
        "workers": [classify, lambda s: s.classifier.swap(np.eye(2)[::-1], ["dog", "cat"])],
        "invariant": lambda state: state.answers == ["cat"],
    }


PORTS = {
    port.__name__: port
    for port in (
        cancellation_leak,
        check_then_act,
        double_booking,
        double_retry,
        lock_order,
        lost_update,
        missed_notification,
        mutual_ask,
        pool_starvation,
        shared_buffer,
        shutdown_race,
        stale_cache,
        stolen_wakeup,
        torn_swap,
    )
}


def explore(name: str, version: str, strategy: str, seed: int) -> dict[str, Any]:
    import frontrun

    port = PORTS[name](getattr(importlib.import_module(f"gallery.{name}"), version))
    runs = 0

    def setup() -> Any:
        nonlocal runs
        runs += 1
        return port["setup"]()

    options = {"clock": "virtual", "total_timeout": SECONDS, **port, "setup": setup}
    options |= (
        {"max_executions": 1000} if strategy == "dpor" else {"max_attempts": 1000, "seed": seed}
    )
    if not inspect.iscoroutinefunction(port["workers"][0]) or strategy == "dpor":
        options["reproduce_on_failure"] = 0  # Only the search is timed.
    start = time.perf_counter()
    try:
        result = frontrun.explore(**options, strategy=strategy)
        if inspect.iscoroutine(result):
            result = asyncio.run(result)
        holds = result.property_holds
    except IndexError:  # stolen_wakeup's bug. DPOR raises what a worker raises.
        holds = False
    return {"holds": holds, "runs": runs, "seconds": time.perf_counter() - start}


if __name__ == "__main__":
    name, version, strategy, seed = sys.argv[1:]
    print(json.dumps(explore(name, version, strategy, int(seed))), flush=True)
    os._exit(0)  # A deadlock leaves threads behind, and Python would wait for them.
