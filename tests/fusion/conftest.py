"""Sessions that fuse tiny ops at once, and a gate that lets a whole program queue first."""

import contextlib
import functools
import os
import select

import pytest

import tensact as ta
from tensact.backends.fusion.settings import FUSION_OFF, FUSION_ON, FusionSettings

SETTINGS = {
    "eager": FusionSettings(1, eager=True),
    "off": FUSION_OFF,
    "default": FUSION_ON,
    # A run waits for longer than any test, so only a flush can end it.
    "patient": FusionSettings(eager=True, hold_seconds=600),
}


@pytest.fixture(scope="module")
def devices():
    """`devices(mode, placement)`. Workers are slow to start, so a module's tests share them."""
    with contextlib.ExitStack() as runtimes:

        @functools.cache
        def spawn(mode, placement="thread"):
            rt = runtimes.enter_context(ta.Runtime(selector=ta.TensorConfig(force_strided=True)))
            rt._fusion = SETTINGS[mode]
            return rt.spawn("cpu", placement=placement)

        yield spawn


@pytest.fixture
def eager(devices, placement):
    with devices("eager", placement).session() as session:
        yield session


@pytest.fixture
def counts():
    """A session's statistics, once all that was sent to it is complete."""

    def of(session):
        session.submit(lambda _: None).result(20)
        return next(s for s in session.device._runtime.stats().sessions if s.name == session.name)

    return of


@pytest.fixture
def queued(tmp_path):
    """`with queued(session):` holds back all that the block sends, in any process."""
    path = os.fspath(tmp_path / "gate")
    os.mkfifo(path)
    end = os.open(path, os.O_RDWR)

    def stall(_):
        with open(path, "r+b", 0) as gate:
            if select.select([gate], [], [], 60)[0]:
                gate.read(1)

    @contextlib.contextmanager
    def hold(session):
        stalled = session.submit(stall)
        try:
            yield
        finally:
            os.write(end, b"!")
            stalled.result(20)

    yield hold
    os.close(end)
