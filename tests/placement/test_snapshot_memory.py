"""Large snapshots from a worker reuse memory, but never any that the user can still reach."""

import numpy as np

SIZE = 1 << 21  # 16 MiB of float64


def test_a_kept_view_keeps_its_values(rt):
    s = rt.spawn("cpu", placement="process").session()
    x = s.arange(SIZE, dtype="float64")
    views = [(x + step).get().reshape(2, -1)[1, ::2].data for step in range(4)]
    for step, view in enumerate(views):
        np.testing.assert_array_equal(view, np.arange(SIZE // 2, SIZE, 2) + step)


def test_a_dropped_snapshot_is_reused_and_filled_anew(rt):
    s = rt.spawn("cpu", placement="process").session()
    addresses = set()
    for step in range(12):
        snapshot = s.full(SIZE, float(step)).get()
        assert (snapshot == step).all()
        snapshot[:] = -1
        addresses.add(snapshot.ctypes.data)
    assert len(addresses) <= 3


def test_snapshots_outlive_the_runtime(rt):
    snapshot = rt.spawn("cpu", placement="process").session().ones(SIZE).get()
    rt.close()
    snapshot += 1
    assert snapshot.sum() == 2 * SIZE
