"""A hang in `soak` shows where the user's threads and tasks are stuck."""

import asyncio
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pykka
import pytest

from tensact.testing import soak
from tensact.testing.stress.runner import Run

SOURCE = Path(__file__).read_text().splitlines()


@pytest.fixture
def gate():
    """A lock that is held until the test ends. Waiting for it adds no frame."""
    before, lock = set(threading.enumerate()), threading.Lock()
    with lock:
        yield lock
    for thread in set(threading.enumerate()) - before:
        thread.join(10)


@pytest.fixture
def hang(monkeypatch):
    """Gives the report on a scenario. Each look is of a moment, so it waits for `patterns`."""
    found_hang = Run._found_hang

    def report(scenario, *patterns, load=0):
        deadline = time.monotonic() + 10

        def once_stuck(run):
            text = "\n".join(run._describe_waits())
            is_stuck = all(re.search(each, text, re.MULTILINE) for each in patterns)
            return (is_stuck or time.monotonic() > deadline) and found_hang(run)

        monkeypatch.setattr(Run, "_found_hang", once_stuck)
        with pytest.raises(AssertionError, match="hang: ") as caught:
            soak(scenario, seconds=0.01, load=load, devices=1, hang_seconds=0.1)
        text = re.sub(r"(?m)^  ", "", str(caught.value))
        for each in patterns:
            assert re.search(each, text, re.MULTILINE), text
        return text

    return report


def at(mark, function):
    """A pattern for the line of this file that ends in that comment."""
    (number,) = (n for n, line in enumerate(SOURCE, 1) if line.endswith(f"# {mark}"))
    return re.escape(f"test_hang_stacks.py:{number} in {function}: {SOURCE[number - 1].strip()}")


def enter(gate):
    with gate:  # entering
        pass


ENTERING = at("entering", "enter")


def test_clients_are_shown_at_their_own_lines_before_the_actors(hang, gate):
    def pay():
        enter(gate)  # paying

    def scenario(scene):
        scene.start(pay)
        scene.start(enter, gate).result()  # waiting

    text = hang(
        scenario,
        rf"^scenario: {at('waiting', 'scenario')}  \(in tensact.Future.result\)$",
        rf"^client-0 \(pay\): {ENTERING}\n  from {at('paying', 'pay')}$",
        rf"^client-1 \(enter\): {ENTERING}\nevery actor is idle",
    )
    assert "threading.py" not in text


def test_a_client_with_no_line_of_the_users_is_shown_last(hang, gate):
    never = threading.Event()

    def scenario(scene):
        scene.start(never.wait, 30)
        scene.start(enter, gate)

    hang(
        scenario,
        rf"^client-1 \(enter\): {ENTERING}\nscenario: in threading.Thread.join\n"
        r"client-0 \(wait\): in threading.Event.wait$",
    )
    never.set()


def test_threads_executors_and_pykka_actors_are_shown_but_no_bystander(hang, gate):
    class Teller(pykka.ThreadingActor):
        def on_receive(self, message):
            self.stop()
            enter(gate)  # telling

    def scenario(scene):
        threading.Thread(target=enter, args=(gate,), name="plain").start()
        Teller.start().tell("hello")
        with ThreadPoolExecutor(1, "idle") as idle, ThreadPoolExecutor(1, "busy") as busy:
            idle.submit(int).result()
            busy.submit(enter, gate).result()

    threading.Thread(target=enter, args=(gate,), name="bystander").start()
    text = hang(
        scenario,
        rf"^plain, busy_0: {ENTERING}$",
        rf"^Teller.*: {ENTERING}\n  from {at('telling', 'on_receive')}$",
        load=1,
    )
    assert not re.search(r"(?m)^(.*bystander|idle_0|MainThread|task |Thread-)", text)


@pytest.mark.parametrize("on_its_own_thread", [False, True])
def test_tasks_are_shown_at_the_lines_that_they_await_at(hang, gate, on_its_own_thread):
    async def items(never):
        await never.wait()  # producing
        yield

    async def consume(never):
        async for _ in items(never):  # consuming
            pass

    async def main():
        never = asyncio.Event()
        tasks = [asyncio.create_task(consume(never), name=f"c{n}") for n in range(12)]
        await asyncio.to_thread(enter, gate)  # offloading
        never.set()
        await asyncio.gather(*tasks)

    def scenario(scene):
        if on_its_own_thread:
            thread = threading.Thread(target=asyncio.run, args=(main(),))
            thread.start()
            thread.join()
        else:
            asyncio.run(main())

    hang(
        scenario,
        rf"^task c0, task c1, task c2 and 9 more: {at('producing', 'items')}"
        rf"  \(in asyncio.Event.wait\)\n  from {at('consuming', 'consume')}$",
        rf"^task Task-\d+: {at('offloading', 'main')}  \(in asyncio.to_thread\)$",
        rf"^asyncio_0: {ENTERING}$",
    )
