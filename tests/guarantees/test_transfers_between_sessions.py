"""Tensors cross only as transfer messages, and frozen ones are shared."""

import msgpack
import numpy as np
import pytest

import tensact as ta
from tensact.actors.session.transfer import Transfer


def test_a_transfer_copies_the_value_at_its_place_in_the_order(rt, placement, session, gate):
    target = rt.spawn("cpu", placement=placement).session()
    held = gate(session)
    x = session.arange(6.0)
    whole, part = x.to(target), x[::-2].to(target, "int16")
    x += 10
    whole *= 2
    held.open()
    np.testing.assert_array_equal(whole.get(), np.arange(6.0) * 2)
    np.testing.assert_array_equal(part.get(), np.array([5, 3, 1], "int16"), strict=True)
    np.testing.assert_array_equal(x.get(), np.arange(6.0) + 10)
    assert whole.session is target


@pytest.mark.parametrize("full", [0, 1], ids=["source", "target"])
def test_a_refused_transfer_queues_on_neither_side(device, gate, stats_of, full):
    sides = [device.session(max_pending_ops=2, on_full="raise") for _ in range(2)]
    x = sides[0].ones(2)
    for side in sides:
        gate(side)
    sides[full].ones(1)
    before = [stats_of(side).pending_ops for side in sides]
    with pytest.raises(ta.Overloaded, match=sides[full].name):
        x.to(sides[1])
    assert [stats_of(side).pending_ops for side in sides] == before


def test_a_transfer_reserves_bytes_on_both_sides(device, session, gate, stats_of):
    target, x = device.session(), session.ones(100)
    gate(session)
    x.to(target)
    assert stats_of(session).pending_bytes == stats_of(target).pending_bytes == 800


def test_transfers_round_a_ring_of_full_sessions_never_deadlock(device, background):
    ring = [device.session(max_pending_ops=1) for _ in range(3)]

    def circle(start, step):
        x = ring[start].zeros(2)
        for hop in range(1, 101):
            x = x.to(ring[(start + hop * step) % 3]) + 1
        return x.get(20).tolist()

    workers = [background(circle, start, step) for start in range(3) for step in (1, -1)]
    assert [worker.result(20) for worker in workers] == [[100, 100]] * 6


def test_ctrl_c_during_transfers_queues_both_halves_or_neither(run_app):
    printed = run_app("""
        import random, signal

        def interrupt(*_):
            if armed:
                signal.raise_signal(signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGALRM, interrupt)
        random.seed(0)
        with ta.Runtime() as rt:
            device = rt.spawn("cpu", placement=PLACEMENT)
            s, t = device.session(max_pending_ops=4), device.session(max_pending_ops=4)
            x = s.ones(2)
            for _ in range(400):
                try:
                    armed = True
                    signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 4e-4), 0.05)
                    while True:
                        x.to(t)
                except KeyboardInterrupt:
                    armed = False
                    signal.setitimer(signal.ITIMER_REAL, 0)
                s.sync(20)
                t.sync(20)
            source, target = rt.stats().sessions
            assert (source.pending_ops, source.pending_bytes) == (0, 0), source
            assert (target.pending_ops, target.pending_bytes) == (0, 0), target
            print(source.completed_ops - 1 == target.completed_ops > 0)
    """)
    assert printed == "True"


def test_the_payload_travels_beside_a_msgpack_header(rt, monkeypatch):
    device, sent, deliver = rt.spawn("cpu"), [], Transfer.deliver
    monkeypatch.setattr(Transfer, "deliver", lambda self, m: (sent.append(m), deliver(self, m)))
    device.session().ones(10_000).to(device.session()).get()
    (message,) = sent
    assert {"float64", 80_000} <= {
        v for v in msgpack.unpackb(message.header).values() if not isinstance(v, list)
    }
    assert len(message.header) < 100
    assert message.payload.nbytes == 80_000


def test_freeze_makes_every_view_read_only(session):
    x = session.zeros(4)
    earlier = x[:2]
    x += 1
    assert earlier.freeze() is earlier
    for alias in (x, earlier, x[2:]):
        for write in (
            lambda t: t.__iadd__(1),
            lambda t: t.__setitem__(0, 1),
            lambda t: t.__setitem__(..., 1),
            lambda t: session.axpby(1, session.ones(t.shape), 1, t),
            lambda t: session.submit(print, t, writes=[t]),
        ):
            with pytest.raises(ta.InvalidArgument, match="frozen"):
                write(alias)
    np.testing.assert_array_equal(x.get(), [1] * 4)


def test_a_frozen_tensor_stays_frozen_wherever_it_goes(rt, placement, device, session):
    x = session.arange(3.0).freeze()
    far = rt.spawn("cpu", placement=placement).session()
    for copy in (x.to(session), x.to(device.session()), x.to(far), x.to(session, "float32")):
        with pytest.raises(ta.InvalidArgument, match="frozen"):
            copy[0] = 1
        np.testing.assert_array_equal(copy.get(), [0, 1, 2])


def test_sharing_copies_nothing_is_charged_once_and_outlives_the_source(
    rt, device, session, eventually
):
    def address(tensor):
        return tensor.session.submit(lambda _, array: array.ctypes.data, tensor).result(20)

    weights = session.arange(1000.0).freeze()
    shared = [weights.to(device.session()) for _ in range(3)]
    tail = weights[998:].to(device.session())
    assert {address(tensor) for tensor in shared} == {address(weights)}
    assert rt.stats().devices[0].live_bytes == 8000
    session.close()
    np.testing.assert_array_equal(shared[0].get(), np.arange(1000.0))
    np.testing.assert_array_equal(tail.get(), [998, 999])
    assert rt.stats().devices[0].live_bytes == 8000
    del shared, tail
    eventually(lambda: rt.stats().devices[0].live_bytes == 0)
