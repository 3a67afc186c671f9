"""A simulation refuses what it cannot run, leaves nothing behind, and disturbs no real thread."""

import asyncio
import contextlib
import gc
import os
import queue
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from time import sleep

import pykka
import pytest

import tensact as ta
from tensact.testing import simulate

LOCK, RLOCK = threading.Lock(), threading.RLock()


def snapshot():
    owners = [time, threading, queue, asyncio, asyncio.events, os, socket, sys.modules[__name__]]
    owners += [threading.Thread, threading.Condition, type(LOCK), type(RLOCK), queue.SimpleQueue]
    owners += [socket.socket, subprocess.Popen, Future, ThreadPoolExecutor, pykka.ActorRegistry]
    members = [{name: id(x) for name, x in vars(owner).items() if callable(x)} for owner in owners]
    return members, vars(threading.Condition).keys() | {sys.gettrace(), gc.isenabled()}


def connect(scene):
    with contextlib.suppress(Exception):
        socket.socket()


def launch(scene):
    subprocess.run([sys.executable, "-c", "pass"])


async def listen(scene):
    await asyncio.start_server(print, "127.0.0.1", 0)


def deadlock(scene):
    def take(first, second):
        first.acquire()
        sleep(1)
        second.acquire()

    pykka.ThreadingActor.start()
    scene.start(take, LOCK, RLOCK)
    take(RLOCK, LOCK)


@pytest.mark.parametrize(
    ("scenario", "error", "message"),
    [
        (connect, ta.Unsupported, r"a socket cannot be .*test_isolation.py:\d+: socket.socket\(\)"),
        (launch, ta.Unsupported, r"another process cannot be .*: subprocess.run"),
        (listen, ta.Unsupported, r"create_server cannot be .*: await asyncio.start_server"),
        (deadlock, AssertionError, "deadlock"),
    ],
)
def test_a_refused_or_failed_run_leaves_everything_as_it_was(scenario, error, message):
    simulate(lambda scene: None, schedules=1)  # It imports what it needs.
    before, actors, threads = snapshot(), pykka.ActorRegistry.get_all(), threading.enumerate()
    with pytest.raises(error, match=message):
        simulate(scenario)
    assert snapshot() == before
    assert set(pykka.ActorRegistry.get_all()) <= set(actors)
    assert set(threading.enumerate()) <= set(threads)
    for lock in (LOCK, RLOCK):
        assert lock.acquire(timeout=20)
        lock.release()


def test_a_real_thread_keeps_real_time_threads_and_sockets_meanwhile():
    (begun, begin), (ended, end) = os.pipe(), os.pipe()

    def real():
        try:
            os.read(begun, 1)
            with contextlib.ExitStack() as pair, ThreadPoolExecutor(1) as pool:
                left, right = map(pair.enter_context, socket.socketpair())
                left.send(b"x")
                is_other = (
                    pool.submit(threading.get_native_id).result() != threading.get_native_id()
                )
                return right.recv(1), is_other, time.time(), asyncio.run(asyncio.sleep(0, 5))
        finally:
            os.write(end, b".")

    def scenario(scene):
        sleep(1e6)
        os.write(begin, b".")
        os.read(ended, 1)

    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(real)
        simulate(scenario, schedules=1)
        assert outcome.result(20) == (b"x", True, pytest.approx(time.time(), abs=60), 5)
    for descriptor in (begun, begin, ended, end):
        os.close(descriptor)


def test_two_simulations_at_once():
    def scenario(scene):
        done = threading.Event()
        running.append(None)
        threading.Timer(100, done.set).start()
        assert done.wait(200)
        assert (len(running), gc.isenabled()) == (1, False)
        running.pop()

    running = []
    expected, before = simulate(scenario, schedules=20, devices=0), snapshot()
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(simulate, scenario, schedules=20, devices=0) for _ in range(2)]
        assert [run.result(60) for run in runs] == [expected] * 2
    assert snapshot() == before


def test_what_was_made_inside_works_outside(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("from time import monotonic\n")
    monkeypatch.syspath_prepend(tmp_path)
    made = {}

    def scenario(scene):
        import imported_late

        made.update(items=queue.Queue(), clock=imported_late.monotonic)
        made["thread"] = threading.Thread(target=sleep, args=(9,))
        made["thread"].start()

    assert simulate(scenario, schedules=3) == simulate(scenario, schedules=3)
    threading.Thread(target=made["items"].put, args=(1,)).start()
    assert made["items"].get(timeout=20) == 1
    assert made["clock"]() == pytest.approx(time.monotonic(), abs=10)
    made["thread"].join()
    assert not made["thread"].is_alive()
