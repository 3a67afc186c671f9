"""Going over a memory limit fails that op alone."""

import numpy as np
import pytest

import tensact as ta

KIB = 128  # float64 elements


def test_an_op_over_the_limit_fails_and_the_session_carries_on(device):
    s = device.session(memory_limit=2048)
    x, y = s.ones(KIB), s.ones(KIB)
    over = x + y
    with pytest.raises(ta.OutOfMemory, match=r"add: .*1024 bytes.*holds 2048 .* 2048"):
        (over * 2).get()
    x += y
    del y
    np.testing.assert_array_equal((x + x).get(), np.full(KIB, 4.0))


def test_dropped_tensors_give_their_room_back(device):
    s = device.session(memory_limit=3 * 1024)
    x = s.zeros(KIB)
    for _ in range(1000):
        x = x + 1
    np.testing.assert_array_equal(x.get(), np.full(KIB, 1000.0))


def test_uploads_and_transfers_count(device):
    small = device.session(memory_limit=1000)
    for over in (small.tensor(np.ones(KIB)), device.session().ones(KIB).to(small)):
        with pytest.raises(ta.OutOfMemory, match=small.name):
            over.get()


def test_sessions_share_their_devices_limit(rt, placement):
    device = rt.spawn("cpu", placement=placement, memory_limit=2048)
    a, b = device.session(), device.session()
    held = a.ones(2 * KIB)
    a.sync()
    with pytest.raises(ta.OutOfMemory, match=f"{device.name} already holds 2048"):
        b.ones(1).get()
    a.close()
    assert b.ones(held.shape).get().sum() == 2 * KIB


def test_a_shared_frozen_buffer_counts_once(rt, placement):
    device = rt.spawn("cpu", placement=placement, memory_limit=1100)
    weights = device.session().ones(KIB).freeze()
    copies = [weights.to(device.session(memory_limit=8)) for _ in range(4)]
    assert [copy.sum().item() for copy in copies] == [KIB] * 4


@pytest.mark.parametrize("limit", [-1, 1.5, "1GB"])
def test_a_wrong_limit_is_refused(rt, device, limit):
    with pytest.raises(ta.InvalidArgument, match="memory_limit"):
        rt.spawn("cpu", memory_limit=limit)
    with pytest.raises(ta.InvalidArgument, match="memory_limit"):
        device.session(memory_limit=limit)
