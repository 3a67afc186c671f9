"""Costs that must stay flat for each item as the items grow many, in processor time."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from harness import Figure, listing, require, take_turns

import tensact as ta


def sessions(device: ta.Device, count: int) -> float:
    start = time.process_time()
    opened = [device.session() for _ in range(count)]
    require(opened[-1].ones(1).item() == 1, "the last session does not work")
    device.close()
    return (time.process_time() - start) / count


def coroutines(device: ta.Device, count: int) -> float:
    session = device.session(max_pending_ops=16, on_full="raise")
    x = session.ones((128, 128))

    async def product() -> ta.Tensor:
        await session.ready()
        return x @ x

    async def all_products() -> float:
        return (await asyncio.gather(*(product() for _ in range(count))))[-1].get()[0, 0]

    start = time.process_time()
    require(asyncio.run(all_products()) == 128, "the last product is wrong")
    return (time.process_time() - start) / count


def requests(device: ta.Device, count: int) -> float:
    session, all_sent = device.session(), threading.Event()

    def echo(batch: list[np.ndarray]) -> ta.Tensor:
        all_sent.wait()
        return session.tensor(np.stack(batch))

    start = time.process_time()
    with ta.Batcher(session, echo, max_pending=count) as batcher:
        futures = [batcher.submit(np.full(4, n), timeout=600) for n in range(count)]
        all_sent.set()
    require(futures[-1].result()[0] == count - 1, "the last answer is wrong")
    return (time.process_time() - start) / count


def ops_near_a_limit(device: ta.Device, count: int) -> float:
    session = device.session(memory_limit=32 * count + (1 << 20) + 1024)
    held = [session.ones(4) for _ in range(count)]
    session.sync()
    start = time.process_time()
    for _ in range(500):
        session.zeros(1 << 17)
    require(held[-1].sum().item() == 4, "a held tensor is wrong")
    session.sync()
    return (time.process_time() - start) / 500


def _on_new_device(work: Callable[[ta.Device, int], float], count: int) -> float:
    with ta.Runtime(blas_threads=1) as rt:
        return work(rt.spawn("cpu"), count)


def figures() -> Iterator[Figure]:
    for title, work, few, many in (
        ("Opening and closing a session", sessions, 100, 4000),
        ("A coroutine that waits in `ready()`", coroutines, 100, 4000),
        ("A batcher's pending request", requests, 1000, 60_000),
        ("An op near a memory limit, by live tensors", ops_near_a_limit, 1000, 100_000),
    ):
        samplers = {f"among {n:,}": partial(_on_new_device, work, n) for n in (few, many)}
        times = take_turns(samplers, rounds=3)
        among_few, among_many = times.values()
        yield Figure(f"{title}: growth of its cost", listing(times), among_many / among_few, "≤", 2)
