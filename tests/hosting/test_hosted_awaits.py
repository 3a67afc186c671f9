"""Async methods that await one another raise if, and only if, they would wait for ever."""

import asyncio
import contextlib
import queue
import threading

import pytest

import tensact as ta

PATIENCE = 20
FUNCTIONS = []


def place(function):
    """A function that holds a handle cannot be copied, so its place in a list stands for it."""
    FUNCTIONS.append(function)
    return FUNCTIONS.index(function)


async def plainly(actor, function):
    return await actor.run(place(function))


async def wrapped(actor, function):
    return await asyncio.wrap_future(actor.run(place(function)))


async def as_a_stream(actor, function):
    return await anext(actor.stream(place(function)))


class Runner:
    def __init__(self, s):
        pass

    async def run(self, function):
        return await FUNCTIONS[function]()

    async def stream(self, function):
        yield await FUNCTIONS[function]()


async def leaf():
    return "leaf"


@pytest.fixture
def pair():
    rt = ta.Runtime()
    device = rt.spawn("cpu")
    yield device.host(Runner), device.host(Runner)
    rt.close(timeout=PATIENCE)
    FUNCTIONS.clear()


@pytest.mark.parametrize("ask", [plainly, wrapped, as_a_stream])
def test_a_circle_of_awaits_raises(pair, ask):
    a, b = pair
    assert a.run(place(lambda: ask(b, leaf))).result(PATIENCE) == "leaf"
    for circle in (lambda: ask(a, leaf), lambda: ask(b, lambda: ask(a, leaf))):
        assert isinstance(a.run(place(circle)).exception(PATIENCE), ta.SessionEntryError)


@pytest.mark.parametrize("ask", [plainly, wrapped, as_a_stream])
def test_an_await_that_was_given_up_closes_no_circle(pair, ask, gate):
    a, b = pair
    has_asked, answers = threading.Event(), queue.SimpleQueue()

    async def call_back():
        gate.pass_through()
        waiting = asyncio.ensure_future(plainly(a, leaf))
        await asyncio.sleep(0)
        has_asked.set()
        answers.put(await waiting)

    async def give_up():
        task = asyncio.ensure_future(ask(b, call_back))
        await asyncio.to_thread(gate.reached)
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task
        gate.open()
        assert has_asked.wait(PATIENCE)

    a.run(place(give_up)).result(PATIENCE)
    assert answers.get(timeout=PATIENCE) == "leaf"
