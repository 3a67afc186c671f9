"""Dropping a handle frees its memory, and no way of leaving strands a thread."""

import gc
import threading
import weakref

import numpy as np
import pytest

import tensact as ta


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def fail_with(x):
    huge = x.session.broadcast_to(x, (1 << 48, 1000))
    return (huge + 1).fetch().exception(20)


USES = {
    "op": lambda x: (x + x).get(),
    "view": lambda x: x[1:].get(),
    "fetch": lambda x: x.fetch(),
    "submit": lambda x: x.session.submit(lambda _, a: a, x),
    "transfer": lambda x: x.to(x.session.device.session()).get(),
    "failed op": fail_with,
    "failed submit": lambda x: x.session.submit(lambda _, a: 1 / 0, x).exception(20),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.usefixtures("no_collector")
def test_memory_goes_with_the_handle_and_needs_no_later_message(rt, session, eventually, use):
    x = session.ones(1000)
    outcome = USES[use](x)
    session.sync()
    assert rt.stats().devices[0].live_bytes >= 8000
    del x
    eventually(lambda: rt.stats().devices[0].live_bytes == 0)
    assert outcome is not None


def test_queued_ops_and_views_keep_their_operands(session, gate, stats_of, eventually):
    held = gate(session)
    x = session.arange(1000.0)
    total, tail = x.sum(), x[999:]
    del x
    held.open()
    assert (total.item(), tail.item()) == (np.arange(1000).sum(), 999)
    del tail
    eventually(lambda: stats_of(session).live_bytes == 8)


def test_handles_may_be_collected_in_the_middle_of_anything(device, stats_of, eventually):
    session, thresholds = device.session(max_pending_ops=2), gc.get_threshold()
    gc.set_threshold(1, 1, 1 << 30)
    try:
        for _ in range(200):
            cycle = [session.ones(4)[1:]]
            cycle.append(cycle)
    finally:
        gc.set_threshold(*thresholds)
    del cycle
    session.sync(20)
    gc.collect()
    eventually(lambda: stats_of(session).live_tensors == 0)


def test_close_frees_the_memory_of_surviving_handles(rt):
    session = rt.spawn("cpu").session()
    x = session.ones(100_000)
    session.sync()
    buffer = weakref.ref(x._ref.data)
    session.close()
    assert buffer() is None


@pytest.mark.parametrize("ending", ["close", "error", "forgotten"])
@pytest.mark.usefixtures("patient_abort")
def test_no_thread_is_left(placement, eventually, ending):
    before = set(threading.enumerate())
    rt = ta.Runtime()
    x = rt.spawn("cpu", placement=placement).session().ones(2)
    assert x.sum().item() == 2
    if ending == "close":
        rt.close()
    elif ending == "error":
        with pytest.raises(KeyboardInterrupt), rt:
            raise KeyboardInterrupt
    else:
        del rt
        assert x.sum().item() == 2
        del x
        eventually(lambda: set(threading.enumerate()) <= before)
    assert set(threading.enumerate()) <= before


def test_ctrl_c_ends_any_wait_and_leaves_no_thread(run_app):
    printed = run_app("""
        import os, signal, threading, time

        before = set(threading.enumerate())
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for wait in (
            lambda s: s.ones(1).get(),
            lambda s: s.ones(1).fetch().result(),
            lambda s: s.sync(),
            lambda s: [s.ones(1) for _ in range(9)],
            lambda s: s.close(),
        ):
            timer = threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGINT))
            try:
                with ta.Runtime() as rt:
                    s = rt.spawn("cpu", placement=PLACEMENT).session(max_pending_ops=2)
                    s.submit(lambda _: time.sleep(0.15))
                    timer.start()
                    wait(s)
                    time.sleep(20)
            except KeyboardInterrupt:
                timer.join()
            else:
                raise SystemExit("not interrupted")
        deadline = time.monotonic() + 20
        while set(threading.enumerate()) - before and time.monotonic() < deadline:
            time.sleep(0.01)
        print([thread.name for thread in set(threading.enumerate()) - before])
    """)
    assert printed == "[]"
