import contextlib
import functools
import threading

import pytest

import tensact as ta

pytest.register_assert_rewrite("bit_oracle")


@pytest.fixture(scope="module")
def _devices():
    with ta.Runtime() as runtime:
        yield functools.cache(lambda placement: runtime.spawn("cpu", placement=placement))


@pytest.fixture
def open_session(_devices, placement):
    """Opens CPU sessions on a device that the tests share, because workers are slow to start."""
    with contextlib.ExitStack() as stack:

        def open_one(placement=placement, **options):
            return stack.enter_context(_devices(placement).session(**options))

        yield open_one


@pytest.fixture
def stalled(open_session):
    """A block in which a session, on any placement, is parked and runs nothing."""

    @contextlib.contextmanager
    def stall(session):
        gate, holder = threading.Event(), open_session("thread")
        awaited = holder.zeros(1)
        holder.submit(lambda backend: gate.wait(30))
        awaited.to(session)
        try:
            yield
        finally:
            gate.set()

    return stall


@pytest.fixture
def failed():
    """Makes a failed tensor, whose error has been seen."""

    def make(session, shape):
        def divide(backend, x):
            return 1 / 0

        tensor = session.zeros(shape)
        assert session.submit(divide, tensor, writes=tensor).exception(30)
        return tensor

    return make
