"""A batch function that can be watched and held, and a way to stall a session anywhere."""

import queue
import threading

import numpy as np
import pytest


class Doubler:
    """Doubles numbers, and notes each batch. After `hold`, a batch waits for `release`."""

    def __init__(self, session):
        self.session = session
        self.batches = []
        self.started = queue.SimpleQueue()
        self._released = threading.Event()
        self.hold, self.release = self._released.clear, self._released.set
        self.release()

    def __call__(self, requests):
        self.batches.append(list(requests))
        self.started.put(None)
        assert self._released.wait(60)
        return 2 * self.session.tensor(np.array(requests, float))


@pytest.fixture
def session(rt, placement, _shared_device):
    device = rt.spawn("cpu") if placement == "thread" else _shared_device("measured", placement)
    with device.session() as session:
        yield session


@pytest.fixture
def doubler(rt):
    made = []

    def make(session):
        made.append(Doubler(session))
        return made[-1]

    yield make
    for each in made:
        each.release()


@pytest.fixture
def stall(rt):
    """`stall(session)` parks it on a transfer, and gives the function that lets that through."""
    opened = threading.Event()

    def park(session):
        source = rt.spawn("cpu").session()
        source.submit(lambda _: opened.wait(60))
        source.ones(1).to(session)
        return opened.set

    yield park
    opened.set()
